"""QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from ..site import Site


def per_axis_before_13(s: Site) -> None:
    """Older versions take one scale for the whole tensor, so one for each slice is spelt out."""
    (x, scale, zero), axis = s.inputs(3), s.pop("axis")
    if s.dims(scale) in ([], [1]):
        return
    shape = [-1] + [1] * (-axis - 1 if axis < 0 else s.rank() - axis - 1)

    def along_axis(value: ir.Value, dtype: T) -> ir.Value:
        return s.op.Reshape(s.cast(value, dtype), shape)

    if s.node.op_type == "DequantizeLinear":
        centred = s.cast(x, T.INT32) if zero is None else s.op.Sub(s.cast(x, T.INT32), along_axis(zero, T.INT32))
        s.replace(s.op.Mul(s.cast(centred, T.FLOAT), along_axis(scale, T.FLOAT)))
    else:
        dtype = T.UINT8 if zero is None else s.dtype(zero)
        steps = s.op.Round(s.op.Div(s.cast(x, T.FLOAT), along_axis(scale, T.FLOAT)))
        steps = steps if zero is None else s.op.Add(steps, along_axis(zero, T.FLOAT))
        s.replace(s.cast(s.op.Clip(steps, float(dtype.min), float(dtype.max)), dtype))


def quantize_before_21(s: Site) -> None:
    """Only the zero point could say what type to quantize to."""
    x, scale, zero = s.inputs(3)
    dtype = T(s.pop("output_dtype") or T.UINT8)
    if zero is None and dtype != T.UINT8:
        nought = s.const(np.zeros((), dtype.numpy()))
        s.set_inputs(x, scale, nought if s.dims(scale) == [] else s.op.Expand(nought, s.op.Shape(scale)))


def precision_before_23(s: Site) -> None:
    """The scale's type was always that of the arithmetic, and of the float side."""
    x, scale, zero = s.inputs(3)
    quantizes = s.node.op_type == "QuantizeLinear"
    if dtype := s.pop("precision" if quantizes else "output_dtype"):
        scale = s.cast(scale, T(dtype))
    if quantizes and s.facts.of(x).type and s.facts.of(scale).type and not s.has_type(x, T.INT32):
        x = s.cast(x, s.dtype(scale))
    s.set_inputs(x, scale, zero)
