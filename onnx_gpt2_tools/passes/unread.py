"""Leaves out work whose result a Gather or a Slice would drop.

Such a node is a cut, and what it keeps of one axis is its selection. `interface/flow/hoisting.py` moves a selection up
the graph. This file decides which are worth moving: those that keep little, and get in front of a layer, which is an op
that multiplies by weights or attends. It runs nothing, and works out dims only if the wiring shows that one may.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from .. import ops
from ..graph.dims import Dim
from ..graph.shapes import Shapes
from ..graph.values import full_op_type, is_dequantised, is_op, opset
from ..rewriting.base import Log, Pass
from .interface.flow.building import Building
from .interface.flow.hoisting import Cuts, Route, find_route, hoist
from .interface.flow.outline import OutlineTrace
from .interface.flow.selections import Picks, Selection, selections_of

# A moved selection copies what it keeps, at several places. So it must drop much: half of a fixed length, and of a
# free one all but a few entries. A longer span is taken for a limit, such as x[:, :512], which most feeds stay within.
_LARGEST_SHARE = 0.5
_MOST_OF_A_FREE_LENGTH = 16


@dataclass(frozen=True)
class SkipUnread(Pass):
    """Move a Gather or a Slice up the graph, so that layers compute only the tokens that are read.

    It goes on for as long as its axis is not mixed, and through attention on the side of the queries, with their rows
    of the mask and of the rotary tables. A classifier's last layer then computes keys and values for every token, and
    the rest for the token that is read. It runs nothing, and the result holds at every size.

    A cut moves if its indices or bounds are constants, it gets in front of a product, a convolution or attention, and
    it keeps little: up to half of a fixed length, or up to 16 entries of a free one, which a Slice must take from
    either end. It stops behind:

    - a result that something else reads whole, such as an output or one product for queries, keys and values, so that
      nothing is computed twice;
    - a tensor of unknown rank, a subgraph, a local function, a quantisation pair, or a layer whose weights it would
      cut;
    - a Reshape that may not keep the axis on every feed, as the last one of a GPT-2 export that takes position_ids;
    - fused attention that is causal, unless it keeps the last token alone, and GroupQueryAttention;
    - attention that is masked by a slice of a stored table, which `fuse` could then no longer read;
    - any attention, if it keeps the last of a fixed number of tokens, since `add-cache` needs every position.

        Gather(MatMul(x, w), 0, axis=1)  ->  MatMul(Gather(x, [0], axis=1), w)
    """

    def apply(self, model: ir.Model, log: Log) -> None:
        self.move_cuts(model, log)

    def move_cuts(self, model: ir.Model, log: Log) -> bool:
        """Whether any was moved."""
        has_moved = False
        while count := _move_one_selection(model):  # which may clear the way for another
            log.changed("node applied only to what is read", count)
            has_moved = True
        return has_moved


def _move_one_selection(model: ir.Model) -> int:
    """How many nodes it passed."""
    if opset(model) < ops.NUMPY_BROADCASTING_OPSET:
        return 0
    groups = [(selection, cuts) for selection, cuts in _cuts_by_selection(model.graph) if _may_reach_a_layer(cuts)]
    if not groups:
        return 0
    shapes = Shapes(model)
    shapes.analyse_all()
    outline = OutlineTrace(shapes)
    barred = _between_quantisation_pairs(model.graph)
    for selection, cuts in groups:
        thrifty = {cut: axis for cut, axis in cuts.items() if _keeps_little(selection, _length(cut, axis, outline))}
        if not _may_reach_a_layer(thrifty):
            continue
        route = find_route(model.graph, thrifty, selection, outline, barred)
        _drop_idle_parts(route)
        if route.passages:
            build = Building(model)
            hoist(route, thrifty, build)
            build.finish()
            return len(route.passages)
    return 0


def _cuts_by_selection(graph: ir.Graph) -> Iterable[tuple[Selection, Cuts]]:
    """Cuts that select alike move together, since a node can be passed only if all its readers select."""
    groups: dict[Selection, Cuts] = defaultdict(dict)
    for node in graph:
        for axis, selection in selections_of(node).items():
            groups[_picks_of_all_readers(node, axis) or selection][node] = axis
    return groups.items()


def _picks_of_all_readers(cut: ir.Node, axis: int) -> Picks | None:
    """If only Gathers along this axis read a cut's input, as for a class token and a distillation token."""
    source = cut.inputs[0]
    if source is None or source.producer() is None or not is_op(cut, "Gather"):
        return None
    indices: dict[int, None] = {}  # each once, in order
    for reader in source.consumers():
        picks = selections_of(reader).get(axis)
        if not isinstance(picks, Picks):
            return None
        indices |= dict.fromkeys(picks.indices)
    return Picks(tuple(indices))


def _is_layer(node: ir.Node) -> bool:
    return full_op_type(node) in ops.LAYERS


def _may_reach_a_layer(cuts: Cuts) -> bool:
    """By the wiring alone: whether there is a layer whose result is read only through these cuts."""
    reached = set(cuts)
    pending = [cut.inputs[0] for cut in cuts]
    while pending:
        value = pending.pop()
        maker = None if value is None else value.producer()
        if value is None or maker is None or maker in reached or value.is_graph_output() or is_op(maker, *ops.MEASURES):
            continue
        if all(reader in reached or is_op(reader, "Shape") for reader in value.consumers()):
            if _is_layer(maker):
                return True
            reached.add(maker)
            pending += maker.inputs
    return False


def _length(cut: ir.Node, axis: int, outline: OutlineTrace) -> Dim | None:
    dims = outline.symbolic_dims(cut.inputs[0])
    return dims[axis] if -len(dims) <= axis < len(dims) else None


def _keeps_little(selection: Selection, length: Dim | None) -> bool:
    """And something, unless the axis is empty: some kernels, as that of Attention, fail on an empty tensor."""
    if length is None:
        return False
    if isinstance(length, int):
        return 0 < (selection.count(length) or 0) <= length * _LARGEST_SHARE
    return selection.most is not None and selection.most <= _MOST_OF_A_FREE_LENGTH


def _between_quantisation_pairs(graph: ir.Graph) -> set[ir.Node]:
    """A runtime makes one integer kernel of such a node and its pairs, unless a cut stands among them."""
    pairs = {node for node in graph if is_op(node, "QuantizeLinear", "DequantizeLinear")}
    return pairs | {node for node in graph if node.inputs and is_dequantised(node.inputs[0])}


def _drop_idle_parts(route: Route) -> None:
    """Keep only the stretches of the route that hold a layer. On the others, moving would save next to nothing."""
    useful = {node for node in route.passages if _is_layer(node)}
    pending = list(useful)
    while pending:
        node = pending.pop()
        makers = [value.producer() for value in node.inputs if value is not None and route.is_shortened(value)]
        readers = [reader for value in route.passages[node].outputs for reader in value.consumers()]
        for neighbour in (*makers, *readers):
            if neighbour in route.passages and neighbour not in useful:
                useful.add(neighbour)
                pending.append(neighbour)
    route.passages = {node: through for node, through in route.passages.items() if node in useful}
