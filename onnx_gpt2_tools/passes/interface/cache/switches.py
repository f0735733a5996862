"""Switches: settings that hold for the whole text and change past some length, as long-context rotary rates do.

The old model then treats its earlier tokens otherwise too, which a cache cannot follow. So a step that would carry a
cache across such a length is made to fail. A text that lies on one side of it from its first piece on is not affected.

The traced texts are too short to throw a switch. But it shows as a node whose input grows with the text while its
output stays level, as in `length > 4096`. Feeding that node ever larger counts then tells whether it matters.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .... import ops
from ....errors import RefusedError
from ....graph.values import describe, is_op, subgraphs, upstream
from ....runtime.process import RunFailure
from ..flow.building import Building
from ..flow.comparing import equal_but_for_rounding
from ..flow.operands import operands, stated_sizes
from ..flow.trace import Trace
from .pieces import Pieces
from .prefixes import met_by_tokens
from .tokens import Tokens

GUARD = "the_cache_is_stale_at_this_length__feed_the_whole_text_with_an_empty_cache"  # ONNX Runtime's error quotes it
_FURTHER_TOKENS = [4**power for power in range(1, 13)]  # up to 16 million, past any model's context
# The ops with which a model asks whether a position is past some limit, and how many of them it may take.
_TESTING_POSITIONS = ops.named("Cast Clip Div Max Min Not Relu") | (ops.COMPARISONS - {"Equal"})
_LONGEST_TEST = 8
_FLOAT = int(ir.DataType.FLOAT)
Slopes = dict[ir.Value, np.ndarray]  # by how much each entry of a tensor grows with one more token


@dataclass(frozen=True)
class Switch:
    """A node whose input at `index` counts the tokens, and whose output is the same for all short texts."""

    node: ir.Node
    index: int
    dtype: ir.DataType  # of that input


def find_switches(tokens: Tokens) -> list[Switch]:
    """Refuses the model if it has one that cannot be guarded."""
    shorter = tokens.measures.shorter
    if shorter is None:
        return []
    met = list(met_by_tokens(tokens))
    slopes = _slopes(_with_sources(met, tokens), tokens, shorter)
    switches = []
    for node, index, count in _levelling_nodes(slopes):
        if not _changes_the_tokens(node.outputs[0], count, slopes[count], met, tokens.trace):
            continue
        if not np.all(slopes[count] == 1):  # the guard finds the earlier count by taking the new tokens off
            raise _cannot_guard(node)
        switches.append(Switch(node, index, ir.DataType.from_numpy(tokens.trace.content(count).dtype)))
    for setting, slope in slopes.items():
        if not slope.any():
            _refuse_test_of_each_position(setting, met, tokens, shorter)
    return switches


def _cannot_guard(node: ir.Node) -> RefusedError:
    return RefusedError(
        f"past some length {describe(node)} changes what is done to all earlier tokens, which a cache cannot follow."
    )


def _with_sources(met: list[ir.Value], tokens: Tokens) -> list[ir.Value]:
    """These values, and those from whose contents they are worked out. Constants and mere sizes are left out."""
    found = dict.fromkeys(met)
    pending = list(met)
    while pending:
        node = pending.pop().producer()
        if node is None:
            continue
        for value in operands(node).values():
            is_source = value in tokens.varying and value not in tokens.marks and value is not stated_sizes(node)
            if is_source and value not in found:
                found[value] = None
                pending.append(value)
    return list(found)


def _slopes(values: list[ir.Value], tokens: Tokens, shorter: Trace) -> Slopes:
    """Of those values that hold numbers, and whose dims do not depend on the text's length."""
    text = tokens.measures.text
    tokens_more = tokens.measures.length - shorter.feed[text.tokens.name].shape[text.token_axis]
    settings = [value for value in values if shorter.dims(value) == tokens.trace.dims(value)]
    slopes = {}
    for value, long, short in zip(settings, tokens.trace.contents(settings), shorter.contents(settings)):
        if isinstance(long, np.ndarray) and long.dtype.kind in "biuf":
            slopes[value] = np.nan_to_num(long.astype(np.float64) - short) / tokens_more
    return slopes


