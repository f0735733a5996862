"""A layer's weight and bias, seen alike whether a convolution, a matrix product or a BatchNormalization holds them."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ....graph.values import is_dequantised
from ....rewriting.site import Site, require
from .affine import ChannelAxis, stored

_CONVOLUTIONS = ("Conv", "ConvTranspose")
MATRIX_LAYERS = ("Gemm", "MatMul")
LINEAR_LAYERS = (*_CONVOLUTIONS, *MATRIX_LAYERS)  # those whose weights can take a scale
LAYER_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
_ROWS = 1
_COLUMNS = 2


class Layer:
    """Its weight is viewed as [groups, rows, columns, kernel].

    The output channels lie along the rows and the input channels along the columns, or the other way round.
    """

    def __init__(self, site: Site) -> None:
        """Declines unless the weight is a constant that may be rewritten."""
        self.site = site
        self.op_type = site.node.op_type
        self.weight = site.input(1)
        is_quantised = any(is_dequantised(value) for value in site.inputs)
        require(not is_quantised, f"the {self.op_type} is quantised, and would then round differently")
        self.tensor = stored(site, self.weight, f"the {self.op_type}'s weight")
        require(self.tensor.dtype in LAYER_TYPES, f"the {self.op_type}'s weight is {self.tensor.dtype.name.lower()}")
        self._view = self._view_dims()
        self._rank = self._data_rank()
        require(self.op_type in MATRIX_LAYERS or self._rank, "the rank of its input is unknown")
        has_outputs_in_rows = self.op_type in ("Conv", "BatchNormalization") or site.attribute("transB")
        self._output_axis = _ROWS if has_outputs_in_rows else _COLUMNS
        self._input_axis = _COLUMNS if has_outputs_in_rows else _ROWS

    def _view_dims(self) -> tuple[int, int, int, int]:
        dims = self.tensor.shape.numpy()
        groups = 1
        if self.op_type in _CONVOLUTIONS:
            groups = self.site.attribute("group")
            has_right_rank = len(dims) > 2
        else:
            has_right_rank = len(dims) == (2 if self.op_type in MATRIX_LAYERS else 1)
        is_whole = has_right_rank and 0 not in dims and groups > 0 and dims[0] % groups == 0
        require(is_whole, f"the {self.op_type}'s weight is not one matrix or kernel")
        return groups, dims[0] // groups, math.prod(dims[1:2]), math.prod(dims[2:])

    def _data_rank(self) -> int | None:
        """That of its input and of its result."""
        if self.op_type in _CONVOLUTIONS or self.op_type == "Gemm":
            return len(self.tensor.shape)
        return self.site.shapes.rank(self.site.x)

    def _weight_axis(self, of_input: bool) -> int:
        return self._input_axis if of_input else self._output_axis

    def channels(self, of_input: bool = False) -> ChannelAxis:
        """Where they lie in the layer's result, or in its input."""
        groups = self._view[0]
        count = groups * self._view[self._weight_axis(of_input)]
        if of_input and self.site.attribute("transA"):
            axis = -2
        elif self.op_type in MATRIX_LAYERS:
            axis = -1
        else:
            axis = 1 - (self._rank or 0)  # the one after the batch
        return ChannelAxis(count, axis, self._rank)

    def factors(self, by_channel: np.ndarray, of_input: bool = False) -> np.ndarray:
        """One value for each channel, shaped to multiply the view of the weight."""
        shape = [self._view[0], 1, 1, 1]
        shape[self._weight_axis(of_input)] = -1
        return by_channel.reshape(shape)

    def bias(self) -> np.ndarray:
        """What the layer adds, in float64."""
        bias = self.site.input(2)
        if bias is None:
            return np.zeros(self.channels().count)
        values = stored(self.site, bias, f"the {self.op_type}'s bias").numpy()
        return values.astype(np.float64) * self.site.attribute("beta", 1)

    def response(self, shift: np.ndarray) -> np.ndarray:
        """What each output channel gains if each input channel is shifted."""
        weight = self.tensor.numpy().reshape(self._view)
        shift_by_group = shift.reshape(self._view[0], -1)
        equation = "grck,gr->gc" if self._input_axis == _ROWS else "grck,gc->gr"
        gains = np.einsum(equation, weight, shift_by_group, dtype=np.float64)
        return gains.ravel() * self.site.attribute("alpha", 1)

    def scaled(self, factors: np.ndarray) -> ir.TensorProtocol:
        """The weight times `factors`. It is computed whenever it is read, so that one weight at most is in memory."""
        dims = self.tensor.shape.numpy()
        weight = self.tensor.numpy().reshape(self._view)
        self._check_scaling(weight, factors)

        def compute() -> ir.Tensor:
            result = np.multiply(weight, factors, out=np.empty(weight.shape, weight.dtype), casting="same_kind")
            return ir.Tensor(result.reshape(dims))

        return ir.LazyTensor(compute, self.tensor.dtype, ir.Shape(dims))

    def _check_scaling(self, weight: np.ndarray, factors: np.ndarray) -> None:
        """By the largest magnitude in each channel."""
        other_axes = tuple(axis for axis, size in enumerate(factors.shape) if size == 1)
        before = np.maximum(weight.max(other_axes, keepdims=True), -weight.min(other_axes, keepdims=True))
        after = before * np.abs(factors)
        self.check_range(after)
        if weight.dtype == np.float16:
            is_subnormal = (after > 0) & (after < np.finfo(np.float16).tiny)
            loses_digits = is_subnormal & (after < before)
            require(not loses_digits.any(), "the fused weights would be too small for float16")

    def check_range(self, values: np.ndarray) -> None:
        dtype = self.tensor.dtype.numpy()
        require((np.abs(values) <= np.finfo(dtype).max).all(), f"the fused weights would not be finite in {dtype.name}")
