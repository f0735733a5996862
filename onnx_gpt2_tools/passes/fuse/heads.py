"""Follows a tensor that is split into heads through the ops that only rearrange it.

Each value on the way is a view of the one tensor, in a layout of its own: letters that say which axis holds the batch
(b), the heads (h), the tokens (t) and a head's size (d). A fused op can read or replace any view, so a fusion takes the
cheapest: the one that leaves the fewest Transposes and Reshapes around the op.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ... import ops
from ...graph.dims import Dim, Dims
from ...graph.editor import Builder
from ...graph.shapes import Shapes
from ...graph.values import attribute, is_op, only_reader, producer, scalar
from .layouts import Layout, moves_between, without_unit_letters


class CacheParts(NamedTuple):
    past: Heads
    new: Heads


@dataclass(frozen=True)
class Heads:
    """One view of the tensor, which is `scale * value`."""

    shapes: Shapes
    value: ir.Value
    layout: Layout
    sizes: dict[str, Dim]  # by letter
    scale: float = 1.0
    distance: int = 0  # in nodes, from where the walk began

    @classmethod
    def of(cls, shapes: Shapes, value: ir.Value | None, layout: Layout, packed_heads: int = 1) -> Heads:
        """`packed_heads` says how many heads there are, if they share an axis with the batch."""
        assert value is not None
        sizes = dict(zip(layout, shapes.dims(value) or (), strict=True))
        if "bh" in sizes:
            sizes["b"] = shapes.symbols.quotient([sizes.pop("bh")], [packed_heads])
            sizes["h"] = packed_heads
        return cls(shapes, value, layout, sizes)

    @property
    def dims(self) -> Dims:
        return self.shapes.dims(self.value) or ()

    def is_laid_out(self, layout: Layout) -> bool:
        return without_unit_letters(self.layout, self.sizes) == without_unit_letters(layout, self.sizes)

    def resized(self, **sizes: Dim) -> Heads:
        return replace(self, sizes=self.sizes | sizes)

    # Walking

    def behind(self, through_scales: bool = False) -> Iterator[Heads]:
        """This view and those that it is made from, nearest first. A scale is a Mul or Div by one number."""
        view: Heads | None = self
        while view:
            yield view
            view = view._previous(through_scales)

    def ahead(self) -> Iterator[Heads]:
        """This view and those that are made from it, for as long as nothing else reads them."""
        view: Heads | None = self
        while view:
            yield view
            view = view._next()

    def _previous(self, through_scales: bool) -> Heads | None:
        node = self.value.producer()
        if node is None:
            return None
        if is_op(node, "Transpose"):
            inverse = np.argsort(self.shapes.permutation(node) or [])
            return self.at(node.inputs[0], [self.layout[axis] for axis in inverse])
        if is_op(node, *ops.RESHAPES):
            return self.reshaped_as(node.inputs[0])
        if through_scales and is_op(node, "Mul", "Div"):
            return self._unscaled(node)
        return None

    def _unscaled(self, node: ir.Node) -> Heads | None:
        source = node.inputs[0]
        number = scalar(node.inputs[-1])
        if number is None and is_op(node, "Mul"):
            source = node.inputs[1]
            number = scalar(node.inputs[0])
        view = self.at(source, self.layout)
        if not number or view is None:
            return None
        factor = number if is_op(node, "Mul") else 1 / number
        return replace(view, scale=self.scale * factor)

    def _next(self) -> Heads | None:
        node = _only_reader_of_entries(self.value)
        if node is None or node.graph is not self.value.graph or node.inputs[0] is not self.value:
            return None
        if is_op(node, "Transpose"):
            perm = self.shapes.permutation(node) or []
            return self.at(node.outputs[0], [self.layout[axis] for axis in perm])
        if is_op(node, *ops.RESHAPES):
            return self.reshaped_as(node.outputs[0])
        return None

    def at(self, value: ir.Value | None, layout: Iterable[str]) -> Heads | None:
        """The view one node further on, if `value` has the rank of `layout`."""
        layout = tuple(layout)
        if value is None or self.shapes.rank(value) != len(layout):
            return None
        return replace(self, value=value, layout=layout, distance=self.distance + 1)

    def reshaped_as(self, value: ir.Value | None) -> Heads | None:
        """The view of a value that holds the same entries in the same order, unless it cuts across a letter."""
        dims = self.shapes.dims(value) or ()
        unplaced = "".join(without_unit_letters(self.layout, self.sizes))
        layout = []
        for dim in dims:
            count = self._letters_in(dim, unplaced)
            layout.append(unplaced[:count])
            unplaced = unplaced[count:]
        if unplaced or not self.shapes.symbols.agree([self._size_of(letters) for letters in layout], dims):
            return None
        return self.at(value, layout)

    def _letters_in(self, dim: Dim, letters: str) -> int:
        """How many of the first letters make up `dim`. If none are known to, one may have its size by another name."""
        for count in range(len(letters) + 1):
            if self._size_of(letters[:count]) == dim:
                return count
        return 1

    def _size_of(self, letters: str) -> Dim:
        return math.prod(self.sizes[letter] for letter in letters)

    def cache_parts(self) -> CacheParts | None:
        """The two parts, if this is a cache with tokens appended."""
        concat = producer(self.value, "Concat")
        if concat is None or len(concat.inputs) != 2:
            return None
        axis = attribute(concat, "axis")
        if self.layout[axis] != "t":
            return None
        past = self.at(concat.inputs[0], self.layout)
        new = self.at(concat.inputs[1], self.layout)
        if past is None or new is None:
            return None
        return CacheParts(past.resized(t=past.dims[axis]), new.resized(t=new.dims[axis]))

    # Building

    def cost(self, layout: Layout) -> float:
        """The nodes that it takes to get between this view and `layout`, less those that the view leaves out."""
        moves = moves_between(self.layout, layout, self.sizes)
        return math.inf if moves is None else len(moves) - self.distance

    def build(self, op: Builder, layout: Layout) -> ir.Value:
        """This view's value, in `layout`."""
        return self._convert(op, self.value, self.layout, layout)

    def restore(self, op: Builder, value: ir.Value, layout: Layout) -> ir.Value:
        """`value`, which is in `layout`, laid out as this view is."""
        return self._convert(op, value, layout, self.layout)

    def _convert(self, op: Builder, value: ir.Value, source: Layout, target: Layout) -> ir.Value:
        moves = moves_between(source, target, self.sizes)
        assert moves is not None
        for move in moves:
            value = move(op, value)
        return value


def cheapest(views: Iterable[Heads], layout: Layout) -> Heads:
    """Of views that cost the same, the farthest."""
    return min(views, key=lambda view: (view.cost(layout), -view.distance))


def _only_reader_of_entries(value: ir.Value) -> ir.Node | None:
    """The only reader of `value`, apart from a Shape that only goes into that reader's target."""
    readers = {_end_of_shape_arithmetic(node) if is_op(node, "Shape") else node for node in value.consumers()}
    return readers.pop() if len(readers) == 1 and not value.is_graph_output() else None


def _end_of_shape_arithmetic(node: ir.Node) -> ir.Node:
    while is_op(node, "Shape", "Slice", "Concat"):
        reader = only_reader(node.outputs[0])
        if reader is None:
            break
        node = reader
    return node
