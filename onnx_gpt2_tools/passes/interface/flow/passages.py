"""Whether a selection along one axis of a node's result, such as a Slice, can be made from its inputs instead.

It can along one of the node's lanes: an axis along which the node works slice by slice. It also can through a reshape
that merges the axis with another, or parts it from one. Both are read off a trace, which has the dims on just one feed.
So there is no passage where another feed could give another answer, unless the shape analysis rules that out.
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from .... import ops
from ....graph.dims import Dim
from ....graph.shapes import Shapes
from ....graph.values import constant_tensor, full_op_type, is_op, is_random
from ....runtime.process import RunFailure
from .lanes import Lane, lanes
from .operands import operands, stated_sizes
from .places import Place, places_after_reshape
from .traced_node import TracedNode


@dataclass(frozen=True)
class SelectedAxis:
    place: Place  # an axis of the tensor, and what is merged with the selected one there
    dim: Dim | None = None  # while it is merged: its own length, as the shape analysis knows it


@dataclass(frozen=True)
class Passage:
    inputs: dict[int, SelectedAxis]  # by index, those that the selection is to be made from
    result: Place | None = None  # where the result of a reshape has the axis


def passage(traced: TracedNode, wanted: dict[int, SelectedAxis], shapes: Shapes) -> Passage | None:
    """For a selection from these outputs, by index."""
    node = traced.node
    if is_random(node) or not all(traced.trace.has_dims(value) for value in operands(node).values()):
        return None
    if is_op(node, "Reshape", "Flatten"):
        found = _through_reshape(traced, wanted[0], shapes)
    else:
        found = _along_lane(traced, wanted, shapes)
    if found is None or not all(_can_be_selected_from(traced, index) for index in found.inputs):
        return None
    return found


def _can_be_selected_from(traced: TracedNode, index: int) -> bool:
    """Slice and Gather take no floats of 8 bits, and nothing narrower."""
    dtype = traced.trace.dtype(traced.input(index))
    if dtype is None or dtype.is_string():
        return True
    least_bits = 16 if dtype.is_floating_point() else 8
    return dtype.bitwidth >= least_bits


# Lanes


def _along_lane(traced: TracedNode, wanted: dict[int, SelectedAxis], shapes: Shapes) -> Passage | None:
    lane = _lane_to(traced, wanted)
    if lane is None:
        return None
    first = next(iter(wanted.values()))
    axes = {index: axis for index, axis in lane.inputs.items() if index in operands(traced.node) and axis >= 0}
    length = max((traced.dims(index)[axis] for index, axis in axes.items()), default=0)
    inputs = {}
    for index, axis in axes.items():
        if traced.dims(index)[axis] == length:
            inputs[index] = SelectedAxis(first.place.on(axis), first.dim)
        elif _dim(shapes, traced.input(index), axis) != 1:  # it is broadcast here, but may not be on every feed
            return None
    return Passage(inputs) if inputs else None


def _lane_to(traced: TracedNode, wanted: dict[int, SelectedAxis]) -> Lane | None:
    """The lane that leads to these axes of the outputs, if the node can use it as it stands."""
    mergings = {(selected.place.outer, selected.place.inner, selected.dim) for selected in wanted.values()}
    if len(mergings) > 1 or not _has_fixed_settings(traced):
        return None
    axes = {index: selected.place.axis for index, selected in wanted.items()}
    for lane in lanes(traced) or ():
        if axes.items() <= dict(enumerate(lane.outputs)).items():
            has_bounds_there = is_op(traced.node, "Slice") and lane.result_axis in traced.sliced_axes()
            return None if has_bounds_there else lane
    return None


def _has_fixed_settings(traced: TracedNode) -> bool:
    """False if the node states its result's dims, or if the inputs that say where it works are computed."""
    node = traced.node
    if stated_sizes(node) is not None:
        return False
    if is_op(node, "Slice"):
        settings = node.inputs[3:]  # its bounds may vary, since only the axes that it does not name are passed
    elif is_op(node, "Squeeze", "Unsqueeze", "Pad", "DFT", *ops.REDUCTIONS, *ops.CUMULATIVE):
        settings = node.inputs[1:]
    else:
        settings = node.inputs[ops.SIZE_INPUTS.get(full_op_type(node), slice(0))]
    return all(value is None or constant_tensor(value) is not None for value in settings)


# Reshapes


def _through_reshape(traced: TracedNode, wanted: SelectedAxis, shapes: Shapes) -> Passage | None:
    after = wanted.place
    length = traced.result_dims[after.axis] // (after.outer * after.inner)
    if length <= 1:  # it would fit anywhere
        return None
    options = places_after_reshape(after, length, traced.result_dims, traced.dims())
    if not options:
        return None
    [before] = options
    if before.is_alone and after.is_alone:  # as where heads are joined; a cut inside attention makes it fuse less well
        return None
    if is_op(traced.node, "Reshape") and not _can_restate_target(traced, before, after):
        return None
    dim = _dim(shapes, traced.node.outputs[0], after.axis) if after.is_alone else wanted.dim
    if dim is None:
        return None
    if not before.is_alone:
        return Passage({0: SelectedAxis(before, dim)}, after)
    is_same_axis = _are_tied(dim, _dim(shapes, traced.input(), before.axis), shapes)
    return Passage({0: SelectedAxis(before)}, after) if is_same_axis else None


def _are_tied(dim: Dim, other: Dim | None, shapes: Shapes) -> bool:
    """Whether two dims are one, or one is broadcast into the other. Else they may be equal in the trace by chance."""
    if other is None:
        return False
    return shapes.symbols.covers([dim], [other]) or shapes.symbols.covers([other], [dim])


def _can_restate_target(reshape: TracedNode, before: Place, after: Place) -> bool:
    """Whether the target's entry for the selected axis can be changed, and its others kept."""
    try:
        target = reshape.numbers("shape", 1)
    except RunFailure:
        return False
    others = {axis: entry for axis, entry in enumerate(target) if axis != after.axis}
    copies_the_selected_dim = others.get(before.axis) == 0
    needs_a_second_open_dim = not after.is_alone and -1 in others.values()
    return not copies_the_selected_dim and not needs_a_second_open_dim


def _dim(shapes: Shapes, value: ir.Value, axis: int) -> Dim | None:
    dims = shapes.dims(value)
    return None if dims is None else shapes.symbols.unless_zero(dims)[axis]
