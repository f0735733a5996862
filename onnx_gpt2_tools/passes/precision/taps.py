"""Looks at a model's inner values while it runs on real feeds, which the gauge holds.

A tap is a value to look at. In a copy of the model, the taps become the only outputs. A tap in a subgraph is handed out
through each If or Loop around it. All the branches of an If must give as many outputs, so those without the tap give a
filler of minus infinity, which is dropped afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ...adapters import bridge
from ...errors import RefusedError
from ...graph.editor import Builder
from ...graph.values import is_op, subgraphs
from ...promise import Values
from ...rewriting.base import Log
from ...rewriting.site import Site
from ...rewriting.workspace import Workspace
from ...runtime.process import RunFailure
from ...storage.snapshot import Snapshot
from .arrays import FLOAT
from .gauge import Gauge

_ROWS_IN_SUBGRAPHS = 48  # a fixed number, since a loop can only hand out as many values in each turn
_FILLER = -np.inf

WHOLE = -1  # as a tap's width: the value in its own shape, which only the main graph can hand out
View = Callable[[Builder, ir.Value], ir.Value]


class Tap(NamedTuple):
    key: Hashable  # under which its findings are returned
    node: ir.Node  # in whose graph the value is looked at
    value: ir.Value | None = None  # None only to learn whether the node is reached
    width: int = 0  # of its rows; or 0 for just its largest magnitude
    view: View | None = None  # computes what is to be looked at in the value's place


def observe(
    source: Snapshot,
    choose: Callable[[ir.Model], list[Tap]],
    gauge: Gauge,
    fitting: bool = False,
    extreme: bool = False,
    widely: bool = False,
) -> Iterator[dict[Any, np.ndarray]]:
    """For each feed, what each tap that was reached saw, as [rows, width].

    `choose` is given the copy of the model. `fitting`, `extreme` and `widely` tell the gauge which feeds to run.
    """
    # A loop inside a loop may not run equally often, and then cannot hand out its taps. The main graph's still can.
    for with_subgraphs in (True, False):
        model = bridge.to_ir(source)
        taps = [tap for tap in choose(model) if with_subgraphs or tap.node.graph is model.graph]
        if not taps:
            return
        names = _Tapping(model).expose(taps)
        try:
            for outputs in gauge.observe(bridge.from_ir(model), fitting, extreme, widely):
                yield _findings(taps, names, outputs)
            return
        except RunFailure as failure:
            problem = failure
    raise RefusedError(f"its inner values cannot be measured: {problem}")


def _findings(taps: list[Tap], names: list[Any], outputs: Values) -> dict[Any, np.ndarray]:
    found = {}
    for tap, name in zip(taps, names):
        if tap.width == WHOLE:
            found[tap.key] = outputs[name]
            continue
        rows = outputs[name].reshape(-1, tap.width or 1)
        is_filler = rows[:, 0] == _FILLER
        if is_filler.any():
            rows = rows[~is_filler]
        if len(rows):
            found[tap.key] = rows
    return found


class _Tapping:
    """Edits the copy of the model."""

    def __init__(self, model: ir.Model) -> None:
        self._main = model.graph
        self._space = Workspace(model, Log())
        self._holders: dict[ir.Graph | None, ir.Node] = {
            body: node for node in self._space.nodes() for body in subgraphs(node)
        }
        self._ends: dict[ir.Graph, Site] = {}

    def expose(self, taps: list[Tap]) -> list[Any]:
        """Make the taps the model's only outputs. Returns the name of each."""
        outputs: dict[tuple[object, ...], ir.Value] = {}
        for tap in reversed(taps):  # ONNX Runtime begins with the last, and so holds each value for the shortest time
            if _subject(tap) not in outputs:
                outputs[_subject(tap)] = self._in_main_graph(tap)
        names = [outputs[_subject(tap)].name for tap in taps]
        old_outputs = list(self._main.outputs)
        self._main.outputs.clear()
        self._main.outputs.extend(outputs.values())
        self._space.editor.remove_if_unused(*old_outputs)
        return names

    def _in_main_graph(self, tap: Tap) -> ir.Value:
        graph = tap.node.graph
        value = _reading(self._end_of(graph), tap, fixed_size=graph is not self._main)
        while graph in self._holders:
            holder = self._holders[graph]
            value = self._hand_out(value, graph, holder, tap.width)
            graph = holder.graph
        return value

    def _hand_out(self, value: ir.Value, graph: ir.Graph | None, holder: ir.Node, width: int) -> ir.Value:
        """A value of one of the holder's subgraphs, as a value of the graph around it."""
        filler = np.full(_ROWS_IN_SUBGRAPHS * width or 1, _FILLER, np.float32)
        for body in subgraphs(holder):
            output = value if body is graph else self._end_of(body).op.Identity(filler)
            output.type = ir.TensorType(FLOAT)
            body.outputs.append(output)
        holder.resize_outputs(len(holder.outputs) + 1)
        handed_out = holder.outputs[-1]
        handed_out.name = self._space.editor.fresh_name("tap")
        op = self._end_of(holder.graph).op
        if is_op(holder, "If"):
            return op.Identity(handed_out)
        return op.Flatten(handed_out, axis=0)  # a loop has stacked its turns

    def _end_of(self, graph: ir.Graph | None) -> Site:
        """A place to build at, after all its nodes. New nodes go in front of one, so it gets a last one for that."""
        assert graph is not None
        if graph not in self._ends:
            marker = ir.node("Constant", [], {"value": ir.Tensor(np.zeros(1, np.float32))}, name="tap")
            graph.append(marker)
            marker.outputs[0].name = self._space.editor.fresh_name("tap")
            self._ends[graph] = Site(self._space, marker)
        return self._ends[graph]


def _subject(tap: Tap) -> tuple[object, ...]:
    """Taps with the same subject share an output."""
    return tap.node.graph, tap.value, tap.width, tap.view


def _reading(site: Site, tap: Tap, fixed_size: bool) -> ir.Value:
    """What the tap reports, in float32."""
    op = site.op
    if tap.value is None:
        return op.Identity(np.zeros(1, np.float32))
    value = tap.view(op, tap.value) if tap.view else tap.value
    value = site.cast(value, FLOAT)
    if not tap.width:
        return op.Reshape(op.ReduceMax(op.Abs(value), keepdims=0), [1])
    if not fixed_size:
        return op.Identity(value)
    rows = op.Reshape(value, [-1, tap.width])
    row_count = op.Gather(op.Shape(rows), [0])
    evenly_spread = op.Div(op.Mul(row_count, list(range(_ROWS_IN_SUBGRAPHS))), [_ROWS_IN_SUBGRAPHS])
    return op.Reshape(op.Gather(rows, evenly_spread), [-1])
