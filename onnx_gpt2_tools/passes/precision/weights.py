"""Finds a model's weights by what the graph does with them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from ... import protos
from ...errors import RefusedError
from ...graph.editor import Editor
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
from ...protos.noise import MASKING
from ...protos.random_ops import VALUE_INPUTS
from ...rewriting.base import Log
from ...text import listing

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_SCALES = (".scales", ".columns")  # how the names of the scales that these passes store end
_MIN_VALUES, _MIN_SHARE = 256, 0.01  # of the mean size: a smaller weight saves too little for the risk
_CUTTING = ("Split", "Slice", "Concat")
_RESHAPING = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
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
    def is_product(self) -> bool:
        """Whether it is such a matrix, and is multiplied."""
        return self.is_matrix and "product" in self.kinds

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
        uses = list(_uses(_View(value, tuple(range(len(tensor.shape))), tensor.dtype), data))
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
        elif weight.kinds == {"lookup"} and _holds_whole_numbers(weight):
            log.declined(weight.uses[-1].node, "its table holds whole numbers, such as ids")
        else:
            weights.append(weight)
    return weights


def _holds_whole_numbers(weight: Weight) -> bool:
    values = weight.tensor.numpy()
    last_row = values[-1]  # which spares nearly every table a full reading
    return bool((last_row % 1 == 0).all() and (values % 1 == 0).all()) and weight.peak > 1


def worth_shrinking(model: ir.Model, log: Log) -> list[Weight]:
    """Of the lowerable ones. One with a value like a masking constant has no scale that suits the rest."""
    found = [weight for weight in lowerable(model, log) if not str(weight.value.name).endswith(_SCALES)]
    least = max(_MIN_VALUES, _MIN_SHARE * sum(weight.size for weight in found) / max(1, len(found)))
    large = [weight for weight in found if weight.size >= least]
    for weight in (weight for weight in large if not weight.peak < MASKING):
        log.declined(weight.uses[-1].node, "its weight holds a NaN, an infinity or a masking constant")
    return [weight for weight in large if weight.peak < MASKING]


def store(
    editor: Editor, old: ir.Value, tensor: ir.TensorProtocol, parts: Mapping[str, ir.TensorProtocol]
) -> dict[str, ir.Value]:
    """Initializers for the parts of a rounded weight. Each keeps its metadata, such as what was merged into it."""
    for part in parts.values():
        part.metadata_props.update(tensor.metadata_props)
    return {name: editor.initializer(editor.fresh_name(f"{old.name}.{name}"), part) for name, part in parts.items()}


def no_weights(model: ir.Model, name: str, log: Log) -> RefusedError:
    if any(value.is_initializer() and len(value.const_value.shape) > 1 for value in model.graph.inputs):  # type: ignore[union-attr]
        return RefusedError(
            "its weights are listed as inputs, so a caller could replace them. "
            f"If none does, use --passes freeze-weights,{name}."
        )
    if any(str(initializer).endswith(".codes") for initializer in model.graph.initializers):
        return RefusedError("it has no weights that are not rounded already. Start from the original model.")
    reasons = "".join(f" It left {listing(nodes, 1)}: {reason}." for reason, nodes in log.refusals.items())
    return RefusedError(f"it has no weights of float32 or float16 that {name} would make smaller.{reasons}")


def _importance(use: Use) -> tuple[bool, str]:
    return use.kind != "lookup", describe(use.node)


class _View(NamedTuple):
    """A weight, or what is made of it by moving its values."""

    value: ir.Value
    axes: tuple[int, ...] | None  # the stored axis behind each of its own, unless it was reshaped
    dtype: ir.DataType
    is_whole: bool = True  # at most copied, cast or transposed


def _uses(view: _View, data: set[ir.Value | None]) -> Iterator[Use | None]:
    """None for a reader that is no layer."""
    if view.value.is_graph_output():
        yield None
    for node, index in view.value.uses():
        slot = _SLOTS.get(full_op_type(node))
        if slot and index in slot.inputs:
            yield _use(view, node, index, slot)
        elif views := _views_through(view, node, index, data):
            for further in views:
                yield from _uses(further, data)
        else:
            yield None


def _views_through(view: _View, node: ir.Node, index: int, data: set[ir.Value | None]) -> list[_View]:
    further = [view._replace(value=output) for output in node.outputs]
    if is_op(node, "Identity"):
        return further
    if is_op(node, "Cast") and attribute(node, "to") in (FLOAT, HALF):
        return [further[0]._replace(dtype=ir.DataType(attribute(node, "to")))]
    if is_op(node, "Transpose"):
        axes = view.axes or ()
        order = attribute(node, "perm", range(len(axes))[::-1])
        return [further[0]._replace(axes=tuple(axes[axis] for axis in order) if axes else None)]
    is_moved = index == 0 or is_op(node, "Concat")
    if is_op(node, *_CUTTING, *_RESHAPING) and is_moved and data.isdisjoint(node.outputs):
        kept_axes = view.axes if is_op(node, *_CUTTING) else None
        return [piece._replace(axes=kept_axes, is_whole=False) for piece in further]
    return []


def _use(view: _View, node: ir.Node, index: int, slot: _Slot) -> Use:
    if view.axes is None:
        return Use(node, index, "other", dtype=view.dtype)
    rank = len(view.axes)
    channel_axis, summed_axis = view.axes[slot.channel_axis % rank], view.axes[slot.summed_axis % rank]
    is_left_operand = index == 0 and slot.channel_axis == -1
    if bool(attribute(node, "transB")) != is_left_operand:
        channel_axis, summed_axis = summed_axis, channel_axis
    is_as_stored = view.is_whole and (rank == 2 or view.axes == tuple(range(rank)))
    return Use(
        node, index, _kind(node, index, rank) if is_as_stored else "other", channel_axis, summed_axis, view.dtype
    )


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
