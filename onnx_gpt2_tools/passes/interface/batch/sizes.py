"""A tensor's dims before and after its batch is freed, as numbers or as tensors that are computed at run time.

Old dims are those that a tensor had at the traced batch size. The graph's own arithmetic on sizes is left to go on
working with them. New dims are those that it has at the batch size that is fed.
"""

from __future__ import annotations

import onnx_ir as ir

from ....errors import RefusedError
from ....graph.dims import all_fixed
from ....graph.inferred import Inferred
from ....graph.shapes import Shapes
from ....graph.values import describe
from ..flow.building import Building, Size
from ..flow.operands import stated_sizes
from ..flow.places import Place
from ..flow.traced_node import TracedNode
from .rows import Rows

FixedDims = tuple[int | None, ...]  # None for a dim that depends on the feed
WORKED_OUT = -1  # in place of a dim, as in a Reshape's target


class BatchSizes:
    """Make it before the graph is edited."""

    def __init__(self, rows: Rows, build: Building) -> None:
        self._rows = rows
        self._build = build
        self.fixed = _fixed_dims(rows)
        main, axis = next(iter(rows.axes.items()))
        self.batch = build.dim(rows.trace.tracer.values[main], axis)  # as it is fed

    def rescaled(self, old: Size) -> Size:
        """The new size of an old one that is a multiple of the batch."""
        per_row = self._build.over(old, self._rows.size)
        return self._build.times(self.batch, per_row)

    def old_dims(self, value: ir.Value) -> list[Size]:
        fixed = self.fixed[value]
        return [self._measured_old_dim(value, axis) if dim is None else dim for axis, dim in enumerate(fixed)]

    def _measured_old_dim(self, value: ir.Value, axis: int) -> Size:
        """Read at run time, from the tensor as it now is."""
        build = self._build
        place = self._rows.places.get(value)
        if place is not None and place.axis < 0:  # it has gained a first axis
            return build.dim(value, axis + 1)
        if place is None or place.axis != axis:
            return build.dim(value, axis)
        if place.is_alone:
            return self._rows.size
        per_row = build.over(build.dim(value, axis), self.batch)
        return build.times(per_row, self._rows.size)

    def old_result_dims(self, traced: TracedNode) -> list[Size]:
        """Of a node that reshapes or states its result's dims, which cannot be measured yet. One may be WORKED_OUT."""
        fixed = self.fixed[traced.node.outputs[0]]
        if all_fixed(fixed):
            return list(fixed)
        source = self.old_dims(traced.input())
        stated = stated_sizes(traced.node)
        if stated is None:  # only dims of 1 come or go
            others = iter([size for size, dim in zip(source, traced.dims()) if dim != 1])
            return [1 if dim == 1 else next(others) for dim in traced.result_dims]
        sizes = self._stated_dims(traced, stated, source)
        return [size if dim is None else dim for dim, size in zip(fixed, sizes)]

    def _stated_dims(self, traced: TracedNode, stated: ir.Value, source: list[Size]) -> list[Size]:
        """A Resize may state only some axes, and an Expand only the last ones."""
        op_type = traced.node.op_type
        rank = len(self.fixed[traced.node.outputs[0]])
        numbers = self._rows.trace.content(stated).tolist()
        axes = [axis % rank for axis in traced.attribute("axes", range(-len(numbers), 0))]
        zero_copies = op_type == "Reshape" and not traced.attribute("allowzero")
        sizes: list[Size] = list(source) if op_type == "Resize" else [1] * rank
        for index, (axis, number) in enumerate(zip(axes, numbers)):
            if number == 0 and zero_copies:
                sizes[axis] = source[axis]
            elif number == WORKED_OUT:
                sizes[axis] = WORKED_OUT
            else:
                sizes[axis] = self._build.entry(stated, index)
        return sizes

    def new_dims(self, old: list[Size], place: Place) -> list[Size]:
        """Of a tensor that has the batch at `place`."""
        if place.axis < 0:
            ones_between = [1] * (-place.axis - 1)
            return [self.batch, *ones_between, *old]
        new = list(old)
        if place.is_alone:
            new[place.axis] = self.batch
        elif old[place.axis] != WORKED_OUT:
            new[place.axis] = self.rescaled(old[place.axis])
        return new

    def unmerged_dims(self, old: list[Size], place: Place, rows: Size) -> list[Size]:
        """With three axes in place of the batch's: [..., outer, rows, inner, ...]."""
        outer, inner = self._outer_and_inner(place, old[place.axis])
        return [*old[: place.axis], outer, rows, inner, *old[place.axis + 1 :]]

    def _outer_and_inner(self, place: Place, old_dim: Size) -> tuple[Size, Size]:
        """On any feed. The place has them on the traced one."""
        if place.is_alone:
            return 1, 1
        per_row = self._build.over(old_dim, self._rows.size)
        if place.outer == 1:
            return 1, per_row
        if place.inner == 1:
            return per_row, 1
        if isinstance(old_dim, int):
            return place.outer, place.inner
        where = describe(self._build.node)
        raise RefusedError(f"at {where} the batch lies between two dims, and it is not known which of them is free.")


def _fixed_dims(rows: Rows) -> dict[ir.Value, FixedDims]:
    """Each tensor's dims, as far as they are the same on every feed of the traced batch size."""
    trace = rows.trace
    shapes = Shapes(trace.tracer.model)
    all_are_fixed = True
    for port in trace.tracer.inputs:
        value = trace.tracer.values[port.name]
        dims = list(shapes.dims(value) or ())
        if port.name in rows.axes:
            dims[rows.axes[port.name]] = rows.size
        shapes.assume(value, Inferred(value.dtype, tuple(dims)))
        may_hold_a_size = port.name not in rows.axes
        if may_hold_a_size or not all_fixed(dims):
            all_are_fixed = False
    if all_are_fixed:
        return {value: trace.dims(value) for value in trace.values}
    fixed = {}
    for value in trace.values:
        inferred = shapes.dims(value) or [None] * len(trace.dims(value))
        fixed[value] = tuple(dim if isinstance(dim, int) else None for dim in inferred)
    return fixed
