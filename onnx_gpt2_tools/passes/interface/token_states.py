"""How an output with a vector for each token goes with the attention mask. A few runs show it, since names mislead."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...errors import InputError, RefusedError
from ...graph.shapes import Shapes
from ...promise import Values
from ...signature.roles import Input, Role, find_mask, with_role
from ...signature.sizes import Plan
from ...text import listing, suggestion
from .flow.tracer import Tracer, require_tracer
from .padding.text import MaskedText, masked_text
from .token_axis import CLEAR_RATIO, ROUNDING, token_axis, with_other_first_token

_NO_MASK = "none"
_SIZES = Plan(2, (5, 3))  # all unlike, so that each dim of the output shows where it comes from
_ADDED_AT_PADDING = -1e4  # by a mask that is added to the scores


@dataclass(frozen=True)
class TokenStates:
    name: str
    dtype: ir.DataType
    batch: int | ir.SymbolicDim | None
    width: int | ir.SymbolicDim | None
    token_axis: int = 1  # the batch is on the other of the first two
    mask: str | None = None
    zero_is_real: bool = False  # as in PyTorch's padding masks, and in masks that are added to the scores
    has_cache: bool = False  # then the mask covers past tokens too


def study_states(model: ir.Model, name: str, mask_name: str | None) -> TokenStates:
    """Raises RefusedError if the output `name` has no vector for each token of the mask."""
    output = next(value for value in model.graph.outputs if value.name == name)
    if mask_name == _NO_MASK:
        return _without_a_mask(model, output)
    with require_tracer(model) as tracer:
        text = masked_text(tracer.inputs, _mask(tracer.inputs, mask_name))
        if text.later_inputs and mask_name is None:
            raise RefusedError(
                f"it reads two texts, and {text.mask.name!r} may mask the other one. Name one with pool:mask=NAME."
            )
        feed = text.feed(_SIZES)
        states = tracer.outputs_on(feed)[name]
        if not (isinstance(states, np.ndarray) and states.ndim == 3):
            raise _not_states(name)
        dtype = ir.DataType.from_numpy(states.dtype)
        if not dtype.is_floating_point():
            raise _not_states(name)
        axis = _token_axis(tracer, text, feed, output, states.shape)
        zero_is_real = _zero_is_real(tracer, text, feed, name, axis)
    declared = output.shape or ir.Shape([None] * 3)
    return TokenStates(name, dtype, declared[1 - axis], declared[2], axis, text.mask.name, zero_is_real, text.has_cache)


def _not_states(name: object) -> RefusedError:
    return RefusedError(f"its output {name!r} is no float tensor of [batch, tokens, width].")


def _without_a_mask(model: ir.Model, output: ir.Value) -> TokenStates:
    rank = Shapes(model).rank(output) if output.shape is None else len(output.shape)
    if rank != 3 or not (output.dtype and output.dtype.is_floating_point()):
        raise _not_states(output.name)
    declared = output.shape or ir.Shape([None] * 3)
    return TokenStates(str(output.name), output.dtype, declared[0], declared[2])


def _mask(inputs: list[Input], name: str | None) -> Input:
    ports = {port.name: port for port in inputs}
    if name is not None and name not in ports:
        raise InputError(f"pool: the model has no input {name!r}, only {listing(ports)}.{suggestion(name, ports)}")
    shaped_like_one = with_role(inputs, Role.MASK)
    mask = ports[name] if name else find_mask(inputs)
    if mask is None and len(shaped_like_one) == 1:
        mask = shaped_like_one[0]
    if mask is None:
        raise RefusedError(
            f"nothing shows which of its inputs ({listing(ports)}) is the attention mask. Name it with "
            f"pool:mask=NAME. If no text is ever padded, pool:mask={_NO_MASK} takes every token."
        )
    if len(mask.sizes) != 2 or mask.role is Role.TOKENS:
        raise RefusedError(f"its input {mask.name!r} is no mask of [batch, tokens].")
    return mask


def _token_axis(tracer: Tracer, text: MaskedText, feed: Values, output: ir.Value, dims: tuple[int, ...]) -> int:
    batch, length = feed[text.mask.name].shape
    if text.ids is not None and text.has_cache:
        length = feed[text.ids.name].shape[1]
    fitting = [axis for axis in (1, 0) if dims[axis] == length and dims[1 - axis] == batch]
    if not fitting:
        raise RefusedError(
            f"its output {output.name!r} has no vector for each token of {text.mask.name!r}: "
            f"for a mask of [{batch}, {length}] it is {list(dims)}."
        )
    if len(fitting) == 1:
        return fitting[0]
    return 0 if token_axis(tracer, feed, output) == 0 else 1


def _zero_is_real(tracer: Tracer, text: MaskedText, feed: Values, name: str, axis: int) -> bool:
    """Whether a token is hidden from the others where the mask is not 0, and seen where it is."""
    ids = text.ids or next((port for port in text.inputs if len(port.sizes) >= 2), None)
    old_mask = feed[text.mask.name]
    if ids is None or ids.dtype.kind not in "iuf" or old_mask.shape[1] < 3:
        return False

    def influence(first: float, others: float) -> float:
        """Of the first token on those after it, as a share of their size.

        The second token is marked like the first, since a model may give zeros at all that it takes for padding.
        """
        mask = np.full_like(old_mask, others)
        mask[:, :2] = first
        masked = feed | {text.mask.name: mask}
        runs = [tracer.outputs_on(each)[name] for each in (masked, with_other_first_token(masked, ids))]
        before, after = (np.nan_to_num(np.delete(states, 0, axis).astype(np.float64)) for states in runs)
        return float(np.abs(after - before).max(initial=0) / (np.abs(before).max(initial=0) or 1))

    under_zero = influence(0, 1)
    if under_zero <= ROUNDING:
        return False
    other_marks = [1, _ADDED_AT_PADDING] if old_mask.dtype.kind == "f" else [1]
    return any(CLEAR_RATIO * influence(mark, 0) < under_zero for mark in other_marks)
