"""Moves nodes to the other layout.

Each is replaced by one that reads transposed operands, and whose results are transposed back. A Transpose of a
Transpose is always written as one, or as none, so those between two moved nodes end up unused.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from ....graph import schemas
from ....graph.values import attribute, is_op, producer
from ....rewriting.workspace import Workspace
from .nodes import MovedNode, Order, inverse, is_identity
from .regions import takes_any_layout


def move(space: Workspace, chosen: list[MovedNode]) -> None:
    """The nodes are of one graph, which must be sorted afterwards."""
    by_node = {moved.node: moved for moved in chosen}
    in_order = [by_node[node] for node in chosen[0].node.graph or () if node in by_node]
    tensors = list(dict.fromkeys(value for moved in in_order for value in moved.orders))
    mover = _Mover(space)
    for moved in in_order:
        mover.replace(moved)
    for tensor in tensors:
        mover.serve_other_readers(space.editor.current(tensor))
    space.editor.remove_if_unused(*mover.released)


class _Mover:
    def __init__(self, space: Workspace) -> None:
        self.released: list[ir.Value | None] = []  # what may have become unused
        self._shapes = space.shapes
        self._editor = space.editor
        self._made: dict[tuple[ir.Value, Order], ir.Value] = {}  # by the tensor that is transposed, and how

    def replace(self, moved: MovedNode) -> None:
        node = moved.node
        inputs: list[Any] = list(node.inputs)
        for position in moved.operands:
            inputs[position] = self._transposed(inputs[position], moved.order, node)
        for position in moved.constants:
            inputs[position] = self._transposed_constant(inputs[position], moved.order)
        attributes: dict[str, Any] = dict(node.attributes)
        for name, setting in moved.settings.items():
            slot = self._input_position(node, name)
            if slot is None:
                attributes[name] = setting
            else:
                inputs += [None] * (slot + 1 - len(inputs))
                inputs[slot] = np.array(setting, self._index_type(node))

        results = self._editor.add(node, node.op_type, inputs, len(node.outputs), **attributes)
        self._editor.inherit(results[0], node)
        back = inverse(moved.result_order)
        self._put_in_place_of(node, [self._transposed(result, back, node) for result in results])

    def serve_other_readers(self, value: ir.Value) -> None:
        """Let the Transposes and Shapes of a tensor do without a Transpose that is only made for them."""
        for reader in value.consumers():
            if is_op(reader, "Transpose") and takes_any_layout(reader, value):
                result = self._transposed(value, tuple(self._shapes.permutation(reader) or ()), reader)
                if result is not reader.outputs[0]:
                    self._put_in_place_of(reader, [result])
        transpose = producer(value, "Transpose")
        readers = value.consumers()
        if transpose is None or value.is_graph_output():
            return
        if all(is_op(reader, "Shape") and takes_any_layout(reader, value) for reader in readers):
            for reader in readers:
                self._measure_before(transpose, reader)

    def _measure_before(self, transpose: ir.Node, shape: ir.Node) -> None:
        perm = self._shapes.permutation(transpose) or []
        axes = perm[attribute(shape, "start") : attribute(shape, "end")]
        op = self._editor.before(shape)
        self._put_in_place_of(shape, [op.Gather(op.Shape(transpose.inputs[0]), axes)])

    def _transposed(self, value: ir.Value, order: Order, before: ir.Node) -> ir.Value:
        source: Any = value
        transpose = producer(value, "Transpose")
        if transpose and (perm := self._shapes.permutation(transpose)):
            source = transpose.inputs[0]
            order = tuple(perm[axis] for axis in order)
        if is_identity(order):
            return source
        if (source, order) not in self._made:
            self._made[source, order] = self._editor.before(before).Transpose(source, perm=list(order))
            self.released.append(self._made[source, order])
        return self._editor.current(self._made[source, order])

    def _transposed_constant(self, value: ir.Value, order: Order) -> ir.Value:
        if (value, order) not in self._made:
            tensor = self._shapes.tensor(value)
            assert tensor is not None
            array = tensor.numpy()
            leading = (1,) * (len(order) - array.ndim)
            transposed = array.reshape(leading + array.shape).transpose(order).copy()
            name = self._editor.fresh_name(f"{value.name}_transposed")
            self._made[value, order] = self._editor.initializer(name, ir.Tensor(transposed))
        return self._made[value, order]

    def _put_in_place_of(self, node: ir.Node, values: list[ir.Value]) -> None:
        for old, new in zip(node.outputs, values):
            self._editor.redirect(old, new)
        self.released += node.inputs
        self._editor.remove(node)

    def _input_position(self, node: ir.Node, name: str) -> int | None:
        """None if the setting is an attribute in the node's opset."""
        schema = schemas.schema(node.op_type, self._shapes.version(node))
        names = [port.name for port in schema.inputs] if schema else []
        return names.index(name) if name in names else None

    def _index_type(self, node: ir.Node) -> np.dtype[Any]:
        """A Slice's axes must have the type of its starts."""
        dtype = self._shapes[node.inputs[1]].dtype if is_op(node, "Slice") else None
        return (dtype or ir.DataType.INT64).numpy()
