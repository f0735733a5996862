"""Nodes that scale and shift each channel by constants: BatchNormalization, and arithmetic with a stored operand."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .... import ops
from ....graph.values import is_op
from ....rewriting.site import Site, decline, require


@dataclass(frozen=True)
class ChannelAxis:
    """Where a layer's channels lie in a tensor."""

    count: int
    axis: int  # counted from the end
    rank: int | None  # of the tensor


@dataclass(frozen=True)
class Affine:
    """x * scale + shift, with a float64 for each channel."""

    scale: np.ndarray
    shift: np.ndarray

    @classmethod
    def identity(cls, count: int) -> Affine:
        return cls(np.ones(count), np.zeros(count))

    def then(self, other: Affine) -> Affine:
        return Affine(self.scale * other.scale, self.shift * other.scale + other.shift)

    @property
    def shifts(self) -> bool:
        return bool(self.shift.any())


def affine_input(site: Site, node: ir.Node | None) -> ir.Value | None:
    """The tensor that a node may be scaling or shifting by stored values."""
    if node is None:
        return None
    if is_op(node, "BatchNormalization"):
        return node.inputs[0]
    if not is_op(node, *ops.ARITHMETIC) or site.opset < ops.NUMPY_BROADCASTING_OPSET:
        return None
    variables = [value for value in node.inputs if value and not _is_stored(site, value)]
    if len(variables) != 1:
        return None
    is_divisor = node.op_type == "Div" and variables[0] is not node.inputs[0]
    return None if is_divisor else variables[0]


def _is_stored(site: Site, value: ir.Value) -> bool:
    return value.is_initializer() or site.shapes.tensor(value) is not None


def affine_of(step: Site, channels: ChannelAxis) -> Affine:
    """What a node that has an `affine_input` does. Declines if that is not one constant step for each channel."""
    read = _normalisation if is_op(step.node, "BatchNormalization") else _arithmetic
    with np.errstate(all="ignore"):
        found = read(step, channels)
    require(np.isfinite([found.scale, found.shift]).all(), "its scale or shift is not finite")
    return found


def stored(site: Site, value: ir.Value, what: str) -> ir.TensorProtocol:
    """The constant that `value` is. Else it declines, and names the value as `what`."""
    tensor = site.shapes.tensor(value)
    if tensor is not None:
        return tensor
    if value.is_initializer() and value.is_graph_input():
        decline(f"{what} is an input too, which a caller may override")
    decline(f"{what} is not a constant")


def _normalisation(step: Site, channels: ChannelAxis) -> Affine:
    is_training = step.attribute("training_mode") or any(value.name for value in step.node.outputs[1:])
    require(not is_training and step.attribute("is_test", 1), "it is in training mode")
    require(step.attribute("spatial", 1), "it has statistics for each position")
    require(channels.rank is not None, "the rank of its input is unknown")
    require(channels.axis + (channels.rank or 0) == 1, "it normalises another axis than the layer's channels")
    arrays = [stored(step, value, "one of its parameters").numpy().astype(np.float64) for value in step.inputs[1:]]
    require([array.shape for array in arrays] == [(channels.count,)] * 4, "its parameters do not fit the channels")
    gain, bias, mean, variance = arrays
    scale = gain / np.sqrt(variance + step.attribute("epsilon"))
    return Affine(scale, bias - mean * scale)


def _arithmetic(step: Site, channels: ChannelAxis) -> Affine:
    is_constant_first = _is_stored(step, step.x)
    tensor = stored(step, step.input(0 if is_constant_first else 1), "its constant")
    dims = tensor.shape.numpy()
    require(len(dims) <= (channels.rank or 1), "its constant may add axes to the result")
    for axis, size in enumerate(dims, -len(dims)):
        is_by_channel = axis == channels.axis and size == channels.count
        require(size == 1 or is_by_channel, "its constant varies along another axis than the layer's channels")
    values = np.broadcast_to(tensor.numpy().astype(np.float64).ravel(), channels.count)
    ones = np.ones(channels.count)
    zeros = np.zeros(channels.count)
    match step.node.op_type:
        case "Add":
            return Affine(ones, values)
        case "Sub":
            return Affine(-ones, values) if is_constant_first else Affine(ones, -values)
        case "Mul":
            return Affine(values, zeros)
    return Affine(1 / values, zeros)
