"""QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from ....graph.values import is_op, is_random
from ....rewriting.site import Replacement, Site, require
from ..runtime import gap

MOVERS = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def per_axis_before_13(s: Site) -> Replacement:
    """Older versions take one scale for the whole tensor."""
    if s.dims(s.input(1)) not in ((), (1,)):
        return as_arithmetic(s)
    s.set(axis=None)
    return None


def as_arithmetic(s: Site) -> Replacement:
    (x, scale, zero), quantizes = s.first_inputs(3), s.node.op_type == "QuantizeLinear"
    chosen = s.attribute("output_dtype", 0) if quantizes else 0
    steps_type = s.dtype(zero) if zero else T(chosen or T.UINT8) if quantizes else s.dtype()
    floats = {s.dtype(scale), s.dtype(), T(s.attribute("precision") or T.FLOAT)} if quantizes else {s.dtype(scale)}
    floats.add(T.FLOAT if quantizes else T(s.attribute("output_dtype") or T.FLOAT))
    plain = floats == {T.FLOAT} and steps_type in (T.INT8, T.UINT8, T.INT16, T.UINT16, T.INT32)
    require(
        plain and not s.attribute("block_size"), "only unblocked float32 to 8, 16 or 32 bits can be spelt as arithmetic"
    )

    def along_axis(value: ir.Value, dtype: T) -> ir.Value:
        if s.dims(scale) == ():
            return s.cast(value, dtype)
        if s.dims(scale) == (1,):
            return s.op.Reshape(s.cast(value, dtype), np.zeros(0, np.int64))
        axis = s.attribute("axis", 1)
        return s.op.Reshape(s.cast(value, dtype), [-1] + [1] * (-axis - 1 if axis < 0 else s.rank() - axis - 1))

    if quantizes:
        steps = s.op.Round(s.op.Div(x, along_axis(scale, T.FLOAT)))
        steps = steps if zero is None else s.op.Add(steps, along_axis(zero, T.FLOAT))
        return s.cast(s.op.Clip(steps, float(steps_type.min), float(steps_type.max)), steps_type)
    centred = x if zero is None else s.op.Sub(s.cast(x, T.INT32), along_axis(zero, T.INT32))
    return s.op.Mul(s.cast(centred, T.FLOAT), along_axis(scale, T.FLOAT))


def quantize_before_21(s: Site) -> None:
    """Only the zero point could say what type to quantize to."""
    x, scale, zero = s.first_inputs(3)
    dtype = T(s.pop("output_dtype") or T.UINT8)
    if zero is None and dtype != T.UINT8:
        nought = s.const(np.zeros((), dtype.numpy()))
        s.set_inputs(x, scale, nought if s.dims(scale) == () else s.op.Expand(nought, s.op.Shape(scale)))


def dequantize_before_21(s: Site) -> None:
    """Without a zero point, ONNX Runtime's optimiser takes the steps for uint8 in older opsets."""
    x, scale, zero = s.first_inputs(3)
    if zero is None and s.has_type(x, T.INT8) and (dims := s.dims(scale)) in ((), (1,)):
        s.set_inputs(x, scale, s.const(np.zeros([1] * len(dims or ()), np.int8)))


def requantize_21(s: Site) -> Replacement:
    """Quantise again behind an op that only moves dequantised int8 values, which changes none of them.

    ONNX Runtime's optimiser adds this pair where it is missing. From opset 21 it then rejects its own work.
    """
    source = s.producer(_behind_no_ops(s), "DequantizeLinear")
    if source is None or all(is_op(reader, "QuantizeLinear") for reader in _readers(s.node.outputs[0])):
        return None
    _, scale, zero = source.first_inputs(3)
    if not s.has_type(zero, T.INT8) or s.dims(scale) not in ((), (1,)) or gap("QuantizeLinear", 21, s.space.opset):
        return None
    step, offset = s.folded(scale), s.folded(zero)
    if step is None or offset is None or not _survives_requantizing(step, offset):
        return None
    moved, *rest = s.copy([source.node.outputs[0], *s.inputs[1:]])
    return (s.op.DequantizeLinear(s.op.QuantizeLinear(moved, scale, zero), scale, zero), *rest)


def _behind_no_ops(s: Site) -> ir.Value | None:
    """The first input, as the optimiser sees it."""
    value = s.input(0)
    while (found := s.producer(value, "Identity", "Dropout", "Cast", "Expand", *_NEUTRAL)) and found.inputs:
        kept: ir.Value | None = found.x
        if (neutral := _NEUTRAL.get(found.node.op_type)) is not None:
            left, right = found.first_inputs(2)
            commutes = found.node.op_type in ("Add", "Mul")
            kept = (
                left
                if found.scalar(right) == neutral
                else right
                if commutes and found.scalar(left) == neutral
                else None
            )
        if kept is None or is_random(found.node) or s.type(kept) != s.type(value):
            break
        if found.node.op_type == "Expand" and (s.dims(kept) is None or s.dims(kept) != s.dims(value)):
            break
        value = kept
    return value


def _readers(value: ir.Value) -> list[ir.Node | None]:
    """None stands for the graph's caller."""
    return [*value.consumers(), *[None] * value.is_graph_output()]


def _survives_requantizing(scale: np.ndarray, zero: np.ndarray) -> bool:
    steps = np.arange(-128, 128) - int(zero.item())
    with np.errstate(all="ignore"):
        return bool((np.rint(steps.astype(scale.dtype) * scale / scale) == steps).all())


def precision_before_23(s: Site) -> None:
    """The scale's type was always that of the arithmetic, and of the float side."""
    x, scale, zero = s.first_inputs(3)
    quantizes = s.node.op_type == "QuantizeLinear"
    if dtype := s.pop("precision" if quantizes else "output_dtype"):
        scale = s.cast(scale, T(dtype))
    if quantizes and s.type(x) and s.type(scale) and not s.has_type(x, T.INT32):
        x = s.cast(x, s.dtype(scale))
    s.set_inputs(x, scale, zero)