def _levelling_nodes(slopes: Slopes) -> Iterator[tuple[ir.Node, int, ir.Value]]:
    """The nodes that make something level of something that grows, each with that input's index and the input."""
    for value, slope in slopes.items():
        node = value.producer()
        if node is None or slope.any() or subgraphs(node) or value is not node.outputs[0]:
            continue
        for index, source in operands(node).items():
            if source in slopes and slopes[source].any():
                yield node, index, source


def _refuse_test_of_each_position(setting: ir.Value, met: list[ir.Value], tokens: Tokens, shorter: Trace) -> None:
    """A switch such as `any(positions > limit)` has no count by which a guard could go back."""
    reduction = setting.producer()
    if reduction is None or not is_op(reduction, *ops.REDUCTIONS):
        return
    trace = tokens.trace
    for value in upstream(operands(reduction)[0], _TESTING_POSITIONS, _LONGEST_TEST):
        if value not in tokens.varying or value in tokens.marks or trace.dims(value) == shorter.dims(value):
            continue
        content = trace.content(value)
        are_positions = content.dtype.kind in "if" and content.max(initial=0) > shorter.content(value).max(initial=0)
        if are_positions:
            if _changes_the_tokens(setting, value, np.ones(()), met, trace):
                raise _cannot_guard(reduction)
            return


def _changes_the_tokens(
    setting: ir.Value, count: ir.Value, slope: np.ndarray, met: list[ir.Value], trace: Trace
) -> bool:
    """Whether a longer text has another setting, under which the traced tokens would meet other values."""
    try:
        later = _next_setting(setting, count, slope, trace)
        if later is None:
            return False
        pairs = zip(trace.contents_if(met, {setting: later}), trace.contents(met))
    except RunFailure:  # it is a size after all, which no short text fits
        return False
    return any(new.shape == old.shape and not equal_but_for_rounding(new, old) for new, old in pairs)


def _next_setting(setting: ir.Value, count: ir.Value, slope: np.ndarray, trace: Trace) -> np.ndarray | None:
    """What the setting first changes to as the count grows. None if it never does."""
    traced_count = trace.content(count)
    for further in _FURTHER_TOKENS:
        with np.errstate(all="ignore"):  # it may overflow the count's type
            later_count = np.asarray(traced_count + further * slope).astype(traced_count.dtype)
        [later] = trace.contents_if([setting], {count: later_count})
        if not np.array_equal(later, trace.content(setting)):
            return later
    return None


def guard(switch: Switch, pieces: Pieces, build: Building) -> None:
    """Make a run fail if it has a cache, and the switch stood otherwise when that was made."""
    build.node = switch.node
    op = build.op
    count = operands(switch.node)[switch.index]

    def as_scalar(size: ir.Value, dtype: int) -> ir.Value:
        return op.Cast(op.Squeeze(size, axes=[0]), to=dtype)

    earlier_count = op.Sub(count, as_scalar(pieces.new, int(switch.dtype)))
    now = build.copy(switch.node)
    earlier = build.copy(switch.node)
    build.set_input(earlier, switch.index, earlier_count)
    change = op.Sub(op.Cast(now.outputs[0], to=_FLOAT), op.Cast(earlier.outputs[0], to=_FLOAT))
    largest_change = op.ReduceMax(op.Abs(change), keepdims=0)
    is_stale = op.Greater(op.Mul(largest_change, as_scalar(pieces.past, _FLOAT)), 0.0)

    # ONNX has no assertion, but a Gather fails on an index past its table.
    zero = op.Gather([0], op.Cast(is_stale, to=int(ir.DataType.INT64)))
    zero.producer().name = build.editor.fresh_name(GUARD)
    # The switch reads that zero, so that no optimiser drops the Gather.
    build.set_input(switch.node, switch.index, op.Add(count, op.Cast(zero, to=int(switch.dtype))))
