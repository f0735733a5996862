"""Builds the nodes that move the batch to another place in a tensor, or give a batch to a constant."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ....errors import RefusedError
from ....graph.values import constant, describe
from ..flow.building import Building, Size
from ..flow.indexing import by_row
from ..flow.places import Place
from .rows import Rows


class Mover:
    """Old dims are those that a tensor had at the traced batch size."""

    def __init__(self, rows: Rows, build: Building, fixed: Mapping[ir.Value, Sequence[int | None]]) -> None:
        self._rows, self._build, self.fixed = rows, build, fixed
        name, axis = next(iter(rows.axes.items()))
        self._batch = build.dim(rows.trace.tracer.values[name], axis)

    def rescaled(self, old: Size) -> Size:
        return self._build.times(self._batch, self._build.over(old, self._rows.size))

    def old_dims(self, value: ir.Value) -> list[Size]:
        build, place = self._build, self._rows.places.get(value)

        def measured(axis: int) -> Size:
            if place is None or place.axis != axis:
                return build.dim(value, axis + (place is not None and place.axis < 0))
            per_row = 1 if place.is_alone else build.over(build.dim(value, axis), self._batch)
            return build.times(per_row, self._rows.size)

        return [measured(axis) if dim is None else dim for axis, dim in enumerate(self.fixed[value])]

    def new_dims(self, old: list[Size], place: Place) -> list[Size]:
        if place.axis < 0:
            return [self._batch, *[1] * (-1 - place.axis), *old]
        dim = (
            self._batch
            if place.is_alone
            else old[place.axis]
            if old[place.axis] == -1
            else self.rescaled(old[place.axis])
        )
        return [*old[: place.axis], dim, *old[place.axis + 1 :]]

    def _factors(self, place: Place, dim: Size) -> list[Size]:
        """`outer` and `inner`, given the old dim that they make up with the batch."""
        rest = self._build.over(dim, self._rows.size)
        if place.is_alone:
            return [1, 1]
        if 1 in (place.outer, place.inner):
            return [1, rest] if place.outer == 1 else [rest, 1]
        if not isinstance(dim, int):
            where = describe(self._build.node)
            raise RefusedError(
                f"at {where} the batch lies between two dims, and it is not known which of them is free."
            )
        return [place.outer, place.inner]

    def _split(self, old: list[Size], place: Place, rows: Size) -> list[Size]:
        """Dims in which the rows have an axis of their own, after the one that `place` is on."""
        outer, inner = self._factors(place, old[place.axis])
        return [*old[: place.axis], outer, rows, inner, *old[place.axis + 1 :]]

    def moved(self, value: ir.Value, wanted: Place, extent: Size) -> ir.Value:
        """A tensor of the rows, with its batch of 1 at another place."""
        place, traced = self._rows.places[value], self._rows.trace.dims(value)
        if place == wanted:
            return value
        build, old = self._build, self.old_dims(value)
        place, wanted, old, traced = _padded(place, wanted, old, traced)
        is_broadcast = traced[wanted.axis] != wanted.outer * wanted.inner
        first = Place(wanted.axis) if is_broadcast else wanted
        if place.count_before(traced) != first.count_before(traced):
            value = self._rows_first(value, place, old)
            source = [self._batch, *self._split(old, first, 1)]
            del source[first.axis + 2]
            perm = [*range(1, first.axis + 2), 0, *range(first.axis + 2, len(source))]
            value = self._transposed(value, source, perm)
        if is_broadcast:
            return self._spread(value, old, wanted, extent, has_rows=True)
        return build.reshape(value, self.new_dims(old, wanted))

    def _rows_first(self, value: ir.Value, place: Place, old: list[Size]) -> ir.Value:
        source = self._split(old, place, self._batch)
        return self._transposed(
            value, source, [place.axis + 1, *(axis for axis in range(len(source)) if axis != place.axis + 1)]
        )

    def _transposed(self, value: ir.Value, dims: list[Size], perm: list[int]) -> ir.Value:
        """In memory order only: dims of 1 are left out, since kernels are slow on many axes."""
        kept = [axis for axis, dim in enumerate(dims) if dim != 1]
        order = [kept.index(axis) for axis in perm if axis in kept]
        if order == sorted(order):
            return value
        return self._build.transpose(self._build.reshape(value, [dims[axis] for axis in kept]), order)

    def _spread(self, value: ir.Value, old: list[Size], place: Place, extent: Size, has_rows: bool) -> ir.Value:
        """A tensor that has one entry for a row on the axis, or one in all, repeated to fill `extent`."""
        build = self._build
        full = [*old[: place.axis], extent, *old[place.axis + 1 :]]
        value = build.reshape(value, self._split(old, Place(place.axis), self._batch if has_rows else 1))
        value = build.op.Expand(value, build.vector(self._split(full, place, self._batch)))
        return build.reshape(value, self.new_dims(full, place))

    def widened(self, value: ir.Value, place: Place, extent: Size, broadcasts: bool) -> ir.Value:
        """A tensor that is the same for all rows, fit to meet any number of them."""
        traced = self._rows.trace.dims(value)
        is_single = place.axis < 0 or traced[place.axis] == 1
        if is_single and broadcasts:
            return value
        build = self._build
        _, place, old, traced = _padded(place, place, self.old_dims(value), traced)
        if is_single and not place.is_alone:
            return self._spread(value, old, place, extent, has_rows=False)
        one_row = [*old[: place.axis], 1, *old[place.axis + 1 :]] if place.is_alone else self._split(old, place, 1)
        value = self._first_row(value, place, old, one_row)
        if broadcasts and place.is_alone:
            return value
        axis = place.axis + (not place.is_alone)
        value = build.op.Tile(
            value, build.vector([self._batch if other == axis else 1 for other in range(len(one_row))])
        )
        return value if place.is_alone else build.reshape(value, self.new_dims(old, place))

    def _first_row(self, value: ir.Value, place: Place, old: list[Size], dims: list[Size]) -> ir.Value:
        build, size = self._build, self._rows.size
        if size > 1 and (array := constant(value)) is not None and array.dtype.kind != "O":
            return build.editor.constant(np.ascontiguousarray(by_row(array, place, size)[0]).reshape(dims), build.node)
        if size > 1 and place.is_alone:
            return build.op.Gather(value, [0], axis=place.axis)
        if size > 1:
            return build.op.Gather(build.reshape(value, self._split(old, place, size)), [0], axis=place.axis + 1)
        return value if len(dims) == len(self.fixed[value]) else build.reshape(value, dims)

    def row_numbers(self, place: Place, extent: Size) -> ir.Value:
        """The row that each entry of an axis belongs to."""
        numbers = self._build.count(self._batch)
        if place.is_alone:
            return numbers
        return self._spread(numbers, [1], place.on(0), extent, has_rows=True)

    def moved_output(self, value: ir.Value, wanted: Place) -> ir.Value:
        """The moved tensor takes over the output's name."""
        node, build = value.producer(), self._build
        assert node is not None
        build.node = node
        moved = build.op.Identity(self.moved(value, wanted, self.old_dims(value)[wanted.axis]))
        name, value.name = value.name, build.editor.fresh_name(f"{value.name}_unmoved")
        moved.name, moved.type, moved.shape, moved.doc_string = name, value.type, value.shape, value.doc_string
        return moved


def _padded(
    place: Place, other: Place, old: list[Size], traced: tuple[int, ...]
) -> tuple[Place, Place, list[Size], tuple[int, ...]]:
    """With dims of 1 in front for the axes that either place lies on, and that the tensor lacks."""
    count = max(0, -other.axis)
    if place.axis < 0 and not count and traced:
        return Place(0, 1, traced[0]), other, old, traced  # the same in memory
    place = Place(0) if place.axis < 0 else place.on(place.axis + count)
    return place, other.on(other.axis + count), [*[1] * count, *old], (*[1] * count, *traced)
