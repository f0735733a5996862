"""Adds the nodes that compute sizes at run time, for a pass that turns a fixed dim into a free one.

A `Size` is a dim as such a pass holds it: a number if it is fixed, and else a tensor in the graph. The methods here
do arithmetic on both alike, and add nodes only where a tensor is involved.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import onnx_ir as ir

from ....errors import RefusedError
from ....graph import schemas
from ....graph.dims import all_fixed
from ....graph.editor import Builder, Editor
from ....graph.values import attribute, constant, opset, producer

Size = int | ir.Value  # the tensor is an int64 vector with one entry
_RANGE_OPSET = 11


def declare_dim(value: ir.Value, axis: int, dim: int | str | None) -> None:
    """Change one dim of the shape that a value declares, if it declares one."""
    if value.shape is not None and axis < len(value.shape):
        value.shape = value.shape.copy(frozen=False)
        value.shape[axis] = dim


class Building:
    """One pass's edits. `op.Mul(a, b)` adds a node in front of `node`, which the pass moves along as it works.

    Asking twice for the same node gives the same one. It does no harm to build what turns out not to be needed, since
    `finish` removes it.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.editor = Editor(model)
        self.opset = opset(model)
        self.node = model.graph[0]
        self.op = Builder(self._add)
        self._made: dict[Hashable, Sequence[ir.Value]] = {}
        self._maybe_unused: list[ir.Value | None] = []
        self._stand_ins: list[ir.Node] = []  # Identities that were a Shape or a Size

    def _add(self, op_type: str, inputs: Sequence[Any], **attributes: Any) -> Sequence[ir.Value]:
        if schemas.schema(op_type, self.opset) is None:
            raise RefusedError(f"it would need a {op_type}, which opset {self.opset} lacks. Put opset11 first.")
        # Callers write Squeeze(x, axes=[0]) in any opset, though newer ones take the axes as an input.
        if len(inputs) == 1 and (second := schemas.second_input(op_type, self.opset)) in attributes:
            inputs = [*inputs, attributes.pop(second)]
        values = self.editor.operands(inputs, self.node)
        key = (self.node.graph, op_type, *values, repr(attributes))
        if key not in self._made:
            self._made[key] = self.editor.add(self.node, op_type, values, **attributes)
            self._maybe_unused += self._made[key]
        return self._made[key]

    def _constant(self, array: np.ndarray) -> ir.Value:
        value = self.editor.constant(array, self.node)
        self._maybe_unused.append(value)
        return value

    def finish(self, *dropped: ir.Value) -> None:
        """Remove what the edits have left unused, and the `dropped` values if they are unused too."""
        for identity in self._stand_ins:
            [source] = identity.inputs
            [result] = identity.outputs
            if source is not None and not result.is_graph_output():
                result.replace_all_uses_with(source)
                self._maybe_unused.append(result)
        self.editor.remove_if_unused(*self._maybe_unused, *dropped)
        self.model.graph.sort()

    # Editing nodes

    def copy(self, node: ir.Node) -> ir.Node:
        keywords: dict[str, Any] = {**node.attributes, "domain": node.domain}
        results = self.editor.add(self.node, node.op_type, node.inputs, len(node.outputs), **keywords)
        self._maybe_unused += results
        copy = results[0].producer()
        assert copy is not None
        return copy

    def set_input(self, node: ir.Node, index: int, given: Any) -> None:
        """`given` is a value, the contents of a constant, or None to leave the input out."""
        node.resize_inputs(max(index + 1, len(node.inputs)))
        value = None if given is None else self.editor.operands([given], self.node)[0]
        self._maybe_unused += [node.inputs[index], value]
        node.replace_input_with(index, value)

    def become(self, node: ir.Node, op_type: str, inputs: Sequence[Any]) -> None:
        """Turn a node into another op. Its outputs stay the same values, so what a trace knows of them still holds."""
        node.op_type = op_type
        node.attributes.clear()
        for index, given in enumerate(inputs):
            self.set_input(node, index, given)
        self._maybe_unused += node.inputs[len(inputs) :]
        node.resize_inputs(len(inputs))

    def state_shape(self, node: ir.Node, dims: Sequence[Size]) -> None:
        """Make a Shape or a Size answer as for a tensor of these dims, whatever its input has by now."""
        if node.op_type == "Size":
            answer = self.op.Squeeze(self.vector([self.times(*dims)]), axes=[0])
        else:
            answer = self.vector(dims[attribute(node, "start", 0) : attribute(node, "end")])
        self.become(node, "Identity", [answer])
        self._stand_ins.append(node)

    # Arithmetic on sizes

    def dim(self, value: ir.Value, axis: int) -> ir.Value:
        """Measured at run time."""
        return self.op.Gather(self.op.Shape(value), [axis])

    def entry(self, vector: ir.Value, index: int) -> Size:
        known = constant(vector)
        return self.op.Gather(vector, [index]) if known is None else int(known[index])

    def vector(self, sizes: Sequence[Size]) -> ir.Value:
        """The sizes as one tensor."""
        if all_fixed(sizes):
            return self._constant(np.array(sizes, np.int64))
        parts: list[Any] = []
        for are_numbers, neighbours in groupby(sizes, lambda size: isinstance(size, int)):
            if are_numbers:
                parts.append(list(neighbours))  # one constant for them all
            else:
                parts.extend(neighbours)
        return parts[0] if len(parts) == 1 else self.op.Concat(*parts, axis=0)

    def times(self, *sizes: Size) -> Size:
        factor = math.prod(size for size in sizes if isinstance(size, int))
        values = [size for size in sizes if not isinstance(size, int)]
        if not values:
            return factor
        product = values[0]
        for value in values[1:]:
            product = self.op.Mul(product, value)
        return product if factor == 1 else self.op.Mul(product, [factor])

    def over(self, size: Size, divisor: Size) -> Size:
        if isinstance(size, int) and isinstance(divisor, int):
            return size // divisor
        if divisor == 1:
            return size
        return self.op.Div(self.vector([size]), self.vector([divisor]))

    def arange(self, size: Size) -> ir.Value:
        """0, 1, ... size - 1"""
        if isinstance(size, int):
            return self._constant(np.arange(size))
        if self.opset >= _RANGE_OPSET:
            return self.op.Range(0, self.op.Squeeze(size, axes=[0]), 1)
        all_true = self.op.ConstantOfShape(size, value=ir.tensor([True]))
        return self.op.Reshape(self.op.NonZero(all_true), [-1])

    # Rearranging tensors

    def reshape_target(self, sizes: Sequence[Size], source: Sequence[Size] = ()) -> ir.Value:
        """What makes a Reshape give these sizes. `source` has the dims of its input, if they are known.

        Shape inference sees through a Reshape only if this is a constant. So it is one wherever that can be, with 0
        for each dim that is copied from the input, and -1 for the one that is left to be worked out.
        """
        entries = list(sizes)
        for axis, (old, new) in enumerate(zip(source, sizes)):
            if old is new and not isinstance(new, int):
                entries[axis] = 0
        open_axes = [axis for axis, entry in enumerate(entries) if not isinstance(entry, int) or entry < 0]
        if len(open_axes) > 1:
            return self.vector(sizes)
        if open_axes:
            entries[open_axes[0]] = -1
        return self.vector(entries)

    def reshape(self, value: ir.Value, sizes: Sequence[Size]) -> ir.Value:
        return self.op.Reshape(value, self.reshape_target(sizes))

    def transpose(self, value: ir.Value, perm: Sequence[int]) -> ir.Value:
        """Merged with a Transpose that makes `value`, and left out if nothing moves."""
        earlier = producer(value, "Transpose")
        if earlier and (earlier_perm := attribute(earlier, "perm")):
            value = earlier.inputs[0] or value
            perm = [earlier_perm[axis] for axis in perm]
        if list(perm) == sorted(perm):
            return value
        return self.op.Transpose(value, perm=list(perm))
