"""Finds a model's weights by what the graph does with them.

A weight is a float constant of two or more axes that a layer looks rows up in, or multiplies with data. Data is what
comes from the contents of the model's inputs. So a constant that only meets positions, as the frequencies of a rotary
embedding do, is no weight, and keeps its precision.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from ... import ops, protos
from ...graph.values import constant_tensor, defined_values, describe, is_op, nested_graphs, subgraphs, walk
from ...signature.names import suggests_positions
from .arrays import FLOAT, HALF, peak
from .uses import Use, uses_of


@dataclass(frozen=True, eq=False)
class Weight:
    value: ir.Value
    tensor: ir.TensorProtocol
    uses: list[Use]  # the main one last
    number: int  # among those of its model, by which it is found again in a copy

    @property
    def size(self) -> int:
        """In values."""
        return self.tensor.size

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape.numpy())

    @cached_property
    def peak(self) -> float:
        return peak(self.tensor.numpy())

    @property
    def dtype_name(self) -> str:
        return protos.dtype_name(self.tensor.dtype)

    @property
    def main_use(self) -> Use:
        """Of a table that is tied to the head, it is the head's product."""
        return self.uses[-1]

    @property
    def layer(self) -> ir.Node:
        """The node by which reports name it."""
        return self.main_use.node

    @property
    def label(self) -> str:
        return f"{describe(self.layer)}, weight {self.value.name!r}"

    @property
    def kinds(self) -> set[str]:
        return {use.kind for use in self.uses}

    @property
    def is_matrix(self) -> bool:
        """Whether every use can be rewritten to read it in another layout."""
        channel_axes = {use.channel_axis for use in self.uses}
        return self.kinds <= {"product", "lookup"} and len(channel_axes) == 1

    @property
    def is_product(self) -> bool:
        """Whether it is such a matrix, and is multiplied. It may be looked up too."""
        return self.is_matrix and "product" in self.kinds

    @property
    def is_table(self) -> bool:
        """Whether it is such a matrix, and is only looked up."""
        return self.is_matrix and "product" not in self.kinds


def find_weights(model: ir.Model) -> list[Weight]:
    data = _data(model)
    weights: list[Weight] = []
    for graph in nested_graphs(model.graph):
        for value in defined_values(graph):
            tensor = constant_tensor(value)
            if tensor is None or not _may_be_a_weight(tensor):
                continue
            if uses := _uses_as_a_weight(value, tensor, data):
                weights.append(Weight(value, tensor, uses, len(weights)))
    return weights


def _may_be_a_weight(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype in (FLOAT, HALF) and len(tensor.shape) >= 2 and tensor.size > 0


def _uses_as_a_weight(value: ir.Value, tensor: ir.TensorProtocol, data: set[ir.Value | None]) -> list[Use]:
    readers = uses_of(value, tensor, data)
    layers = [use for use in readers if use and _is_a_layer(use.node, data)]
    uses = sorted(layers, key=_lookups_first)
    if layers and len(layers) < len(readers):  # whatever else reads it must find it in its old layout
        uses.insert(0, Use(layers[0].node, -1, "other"))
    return uses


def _is_a_layer(node: ir.Node, data: set[ir.Value | None]) -> bool:
    return is_op(node, "Gather") or not data.isdisjoint(node.inputs)


def _lookups_first(use: Use) -> tuple[bool, str]:
    """And then by name, so that every copy of the model has the same order."""
    return use.kind != "lookup", describe(use.node)


def _data(model: ir.Model) -> set[ir.Value | None]:
    """The values that come from the inputs' contents. Shapes and what is counted from positions do not."""
    data: set[ir.Value | None] = {value for value in model.graph.inputs if not suggests_positions(value.name)}
    for node in walk(model.graph):
        bodies = subgraphs(node)
        data.update(value for body in bodies for value in body.inputs)
        if bodies or _makes_data(node) or not data.isdisjoint(inputs_read(node)):
            data.update(node.outputs)
    return data


def _makes_data(node: ir.Node) -> bool:
    """Noise counts as data, and so does an embedding, even that of a position."""
    if is_op(node, "Gather"):
        table = constant_tensor(node.inputs[0])
        return table is not None and len(table.shape) > 1
    return node.op_type in ops.RANDOM_GENERATORS


def inputs_read(node: ir.Node) -> list[ir.Value | None]:
    """Those whose values it reads, and not only their dims or type."""
    return list(node.inputs[: ops.VALUE_INPUTS.get(node.op_type)])
