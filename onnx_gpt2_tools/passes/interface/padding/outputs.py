"""Decides of each output whether it stays exact or becomes 0 at padded tokens, and refuses if neither will do.

It stays exact if skipping tokens makes none of its entries wrong on any probe. It can be made 0 if it has axes for the
batch and the tokens, and is wrong at padded tokens alone.
"""

from __future__ import annotations

from itertools import permutations
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from .... import ops
from ....errors import RefusedError
from ....graph.values import describe, full_op_type, is_op
from ....promise import TokenAxes
from ..flow.lanes import LANE_RULES
from .keeping import Keeping
from .probes import Probes
from .reach import Following, Reach

_BATCH_FIRST = TokenAxes(0, 1)


class PaddingIsRead(RefusedError):
    pass


class _Spoilt(NamedTuple):
    """An output on one probe."""

    wrong: np.ndarray
    real: np.ndarray  # the probe's mask
    cause: ir.Node | None


def outputs_to_zero(reach: Reach, keeping: Keeping) -> dict[ir.Value, TokenAxes]:
    probes = reach.probes
    _, length = probes.batch_and_length(probes.trace)
    spoilt: dict[ir.Value, list[_Spoilt]] = {value: [] for value in probes.trace.tracer.model.graph.outputs}
    for number, real in enumerate(probes.masks):
        following = Following(reach, number, keeping.skipped(real[:, -length:]))
        if following.spoiler:
            raise _reaches("the outputs", following.spoiler)
        for value, found in spoilt.items():
            if following.wrong(value).any():
                found.append(_Spoilt(following.wrong(value), real, following.causes.get(value)))

    zeroed = {}
    for value, found in spoilt.items():
        if found:
            zeroed[value] = _token_axes(value, found, probes)
        elif value not in reach.values and _are_states(value, probes):  # the embeddings, like the other layers' states
            zeroed[value] = _BATCH_FIRST
    return zeroed


def _token_axes(value: ir.Value, spoilt: list[_Spoilt], probes: Probes) -> TokenAxes:
    """The axes by which this output is wrong at padded tokens alone.

    It must also differ from token to token there. What is wrong only in whole rows is no output for each token,
    although one of its dims may happen to be the length.
    """
    dims = probes.trace.dims(value)
    for axes in _possible_axes(value, probes):
        is_wrong_at_real_tokens = any(np.any(found.wrong & axes.lay_out(found.real, dims)) for found in spoilt)
        differs_by_token = any(found.wrong.shape[axes.tokens] > 1 for found in spoilt)
        if differs_by_token and not is_wrong_at_real_tokens:
            return axes
    cause = next((found.cause for found in spoilt if found.cause), value.producer())
    raise _reaches(f"its output {value.name!r}", cause)


def _possible_axes(value: ir.Value, probes: Probes) -> list[TokenAxes]:
    """By its dims. An output is about the new tokens, or about all that the mask covers, as a cache is."""
    traces = (probes.trace, probes.other_trace)

    def sizes(tensor: ir.Value, axis: int) -> list[tuple[int, ...]]:
        return [trace.dims(tensor)[axis : axis + 1] for trace in traces]

    lengths = (sizes(probes.tokens, 1), sizes(probes.mask, 1))
    return [
        TokenAxes(batch, tokens)
        for batch, tokens in permutations(range(len(probes.trace.dims(value))), 2)
        if sizes(value, batch) == sizes(probes.tokens, 0) and sizes(value, tokens) in lengths
    ]


def _are_states(value: ir.Value, probes: Probes) -> bool:
    dtype = probes.trace.dtype(value)
    is_made_from_tokens = value in probes.of_text and value.producer() is not None
    has_states = len(probes.trace.dims(value)) == 3 and dtype is not None and dtype.is_floating_point()
    return is_made_from_tokens and has_states and _BATCH_FIRST in _possible_axes(value, probes)


def _reaches(what: str, node: ir.Node | None) -> PaddingIsRead:
    assert node is not None
    op_type = full_op_type(node)
    if op_type in ops.SCALED_AS_A_WHOLE:
        reason = ", which takes one scale from all tokens. Start from the float model, with skip-padding,int8"
    elif op_type in LANE_RULES or is_op(node, *ops.RESHAPES):
        reason = ", so they cannot be skipped"
    else:
        reason = ", which is not known to keep the tokens apart"
    return PaddingIsRead(f"padded tokens can reach {what} through {describe(node)}{reason}.")
