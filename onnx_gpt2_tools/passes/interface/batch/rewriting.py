"""Edits a graph so that it takes a batch of any size, by carrying out the plan that `Rows` has for each node.

A node's inputs are moved or widened to have the batch where its plan says. Then whatever the node states about the old
batch size is restated: a Reshape's target, a Slice's bounds, a Split's parts, indices and the numbers of axes. A Shape
goes on giving old dims, those at the traced batch size, so that all arithmetic on sizes stays as it was.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from .... import ops
from ....errors import RefusedError
from ....graph import schemas
from ....graph.values import constant, describe, is_op, walk
from ....promise import AnyBatch, BatchAxis
from ....rewriting.base import Log
from ....text import listing
from ..flow import indexing
from ..flow.building import Building, Size, declare_dim
from ..flow.operands import stated_sizes
from ..flow.places import EXTRA_AXIS
from ..flow.resizing import SliceBounds, is_an_end_of_any_axis, resize, set_slice_bounds, slice_bounds
from ..flow.traced_node import TracedNode
from .moving import Mover
from .plans import RowPlan, RowRoute
from .rows import Rows
from .sizes import BatchSizes

_SPLIT_INPUT_OPSET = 13  # from it, a Split's sizes are an input
_SPLIT_COUNT_OPSET = 18  # from it, a Split into equal parts must say how many
_ATTENTION_MASK = 3  # that input of an Attention is broadcast, unlike its others
# The ops that can take the batch on a new first axis, and name an axis in their attribute `axis`.
_NAMING_AN_AXIS = (
    ops.SOFTMAXES
    | ops.ARG_REDUCTIONS
    | ops.LAYER_NORMS
    | ops.named("Concat Gather GatherElements LpNormalization Scatter ScatterElements Split TopK")
)


class RowRewriter:
    def __init__(self, rows: Rows, log: Log) -> None:
        self._rows = rows
        self._trace = rows.trace
        self._log = log
        model = rows.trace.tracer.model
        self._graph = model.graph
        self._measuring = {
            node for node in walk(self._graph) if is_op(node, *ops.MEASURES) and node.inputs[0] in rows.places
        }
        self._build = Building(model)
        self._sizes = BatchSizes(rows, self._build)
        self._mover = Mover(rows, self._sizes, self._build)

    def rewrite(self, dim_name: str) -> AnyBatch:
        rows = self._rows
        for node in list(walk(self._graph)):
            self._build.node = node
            traced = TracedNode(node, self._trace)
            if node in rows.plans:
                self._rewrite_node(traced, rows.plans[node])
            elif node in self._measuring:
                self._build.state_shape(node, self._sizes.old_dims(traced.input()))

        outputs = {}
        for index, value in enumerate(list(self._graph.outputs)):
            if value in rows.places:
                name = str(value.name)
                outputs[name] = self._declare_output(index, dim_name)
        self._declare_inputs_and_inner_tensors(dim_name)

        self._log.changed("input freed", len(rows.axes))
        if others := [repr(value.name) for value in self._graph.outputs if value.name not in outputs]:
            self._log.note(f"the same for any rows, and so without the batch: {listing(others)}")
        self._build.finish()
        return AnyBatch(rows.size, rows.axes, outputs)

    def _rewrite_node(self, traced: TracedNode, plan: RowPlan) -> None:
        """The new inputs are set last, since the trace knows only the old ones."""
        node = traced.node
        inputs = {index: self._arranged_input(traced, plan, index) for index in plan.inputs}
        if plan.route is RowRoute.INDEX:
            inputs[1] = self._offset_indices(traced, plan, inputs[1])
        elif plan.route is RowRoute.STACK:
            self._rescale_parts(traced, plan)
        elif plan.route is RowRoute.RESHAPE or stated_sizes(node) is not None:
            self._restate_sizes(traced, plan)
        elif node.op_type == "Slice" and plan.outputs[0].axis in traced.sliced_axes():  # it keeps all the old rows
            bounds = slice_bounds(self._build, traced)
            del bounds[plan.outputs[0].axis]
            set_slice_bounds(self._build, node, bounds)
        elif plan.route is RowRoute.LANE and plan.outputs[0].axis == EXTRA_AXIS and 0 in plan.inputs:
            self._shift_axes(traced)
        for index, value in inputs.items():
            if index < len(node.inputs):
                self._build.set_input(node, index, value)

    # Inputs

    def _arranged_input(self, traced: TracedNode, plan: RowPlan, index: int) -> ir.Value:
        """The input, with the batch where the plan wants it."""
        value = traced.input(index)
        extent = self._extent(traced, plan, index)
        if value in self._rows.places:
            arranged = self._mover.moved(value, plan.inputs[index], extent)
            change = "batch moved"
        else:
            is_mask = traced.node.op_type == "Attention" and index == _ATTENTION_MASK
            arranged = self._mover.widened(value, plan.inputs[index], extent, plan.broadcasts or is_mask)
            change = "constant widened"
        if arranged is not value:
            self._log.changed(change)
        return arranged

    def _extent(self, traced: TracedNode, plan: RowPlan, index: int) -> Size:
        """The old dim that an input must have where its batch goes. It is more than its own if it is broadcast."""
        place = plan.inputs[index]
        if place.is_alone:
            return self._rows.size
        traced_extent = place.outer * self._rows.size * place.inner
        # It is read off the input itself if that can be. Along a lane, any other input is as long.
        candidates = [index, *plan.inputs] if plan.route is RowRoute.LANE else [index]
        for candidate in candidates:
            axis = plan.inputs[candidate].axis
            if axis >= 0 and traced.dims(candidate)[axis] == traced_extent:
                return self._sizes.old_dims(traced.input(candidate))[axis]
        return self._sizes.old_result_dims(traced)[plan.outputs[0].axis]  # of an Expand

    def _offset_indices(self, traced: TracedNode, plan: RowPlan, indices: ir.Value) -> ir.Value:
        """Once widened, every row has the first row's indices. This adds to each where its own row begins."""
        build = self._build
        op = build.op
        in_data = plan.inputs[0]
        in_indices = plan.inputs[1]
        rank = traced.rank(1)
        is_gather = traced.node.op_type == "Gather"  # the others take a list of coordinates for an index

        row_length = build.over(self._sizes.old_dims(traced.input(0))[in_data.axis], self._rows.size)
        within_row = indices if is_gather else op.Gather(indices, [in_data.axis], axis=rank - 1)
        row_numbers = self._mover.row_numbers(in_indices, self._extent(traced, plan, 1))
        row_starts = op.Mul(row_numbers, build.vector([row_length]))
        ones_for_later_axes = [1] * (rank - 1 - in_indices.axis)
        row_starts = op.Reshape(row_starts, [-1, *ones_for_later_axes])
        # This lookup counts a negative index from the end of its row, and fails on one that would leave it.
        from_row_start = op.Gather(build.arange(row_length), within_row)
        shifted = op.Add(from_row_start, row_starts)
        self._log.changed("indices given their rows")
        if is_gather:
            return shifted
        is_the_rows_coordinate = np.sign(indexing.row_stride(traced, in_data))
        return op.Add(indices, op.Mul(op.Sub(shifted, within_row), is_the_rows_coordinate))

    # Settings

    def _restate_sizes(self, traced: TracedNode, plan: RowPlan) -> None:
        node = traced.node
        place = plan.outputs[0]
        if node.op_type == "Flatten" and plan.inputs[0].axis >= 0:  # it states no size
            return
        sizes = self._sizes.old_result_dims(traced)
        if node.op_type != "Expand":
            sizes = self._sizes.new_dims(sizes, place)
        elif place.axis >= 0:  # its input has been given all of that axis
            sizes[place.axis] = 1
        stated_before = stated_sizes(node)
        resize(self._build, node, sizes)
        if stated_before is None or _listed(stated_before) != _listed(stated_sizes(node)):
            self._log.changed(f"{node.op_type} freed")

    def _rescale_parts(self, traced: TracedNode, plan: RowPlan) -> None:
        """For a node that parts a stack of whole batches. One that joins or repeats them states no size."""
        axis = plan.inputs[0].axis
        if traced.node.op_type == "Slice":
            bounds = slice_bounds(self._build, traced)
            start, end, step = bounds[axis]
            bounds[axis] = SliceBounds(self._rescaled_bound(start), self._rescaled_bound(end), step)
            set_slice_bounds(self._build, traced.node, bounds)
        elif traced.node.op_type == "Split" and len(set(plan.outputs)) == 1:
            self._split_equally(traced.node)
        elif traced.node.op_type == "Split":
            self._rescale_split(traced, axis)

    def _rescaled_bound(self, bound: Size) -> Size:
        if not isinstance(bound, int):
            return self._sizes.rescaled(bound)
        if is_an_end_of_any_axis(bound):
            return bound
        whole_batches = math.ceil(bound / self._rows.size)  # a bound past the end need not be a multiple of the batch
        return self._sizes.rescaled(whole_batches * self._rows.size)

    def _split_equally(self, node: ir.Node) -> None:
        node.attributes.pop("split", None)
        self._build.set_input(node, 1, None)
        node.resize_inputs(1)
        if self._build.opset >= _SPLIT_COUNT_OPSET:
            node.attributes["num_outputs"] = ir.AttrInt64("num_outputs", len(node.outputs))

    def _rescale_split(self, traced: TracedNode, axis: int) -> None:
        build = self._build
        node = traced.node
        if build.opset < _SPLIT_INPUT_OPSET:
            raise RefusedError(
                f"{describe(node)} would need computed sizes, which came with opset 13. Put opset13 first."
            )
        if traced.has_input(1):
            old_sizes = [build.entry(traced.input(1), index) for index in range(len(node.outputs))]
        else:
            old_sizes = [self._trace.dims(part)[axis] for part in node.outputs]
        node.attributes.pop("num_outputs", None)
        build.set_input(node, 1, build.vector([self._sizes.rescaled(size) for size in old_sizes]))

    def _shift_axes(self, traced: TracedNode) -> None:
        """The node's inputs have gained a first axis for the batch, so those that it names come one later."""
        node = traced.node
        if node.op_type == "Transpose":
            shifted = [axis + 1 for axis in traced.permutation()]
            node.attributes["perm"] = ir.AttrInt64s("perm", [0, *shifted])
        elif node.op_type in _NAMING_AN_AXIS:
            node.attributes["axis"] = ir.AttrInt64("axis", traced.axis() + 1)
        elif node.op_type in ops.REDUCTIONS and traced.reduced_axes():
            shifted = [axis + 1 for axis in traced.reduced_axes()]
            if schemas.second_input(node.op_type, self._build.opset) == "axes":
                self._build.set_input(node, 1, shifted)
            else:
                node.attributes["axes"] = ir.AttrInt64s("axes", shifted)

    # Declared shapes

    def _declare_output(self, index: int, dim_name: str) -> BatchAxis:
        value = self._graph.outputs[index]
        if not isinstance(value.type, ir.TensorType):  # a list, with an entry for each row
            return BatchAxis(0)
        fixed = self._sizes.fixed[value]
        place = self._rows.declared_place(value)
        if place != self._rows.places[value]:
            value = self._mover.moved_output(value, place)
            self._graph.outputs[index] = value
        if place.axis == EXTRA_AXIS:
            value.shape = ir.Shape([dim_name, *fixed])
            self._log.note(f"output {value.name!r} had no axis for the batch, and has gained a first one")
            return BatchAxis(0, is_new=True)
        if place.is_alone:
            declare_dim(value, place.axis, dim_name)
        elif fixed[place.axis] is not None:
            declare_dim(value, place.axis, f"{place.outer * place.inner}*{dim_name}")
        else:
            declare_dim(value, place.axis, None)
        return BatchAxis(place.axis, *place.factors())

    def _declare_inputs_and_inner_tensors(self, dim_name: str) -> None:
        for value, place in self._rows.places.items():
            if value in self._graph.outputs and value not in self._graph.inputs:
                continue
            if place.axis < 0:
                value.shape = None
            else:
                declare_dim(value, place.axis, dim_name if place.is_alone else None)


def _listed(value: ir.Value | None) -> list[int] | None:
    """None if the value is computed."""
    array = constant(value)
    return None if array is None else array.tolist()
