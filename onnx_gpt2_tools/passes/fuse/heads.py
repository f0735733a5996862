"""Follows a tensor that is split into heads through the ops that only rearrange it.

A layout names what each axis holds: b for the batch, h for the heads, t for the tokens and d for a head's size.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ...graph.dims import Dim, Dims, all_fixed
from ...graph.editor import Builder
from ...graph.shapes import Shapes
from ...graph.values import RESHAPES, attribute, constant, is_op, only_reader, producer, scalar

Layout = tuple[str, ...]
Move = Callable[[Builder, ir.Value], ir.Value]
HEADS_FIRST, TOKENS_FIRST = ("b", "h", "t", "d"), ("b", "t", "h", "d")
JOINED, PACKED = ("b", "t", "hd"), ("bh", "t", "d")


@dataclass(frozen=True)
class Heads:
    """One view of the tensor, which is `scale * value`."""

    shapes: Shapes
    value: ir.Value
    layout: Layout
    sizes: dict[str, Dim]
    scale: float = 1.0
    distance: int = 0  # in nodes, from where the walk began

    @classmethod
    def of(cls, shapes: Shapes, value: ir.Value | None, layout: Layout, packed_heads: int = 1) -> Heads:
        assert value is not None
        sizes = dict(zip(layout, shapes.dims(value) or (), strict=True))
        if "bh" in sizes:
            sizes |= {"b": shapes.symbols.quotient([sizes.pop("bh")], [packed_heads]), "h": packed_heads}
        return cls(shapes, value, layout, sizes)

    def is_laid_out(self, layout: Layout) -> bool:
        return self._plain(self.layout) == self._plain(layout)

    # Walking

    def behind(self, scales: bool = False) -> Iterator[Heads]:
        """This view and those that it is made from. With `scales`, also through multiplication by a number."""
        view: Heads | None = self
        while view:
            yield view
            node = producer(view.value, "Transpose", *RESHAPES, *(("Mul", "Div") if scales else ()))
            view = view._back(node) if node else None

    def ahead(self) -> Iterator[Heads]:
        """This view and those that are made from it, for as long as nothing else reads them."""
        view: Heads | None = self
        while view:
            yield view
            node = _next_step(view.value)
            if node is None or node.graph is not view.value.graph or node.inputs[0] is not view.value:
                return
            if is_op(node, "Transpose"):
                view = view._at(node.outputs[0], [view.layout[axis] for axis in self.shapes.permutation(node) or []])
            else:
                view = view.reshaped_as(node.outputs[0]) if is_op(node, *RESHAPES) else None

    def _at(self, value: ir.Value | None, layout: Iterable[str]) -> Heads | None:
        layout = tuple(layout)
        if value is None or self.shapes.rank(value) != len(layout):
            return None
        return replace(self, value=value, layout=layout, distance=self.distance + 1)

    def _back(self, node: ir.Node) -> Heads | None:
        source, number = node.inputs[0], scalar(node.inputs[-1])
        if is_op(node, "Transpose"):
            return self._at(source, [self.layout[axis] for axis in np.argsort(self.shapes.permutation(node) or [])])
        if is_op(node, *RESHAPES):
            return self.reshaped_as(source)
        if is_op(node, "Mul") and number is None:
            source, number = node.inputs[1], scalar(node.inputs[0])
        if not number or (view := self._at(source, self.layout)) is None:
            return None
        return replace(view, scale=self.scale * (number if is_op(node, "Mul") else 1 / number))

    def reshaped_as(self, value: ir.Value | None) -> Heads | None:
        """The view of a value that holds the same entries in the same order, unless it cuts across an axis."""
        letters, layout, expected = "".join(self._plain(self.layout)), [], []
        dims = self.shapes.dims(value) or ()
        for dim in dims:
            products = [math.prod(self.sizes[letter] for letter in letters[:end]) for end in range(len(letters) + 1)]
            count = products.index(dim) if dim in products else min(1, len(letters))
            layout.append(letters[:count])
            expected.append(products[count])
            letters = letters[count:]
        return self._at(value, layout) if not letters and self.shapes.symbols.agree(expected, dims) else None

    def unrepeated(self, batch: Dim) -> Heads | None:
        """The view before each head was repeated for a group of queries, whose rows are `batch`."""
        heads, node = self.sizes["h"], producer(self.value, "Gather", "Expand", "Tile", *RESHAPES)
        if node is None or not isinstance(heads, int):
            return None
        if is_op(node, "Gather"):
            return self._ungathered(node, heads)
        if is_op(node, "Expand", "Tile"):
            return self._unexpanded("h", batch)
        layout = tuple(letters.replace("h", "hg") for letters in self.layout)
        for group in (group for group in range(2, heads + 1) if heads % group == 0):
            grouped = replace(self, layout=layout, sizes=self.sizes | {"h": heads // group, "g": group})
            if (view := grouped.reshaped_as(node.inputs[0])) and (view := view._unexpanded("g", batch)):
                return view
        return None

    def _ungathered(self, gather: ir.Node, heads: int) -> Heads | None:
        view, picks = self._at(gather.inputs[0], self.layout), constant(gather.inputs[1])
        if view is None or picks is None or self.layout[axis := attribute(gather, "axis", 0)] != "h":
            return None
        count = view._dims[axis]
        repeats = isinstance(count, int) and count and np.array_equal(picks, np.arange(count).repeat(heads // count))
        return replace(view, sizes=self.sizes | {"h": count}) if repeats else None

    def _unexpanded(self, repeated: str, batch: Dim) -> Heads | None:
        node, symbols = producer(self.value, "Expand", "Tile"), self.shapes.symbols
        view = self._at(node.inputs[0], self.layout) if node else None
        if view is None or repeated not in self.layout:
            return None
        before, after = (dict(zip(self.layout, heads._dims)) for heads in (view, self))
        if before.pop(repeated) != 1:
            return None
        view = replace(
            view, sizes=self.sizes | {key: dim for key, dim in before.items() if len(key) == 1} | {repeated: 1}
        )
        if is_op(node, "Expand"):
            before["b"] = symbols.broadcast(before.get("b", 1), batch)  # Attention is given as many rows anyway
            if any(earlier.cached() for earlier in view.behind()):  # the caches of all layers are of one length
                before.pop("t", None)
        return view if all(symbols.covers([dim], [after.get(key, 1)]) for key, dim in before.items()) else None

    def cached(self) -> tuple[Heads, Heads] | None:
        """The past and the new part, if this is a cache with tokens appended."""
        concat = producer(self.value, "Concat")
        if concat is None or len(concat.inputs) != 2 or self.layout[axis := attribute(concat, "axis")] != "t":
            return None
        past, new = (self._at(part, self.layout) for part in concat.inputs)
        if past is None or new is None:
            return None
        return past._with_tokens(past._dims[axis]), new._with_tokens(new._dims[axis])

    def _with_tokens(self, tokens: Dim) -> Heads:
        return replace(self, sizes=self.sizes | {"t": tokens})

    @property
    def _dims(self) -> Dims:
        return self.shapes.dims(self.value) or ()

    # Building

    def cost(self, layout: Layout) -> float:
        """The nodes that it takes to get between this view and `layout`, less those that the view leaves out."""
        moves = self._moves(self.layout, layout)
        return math.inf if moves is None else len(moves) - self.distance

    def build(self, op: Builder, layout: Layout) -> ir.Value:
        return self._move(op, self.value, self.layout, layout)

    def restore(self, op: Builder, value: ir.Value, layout: Layout) -> ir.Value:
        """`value`, which is in `layout`, laid out as this view is."""
        return self._move(op, value, layout, self.layout)

    def _move(self, op: Builder, value: ir.Value, source: Layout, target: Layout) -> ir.Value:
        moves = self._moves(source, target)
        assert moves is not None
        for move in moves:
            value = move(op, value)
        return value

    def _moves(self, source: Layout, target: Layout) -> list[Move] | None:
        if (perm := self._permutation(source, target)) is not None:
            return [] if perm == sorted(perm) else [lambda op, value: op.Transpose(value, perm=perm)]
        for start, end, move in self._reshapes():
            leads_on = len(end) == 4 or self._permutation(end, target) is not None
            if leads_on and self._permutation(source, start) is not None:
                rest = self._moves(end, target) if len(end) == 3 or len(source) == 3 else None
                if rest is not None:
                    return [*(self._moves(source, start) or ()), move, *rest]
        return None

    def _reshapes(self) -> Iterator[tuple[Layout, Layout, Move]]:
        heads, size = self.sizes["h"], self.sizes["d"]
        if all_fixed((heads, size)):
            yield JOINED, TOKENS_FIRST, lambda op, value: op.Reshape(value, [0, 0, heads, size])
            yield TOKENS_FIRST, JOINED, lambda op, value: op.Reshape(value, [0, 0, heads * size])
        if isinstance(heads, int):
            yield PACKED, HEADS_FIRST, lambda op, value: with_leading_dims(op, value, [-1, heads])
        yield HEADS_FIRST, PACKED, lambda op, value: with_leading_dims(op, value, [-1])

    def _permutation(self, source: Layout, target: Layout) -> list[int] | None:
        have, wanted = self._plain(source), self._plain(target)
        if sorted(have) != sorted(wanted):
            return None
        places = iter(axis for axis, letters in enumerate(have) if not letters)
        return [have.index(letters) if letters else next(places) for letters in wanted]

    def _plain(self, layout: Layout) -> Layout:
        """Without the letters of size 1, which may stand anywhere."""
        return tuple("".join(letter for letter in letters if self.sizes[letter] != 1) for letters in layout)


def _next_step(value: ir.Value) -> ir.Node | None:
    """The only reader of `value`, apart from a Shape that only goes into that reader's target."""
    ends = set()
    for node in value.consumers():
        if is_op(node, "Shape"):
            while is_op(node, "Shape", "Slice", "Concat") and (reader := only_reader(node.outputs[0])):
                node = reader
        ends.add(node)
    return ends.pop() if len(ends) == 1 and not value.is_graph_output() else None


def with_leading_dims(op: Builder, matrices: ir.Value, leading: list[int]) -> ir.Value:
    return op.Reshape(matrices, op.Concat(leading, op.Shape(matrices, start=-2), axis=0))


def cheapest(views: Iterable[Heads], layout: Layout) -> Heads:
    return min(views, key=lambda view: (view.cost(layout), -view.distance))
