"""Weights for which 8 bits are a risk that only data could rule out. Without any data, they get more.

There are three kinds: the smallest weights, a layer that must cancel a large offset, and a filter bank. The last two
are looked for only among the layers that read raw values: the model's inputs, before any other layer has had them.
"""

from __future__ import annotations

import math
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ... import ops
from ...graph.values import constant, input_at, is_op, only_reader, walk
from .uses import Use
from .weights import Weight

_SMALL = 0.25  # of the mean size of the model's weights
_SMALL_SHARE = 0.03  # of all weights: to keep so few in 16 bits costs next to nothing
_LARGE_OFFSET = 1.0  # a layer's results are usually of about this size
_HUGE_OFFSET = 32  # times float16's error, that is as much as 8 bits have without an offset
_FILTER_TAPS = 64  # no learnt kernel is so long, and no Fourier basis shorter

# Places among a node's inputs
_BIAS = 2  # of a Gemm or a Conv
_MEAN = 3  # of a BatchNormalization
_VARIANCE = 4


class Risk(NamedTuple):
    reason: str
    allows_16_bits: bool = True


def risky_weights(model: ir.Model, weights: list[Weight]) -> dict[Weight, Risk]:
    risks = dict.fromkeys(_smallest(weights), Risk("so small a weight saves little and can matter much"))
    layers = {use.node for weight in weights for use in weight.uses}
    raw = _raw_values(model, layers)
    for weight in weights:
        for use in weight.uses:
            if raw.isdisjoint(use.node.inputs):
                continue
            offset = _cancelled_offset(use)
            if offset > _LARGE_OFFSET:
                reason = "it meets a large offset in the model's input"
                risks[weight] = Risk(reason, allows_16_bits=offset < _HUGE_OFFSET)
            elif _is_filter_bank(weight, use):
                risks[weight] = Risk("it is a filter bank")
    return risks


def _smallest(weights: list[Weight]) -> list[Weight]:
    """A network's first layers are narrow, and every later one inherits their error."""
    total = sum(weight.size for weight in weights)
    small = [weight for weight in weights if weight.size < _SMALL * total / len(weights)]
    small.sort(key=lambda weight: weight.size)
    running_totals = accumulate(weight.size for weight in small)
    return [weight for weight, so_far in zip(small, running_totals) if so_far <= _SMALL_SHARE * total]


def _raw_values(model: ir.Model, layers: set[ir.Node]) -> set[ir.Value | None]:
    """The inputs that may hold measurements, and what is made of them before any layer."""
    raw: set[ir.Value | None] = {value for value in model.graph.inputs if _may_hold_measurements(value.dtype)}
    past_a_layer: set[ir.Value | None] = set()
    for node in walk(model.graph):
        if node in layers or past_a_layer.intersection(node.inputs):
            past_a_layer.update(node.outputs)
        elif raw.intersection(node.inputs) and not is_op(node, *ops.MEASURES):
            raw.update(node.outputs)
    return raw


def _may_hold_measurements(dtype: ir.DataType | None) -> bool:
    """Floats, a picture's bytes or a sound's 16-bit samples. Wider integers are ids."""
    if dtype is None:
        return False
    return dtype.is_floating_point() or dtype in (ir.DataType.UINT8, ir.DataType.INT16)


def _cancelled_offset(use: Use) -> float:
    """What a standardiser behind the layer, or folded into it, takes away, as a multiple of what it leaves.

    It cancels the inputs' mean, but not the rounding error that the mean multiplies.
    """
    offset = _magnitude(input_at(use.node, _BIAS))
    node = only_reader(use.node.outputs[0])
    while node is not None and is_op(node, *ops.ARITHMETIC):
        operand = max(map(_magnitude, node.inputs))
        if not operand:  # it meets no constant
            break
        if is_op(node, "Mul"):
            offset *= operand
        elif is_op(node, "Div"):
            offset /= operand
        else:
            offset = max(offset, operand)
        node = only_reader(node.outputs[0])
    if node is None or not is_op(node, "BatchNormalization"):
        return offset
    mean = _magnitude(input_at(node, _MEAN))
    variance = _magnitude(input_at(node, _VARIANCE))
    return max(offset, mean) / math.sqrt(variance) if variance else offset


def _magnitude(value: ir.Value | None) -> float:
    """The root mean square of a constant, or else 0."""
    array = constant(value)
    if array is None or not array.size:
        return 0.0
    return math.sqrt(np.square(array, dtype=np.float64).mean())


def _is_filter_bank(weight: Weight, use: Use) -> bool:
    """A spectrogram's quiet bands lie far below what rounding would leak into them from the loud ones."""
    if not is_op(use.node, "Conv") or len(weight.shape) <= 2:
        return False
    _, input_channels, *kernel = weight.shape
    return input_channels == 1 and max(kernel) >= _FILTER_TAPS
