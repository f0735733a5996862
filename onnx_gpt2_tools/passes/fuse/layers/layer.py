"""A layer's weight and bias, seen alike whichever op holds them."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ....graph.values import is_dequantised
from ....rewriting.site import Site, require
from .affine import Channels, stored

LINEAR = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)


class Layer:
    """Its weight is viewed as [group, rows, columns, kernel], with the outputs along the rows or the columns."""

    def __init__(self, site: Site) -> None:
        """Declines unless the weight is a constant that may be rewritten."""
        self.site, self.op_type, self.weight = site, site.node.op_type, site.input(1)
        quantised = any(is_dequantised(value) for value in site.inputs)
        require(not quantised, f"the {self.op_type} is quantised, and would then round differently")
        self.tensor = stored(site, self.weight, f"the {self.op_type}'s weight")
        require(self.tensor.dtype in _FLOATS, f"the {self.op_type}'s weight is {self.tensor.dtype.name.lower()}")
        dims = self.tensor.shape.numpy()
        self.is_conv, self.is_matrix = self.op_type.startswith("Conv"), self.op_type in ("Gemm", "MatMul")
        groups = site.attribute("group") if self.is_conv else 1
        is_whole = len(dims) > 2 if self.is_conv else len(dims) == 1 + self.is_matrix
        is_whole = is_whole and 0 not in dims and groups > 0 and dims[0] % groups == 0
        require(is_whole, f"the {self.op_type}'s weight is not one matrix or kernel")
        self._view = (groups, dims[0] // groups, math.prod(dims[1:2]), math.prod(dims[2:]))
        by_rows = self.op_type in ("Conv", "BatchNormalization") or (
            self.op_type == "Gemm" and site.attribute("transB")
        )
        self._output_axis = 1 if by_rows else 2
        self._rank = len(dims) if self.is_conv else 2 if self.op_type == "Gemm" else site.shapes.rank(site.x)
        require(self.is_matrix or self._rank, "the rank of its input is unknown")

    def channels(self, of_input: bool = False) -> Channels:
        count = self._view[0] * self._view[self._axis(of_input)]
        axis = -1 if self.is_matrix else 1 - (self._rank or 0)
        return Channels(count, -2 if of_input and self.site.attribute("transA") else axis, self._rank)

    def _axis(self, of_input: bool) -> int:
        return 3 - self._output_axis if of_input else self._output_axis

    def factors(self, by_channel: np.ndarray, of_input: bool = False) -> np.ndarray:
        """One value for each channel, shaped to multiply the view of the weight."""
        shape = [self._view[0], 1, 1, 1]
        shape[self._axis(of_input)] = -1
        return by_channel.reshape(shape)

    def bias(self) -> np.ndarray:
        if (bias := self.site.input(2)) is None:
            return np.zeros(self.channels().count)
        return stored(self.site, bias, f"the {self.op_type}'s bias").numpy().astype(np.float64) * self.site.attribute(
            "beta", 1
        )

    def response(self, shift: np.ndarray) -> np.ndarray:
        """What each output channel gains if each input channel is shifted."""
        summed, kept = ("r", "c") if self._output_axis == 2 else ("c", "r")
        weight = self.tensor.numpy().reshape(self._view)
        gains = np.einsum(f"grck,g{summed}->g{kept}", weight, shift.reshape(self._view[0], -1), dtype=np.float64)
        return gains.ravel() * self.site.attribute("alpha", 1)

    def scaled(self, factors: np.ndarray) -> ir.TensorProtocol:
        """The weight times `factors`. It is computed whenever it is read, so that one weight at most is in memory."""
        tensor, view, dtype = self.tensor, self._view, self.tensor.dtype.numpy()
        weight, others = tensor.numpy().reshape(view), tuple(axis for axis in range(4) if factors.shape[axis] == 1)
        before = np.maximum(weight.max(others, keepdims=True), -weight.min(others, keepdims=True))  # by channel
        self.check_range(after := before * np.abs(factors))
        loses_digits = dtype == np.float16 and ((after > 0) & (after < np.minimum(before, np.finfo(dtype).tiny))).any()
        require(not loses_digits, "the fused weights would be too small for float16")

        def compute() -> ir.Tensor:
            result = np.multiply(weight, factors, out=np.empty(view, dtype), casting="same_kind")
            return ir.Tensor(result.reshape(tensor.shape.numpy()))

        return ir.LazyTensor(compute, tensor.dtype, ir.Shape(tensor.shape.numpy()))

    def check_range(self, values: np.ndarray) -> None:
        dtype = self.tensor.dtype.numpy()
        require((np.abs(values) <= np.finfo(dtype).max).all(), f"the fused weights would not be finite in {dtype.name}")
