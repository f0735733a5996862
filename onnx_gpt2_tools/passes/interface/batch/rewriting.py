"""Edits a graph so that each node has the batch where the plan says, at any size."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ....errors import RefusedError
from ....graph.dims import all_fixed
from ....graph.inferred import Inferred
from ....graph.shapes import Shapes
from ....graph.values import constant, describe, input_at, is_op, walk
from ....promise import AnyBatch, BatchAxis
from ....rewriting.base import Log
from ....text import listing
from ..flow import indexing
from ..flow.building import Building, Size, relabel, stated_sizes
from ..flow.lanes import Traced, reduced_axes
from ..flow.places import EXTRA_AXIS, operands
from .moving import Mover
from .rows import Rows
from .steps import Kind, Step

_LAST_AXIS_BY_DEFAULT = ("Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "TopK")
_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_SCATTERS = ("Scatter", "ScatterElements")
_FIRST_AXIS_BY_DEFAULT = ("ArgMax", "ArgMin", "Concat", "Split", "Gather", "GatherElements", *_SCATTERS)


class RowRewriter:
    def __init__(self, rows: Rows, log: Log) -> None:
        self._rows, self._trace, self._log = rows, rows.trace, log
        self._model = rows.trace.tracer.model
        fixed = _fixed_dims(rows)
        self._measuring = {
            node for node in walk(self._model.graph) if is_op(node, "Shape", "Size") and node.inputs[0] in rows.places
        }
        self._build = Building(self._model)
        self._mover = Mover(rows, self._build, fixed)

    def rewrite(self, name: str) -> AnyBatch:
        rows, graph = self._rows, self._model.graph
        for node in list(walk(graph)):
            self._build.node = node
            if node in rows.steps:
                self._rewrite_node(Traced(node, self._trace), rows.steps[node])
            elif node in self._measuring:
                self._build.state_shape(node, self._mover.old_dims(node.inputs[0]))  # type: ignore[arg-type]
        outputs = {
            str(value.name): self._declare_output(index, name)
            for index, value in enumerate(list(graph.outputs))
            if value in rows.places
        }
        for value, place in rows.places.items():
            if value in graph.outputs and value not in graph.inputs:
                continue
            if place.axis < 0:
                value.shape = None
            relabel(value, place.axis, name if place.is_alone else None)
        self._log.changed("input freed", len(rows.axes))
        if others := [repr(value.name) for value in graph.outputs if value.name not in outputs]:
            self._log.note(f"the same for any rows, and so without the batch: {listing(others)}")
        self._build.finish()
        return AnyBatch(rows.size, rows.axes, outputs)

    def _rewrite_node(self, at: Traced, step: Step) -> None:
        """The node's own settings come first, while the trace still knows its inputs."""
        node, inputs = at.node, self._arranged_inputs(at, step)
        if step.kind is Kind.INDEX:
            inputs[1] = self._offset_indices(at, step, inputs[1])
        elif step.kind is Kind.STACK:
            self._rescale_parts(at, step)
        elif step.kind is Kind.RESHAPE or stated_sizes(node) is not None:
            self._restate_sizes(at, step)
        elif node.op_type == "Slice" and step.outputs[0].axis in at.sliced_axes():
            bounds = self._build.bounds(at)
            del bounds[step.outputs[0].axis]
            self._build.set_bounds(node, bounds)
        elif step.kind is Kind.LANE and step.outputs[0].axis == EXTRA_AXIS and 0 in step.inputs:
            self._count_past_the_batch(at)
        for index, value in inputs.items():
            if index < len(node.inputs):
                self._build.set_input(node, index, value)

    def _arranged_inputs(self, at: Traced, step: Step) -> dict[int, ir.Value]:
        arranged = {}
        for index, place in step.inputs.items():
            value = at.node.inputs[index]
            assert value is not None
            if value in self._rows.places:
                arranged[index] = self._mover.moved(value, place, self._extent(at, step, index))
                change = "batch moved"
            else:
                is_mask = at.node.op_type == "Attention" and index == 3
                arranged[index] = self._mover.widened(
                    value, place, self._extent(at, step, index), step.broadcasts or is_mask
                )
                change = "constant widened"
            self._log.changed(change, arranged[index] is not value)
        return arranged

    def _extent(self, at: Traced, step: Step, index: int) -> Size:
        """The old dim that an input must have where its batch goes. It is more than its own if it is broadcast."""
        place = step.inputs[index]
        if place.is_alone:
            return self._rows.size
        full = place.outer * self._rows.size * place.inner
        is_own = step.kind is not Kind.LANE  # only along a lane are the inputs as long as each other
        for other in [index] if is_own else sorted(step.inputs, key=lambda other: other != index):
            value, axis = at.node.inputs[other], step.inputs[other].axis
            if value is not None and axis >= 0 and at.dims(other)[axis] == full:
                return self._mover.old_dims(value)[axis]
        return self._old_result_dims(at)[step.outputs[0].axis]  # of an Expand

    def _old_result_dims(self, at: Traced) -> list[Size]:
        """Before the result is there to be measured. One of them may be -1."""
        node, dims = at.node, list(self._mover.fixed[at.node.outputs[0]])
        assert node.inputs[0] is not None
        if all_fixed(dims):
            return list(dims)
        source = self._mover.old_dims(node.inputs[0])
        if (stated := stated_sizes(node)) is None:  # only dims of 1 come or go
            kept = iter(dim for dim, traced in zip(source, at.dims()) if traced != 1)
            return [1 if traced == 1 else next(kept) for traced in at.result]
        numbers = self._trace.content(stated).tolist()
        axes = [axis % len(dims) for axis in at.attribute("axes", range(-len(numbers), 0))]
        sizes: list[Size] = [1] * len(dims) if node.op_type != "Resize" else list(source)
        for index, (axis, number) in enumerate(zip(axes, numbers)):
            copies = number == 0 and node.op_type == "Reshape" and not at.attribute("allowzero")
            sizes[axis] = source[axis] if copies else -1 if number == -1 else self._build.entry(stated, index)
        return [size if dim is None else dim for dim, size in zip(dims, sizes)]

    def _restate_sizes(self, at: Traced, step: Step) -> None:
        node, place = at.node, step.outputs[0]
        if node.op_type == "Flatten" and step.inputs[0].axis >= 0:
            return
        sizes = self._old_result_dims(at)
        if node.op_type != "Expand":
            sizes = self._mover.new_dims(sizes, place)
        elif place.axis >= 0:  # its input has been given all of that axis
            sizes[place.axis] = 1
        before = stated_sizes(node)
        self._build.resize(node, sizes)
        is_same = before is not None and np.array_equal(constant(before), constant(stated_sizes(node)))  # type: ignore[arg-type]
        self._log.changed(f"{node.op_type} freed", not is_same)

    def _rescale_parts(self, at: Traced, step: Step) -> None:
        node, axis, build = at.node, step.inputs[0].axis, self._build
        if node.op_type == "Slice":
            bounds = build.bounds(at)
            bounds[axis][:2] = (self._rescaled_bound(bound) for bound in bounds[axis][:2])
            build.set_bounds(node, bounds)
        elif node.op_type == "Split" and len(set(step.outputs)) == 1:
            node.attributes.pop("split", None)
            build.set_input(node, 1, None)
            node.resize_inputs(1)
            if build.opset >= 18:
                node.attributes["num_outputs"] = ir.AttrInt64("num_outputs", len(node.outputs))
        elif node.op_type == "Split":
            if build.opset < 13:
                raise RefusedError(
                    f"{describe(node)} would need computed sizes, which came with opset 13. Put opset13 first."
                )
            stated = input_at(node, 1)
            sizes = [
                self._trace.dims(part)[axis] if stated is None else build.entry(stated, index)
                for index, part in enumerate(node.outputs)
            ]
            node.attributes.pop("num_outputs", None)
            build.set_input(node, 1, build.vector([self._mover.rescaled(size) for size in sizes]))

    def _rescaled_bound(self, bound: Size) -> Size:
        if isinstance(bound, int) and (bound == 0 or abs(bound) >= 2**31 - 1):
            return bound
        return self._mover.rescaled(-(-bound // self._rows.size) * self._rows.size if isinstance(bound, int) else bound)

    def _offset_indices(self, at: Traced, step: Step, indices: ir.Value) -> ir.Value:
        """Every row now has the first row's indices. Each gets its own offset."""
        build, data, place = self._build, step.inputs[0], step.inputs[1]
        op, is_gather = build.op, at.node.op_type == "Gather"
        row = build.over(self._mover.old_dims(operands(at.node)[0])[data.axis], self._rows.size)
        given = indices if is_gather else op.Gather(indices, [data.axis], axis=at.rank(1) - 1)
        numbers = self._mover.row_numbers(place, self._extent(at, step, 1))
        offsets = op.Reshape(op.Mul(numbers, build.vector([row])), [-1] + [1] * (at.rank(1) - 1 - place.axis))
        # The lookup counts a negative index from the end of its row, and fails on one that would leave it.
        moved = op.Add(op.Gather(build.count(row), given), offsets)
        self._log.changed("indices given their rows")
        if is_gather:
            return moved
        return op.Add(indices, op.Mul(op.Sub(moved, given), np.sign(indexing.row_steps(at, data))))

    def _count_past_the_batch(self, at: Traced) -> None:
        """The node's inputs have gained a first axis."""
        node = at.node
        if node.op_type == "Transpose":
            perm = at.attribute("perm", range(at.rank())[::-1])
            node.attributes["perm"] = ir.AttrInt64s("perm", [0, *(axis + 1 for axis in perm)])
        elif node.op_type in (*_FIRST_AXIS_BY_DEFAULT, *_LAST_AXIS_BY_DEFAULT, *_NORMS):
            is_old_softmax = node.op_type.endswith("max") and self._build.opset < 13
            is_last = node.op_type not in _FIRST_AXIS_BY_DEFAULT
            node.attributes["axis"] = ir.AttrInt64("axis", at.axis(1 if is_old_softmax else -is_last) + 1)
        elif node.op_type.startswith("Reduce") and (axes := [axis + 1 for axis in reduced_axes(at)]):
            if self._build.opset >= (13 if node.op_type == "ReduceSum" else 18):
                self._build.set_input(node, 1, axes)
            else:
                node.attributes["axes"] = ir.AttrInt64s("axes", axes)

    def _declare_output(self, index: int, name: str) -> BatchAxis:
        rows, value = self._rows, self._model.graph.outputs[index]
        place, fixed = rows.places[value], self._mover.fixed[value]
        if not isinstance(value.type, ir.TensorType):
            return BatchAxis(0)
        if (wanted := rows.declared_place(value)) != place:
            value, place = self._mover.moved_output(value, wanted), wanted
            self._model.graph.outputs[index] = value
        if place.axis == EXTRA_AXIS:
            value.shape = ir.Shape([name, *fixed])
            self._log.note(f"output {value.name!r} had no axis for the batch, and has gained a first one")
            return BatchAxis(0, is_new=True)
        is_fixed = fixed[place.axis] is not None
        label = name if place.is_alone else f"{place.outer * place.inner}*{name}" if is_fixed else None
        relabel(value, place.axis, label)
        return BatchAxis(place.axis, *place.factors())


def _fixed_dims(rows: Rows) -> dict[ir.Value, tuple[int | None, ...]]:
    """The traced dims that are the same on every feed of the traced batch size."""
    trace, tracer = rows.trace, rows.trace.tracer
    shapes, is_static = Shapes(tracer.model), True
    for port in tracer.inputs:
        value = tracer.values[port.name]
        dims = tuple(
            rows.size if axis == rows.axes.get(port.name) else dim for axis, dim in enumerate(shapes.dims(value) or ())
        )
        shapes.assume(value, Inferred(value.dtype, dims))
        is_static = is_static and all_fixed(dims) and port.name in rows.axes  # any other input may hold a size
    if is_static:
        return {value: trace.dims(value) for value in trace.values}
    fixed = {}
    for value in trace.values:
        found = shapes.dims(value) or [None] * len(trace.dims(value))
        fixed[value] = tuple(dim if isinstance(dim, int) else None for dim in found)
    return fixed
