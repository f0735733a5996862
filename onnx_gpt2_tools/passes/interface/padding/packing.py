"""Picks the nodes that are to work on packed tensors, which hold the kept tokens of all rows in one list.

    [batch, tokens, width]   ->  [1, kept, width]
    [batch * tokens, width]  ->  [kept, width]

The rank stays, so a node that has lanes along the batch and the tokens takes a packed tensor as it is. The products
with weights are packed, and with them the nodes around them that work token by token. That ends where heads are split.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .... import ops
from ....errors import RefusedError
from ....graph.values import full_op_type, is_op, is_random, subgraphs
from ..flow.lanes import Lane, lanes
from ..flow.operands import operands, stated_sizes
from ..flow.places import Sizes
from ..flow.traced_node import TracedNode
from .probes import Probes

_SPLITS_AND_JOINS = ("Reshape", "Flatten")


@dataclass(frozen=True)
class Layout:
    """How a tensor's first axes hold the batch and the tokens."""

    tokens_first: bool  # as in [tokens, batch, width]
    is_merged: bool  # both are on one axis

    @property
    def axis_count(self) -> int:
        return 1 if self.is_merged else 2

    def leading_dims(self, batch: int, length: int) -> Sizes:
        if self.is_merged:
            return (batch * length,)
        return (length, batch) if self.tokens_first else (batch, length)

    def arrange(self, by_token: np.ndarray, rank: int) -> np.ndarray:
        """An array of [batch, tokens], so that it broadcasts against a tensor of this layout and rank."""
        ordered = by_token.T if self.tokens_first else by_token
        return ordered.reshape(*self.leading_dims(*by_token.shape), *[1] * (rank - self.axis_count))

    def by_token(self, flags: np.ndarray, batch: int, length: int) -> np.ndarray:
        """The other way round: whether any of each token's flags is set."""
        of_tokens = flags.any(axis=tuple(range(self.axis_count, flags.ndim)))
        in_full = np.broadcast_to(of_tokens, self.leading_dims(batch, length))
        return in_full.reshape(length, batch).T if self.tokens_first else in_full.reshape(batch, length)


@dataclass(frozen=True)
class PackedNode:
    inputs: dict[int, Layout]  # by index, those that hold the tokens
    layout: Layout  # of its outputs


Packing = dict[ir.Node, PackedNode]  # in the graph's order


def choose_packing(probes: Probes) -> Packing:
    graph = probes.trace.tracer.model.graph
    possible = _Finder(probes).packable_nodes(graph)
    chosen: set[ir.Node] = set()
    for node, packed in possible.items():
        follows_chosen = any(operands(node)[index].producer() in chosen for index in packed.inputs)
        if follows_chosen or full_op_type(node) in ops.PRODUCTS:
            chosen.add(node)
    if not chosen:
        raise RefusedError(f"no layer with weights works on each token of {probes.mask.name!r} by itself.")
    for node in reversed(possible):  # what only those need, such as the rounding before an integer product
        readers = [reader for value in node.outputs for reader in value.consumers()]
        is_output = any(value.is_graph_output() for value in node.outputs)
        if not is_output and chosen.issuperset(readers):
            chosen.add(node)
    return {node: packed for node, packed in possible.items() if node in chosen}


class _Finder:
    """It goes by dims. If they mislead it, other entries than the padding's are skipped, which `reach.py` shows."""

    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self._trace = probes.trace
        self._layouts: dict[ir.Value, Layout | None] = {}

    def packable_nodes(self, graph: ir.Graph) -> Packing:
        found = {}
        for node in graph:
            for value in node.outputs:  # in order, since a merged axis has the order of the tensor that it is made from
                self._layout(value)
            if packed := self._packed(node):
                found[node] = packed
        return found

    def _layout(self, value: ir.Value) -> Layout | None:
        if value not in self._layouts:
            node = value.producer()
            before = [self._layouts.get(source) for source in operands(node).values()] if node else []
            was_tokens_first = any(layout and layout.tokens_first for layout in before)
            options = [Layout(False, False), Layout(True, False), Layout(was_tokens_first, is_merged=True)]
            self._layouts[value] = next((layout for layout in options if self._has_layout(value, layout)), None)
        return self._layouts[value]

    def _has_layout(self, value: ir.Value, layout: Layout) -> bool:
        """Its other dims must be the same on every feed."""
        widths = self._trace.dims(value)[layout.axis_count :]
        for trace in (self._trace, self._probes.other_trace):
            leading = layout.leading_dims(*self._probes.batch_and_length(trace))
            if trace.dims(value) != (*leading, *widths):
                return False
        return 0 not in widths

    def _packed(self, node: ir.Node) -> PackedNode | None:
        layout = self._layout(node.outputs[0])
        if layout is None or is_random(node) or subgraphs(node) or not self._reads_only_tokens_and_weights(node):
            return None
        if any(self._layout(value) != layout for value in node.outputs if value.name):
            return None
        traced = TracedNode(node, self._trace)
        if is_op(node, *_SPLITS_AND_JOINS):
            return self._packed_reshape(traced, layout)
        return self._packed_along_lanes(traced, layout)

    def _reads_only_tokens_and_weights(self, node: ir.Node) -> bool:
        """A node that applies the mask stays as it is, since what it gives at padded tokens may be relied on."""
        probes = self._probes
        sources = list(operands(node).values())
        if is_op(node, *_SPLITS_AND_JOINS):
            sources = sources[:1]
        applies_mask = any(value in probes.from_mask and value not in probes.fed for value in sources)
        return node.outputs[0] in probes.of_text and not applies_mask

    def _packed_reshape(self, traced: TracedNode, after: Layout) -> PackedNode | None:
        """Only one that merges or parts the batch and the tokens, as around a Gemm."""
        before = self._layout(traced.input())
        if before is None or before.tokens_first != after.tokens_first:
            return None
        keeps_widths = traced.dims()[before.axis_count :] == traced.result_dims[after.axis_count :]
        return PackedNode({0: before}, after) if keeps_widths else None

    def _packed_along_lanes(self, traced: TracedNode, layout: Layout) -> PackedNode | None:
        leading = self._leading_lanes(traced, layout)
        if leading is None:
            return None
        inputs = {}
        for index, value in operands(traced.node).items():
            axes = [lane.inputs.get(index, -1) for lane in leading]
            if axes == list(range(layout.axis_count)) and self._has_layout(value, layout):
                inputs[index] = layout
            elif not self._serves_all_tokens(value, axes):
                return None
        return PackedNode(inputs, layout) if inputs else None

    def _leading_lanes(self, traced: TracedNode, layout: Layout) -> list[Lane] | None:
        """One for each of the layout's axes. None if one is lacking, or if the node states their sizes."""
        axes = range(layout.axis_count)
        has_bounds_there = is_op(traced.node, "Slice") and not set(axes).isdisjoint(traced.sliced_axes())
        if has_bounds_there or stated_sizes(traced.node) is not None or is_op(traced.node, "Tile"):
            return None
        by_axis = {lane.result_axis: lane for lane in reversed(lanes(traced) or [])}
        return [by_axis[axis] for axis in axes] if by_axis.keys() >= set(axes) else None

    def _serves_all_tokens(self, value: ir.Value, axes_on_lanes: list[int]) -> bool:
        """As a weight does."""
        traces = (self._trace, self._probes.other_trace)
        dims = {trace.dims(value)[axis] for trace in traces for axis in axes_on_lanes if axis >= 0}
        return dims <= {1} and value not in self._probes.fed
