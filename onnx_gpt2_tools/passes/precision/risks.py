"""Weights for which 8 bits are a risk that only data could rule out. Without any, they get more."""

from __future__ import annotations

import math
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph.values import constant, input_at, is_op, only_reader, walk
from .weights import Use, Weight

_SMALL = 0.25  # of the mean size
_SMALL_SHARE = 0.03  # of all weights: to keep so few in 16 bits costs next to nothing
_LARGE_OFFSET = 1.0  # a layer's results are usually of about this size
_HUGE_OFFSET = 32  # times float16's error, that is as much as 8 bits have without one
_FILTER_TAPS = 64  # no learnt kernel is so long, and no Fourier basis shorter


class Risk(NamedTuple):
    reason: str
    allows_16_bits: bool = True


def risky_weights(model: ir.Model, weights: list[Weight]) -> dict[Weight, Risk]:
    risky = dict.fromkeys(_smallest(weights), Risk("so small a weight saves little and can matter much"))
    raw = _raw_values(model, {use.node for weight in weights for use in weight.uses})
    for weight in weights:
        for use in (use for use in weight.uses if raw.intersection(use.node.inputs)):
            if (offset := _cancelled_offset(use)) > _LARGE_OFFSET:
                risky[weight] = Risk("it meets a large offset in the model's input", offset < _HUGE_OFFSET)
            elif _is_filter_bank(weight, use):
                risky[weight] = Risk("it is a filter bank")
    return risky


def _smallest(weights: list[Weight]) -> list[Weight]:
    """A network's first layers are narrow, and every later one inherits their error."""
    total = sum(weight.size for weight in weights)
    small = sorted((weight for weight in weights if weight.size < _SMALL * total / len(weights)), key=lambda w: w.size)
    running_totals = accumulate(weight.size for weight in small)
    return [weight for weight, so_far in zip(small, running_totals) if so_far <= _SMALL_SHARE * total]


def _raw_values(model: ir.Model, layers: set[ir.Node]) -> set[ir.Value | None]:
    """The float inputs, and what is made of them before any layer."""
    raw: set[ir.Value | None] = {value for value in model.graph.inputs if value.dtype and _may_be_signal(value.dtype)}
    cooked: set[ir.Value | None] = set()  # a layer had a part in them
    for node in walk(model.graph):
        if node in layers or cooked.intersection(node.inputs):
            cooked.update(node.outputs)
        elif raw.intersection(node.inputs) and not is_op(node, "Shape", "Size"):
            raw.update(node.outputs)
    return raw


def _may_be_signal(dtype: ir.DataType) -> bool:
    return dtype.is_floating_point() or dtype in (ir.DataType.UINT8, ir.DataType.INT16)


def _cancelled_offset(use: Use) -> float:
    """What a standardiser behind the layer, or folded into it, takes away, as a multiple of what it leaves.

    It cancels the inputs' mean, but not the rounding error that the mean multiplies.
    """
    offset = _size(input_at(use.node, 2))
    node = only_reader(use.node.outputs[0])
    while node is not None and is_op(node, "Add", "Sub", "Mul", "Div"):
        if not (size := max(map(_size, node.inputs))):  # it meets no constant
            break
        offset = {"Mul": offset * size, "Div": offset / size}.get(node.op_type, max(offset, size))
        node = only_reader(node.outputs[0])
    if node is not None and is_op(node, "BatchNormalization") and (variance := _size(input_at(node, 4))):
        return max(offset, _size(input_at(node, 3))) / math.sqrt(variance)
    return offset


def _size(value: ir.Value | None) -> float:
    """The root mean square of a constant, or else 0."""
    array = constant(value)
    return 0.0 if array is None or not array.size else math.sqrt(np.square(array, dtype=np.float64).mean())


def _is_filter_bank(weight: Weight, use: Use) -> bool:
    """A spectrogram's quiet bands lie far below what rounding would leak into them from the loud ones."""
    shape = weight.tensor.shape.numpy()
    return is_op(use.node, "Conv") and len(shape) > 2 and shape[1] == 1 and max(shape[2:]) >= _FILTER_TAPS
