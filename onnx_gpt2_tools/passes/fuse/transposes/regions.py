"""Finds the nodes that could move together, and chooses those that should.

A region is a set of movable nodes that are joined by their tensors. Each tensor has an old layout, as it is now, and a
new one. It costs a Transpose if it is wanted in both: by whatever makes it and reads it. A moved node wants the new
layout, and so does a Transpose that is there only to give or take it. Every other node wants the old one. To choose
the nodes that leave the fewest Transposes is thus to find a minimum cut.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable
from functools import cached_property

import onnx_ir as ir

from .... import ops
from ....graph.dims import Dim, never_negative
from ....graph.values import is_op
from ....rewriting.workspace import Workspace
from .minimum_cut import smallest_side
from .nodes import MovedNode, Order, as_moved, inverse, is_identity

_OLD = "the old layout"
_NEW = "the new layout"


class LayoutRegion:
    def __init__(self, space: Workspace, start: ir.Value, order: Order, staying: Collection[ir.Node]) -> None:
        """The region in which `start` is transposed by `order`. It holds none of the nodes that are `staying`."""
        self._shapes = space.shapes
        self._nodes: dict[ir.Node, MovedNode] = {}
        self.orders = {start: order}
        pending = [start]
        while pending:
            value = pending.pop()
            for node in (value.producer(), *value.consumers()):
                if node is not None and node.graph is start.graph and node not in staying:
                    pending += self._take_in(node, value)

    def _take_in(self, node: ir.Node, shared: ir.Value) -> list[ir.Value]:
        """Add the node, if it can move with the `shared` tensor. Returns the tensors that it brings along."""
        order = self.orders[shared]
        if node in self._nodes or is_identity(order):
            return []
        moved = as_moved(node, order, self._shapes)
        if moved is None:
            return []
        orders = moved.orders
        if shared not in orders or any(self.orders.get(value, own) != own for value, own in orders.items()):
            return []
        brought = [value for value in orders if value not in self.orders]
        self._nodes[node] = moved
        self.orders.update(orders)
        return brought

    def worth_moving(self) -> list[MovedNode]:
        """The fewest nodes that leave the fewest Transposes, if that saves one and transposes no more bytes."""
        if not self._nodes:
            return []
        parties = {value: self._parties(value) for value, order in self.orders.items() if not is_identity(order)}
        transposed_now = _wanted_in_both(parties, {_NEW})
        held_back: set[Hashable] = {_OLD}
        while True:
            moving = smallest_side(parties.values(), _NEW, held_back)
            transposed = _wanted_in_both(parties, moving)
            if len(transposed) >= len(transposed_now):
                return []
            added = transposed - transposed_now
            if not added or never_negative(self._bytes(transposed_now - transposed) - self._bytes(added)):
                return [moved for node, moved in self._nodes.items() if node in moving]
            # Try again without the nodes that need those Transposes.
            held_back.update(party for value in added for party in parties[value] if party in moving)

    def _parties(self, value: ir.Value) -> set[Hashable]:
        """Who has a say in the tensor's layout: nodes of the region, and `_OLD` or `_NEW` for the others."""
        parties = {self._maker(value)}
        parties.update(self._reader(value, node, position) for node, position in value.uses())
        if value.is_graph_output():
            parties.add(_OLD)
        return parties - {None}

    def _maker(self, value: ir.Value) -> Hashable:
        """None for another Transpose, which can give either layout."""
        node = value.producer()
        if node in self._nodes:
            return node
        if node is None or not is_op(node, "Transpose") or not (perm := self._shapes.permutation(node)):
            return _OLD
        return _NEW if inverse(perm) == self.orders[value] else None

    def _reader(self, value: ir.Value, node: ir.Node, position: int) -> Hashable:
        """None for a Shape or another Transpose, which can take either layout."""
        if node in self._nodes:
            return node if position in self._nodes[node].operands else _OLD
        if not takes_any_layout(node, value) or node.outputs[0] in self.orders:
            return _OLD  # a Transpose between two tensors of the region must not be counted as saved at both
        if is_op(node, "Transpose") and tuple(self._shapes.permutation(node) or ()) == self.orders[value]:
            return _NEW
        return None

    def _bytes(self, values: set[ir.Value]) -> Dim:
        total: Dim = 0
        for value in values:
            known = self._shapes[value]
            assert known.dims is not None and known.dtype is not None  # or no node would have brought it in
            dims = [self._likely_equal.get(dim, dim) for dim in known.dims]
            total += math.prod(dims) * int(known.dtype.itemsize)
        return total

    @cached_property
    def _likely_equal(self) -> dict[Dim, Dim]:
        """Dynamic dims that meet in an op such as a residual Add are weighed as equal, though one could be 1."""
        classes: dict[Dim, list[Dim]] = {}
        for node, moved in self._nodes.items():
            if node.op_type not in ops.BROADCASTING:
                continue
            for column in zip(*(self._shapes.dims(value) or () for value in moved.orders)):
                dynamic = [dim for dim in column if not isinstance(dim, int)]
                joined = list(dict.fromkeys(member for dim in dynamic for member in classes.get(dim, [dim])))
                classes.update(dict.fromkeys(joined, joined))
        return {dim: members[0] for dim, members in classes.items()}


def takes_any_layout(reader: ir.Node, value: ir.Value) -> bool:
    return is_op(reader, "Shape", "Transpose") and reader.graph is value.graph


def _wanted_in_both(parties: dict[ir.Value, set[Hashable]], moving: set[Hashable]) -> set[ir.Value]:
    return {value for value, own in parties.items() if own & moving and own - moving}
