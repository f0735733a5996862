"""On which of its first two axes an output of rank 3 has the tokens. The other one is the batch.

A run tells: a change to the first token of the first row reaches other tokens, but no other row. Dims' names are often
wrong, so they count only where that shows nothing.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ... import ops
from ...graph.values import all_nodes, full_op_type
from ...promise import Values
from ...runtime.process import RunFailure
from ...signature.feeds import make_feed
from ...signature.names import suggests_batch_dim, suggests_token_dim
from ...signature.roles import Input, token_input
from ...signature.sizes import shapes_along
from .flow.tracer import Tracer

_FREE_SIZE = 3  # enough to have neighbours, and quick
CLEAR_RATIO = 10  # rows touch each other only through rounding, which is far smaller than what tokens do
ROUNDING = 1e-5  # a change that is smaller than this share of the output's largest entry may be mere rounding


def short_feed(tracer: Tracer) -> Values | None:
    """A few rows of a few tokens. None if the model takes more than tensors."""
    if not all(port.type.HasField("tensor_type") for port in tracer.inputs):
        return None
    return make_feed(tracer.inputs, shapes_along(tracer.inputs, {}, _FREE_SIZE, _FREE_SIZE))


def token_axis(tracer: Tracer, feed: Values | None, output: ir.Value) -> int | None:
    """None if nothing shows it."""
    axis = None if feed is None else _by_reach(tracer, feed, output)
    return _by_names(output) if axis is None else axis


def keeps_tokens_apart(tracer: Tracer, feed: Values | None, output: ir.Value) -> bool:
    """Whether a run shows that a token reaches nothing but its own place. No run can then tell the axes apart."""
    results = None if feed is None else _without_and_with_a_change(tracer, feed, str(output.name))
    if results is None or results[0].shape != results[1].shape:
        return False
    before, after = results
    changed_places = np.argwhere(before != after)[:, :2]
    return not changed_places.any()


def _by_reach(tracer: Tracer, feed: Values, output: ir.Value) -> int | None:
    results = _without_and_with_a_change(tracer, feed, str(output.name))
    if results is None:
        return None
    before, after = results
    if before.shape != after.shape or before.ndim != 3 or not before.size:
        return None
    change = np.nan_to_num(np.abs(after - before)).max(axis=2)
    # A scale that is taken from the whole tensor does reach other rows, so they are needed for comparison.
    if 1 in change.shape and any(full_op_type(node) in ops.SCALED_AS_A_WHOLE for node in all_nodes(tracer.model)):
        return None
    reach = [change[1:, 0].max(initial=0), change[0, 1:].max(initial=0)]  # along axis 0, and along axis 1
    rounding = ROUNDING * np.abs(before).max(initial=0, where=np.isfinite(before))
    is_clear = max(reach) > CLEAR_RATIO * min(reach) and max(reach) > rounding
    return int(np.argmax(reach)) if is_clear else None


def _without_and_with_a_change(tracer: Tracer, feed: Values, output: str) -> tuple[np.ndarray, np.ndarray] | None:
    """None if there is no token to change, or the model cannot be run, or the output holds no numbers."""
    sequences = (port for port in tracer.inputs if len(port.sizes) >= 2)
    text = token_input(tracer.inputs) or next(sequences, None)
    if text is None or text.dtype.kind not in "iuf" or not feed[text.name].size:
        return None
    try:
        before = tracer.outputs_on(feed)[output]
        after = tracer.outputs_on(with_other_first_token(feed, text))[output]
    except RunFailure:
        return None
    if before.dtype.kind == "O":
        return None
    return before.astype(np.float64), after.astype(np.float64)


def with_other_first_token(feed: Values, text: Input) -> Values:
    tokens = feed[text.name].copy()
    if text.dtype.kind == "f":
        tokens[0, 0] = 1 - tokens[0, 0]
    else:
        tokens[0, 0] = (tokens[0, 0] + 1) % (text.limit or _FREE_SIZE)
    return feed | {text.name: tokens}


def _by_names(output: ir.Value) -> int | None:
    """Each of the first two dims has a vote, and they must not disagree."""
    votes = set()
    for axis, dim in zip((0, 1), output.shape or ()):
        if suggests_token_dim(dim):
            votes.add(axis)
        if suggests_batch_dim(dim):
            votes.add(1 - axis)
    return votes.pop() if len(votes) == 1 else None
