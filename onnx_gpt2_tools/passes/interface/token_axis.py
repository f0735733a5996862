"""On which of its first two axes an output has the tokens. The other one is the batch."""

from __future__ import annotations

import re

import numpy as np
import onnx_ir as ir

from ...adapters import bridge
from ...graph.values import all_nodes
from ...promise import Values
from ...rewriting.base import TIME_LIMIT
from ...runtime.process import RunFailure
from ...runtime.session import Runtime
from ...signature.roles import Input, language_model_inputs, token_input
from .flow.lanes import SCALED_AS_A_WHOLE
from .flow.trace import sized_feed

_FREE_SIZE = 3  # enough to have neighbours, and quick
_CLEAR_RATIO = 10  # rows touch each other only through rounding, which is far smaller than what tokens do
_ROUNDING = 1e-5  # of an output's size
_TOKEN_NAME = re.compile(r"seq|token|time|len|step|frame|^[tsl]$", re.IGNORECASE)
_BATCH_NAME = re.compile(r"batch|^[bn]$", re.IGNORECASE)


def token_axis(model: ir.Model, output: ir.Value) -> int | None:
    """None if nothing shows it. Dims' names are often wrong, so they count only where a run does not tell."""
    axis = _by_reach(model, output)
    return _by_names(output) if axis is None else axis


def _by_reach(model: ir.Model, output: ir.Value) -> int | None:
    """A change to the first token of the first row reaches other tokens, but no other row."""
    if (results := _results_of_a_change(model, str(output.name))) is None:
        return None
    before, after = results
    if before.shape != after.shape or before.ndim != 3 or not before.size:
        return None
    change = np.nan_to_num(np.abs(after - before)).max(axis=2)
    # A scale that is taken from the whole tensor does reach other rows, so they are needed for comparison.
    if 1 in change.shape and any(node.op_type in SCALED_AS_A_WHOLE for node in all_nodes(model)):
        return None
    reach = [change[1:, 0].max(initial=0), change[0, 1:].max(initial=0)]
    noise = _ROUNDING * np.abs(before).max(initial=0, where=np.isfinite(before))
    return int(np.argmax(reach)) if max(reach) > max(_CLEAR_RATIO * min(reach), noise) else None


def _results_of_a_change(model: ir.Model, output: str) -> list[np.ndarray] | None:
    """The output without and with the change. None if the model cannot be run."""
    snapshot = bridge.from_ir(model)
    ports = language_model_inputs(snapshot.proto)
    text = token_input(ports) or next((port for port in ports if len(port.sizes) >= 2), None)
    if text is None or not all(port.type.HasField("tensor_type") for port in ports):
        return None
    feed = sized_feed(ports, {}, _FREE_SIZE, _FREE_SIZE)
    if text.dtype.kind not in "iuf" or not feed[text.name].size:
        return None
    try:
        with Runtime(timeout=model.meta.get(TIME_LIMIT)) as runtime:
            results = [runtime.run(snapshot, each)[output] for each in (feed, _with_other_first_token(feed, text))]
    except RunFailure:
        return None
    return [result.astype(np.float64) for result in results] if results[0].dtype.kind != "O" else None


def _with_other_first_token(feed: Values, text: Input) -> Values:
    tokens = feed[text.name].copy()
    if text.dtype.kind == "f":
        tokens[0, 0] = 1 - tokens[0, 0]
    else:
        tokens[0, 0] = (tokens[0, 0] + 1) % (text.limit or _FREE_SIZE)
    return feed | {text.name: tokens}


def _by_names(output: ir.Value) -> int | None:
    names = [str(dim) for dim in output.shape or ()][:2]
    votes = {axis for axis, name in enumerate(names) if _TOKEN_NAME.search(name)}
    votes |= {1 - axis for axis, name in enumerate(names) if _BATCH_NAME.search(name)}
    return votes.pop() if len(votes) == 1 else None
