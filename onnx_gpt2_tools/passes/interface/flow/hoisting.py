"""Moves a selection, such as a Slice or a Gather along one axis, up the graph, so that less is computed to be dropped.

    Slice(Add(MatMul(x, w), bias), tokens)  ->  Add(MatMul(Slice(x, tokens), w), bias)

It stops below a node that mixes the axis, or whose result something else reads whole, so nothing is computed twice. It
passes reshapes that merge the axis with another, as around a Gemm on [batch * tokens, width], but can be made only
where the axis stands alone again. `passages.py` says which nodes it can pass, and what it then needs of their inputs.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from .... import ops
from ....graph.values import attribute, full_op_type, is_op
from .building import Building
from .outline import OutlineTrace
from .passages import Passage, SelectedAxis, Wanted, passage
from .queries import spelt_out_attention
from .selections import Selection, drop_selection

Cuts = dict[ir.Node, int]  # nodes that make one selection, each with its axis as the node counts it


@dataclass
class Route:
    """How far a selection gets from the nodes that make it now."""

    selection: Selection
    cuts: dict[ir.Node, SelectedAxis]
    passages: dict[ir.Node, Passage]  # from the last node to the first

    def asked_by(self, reader: ir.Node, index: int) -> SelectedAxis | None:
        """The axis along which a node needs only the selection of this input. None if it needs the input whole."""
        if reader in self.cuts:
            return self.cuts[reader] if index == 0 else None
        return self.passages[reader].inputs.get(index) if reader in self.passages else None

    def is_shortened(self, value: ir.Value | None) -> bool:
        """Whether it will hold only the selection."""
        maker = None if value is None else value.producer()
        return maker in self.passages and value in self.passages[maker].outputs


def find_route(
    graph: ir.Graph, cuts: Cuts, selection: Selection, outline: OutlineTrace, barred: Iterable[ir.Node] = ()
) -> Route:
    """Goes as far up as it can, and again without the nodes where that would end badly. It passes no `barred` node."""
    starts = {}
    for cut, axis in cuts.items():
        if dims := outline.symbolic_dims(cut.inputs[0]):
            starts[cut] = SelectedAxis(axis % len(dims), dims[axis])
    blocks = list(spelt_out_attention(graph))
    closed = {*barred, *cuts}
    closed.update(node for block in blocks if block.has_causal_table for node in block.nodes)
    if any(isinstance(start.length, int) and selection.is_last_entry(start.length) for start in starts.values()):
        # The last query's position and mask would become constants, from which `add-cache` could not get another's.
        closed.update(node for block in blocks for node in block.nodes)
        closed.update(node for node in graph if full_op_type(node) in ops.ATTENTIONS)
    while True:
        route = Route(selection, starts, {})
        for node in reversed(graph):  # so that all the readers of a node are decided before it
            wanted = None if node in closed else _wanted_of(node, route)
            if wanted and (through := passage(node, wanted, selection, outline)):
                route.passages[node] = through
        passed = route.passages.keys()
        half_passed = {node for block in blocks if not block.nodes <= passed for node in block.nodes & passed}
        dead_ends = _stranded(route) or half_passed
        if not dead_ends:
            return route
        closed |= dead_ends


def _wanted_of(node: ir.Node, route: Route) -> Wanted:
    """By index, the outputs whose readers all select along one axis."""
    wanted = {}
    for index, value in enumerate(node.outputs):
        uses = [(reader, position) for reader, position in value.uses() if not is_op(reader, "Shape")]
        axes = {route.asked_by(reader, position) for reader, position in uses}
        if value.is_graph_output() or len(axes) != 1:
            continue
        selected = axes.pop()
        if selected is not None and not _is_measured(value, selected.axis):
            wanted[index] = selected
    return wanted


def _is_measured(value: ir.Value, axis: int) -> bool:
    """Whether a Shape may read this dim of it."""
    for reader in value.consumers():
        if is_op(reader, "Shape"):
            start = attribute(reader, "start", 0)
            end = attribute(reader, "end")
            ends_before = end is not None and 0 <= end <= axis
            if start <= axis and not ends_before:
                return True
    return False


def _stranded(route: Route) -> set[ir.Node]:
    """The nodes that would need a selection from a merged axis, because the node above them cannot be passed."""
    stranded = set()
    for node, through in reversed(route.passages.items()):
        for index, selected in through.inputs.items():
            value = node.inputs[index]
            assert value is not None
            if not selected.is_alone and (not route.is_shortened(value) or value.producer() in stranded):
                stranded.add(node)
    return stranded


def hoist(route: Route, cuts: Cuts, build: Building) -> None:
    """Make the selection where the route ends, and no longer in the cuts that it starts from."""
    moved = [cut for cut in route.cuts if route.is_shortened(cut.inputs[0])]
    for node, through in reversed(route.passages.items()):  # so that a selection comes before all that share it
        build.node = node
        for index, selected in through.inputs.items():
            value = node.inputs[index]
            assert value is not None
            if not route.is_shortened(value):
                node.replace_input_with(index, route.selection.make(build, value, selected.axis))
        through.adapt(node, build)
        for value in through.outputs:
            value.shape = None
    for cut in moved:
        drop_selection(build, cut, cuts[cut], route.selection)
