"""Whether a selection along one axis of a node's result, such as a Slice, can be made from its inputs instead.

It can along one of the node's lanes: an axis along which the node works slice by slice. It also can through a reshape
that keeps the axis, merges it with others, or parts it from them. Both are read off an outline, which holds only what
is true on every feed. So a passage is right at every size.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import onnx_ir as ir

from .... import ops
from ....graph.dims import Dim, all_fixed
from ....graph.polynomial import divide_exactly
from ....graph.values import attribute, constant_tensor, full_op_type, is_op, is_random, is_used, producer
from .building import Building, Size
from .lanes import Lane, lanes
from .operands import operands, stated_sizes
from .outline import DependsOnFeed, OutlineTrace
from .queries import query_lane, see_every_key
from .selections import Selection, Span
from .traced_node import TracedNode

_COPIED = 0  # in a Reshape's target: the input's dim on the same axis
_OPEN = -1  # likewise: whatever is left


@dataclass(frozen=True)
class SelectedAxis:
    """A tensor's `axis` is `outer` x the axis to select along x `inner`, as the tokens are in [batch * tokens, 8]."""

    axis: int
    length: Dim
    outer: Dim = 1
    inner: Dim = 1

    @property
    def is_alone(self) -> bool:
        return self.outer == self.inner == 1


Wanted = dict[int, SelectedAxis]  # by index, the outputs of a node of which only the selection is read


@dataclass(frozen=True)
class Passage:
    inputs: dict[int, SelectedAxis]  # by index, those that the selection is to be made from
    outputs: tuple[ir.Value, ...] = ()  # those that then hold only the selection

    def adapt(self, node: ir.Node, build: Building) -> None:
        """Change what else the node needs, once its inputs hold only the selection."""


def passage(node: ir.Node, wanted: Wanted, selection: Selection, outline: OutlineTrace) -> Passage | None:
    tensors = (*operands(node).values(), *node.outputs[:1])
    if is_random(node) or not all(map(outline.has_dims, tensors)):
        return None
    traced = TracedNode(node, outline)
    try:
        if is_op(node, "Reshape", "Flatten"):
            found = _through_reshape(node, wanted[0], selection, outline)
        else:
            found = _along_lane(traced, wanted, selection, outline) or _by_queries(traced, wanted, selection, outline)
    except DependsOnFeed:  # as where the axes that it works on are computed
        return None
    if found is None or not all(_can_be_selected_from(traced, index) for index in found.inputs):
        return None
    return found


def _can_be_selected_from(traced: TracedNode, index: int) -> bool:
    """Slice and Gather take no floats of 8 bits, and nothing narrower. A layer's weights are left whole."""
    value = traced.input(index)
    if full_op_type(traced.node) in ops.PRODUCTS | ops.WEIGHT_INPUTS.keys() and _is_weight(value):
        return False
    dtype = traced.trace.dtype(value)
    if dtype is None or dtype.is_string():
        return True
    least_bits = 16 if dtype.is_floating_point() else 8
    return dtype.bitwidth >= least_bits


def _is_weight(value: ir.Value | None) -> bool:
    while node := producer(value, "Cast", "DequantizeLinear", "Identity", "Transpose"):
        value = node.inputs[0]
    return value is not None and (value.is_initializer() or constant_tensor(value) is not None)


# Lanes


def _along_lane(traced: TracedNode, wanted: Wanted, selection: Selection, outline: OutlineTrace) -> Passage | None:
    node = traced.node
    used = {index for index, value in enumerate(node.outputs) if is_used(value)}
    mergings = {replace(selected, axis=0) for selected in wanted.values()}
    if wanted.keys() != used or len(mergings) > 1 or stated_sizes(node) is not None:
        return None
    lane = _lane_to(traced, wanted)
    inputs = lane and _inputs_on(lane, node, mergings.pop(), selection, outline)
    return Passage(inputs, tuple(node.outputs)) if inputs else None


def _lane_to(traced: TracedNode, wanted: Wanted) -> Lane | None:
    """The lane that leads to these axes of the outputs, if the node can use it as it stands."""
    axes = {index: selected.axis for index, selected in wanted.items()}
    for lane in lanes(traced) or ():
        if axes.items() <= dict(enumerate(lane.outputs)).items():
            has_bounds_there = is_op(traced.node, "Slice") and lane.result_axis in traced.sliced_axes()
            return None if has_bounds_there else lane
    return None


