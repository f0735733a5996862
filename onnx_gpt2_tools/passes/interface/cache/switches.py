"""Settings that hold for the whole text and change past some length, as long-context rotary rates do.

The old model then treats its earlier tokens otherwise too, which a cache cannot follow. So a step that would carry a
cache across such a length fails. A text that lies on one side of it from its first piece on is not affected.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ....errors import RefusedError
from ....graph.values import describe, subgraphs, upstream
from ....runtime.process import RunFailure
from ..flow.building import Building, stated_sizes
from ..flow.places import operands
from ..flow.trace import is_close
from .causality import met_by_tokens
from .pieces import Pieces
from .text import LENGTH
from .tokens import Tokens

GUARD = "the_cache_is_stale_at_this_length__feed_the_whole_text_with_an_empty_cache"  # ONNX Runtime's error quotes it
_FURTHER_TOKENS = [4**power for power in range(1, 13)]  # up to 16 million, past any model's context
_ON_POSITIONS = ("Cast", "Not", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min", "Clip", "Relu", "Div")
_MAX_STEPS = 8  # a comparison and its casts
_FLOAT = int(ir.DataType.FLOAT)


@dataclass(frozen=True)
class Switch:
    """A node whose input at `index` counts the tokens, and whose output is the same for all short texts."""

    node: ir.Node
    index: int
    dtype: ir.DataType  # of that input


def find_switches(tokens: Tokens) -> list[Switch]:
    measures = tokens.measures
    if (shorter := measures.varied.get(LENGTH)) is None:
        return []
    met = list(met_by_tokens(tokens))
    settings = [value for value in _sources(met, tokens) if shorter.dims(value) == tokens.trace.dims(value)]
    step = measures.length - shorter.feed[measures.text.tokens.name].shape[measures.text.axis]
    slopes = {  # by how much each grows with one more token
        value: np.nan_to_num(long.astype(np.float64) - short) / step
        for value, long, short in zip(settings, tokens.trace.contents(settings), shorter.contents(settings))
        if isinstance(long, np.ndarray) and long.dtype.kind in "biuf"
    }
    switches = []
    for node, index, count in _levelling(slopes):
        if not _changes_the_tokens(node.outputs[0], count, slopes[count], met, tokens):
            continue
        if not np.all(slopes[count] == 1):
            raise _unguarded(node)
        switches.append(Switch(node, index, ir.DataType.from_numpy(tokens.trace.content(count).dtype)))
    for setting in (value for value, slope in slopes.items() if not slope.any()):
        _check_reduction(setting, met, tokens)
    return switches


def _unguarded(node: ir.Node) -> RefusedError:
    return RefusedError(
        f"past some length {describe(node)} changes what is done to all earlier tokens, which a cache cannot follow."
    )


def _check_reduction(setting: ir.Value, met: list[ir.Value], tokens: Tokens) -> None:
    """Refuse a switch that asks each position, as `any(positions > limit)` does. It has no count to go back by."""
    reduction = setting.producer()
    if reduction is None or not reduction.op_type.startswith("Reduce"):
        return
    trace, shorter = tokens.trace, tokens.measures.varied[LENGTH]
    for value in upstream(operands(reduction)[0], _ON_POSITIONS, _MAX_STEPS):
        if value not in tokens.varying or value in tokens.marks or trace.dims(value) == shorter.dims(value):
            continue
        positions = trace.content(value)
        if positions.dtype.kind in "if" and positions.max(initial=0) > shorter.content(value).max(initial=0):
            if _changes_the_tokens(setting, value, np.ones(()), met, tokens):
                raise _unguarded(reduction)
            return


def _sources(met: list[ir.Value], tokens: Tokens) -> list[ir.Value]:
    """These values, and those from whose contents they are worked out. Constants and mere sizes are left out."""
    found = dict.fromkeys(met)
    pending = list(met)
    while pending:
        if (node := pending.pop().producer()) is None:
            continue
        for value in operands(node).values():
            is_source = value in tokens.varying and value not in tokens.marks and value is not stated_sizes(node)
            if is_source and value not in found:
                found[value] = None
                pending.append(value)
    return list(found)


def _levelling(slopes: dict[ir.Value, np.ndarray]) -> Iterator[tuple[ir.Node, int, ir.Value]]:
    """The nodes that make something level of something that grows, each with that input."""
    for value, slope in slopes.items():
        node = value.producer()
        if node is None or slope.any() or subgraphs(node) or value is not node.outputs[0]:
            continue
        for index, source in operands(node).items():
            if source in slopes and slopes[source].any():
                yield node, index, source


def _changes_the_tokens(
    setting: ir.Value, count: ir.Value, slope: np.ndarray, met: list[ir.Value], tokens: Tokens
) -> bool:
    """Whether a longer text has another setting, under which the short text's tokens would meet other values."""
    trace = tokens.trace
    start = trace.content(count)
    try:
        for further in _FURTHER_TOKENS:
            with np.errstate(all="ignore"):
                later_count = np.asarray(start + further * slope).astype(start.dtype)
            [later] = trace.contents_if([setting], {count: later_count})
            if not np.array_equal(later, trace.content(setting)):
                pairs = zip(trace.contents_if(met, {setting: later}), trace.contents(met))
                return any(new.shape == old.shape and not is_close(new, old) for new, old in pairs)
    except RunFailure:  # it is a size after all, which no short text fits
        pass
    return False


def guard(switch: Switch, pieces: Pieces, build: Building) -> None:
    """Make a run fail if the switch stood otherwise when the cache was made."""
    build.node = switch.node
    op, count = build.op, operands(switch.node)[switch.index]
    dtype = int(switch.dtype)
    earlier_count = op.Sub(count, op.Cast(op.Squeeze(pieces.new, axes=[0]), to=dtype))
    now = build.copy(switch.node)
    earlier = build.copy(switch.node)
    build.set_input(earlier, switch.index, earlier_count)
    change = op.Sub(op.Cast(now.outputs[0], to=_FLOAT), op.Cast(earlier.outputs[0], to=_FLOAT))
    staleness = op.Mul(op.ReduceMax(op.Abs(change), keepdims=0), op.Cast(op.Squeeze(pieces.past, axes=[0]), to=_FLOAT))
    # ONNX has no assertion, but a Gather fails on an index past its table.
    zero = op.Gather([0], op.Cast(op.Greater(staleness, 0.0), to=int(ir.DataType.INT64)))
    zero.producer().name = build.editor.fresh_name(GUARD)
    build.set_input(switch.node, switch.index, op.Add(count, op.Cast(zero, to=dtype)))
