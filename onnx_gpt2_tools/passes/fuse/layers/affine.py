"""Nodes that scale and shift each channel by constants."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ....graph.values import is_op
from ....rewriting.site import Site, decline, require


@dataclass(frozen=True)
class Channels:
    """Where they lie in a tensor."""

    count: int
    axis: int  # counted from the end
    rank: int | None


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
    def scales(self) -> bool:
        return bool((self.scale != 1).any())

    @property
    def shifts(self) -> bool:
        return bool(self.shift.any())


def affine_input(site: Site, node: ir.Node | None) -> ir.Value | None:
    """The tensor that a node may be scaling or shifting by stored values."""
    if node is not None and is_op(node, "BatchNormalization"):
        return node.inputs[0]
    if node is None or not is_op(node, "Add", "Sub", "Mul", "Div") or site.opset < 7:
        return None
    variables = [value for value in node.inputs if value and not _is_stored(site, value)]
    return variables[0] if len(variables) == 1 and (node.op_type != "Div" or variables[0] is node.inputs[0]) else None


def _is_stored(site: Site, value: ir.Value) -> bool:
    return value.is_initializer() or site.shapes.tensor(value) is not None


def affine_of(step: Site, channels: Channels) -> Affine:
    """What a node that has an `affine_input` does. Declines if that is not one constant step for each channel."""
    with np.errstate(all="ignore"):
        found = (
            _normalisation(step, channels) if is_op(step.node, "BatchNormalization") else _arithmetic(step, channels)
        )
    require(np.isfinite([found.scale, found.shift]).all(), "its scale or shift is not finite")
    return found


def stored(site: Site, value: ir.Value, what: str) -> ir.TensorProtocol:
    if (tensor := site.shapes.tensor(value)) is None:
        is_default = value.is_initializer() and value.is_graph_input()
        decline(f"{what} is an input too, which a caller may override" if is_default else f"{what} is not a constant")
    return tensor


def _normalisation(step: Site, channels: Channels) -> Affine:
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


def _arithmetic(step: Site, channels: Channels) -> Affine:
    is_first = _is_stored(step, step.x)
    tensor = stored(step, step.input(0 if is_first else 1), "its constant")
    dims = tensor.shape.numpy()
    require(len(dims) <= (channels.rank or 1), "its constant may add axes to the result")
    fits = (size == 1 or (axis, size) == (channels.axis, channels.count) for axis, size in enumerate(dims, -len(dims)))
    require(all(fits), "its constant varies along another axis than the layer's channels")
    values = np.broadcast_to(tensor.numpy().astype(np.float64).ravel(), channels.count)
    ones, zeros = np.ones(channels.count), np.zeros(channels.count)
    match step.node.op_type:
        case "Add":
            return Affine(ones, values)
        case "Sub":
            return Affine(-ones, values) if is_first else Affine(ones, -values)
    return Affine(values if step.node.op_type == "Mul" else 1 / values, zeros)
