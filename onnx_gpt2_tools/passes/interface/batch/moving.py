"""Builds the nodes that bring a node's inputs into line with its plan, so that each has the batch at the wanted place.

A tensor that holds rows is moved there, which is needed only if it was traced with a single row. Any other tensor,
such as a constant, is widened: its entries for one row are repeated for all.

A `Place` is an axis that is `outer` x the rows x `inner`. Old dims are those at the traced batch size, and the
`extent` is the old dim that the node works with on the wanted axis. An input that is broadcast has less than that.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ....graph.values import constant
from ..flow.building import Building, Size
from ..flow.places import Place, followed_axis_first
from .rows import Rows
from .sizes import BatchSizes


class Mover:
    def __init__(self, rows: Rows, sizes: BatchSizes, build: Building) -> None:
        self._rows = rows
        self._sizes = sizes
        self._build = build

    # Tensors that hold rows

    def moved(self, value: ir.Value, wanted: Place, extent: Size) -> ir.Value:
        place = self._rows.places[value]
        if place == wanted:
            return value

        # Dims of 1 in front change nothing in memory. With enough of them, both places are on axes that exist.
        lacking = max(0, -wanted.axis)
        old = [1] * lacking + self._sizes.old_dims(value)
        traced_dims = (1,) * lacking + self._rows.trace.dims(value)
        wanted = wanted.on(wanted.axis + lacking)
        if place.axis >= 0:
            place = place.on(place.axis + lacking)
        elif traced_dims:
            place = Place(0, 1, traced_dims[0])

        is_broadcast = traced_dims[wanted.axis] != wanted.outer * wanted.inner
        target = Place(wanted.axis) if is_broadcast else wanted
        if place.count_before(traced_dims) != target.count_before(traced_dims):
            value = self._rows_to_front(value, old, place)
            value = self._rows_from_front(value, old, target)
        if is_broadcast:
            return self._spread(value, old, wanted, extent, rows=self._sizes.batch)
        return self._build.reshape(value, self._sizes.new_dims(old, wanted))

    def _rows_to_front(self, value: ir.Value, old: list[Size], place: Place) -> ir.Value:
        dims = self._sizes.unmerged_dims(old, place, self._sizes.batch)
        perm = list(range(len(dims)))
        perm.insert(0, perm.pop(place.axis + 1))
        return self._reordered(value, dims, perm)

    def _rows_from_front(self, value: ir.Value, old: list[Size], place: Place) -> ir.Value:
        dims = self._sizes.unmerged_dims(old, place, self._sizes.batch)
        dims.insert(0, dims.pop(place.axis + 1))
        perm = list(range(len(dims)))
        perm.insert(place.axis + 1, perm.pop(0))
        return self._reordered(value, dims, perm)

    def _reordered(self, value: ir.Value, dims: list[Size], perm: list[int]) -> ir.Value:
        """A Transpose of the value, read as having these dims. Those of 1 go, since kernels are slow on many axes."""
        kept = [axis for axis, dim in enumerate(dims) if dim != 1]
        kept_perm = [kept.index(axis) for axis in perm if axis in kept]
        if kept_perm == sorted(kept_perm):
            return value
        without_ones = self._build.reshape(value, [dims[axis] for axis in kept])
        return self._build.transpose(without_ones, kept_perm)

    def moved_output(self, output: ir.Value, wanted: Place) -> ir.Value:
        """The moved tensor takes over the output's name."""
        build = self._build
        node = output.producer()
        assert node is not None
        build.node = node
        extent = self._sizes.old_dims(output)[wanted.axis]
        moved = build.op.Identity(self.moved(output, wanted, extent))
        name = output.name
        output.name = build.editor.fresh_name(f"{name}_unmoved")
        moved.name = name
        moved.type = output.type
        moved.shape = output.shape
        moved.doc_string = output.doc_string
        return moved

    # Tensors that are the same for all rows

    def widened(self, value: ir.Value, place: Place, extent: Size, broadcasts: bool) -> ir.Value:
        """Fit to meet any number of rows. If the node `broadcasts`, one row's entries may be enough."""
        build = self._build
        has_one_entry = place.axis < 0 or self._rows.trace.dims(value)[place.axis] == 1
        if has_one_entry and broadcasts:
            return value

        lacking = max(0, -place.axis)
        old = [1] * lacking + self._sizes.old_dims(value)
        place = place.on(place.axis + lacking)

        if place.is_alone:
            row_dims = _with_dim(old, place.axis, 1)
            row = self._first_row(value, place, old, row_dims)
            return row if broadcasts else self._repeated_for_each_row(row, len(row_dims), place.axis)
        if has_one_entry:
            return self._spread(value, old, place, extent, rows=1)
        row_dims = self._sizes.unmerged_dims(old, place, 1)
        row = self._first_row(value, place, old, row_dims)
        repeated = self._repeated_for_each_row(row, len(row_dims), place.axis + 1)
        return build.reshape(repeated, self._sizes.new_dims(old, place))

    def _first_row(self, value: ir.Value, place: Place, old: list[Size], row_dims: list[Size]) -> ir.Value:
        """The entries that the first row meets, as a tensor of `row_dims`."""
        build = self._build
        size = self._rows.size
        if size == 1:
            has_the_rank = len(row_dims) == len(self._sizes.fixed[value])
            return value if has_the_rank else build.reshape(value, row_dims)
        array = constant(value)
        if array is not None and array.dtype.kind != "O":
            row = followed_axis_first(array, place, size)[0]
            return build.editor.constant(np.ascontiguousarray(row).reshape(row_dims), build.node)
        if place.is_alone:
            return build.op.Gather(value, [0], axis=place.axis)
        unmerged = build.reshape(value, self._sizes.unmerged_dims(old, place, size))
        return build.op.Gather(unmerged, [0], axis=place.axis + 1)

    def _repeated_for_each_row(self, row: ir.Value, rank: int, axis: int) -> ir.Value:
        repeats = _with_dim([1] * rank, axis, self._sizes.batch)
        return self._build.op.Tile(row, self._build.vector(repeats))

    def row_numbers(self, place: Place, extent: Size) -> ir.Value:
        """A vector that says to which row each entry of the place's axis belongs."""
        numbers = self._build.arange(self._sizes.batch)
        if place.is_alone:
            return numbers
        return self._spread(numbers, [1], place.on(0), extent, rows=self._sizes.batch)

    def _spread(self, value: ir.Value, old: list[Size], place: Place, extent: Size, rows: Size) -> ir.Value:
        """Broadcasting, written out. The value has `rows` entries on the place's axis: one a row, or just one."""
        build = self._build
        full = _with_dim(old, place.axis, extent)
        value = build.reshape(value, self._sizes.unmerged_dims(old, Place(place.axis), rows))
        value = build.op.Expand(value, build.vector(self._sizes.unmerged_dims(full, place, self._sizes.batch)))
        return build.reshape(value, self._sizes.new_dims(full, place))


def _with_dim(dims: list[Size], axis: int, dim: Size) -> list[Size]:
    return [*dims[:axis], dim, *dims[axis + 1 :]]
