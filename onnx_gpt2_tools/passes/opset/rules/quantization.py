"""QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from ....rewriting.site import Replacement, Site, require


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


def precision_before_23(s: Site) -> None:
    """The scale's type was always that of the arithmetic, and of the float side."""
    x, scale, zero = s.first_inputs(3)
    quantizes = s.node.op_type == "QuantizeLinear"
    if dtype := s.pop("precision" if quantizes else "output_dtype"):
        scale = s.cast(scale, T(dtype))
    if quantizes and s.type(x) and s.type(scale) and not s.has_type(x, T.INT32):
        x = s.cast(x, s.dtype(scale))
    s.set_inputs(x, scale, zero)
