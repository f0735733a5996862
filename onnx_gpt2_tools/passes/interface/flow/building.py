"""Builds the size arithmetic that both passes need, and gives nodes new sizes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import onnx_ir as ir

from ....errors import RefusedError
from ....graph import schemas
from ....graph.dims import all_fixed
from ....graph.editor import Builder, Editor
from ....graph.values import attribute, constant, input_at, is_op, opset
from .lanes import Traced

Size = int | ir.Value  # a value is an int64 vector of one
# The input that states an op's output dims. The others that can be given new sizes become a Reshape.
SIZE_INPUT = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0, "Resize": 3, "AffineGrid": 1}


def stated_sizes(node: ir.Node) -> ir.Value | None:
    return input_at(node, SIZE_INPUT[node.op_type]) if is_op(node, *SIZE_INPUT) else None


def relabel(value: ir.Value, axis: int, dim: int | str | None) -> None:
    if value.shape is not None and axis < len(value.shape):
        value.shape = value.shape.copy(frozen=False)
        value.shape[axis] = dim


class Building:
    """Nodes are made once for equal inputs, and put before `node`. `finish` removes whatever is no longer used."""

    def __init__(self, model: ir.Model) -> None:
        self.model, self.editor, self.opset = model, Editor(model), opset(model)
        self.node = model.graph[0]
        self.op = Builder(self._add)
        self._made: dict[Hashable, Sequence[ir.Value]] = {}
        self._loose: list[ir.Value | None] = []
        self._stated: list[ir.Node] = []

    def _add(self, op_type: str, inputs: Sequence[Any], **attributes: Any) -> Sequence[ir.Value]:
        if schemas.schema(op_type, self.opset) is None:
            raise RefusedError(f"it would need a {op_type}, which opset {self.opset} lacks. Put opset11 first.")
        if len(inputs) == 1 and (second := schemas.second_input(op_type, self.opset)) in attributes:
            inputs = [*inputs, attributes.pop(second)]
        values = self.editor.operands(inputs, self.node)
        key = (self.node.graph, op_type, *values, repr(attributes))
        if key not in self._made:
            self._made[key] = self.editor.add(self.node, op_type, values, **attributes)
            self._loose += self._made[key]
        return self._made[key]

    def copy(self, node: ir.Node) -> ir.Node:
        keywords: dict[str, Any] = {**node.attributes, "domain": node.domain}
        results = self.editor.add(self.node, node.op_type, node.inputs, len(node.outputs), **keywords)
        self._loose += results
        return results[0].producer() or node

    def set_input(self, node: ir.Node, index: int, given: Any) -> None:
        node.resize_inputs(max(index + 1, len(node.inputs)))
        value = next(iter(self.editor.operands([given], self.node)), None)
        self._loose += [node.inputs[index], value]
        node.replace_input_with(index, value)

    def state_shape(self, node: ir.Node, dims: Sequence[Size]) -> None:
        """Make a Shape or a Size answer as for a tensor of these dims."""
        if node.op_type == "Size":
            value = self.op.Squeeze(self.vector([self.times(*dims)]), axes=[0])
        else:
            value = self.vector(dims[attribute(node, "start", 0) : attribute(node, "end")])
        self.become(node, "Identity", [value])  # the trace knows its readers' inputs by this output
        self._stated.append(node)

    def become(self, node: ir.Node, op_type: str, inputs: Sequence[Any]) -> None:
        node.op_type = op_type
        node.attributes.clear()
        for index, given in enumerate([*inputs, *[None] * (len(node.inputs) - len(inputs))]):
            self.set_input(node, index, given)
        node.resize_inputs(len(inputs))

    def finish(self, *dropped: ir.Value) -> None:
        for node in (node for node in self._stated if not node.outputs[0].is_graph_output()):
            node.outputs[0].replace_all_uses_with(node.inputs[0])  # type: ignore[arg-type]
            self._loose.append(node.outputs[0])
        self.editor.remove_if_unused(*self._loose, *dropped)
        self.model.graph.sort()

    # Sizes

    def vector(self, sizes: Sequence[Size]) -> ir.Value:
        if all_fixed(sizes):
            return self._constant(np.array(sizes, np.int64))
        parts: list[Any] = []
        for is_number, group in groupby(sizes, lambda size: isinstance(size, int)):
            run = list(group)
            parts += [run] if is_number else run
        return parts[0] if len(parts) == 1 else self.op.Concat(*parts, axis=0)

    def _constant(self, array: np.ndarray) -> ir.Value:
        self._loose.append(value := self.editor.constant(array, self.node))
        return value

    def entry(self, vector: ir.Value, index: int) -> Size:
        known = constant(vector)
        return self.op.Gather(vector, [index]) if known is None else int(known[index])

    def dim(self, value: ir.Value, axis: int) -> ir.Value:
        return self.op.Gather(self.op.Shape(value), [axis])

    def times(self, *sizes: Size) -> Size:
        factor = int(np.prod([size for size in sizes if isinstance(size, int)]))
        values = [size for size in sizes if not isinstance(size, int)]
        if not values:
            return factor
        product = values[0]
        for other in [*values[1:], *[[factor]] * (factor != 1)]:
            product = self.op.Mul(product, other)
        return product

    def over(self, size: Size, divisor: Size) -> Size:
        if isinstance(size, int) and isinstance(divisor, int):
            return size // divisor
        return size if divisor == 1 else self.op.Div(self.vector([size]), self.vector([divisor]))

    def count(self, size: Size) -> ir.Value:
        """0, 1, ... up to `size`."""
        if isinstance(size, int):
            return self._constant(np.arange(size))
        if self.opset >= 11:
            return self.op.Range(0, self.op.Squeeze(size, axes=[0]), 1)
        return self.op.Reshape(self.op.NonZero(self.op.ConstantOfShape(size, value=ir.tensor([True]))), [-1])

    def target(self, sizes: Sequence[Size], source: Sequence[Size] = ()) -> ir.Value:
        """For a Reshape, which can copy a dim and work one out. Shape inference sees through only a constant one."""
        copied = {axis for axis, (old, new) in enumerate(zip(source, sizes)) if old is new and not isinstance(new, int)}
        open_axes = [
            axis for axis, size in enumerate(sizes) if not (isinstance(size, int) and size >= 0) and axis not in copied
        ]
        entries = {**dict.fromkeys(copied, 0), **dict.fromkeys(open_axes, -1)} if len(open_axes) <= 1 else {}
        return self.vector([entries.get(axis, size) for axis, size in enumerate(sizes)])

    def reshape(self, value: ir.Value, sizes: Sequence[Size]) -> ir.Value:
        return self.op.Reshape(value, self.target(sizes))

    def transpose(self, value: ir.Value, perm: Sequence[int]) -> ir.Value:
        if is_op(earlier := value.producer(), "Transpose") and earlier and (first := attribute(earlier, "perm")):
            value, perm = earlier.inputs[0] or value, [first[axis] for axis in perm]
        return value if list(perm) == sorted(perm) else self.op.Transpose(value, perm=list(perm))

    # Nodes

    def resize(self, node: ir.Node, sizes: Sequence[Size], source: Sequence[Size] = ()) -> None:
        """Make a node that states or reshapes to its output's dims give these. `source` is its input's, if known."""
        if node.op_type in SIZE_INPUT and node.op_type != "Reshape":
            listed = [sizes[axis] for axis in attribute(node, "axes", range(len(sizes)))]
            self.set_input(node, SIZE_INPUT[node.op_type], self.vector(listed))
        elif 0 in sizes:
            self.set_input(node, 1, self.vector(sizes))
        else:
            self.become(node, "Reshape", [node.inputs[0], self.target(sizes, source)])

    def bounds(self, at: Traced) -> dict[int, list[Size]]:
        """The start, end and step of a Slice on each axis that it names."""
        if "starts" in at.node.attributes:
            given = zip(at.sliced_axes(), at.attribute("starts"), at.attribute("ends"))
            return {axis: [start, end, 1] for axis, start, end in given}
        starts, ends = (self._as_int64(at, index) for index in (1, 2))
        steps = at.numbers("steps", 4) or [1] * len(at.sliced_axes())
        return {
            axis: [self.entry(starts, index), self.entry(ends, index), steps[index]]
            for index, axis in enumerate(at.sliced_axes())
        }

    def _as_int64(self, at: Traced, index: int) -> ir.Value:
        value = at.node.inputs[index]
        assert value is not None
        is_wide = constant(value) is not None or at.trace.content(value).dtype == np.int64
        return value if is_wide else self.op.Cast(value, to=int(ir.DataType.INT64))

    def set_bounds(self, node: ir.Node, bounds: dict[int, list[Size]]) -> None:
        if not bounds:
            return self.become(node, "Identity", node.inputs[:1])
        starts, ends, steps = zip(*bounds.values())
        if self.opset >= 10:
            return self.become(node, "Slice", [node.inputs[0], *map(self.vector, (starts, ends, list(bounds), steps))])
        if not all_fixed([*starts, *ends]):
            raise RefusedError(
                f"it would need a Slice with computed bounds, which opset {self.opset} lacks. Put opset11 first."
            )
        for name, numbers in {"starts": starts, "ends": ends, "axes": list(bounds)}.items():
            node.attributes[name] = ir.AttrInt64s(name, numbers)
        return None
