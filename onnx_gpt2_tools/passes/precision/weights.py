"""Finds a model's weights by what the graph does with them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from ... import protos
from ...graph.values import (
    attribute,
    constant_tensor,
    defined_values,
    describe,
    full_op_type,
    is_op,
    nested_graphs,
    subgraphs,
    walk,
)
from ...protos.random_ops import VALUE_INPUTS
from ...rewriting.base import Log

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
SCALES = ".scales"  # how the names of the scales that these passes store end
_SIZE_INPUTS = dict.fromkeys(["Expand", "Reshape", "Tile"], slice(1, 2))
_SIZE_INPUTS |= dict.fromkeys(["ConstantOfShape", "Range"], slice(None))


class _Slot(NamedTuple):
    inputs: tuple[int, ...]
    channel_axis: int  # along which its results differ
    summed_axis: int


_SLOTS = {
    "MatMul": _Slot((0, 1), -1, -2),
    "Gemm": _Slot((0, 1), -1, -2),
    "Einsum": _Slot((0, 1), -1, -2),
    "Gather": _Slot((0,), 0, -1),
    "Conv": _Slot((1,), 0, 1),
    "ConvTranspose": _Slot((1,), 1, 0),
    **dict.fromkeys(["LSTM", "GRU", "RNN"], _Slot((1, 2), 1, 2)),
    **dict.fromkeys(["com.microsoft.Attention", "com.microsoft.FusedMatMul"], _Slot((1,), -1, -2)),
    "com.microsoft.FusedConv": _Slot((1,), 0, 1),
    "com.microsoft.EmbedLayerNormalization": _Slot((2, 3), 0, -1),
    "com.microsoft.MatMulNBits": _Slot((2,), 0, -1),
}


@dataclass(frozen=True)
class Use:
    """A `product` is x @ W with a matrix, and a `lookup` reads a matrix's rows."""

    node: ir.Node
    index: int
    kind: Literal["product", "lookup", "convolution", "other"]
    channel_axis: int = 0  # of the weight as it is stored
    summed_axis: int = 1
    dtype: ir.DataType = FLOAT  # as the node reads it


@dataclass(frozen=True, eq=False)
class Weight:
    value: ir.Value
    tensor: ir.TensorProtocol
    uses: list[Use]  # of which the last is the one to name
    number: int  # among those of its model, and so of any copy

    @property
    def size(self) -> int:
        return self.tensor.size

    @cached_property
    def peak(self) -> float:
        return peak(self.tensor.numpy())

    @property
    def dtype_name(self) -> str:
        return protos.dtype_name(self.tensor.dtype)

    @property
    def kinds(self) -> set[str]:
        return {use.kind for use in self.uses}

    @property
    def is_matrix(self) -> bool:
        """Whether every use can be rewritten to read it in another layout."""
        return self.kinds <= {"product", "lookup"} and len({use.channel_axis for use in self.uses}) == 1

    @property
    def label(self) -> str:
        return f"{describe(self.uses[-1].node)}, weight {self.value.name!r}"


def peak(array: np.ndarray) -> float:
    """The largest magnitude, or NaN."""
    return float(np.maximum(array.max(initial=0), -array.min(initial=0)))


def find_weights(model: ir.Model) -> list[Weight]:
    """Float constants that are looked up or multiplied with data. One that only meets positions, say, is no weight."""
    data, weights = _data(model), list[Weight]()
    for value in (value for graph in nested_graphs(model.graph) for value in defined_values(graph)):
        tensor = constant_tensor(value)
        if tensor is None or tensor.dtype not in (FLOAT, HALF) or len(tensor.shape) < 2 or not tensor.size:
            continue
        uses = list(_uses(value, len(tensor.shape), False, tensor.dtype))
        layers = [use for use in uses if use and (is_op(use.node, "Gather") or data.intersection(use.node.inputs))]
        if layers:
            # Whatever else reads it must find it as it was.
            others = [Use(layers[0].node, -1, "other")] * (len(layers) < len(uses))
            weights.append(Weight(value, tensor, others + sorted(layers, key=_importance), len(weights)))
    return weights


def lowerable(model: ir.Model, log: Log) -> list[Weight]:
    """Without those whose results decide a size, such as a sound's length. Outputs of two sizes cannot be compared."""
    sizing = set[ir.Node]()
    pending = [value for node in walk(model.graph) for value in node.inputs[_SIZE_INPUTS.get(node.op_type, slice(0))]]
    while pending:
        value = pending.pop()
        if (node := value.producer() if value else None) is not None and node not in sizing:
            sizing.add(node)
            pending += node.inputs[: VALUE_INPUTS.get(node.op_type)]
    weights = []
    for weight in find_weights(model):
        if node := next((use.node for use in weight.uses if use.node in sizing), None):
            log.declined(node, "its result decides a size")
        else:
            weights.append(weight)
    return weights


def _importance(use: Use) -> tuple[bool, str]:
    return use.kind != "lookup", describe(use.node)


def _uses(value: ir.Value, rank: int, is_transposed: bool, dtype: ir.DataType) -> Iterator[Use | None]:
    """Through copies, casts and transposes. None for a reader that is no layer."""
    if value.is_graph_output():
        yield None
    for node, index in value.uses():
        if is_op(node, "Identity"):
            yield from _uses(node.outputs[0], rank, is_transposed, dtype)
        elif is_op(node, "Cast") and attribute(node, "to") in (FLOAT, HALF):
            yield from _uses(node.outputs[0], rank, is_transposed, ir.DataType(attribute(node, "to")))
        elif is_op(node, "Transpose") and rank == 2 and list(attribute(node, "perm", [1, 0])) == [1, 0]:
            yield from _uses(node.outputs[0], rank, not is_transposed, dtype)
        elif (slot := _SLOTS.get(full_op_type(node))) and index in slot.inputs:
            flipped = is_transposed ^ bool(attribute(node, "transB")) ^ (index == 0 and slot.channel_axis == -1)
            axes = [slot.channel_axis % rank, slot.summed_axis % rank][:: -1 if flipped else 1]
            yield Use(node, index, _kind(node, index, rank), axes[0], axes[1], dtype)
        else:
            yield None


def _kind(node: ir.Node, index: int, rank: int) -> Literal["product", "lookup", "convolution", "other"]:
    if is_op(node, "MatMul", "Gemm") and (index, rank) == (1, 2) and not attribute(node, "transA"):
        return "product"
    if is_op(node, "Gather") and rank == 2 and attribute(node, "axis", 0) in (0, -2):
        return "lookup"
    return "convolution" if is_op(node, "Conv") else "other"


def _data(model: ir.Model) -> set[ir.Value | None]:
    """The values that come from the inputs' contents. Shapes and what is counted from positions do not."""
    data: set[ir.Value | None] = {value for value in model.graph.inputs if "position" not in str(value.name).lower()}
    for node in walk(model.graph):
        bodies = subgraphs(node)
        data.update(value for body in bodies for value in body.inputs)
        table = constant_tensor(node.inputs[0]) if is_op(node, "Gather") else None
        is_source = bodies or node.op_type.startswith("Random") or (table is not None and len(table.shape) > 1)
        if is_source or data.intersection(node.inputs[: VALUE_INPUTS.get(node.op_type)]):
            data.update(node.outputs)
    return data
