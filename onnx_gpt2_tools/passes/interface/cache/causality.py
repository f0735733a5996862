"""Shows on the traces that nothing about a token depends on those that come after it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ....errors import RefusedError
from ....graph.values import attribute, describe, full_op_type, input_at
from ..flow.building import stated_sizes
from ..flow.indexing import by_row
from ..flow.places import Place, operands
from ..flow.trace import MASKING, is_close
from .fused import FUSED
from .text import LENGTH
from .tokens import Marks, Tokens

_NO_WEIGHT = 1e-9
_HIDING = 30  # a score that is lowered by this much gets about no weight


class NotCausal(RefusedError):
    def __init__(self, because: str) -> None:
        super().__init__(f"it is not causal: {because}, so no cache can give the same outputs.")


def check_masks(tokens: Tokens) -> None:
    """However a mask is spelt, it must leave no weight on a later token."""
    trace, length = tokens.trace, tokens.measures.length
    marked = [(value, tokens.marks[value]) for value in tokens.must_be_causal if value in tokens.marks]
    wanted = [(value, tuple(place.axis for place in marks.places().values())) for value, marks in marked]
    fused = [node for node in tokens.attentions if isinstance(node, ir.Node)]
    wanted += [(node.outputs[0], ()) for node in fused[-1:]]  # which shows that the model runs at the traced sizes
    for (value, marks), weights in zip(marked, trace.magnitudes(wanted) if wanted else ()):
        _check_weights(_by_tokens(weights, marks, length), tokens.must_be_causal[value])
    masks = {}
    for node in fused:
        form = FUSED[full_op_type(node)]
        if not attribute(node, form.causal):
            if (mask := input_at(node, form.masks[-1])) is None:
                raise _sees_later(node)
            masks[mask] = node
    for node, content in zip(masks.values(), trace.contents(list(masks))):
        bias = np.where(content, 0, -MASKING) if content.dtype == bool else content.astype(np.float64)
        bias = np.broadcast_to(bias, (*bias.shape[:-2], length, length))
        is_seen = bias > bias.max(-1, keepdims=True) - _HIDING
        _check_weights(is_seen.reshape(-1, length, length).sum(0), node)


def _check_weights(weights: np.ndarray, node: ir.Node) -> None:
    if not weights.any():
        raise RefusedError(
            f"it cannot be shown to be causal: with a mask of ones, {describe(node)} gives no weight to any token."
        )
    if np.triu(weights, 1).max() > _NO_WEIGHT * weights.max():
        raise _sees_later(node)


def _by_tokens(weights: np.ndarray, marks: Marks, length: int) -> np.ndarray:
    """[query, key], from a tensor that has no other dims but 1."""
    assert marks.new and marks.whole
    first, second = sorted((marks.new, marks.whole), key=lambda place: place.count_before(weights.shape))
    before, upto = first.count_before(weights.shape), second.count_before(weights.shape)
    table = weights.reshape(before, length, upto // (before * length), length, -1).sum((0, 2, 4))
    return np.nan_to_num(table if first == marks.new else table.T, nan=0)


def _sees_later(node: ir.Node) -> RefusedError:
    return NotCausal(f"in {describe(node)} tokens attend to later ones")


def met_by_tokens(tokens: Tokens) -> dict[ir.Value, tuple[ir.Node, Marks]]:
    """What is worked out from sizes, positions or the mask and then applied to the tokens, with where that is."""
    met: dict[ir.Value, tuple[ir.Node, Marks]] = {}
    for node, step in tokens.steps.items():
        for index, value in operands(node).items():
            is_setting = (
                value is stated_sizes(node) or (index and node.op_type in ("Slice", "Trilu")) or step.is_indexed
            )
            if value in tokens.varying and value not in tokens.marks and not is_setting:
                met[value] = node, step.inputs.get(index, Marks()).spanned(tokens.trace.dims(value))
    return met


def check_prefixes(tokens: Tokens) -> None:
    """What is cached was worked out for a shorter text. So what a token meets must not change as the text grows."""
    if (shorter := tokens.measures.varied.get(LENGTH)) is None:
        return
    met = met_by_tokens(tokens)
    for (node, marks), long, short in zip(met.values(), tokens.trace.contents([*met]), shorter.contents([*met])):
        for place in marks.places().values():
            rows = by_row(long, place, tokens.measures.length)[: short.shape[place.axis] // (place.outer * place.inner)]
            long = np.moveaxis(rows, 0, place.axis + 1).reshape(
                *long.shape[: place.axis], -1, *long.shape[place.axis + 1 :]
            )
        if long.shape == short.shape and not is_close(long, short) and not _only_shifts(long, short, marks.whole):
            raise NotCausal(f"what {describe(node)} does to a token depends on the length of the whole text")


def _only_shifts(long: np.ndarray, short: np.ndarray, keys: Place | None) -> bool:
    """Whether a bias moves all the scores of a query alike, which a softmax hides. ALiBi may count from the end."""
    if keys is None or long.dtype.kind != "f":
        return False
    is_seen = np.abs(short) < MASKING
    ours, theirs = (np.where(is_seen, bias, 0).astype(np.float64) for bias in (long, short))
    shift = (ours - theirs).sum(keys.axis, keepdims=True) / np.maximum(is_seen.sum(keys.axis, keepdims=True), 1)
    rounding = 4 * np.finfo(long.dtype).eps * np.abs(theirs).max()
    return np.array_equal(is_seen, np.abs(long) < MASKING) and np.allclose(ours - shift * is_seen, theirs, 0, rounding)