def _inputs_on(
    lane: Lane, node: ir.Node, result: SelectedAxis, selection: Selection, outline: OutlineTrace
) -> dict[int, SelectedAxis] | None:
    """Those that are not always broadcast along the lane. None if the selection does not suit one of them."""
    result_dim = outline.symbolic_dims(node.outputs[0])[lane.result_axis]
    inputs = {}
    for index, axis in lane.inputs.items():
        if index not in operands(node) or axis < 0:
            continue
        dim = outline.symbolic_dims(node.inputs[index])[axis]
        if dim == 1:
            continue
        if dim == result_dim:
            inputs[index] = replace(result, axis=axis)
        elif result.is_alone and selection.keeps_an_end:  # it may be broadcast on some feeds, and not on others
            inputs[index] = SelectedAxis(axis, dim)
        else:
            return None
    return inputs


class _QueryPassage(Passage):
    def adapt(self, node: ir.Node, build: Building) -> None:
        see_every_key(node)


def _by_queries(traced: TracedNode, wanted: Wanted, selection: Selection, outline: OutlineTrace) -> Passage | None:
    result = wanted.get(0)
    if result is None or not result.is_alone:
        return None
    lane = query_lane(traced, selection.is_last_entry(result.length))
    if lane is None or lane.result_axis != result.axis:
        return None
    inputs = _inputs_on(lane, traced.node, result, selection, outline)
    return _QueryPassage(inputs, (traced.node.outputs[0],)) if inputs else None


# Reshapes


@dataclass(frozen=True, kw_only=True)
class _ReshapePassage(Passage):
    new_entries: dict[
        int, int | None
    ]  # of the target, by axis; None for the length that the selection turns out to have
    rank: int

    def adapt(self, node: ir.Node, build: Building) -> None:
        """The other entries stay. If they are computed, it is from tensors that a Shape reads, which stay whole."""
        if not self.new_entries:
            return
        data, target = node.inputs
        assert data is not None and target is not None
        sizes: list[Size] = [build.entry(target, axis) for axis in range(self.rank)]
        for axis, entry in self.new_entries.items():
            sizes[axis] = build.dim(data, self.inputs[0].axis) if entry is None else entry
        build.set_input(node, 1, build.vector(sizes))


def _through_reshape(node: ir.Node, after: SelectedAxis, selection: Selection, outline: OutlineTrace) -> Passage | None:
    before = _before_reshape(node, after, outline)
    if before is None:
        return None
    outputs = tuple(node.outputs)
    if is_op(node, "Flatten"):
        return Passage({0: before}, outputs)
    new_entries = _new_entries(node, before, after, selection, outline)
    if new_entries is None:
        return None
    return _ReshapePassage({0: before}, outputs, new_entries=new_entries, rank=len(outline.dims(node.outputs[0])))


def _before_reshape(node: ir.Node, after: SelectedAxis, outline: OutlineTrace) -> SelectedAxis | None:
    """A reshape keeps the entries in order, so the axis has as many in front of it, and behind it, on both sides."""
    source = outline.symbolic_dims(node.inputs[0])
    result = outline.symbolic_dims(node.outputs[0])
    if outline.symbols.may_vanish(*source, *result):  # an empty tensor has room for any dims
        return None
    in_front = math.prod(result[: after.axis]) * after.outer
    behind = math.prod(result[after.axis + 1 :]) * after.inner
    for axis, dim in enumerate(source):
        if dim == 1:
            continue
        earlier = math.prod(source[:axis])
        later = math.prod(source[axis + 1 :])
        if outline.symbols.agree([earlier, dim, later], [in_front, after.length, behind]):
            return SelectedAxis(axis, dim)
        outer = divide_exactly(in_front, earlier)
        inner = divide_exactly(behind, later)
        if outer is not None and inner is not None:
            return SelectedAxis(axis, after.length, outer, inner)
    return None


def _new_entries(
    reshape: ir.Node, before: SelectedAxis, after: SelectedAxis, selection: Selection, outline: OutlineTrace
) -> dict[int, int | None] | None:
    """What must change in a Reshape's target. None if no target is sure to serve at every size."""
    target = outline.entries(reshape.inputs[1])  # type: ignore[arg-type]
    if target is None:
        return None
    copies_the_selected_dim = target[before.axis : before.axis + 1] == [_COPIED] and not attribute(reshape, "allowzero")
    if copies_the_selected_dim:
        return {} if before.axis == after.axis else None
    # The shape analysis gives a Slice of a free length a dim of its own. A number in its place would mislead `fuse`.
    is_clamped = isinstance(selection, Span) and not isinstance(after.length, int)
    if is_clamped and before.is_alone and after.is_alone:
        return {after.axis: None}
    count = selection.count(after.length)
    merged = after.outer * after.inner
    if count is not None and isinstance(merged, int):
        return {after.axis: count * merged}
    others = dict(enumerate(outline.symbolic_dims(reshape.outputs[0])))
    del others[after.axis]
    if not all_fixed(others.values()):  # beside a dim that may be 0, an open one cannot be worked out
        return None
    return {**others, after.axis: _OPEN}  # type: ignore[dict-item]
