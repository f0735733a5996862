"""Looks at a model's inner values, those in subgraphs too, while it runs on the gauge's feeds."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ...adapters import bridge
from ...errors import RefusedError
from ...graph.values import is_op, subgraphs
from ...rewriting.base import Log
from ...rewriting.site import Site
from ...rewriting.workspace import Workspace
from ...runtime.process import RunFailure
from ...storage.snapshot import Snapshot
from .scheme import Gauge
from .weights import FLOAT

_ROWS_IN_SUBGRAPHS = 48  # a loop can only hand out the same number of values in each turn


class Tap(NamedTuple):
    key: Hashable
    node: ir.Node  # in whose graph the value is looked at
    value: ir.Value | None  # None only to learn whether the node is reached
    width: int = 0  # of its rows; or 0 for just its largest magnitude


def observe(
    source: Snapshot, choose: Callable[[ir.Model], list[Tap]], gauge: Gauge, **feeds: bool
) -> Iterator[dict[Any, np.ndarray]]:
    """For each feed, what each tap that was reached saw, as [rows, width]. `choose` is given a copy of the model."""
    for with_subgraphs in (True, False):  # a loop inside a loop may not run equally often
        model = bridge.to_ir(source)
        taps = [tap for tap in choose(model) if with_subgraphs or tap.node.graph is model.graph]
        names = _expose(model, taps)
        try:
            for outputs in gauge.observe(bridge.from_ir(model), **feeds) if taps else ():
                rows = ((tap.key, outputs[name].reshape(-1, tap.width or 1)) for tap, name in zip(taps, names))
                yield {key: found for key, seen in rows if len(found := _without_filler(seen))}
            return
        except RunFailure as failure:
            problem = failure
    raise RefusedError(f"its inner values cannot be measured: {problem}")


def _without_filler(rows: np.ndarray) -> np.ndarray:
    is_filler = rows[:, 0] == -np.inf
    return rows[~is_filler] if is_filler.any() else rows


def _expose(model: ir.Model, taps: list[Tap]) -> list[Any]:
    """Make the taps the model's only outputs. Returns the name of each."""
    space = Workspace(model, Log())
    holders = {body: node for node in space.nodes() for body in subgraphs(node)}
    ends: dict[ir.Graph | None, Site] = {}

    def end_of(graph: Any) -> Site:
        if graph not in ends:
            graph.append(ir.node("Constant", [], {"value": ir.Tensor(np.zeros(1, np.float32))}, name="tap"))
            graph[-1].outputs[0].name = space.editor.fresh_name("tap")
            ends[graph] = Site(space, graph[-1])
        return ends[graph]

    made: dict[tuple[object, ...], ir.Value] = {}
    for tap in reversed(taps):  # ONNX Runtime begins with the last, and so holds each value for the shortest time
        if (key := (tap.node.graph, tap.value, tap.width)) not in made:
            graph = tap.node.graph
            value = _flat(end_of(graph), tap, fixed_size=graph is not model.graph)
            while (holder := holders.get(graph)) is not None:  # type: ignore[arg-type]
                for body in subgraphs(holder):
                    filler = np.full(_ROWS_IN_SUBGRAPHS * tap.width or 1, -np.inf, np.float32)
                    body.outputs.append(value if body is graph else end_of(body).op.Identity(filler))
                    body.outputs[-1].type = ir.TensorType(FLOAT)
                holder.resize_outputs(len(holder.outputs) + 1)
                holder.outputs[-1].name, graph = space.editor.fresh_name("tap"), holder.graph
                op = end_of(graph).op
                value = (
                    op.Identity(holder.outputs[-1]) if is_op(holder, "If") else op.Flatten(holder.outputs[-1], axis=0)
                )
            made[key] = value
    names = [made[tap.node.graph, tap.value, tap.width].name for tap in taps]
    old = list(model.graph.outputs)
    model.graph.outputs.clear()
    model.graph.outputs.extend(made.values())
    space.editor.remove_if_unused(*old)
    return names


def _flat(site: Site, tap: Tap, fixed_size: bool) -> ir.Value:
    op = site.op
    if tap.value is None:
        return op.Identity(np.zeros(1, np.float32))
    value = site.cast(tap.value, FLOAT)
    if not tap.width:
        return op.Reshape(op.ReduceMax(op.Abs(value), keepdims=0), [1])
    if not fixed_size:
        return op.Identity(value)
    rows = op.Reshape(value, [-1, tap.width])
    count = op.Gather(op.Shape(rows), [0])
    spread = op.Div(op.Mul(count, list(range(_ROWS_IN_SUBGRAPHS))), [_ROWS_IN_SUBGRAPHS])
    return op.Reshape(op.Gather(rows, spread), [-1])
