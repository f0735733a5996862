"""Moves a selection, such as a Slice or a Gather along one axis, up the graph, so that less is computed to be dropped.

    Slice(Add(MatMul(x, w), bias), tokens)  ->  Add(MatMul(Slice(x, tokens), w), bias)

It stops below a node that mixes the axis, or whose result something else reads whole. It passes reshapes that merge
the axis with another, as around a Gemm on [batch * tokens, width], but can be made only where the axis stands alone
again. `passages.py` says which nodes it can pass, and what it then needs of their inputs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from ....graph.editor import Builder
from ....graph.shapes import Shapes
from ....graph.values import is_op, is_used
from .building import Building
from .operands import operands
from .passages import Passage, SelectedAxis, passage
from .places import Place
from .trace import Trace
from .traced_node import TracedNode

Passages = dict[ir.Node, Passage]  # from the last node to the first


@dataclass(frozen=True)
class Selection:
    build: Callable[[Builder, ir.Value, int], ir.Value]  # makes it from a value, along an axis, which stays
    count: int  # how many entries it leaves there


def hoist(reader: ir.Node, axis: int, selection: Selection, trace: Trace | None, build: Building) -> list[ir.Node]:
    """Make `reader` get only a selection along this axis of its first input, and make that as early as can be.

    Returns the nodes that now work on the selection alone. There are none without a trace. A free axis must be
    longer than 1 in the trace, or an input that is broadcast along it could not be told from the others.
    """
    passages = {reader: Passage({0: SelectedAxis(Place(axis))})}
    if trace is not None:
        passages = _furthest_passages(passages, trace)
    for node, through in reversed(
        passages.items()
    ):  # first to last, so that a selection comes before all that share it
        build.node = node
        for index, selected in through.inputs.items():
            value = operands(node)[index]
            if value.producer() not in passages:
                node.replace_input_with(index, selection.build(build.op, value, selected.place.axis))
        if is_op(node, "Reshape") and through.result is not None and trace is not None:
            _restate_target(TracedNode(node, trace), through.result, selection.count, build)
    passed = [node for node in passages if node is not reader]
    for node in passed:
        for value in node.outputs:
            value.shape = None
    return passed


def _furthest_passages(start: Passages, trace: Trace) -> Passages:
    """Goes as far up as it can, and again without the nodes that this left stranded."""
    shapes = Shapes(trace.tracer.model)
    barred: set[ir.Node] = set()
    while True:
        passages = dict(start)
        for node in reversed(trace.tracer.model.graph):  # so that all the readers of a node are decided before it
            wanted = None if node in barred else _wanted_of(node, passages)
            if wanted and (through := passage(TracedNode(node, trace), wanted, shapes)):
                passages[node] = through
        stranded = _stranded(passages)
        if not stranded:
            return passages
        barred |= stranded


def _wanted_of(node: ir.Node, passages: Passages) -> dict[int, SelectedAxis] | None:
    """By the index of each used output, the axis that all its readers select along. None if they do not all do so."""
    wanted = {}
    for index, value in enumerate(node.outputs):
        if not is_used(value):
            continue
        if value.is_graph_output() or not all(reader in passages for reader in value.consumers()):
            return None
        axes = {passages[reader].inputs.get(position) for reader, position in value.uses()}
        selected = axes.pop()
        if selected is None or axes:
            return None
        wanted[index] = selected
    return wanted


def _stranded(passages: Passages) -> set[ir.Node]:
    """The nodes that would need a selection from a merged axis, because the node above them cannot be passed."""
    stranded = set()
    for node, through in reversed(passages.items()):
        for index, selected in through.inputs.items():
            above = operands(node)[index].producer()
            if not selected.place.is_alone and (above not in passages or above in stranded):
                stranded.add(node)
    return stranded


def _restate_target(reshape: TracedNode, place: Place, count: int, build: Building) -> None:
    """The other entries stay. If they are computed, it is from tensors that are still whole, as a Shape reads them."""
    sizes = [build.entry(reshape.input(1), axis) for axis in range(reshape.result_rank)]
    sizes[place.axis] = count if place.is_alone else -1
    build.set_input(reshape.node, 1, build.vector(sizes))
