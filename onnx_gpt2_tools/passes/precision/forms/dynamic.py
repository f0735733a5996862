"""The form whose layer rounds its input too, as the model runs, and then works in integers.

The weight has integer codes, and one scale for each of the layer's results. The input becomes unsigned bytes around
128. Each row of the input, or each image, has a step of its own, so that a result depends neither on padding nor on
the rest of its batch:

    result = the integer sums * the weight's scale * the input's step

A product's weight has 7 bits, since x86 without VNNI adds pairs of products in 16.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .... import ops
from ....protos.noise import TINY
from ....rewriting.site import Site
from ...opset.runtime import ALWAYS_RUNS, gap
from ..arrays import FLOAT
from ..storing import Stored
from .integer import LARGEST_BYTE, rounded_to_bytes
from .per_column import PerColumn

_ZERO_POINT = np.uint8(128)  # the byte that stands for 0


@dataclass(frozen=True)
class Dynamic(PerColumn):
    portable: bool = False  # standard ops only
    slowness = 0.0
    rounds_whole_rows = True

    @property
    def precision(self) -> str:
        return "int8 with dynamic activations"

    def pack(self, codes: np.ndarray, scales: np.ndarray) -> tuple[ir.Tensor, ir.Tensor]:
        if self.weight.is_matrix:
            return super().pack(codes, scales)
        kernels = self.unflattened(codes.T).view(np.uint8) + _ZERO_POINT  # ConvInteger is four times as slow if signed
        channel_scales = self.unflattened(scales.T)[:, 0]  # [channels, 1, ...], to line up with the result
        return ir.Tensor(kernels), ir.Tensor(channel_scales)

    def as_kernel_sees(self, x: np.ndarray) -> np.ndarray:
        return rounded_to_bytes(x)

    def multiply(self, site: Site, x: ir.Value, stored: Stored) -> ir.Value:
        op = site.op
        codes, scales = self.as_multiplied(op, stored)
        rounded, steps = site.once(("rounded", x), lambda: _round_input(site, x, [-1]))
        if self.portable:
            sums = op.MatMulInteger(rounded, codes, _ZERO_POINT)
            product = op.Mul(op.Cast(sums, to=int(FLOAT)), scales)
        else:
            product = op.MatMulIntegerToFloat(rounded, codes, 1.0, scales, _ZERO_POINT, domain=ops.RUNTIME_DOMAIN)
        return op.Mul(product, steps)

    def convolve(self, site: Site, x: ir.Value, stored: Stored) -> ir.Value:
        op = site.op
        rank = len(self.weight.shape)
        image_axes = list(range(1, rank))
        rounded, steps = site.once(("rounded image", x), lambda: _round_input(site, x, image_axes))
        sums = op.ConvInteger(rounded, stored["codes"], _ZERO_POINT, _ZERO_POINT, **site.node.attributes)
        result = op.Mul(op.Cast(sums, to=int(FLOAT)), op.Mul(steps, stored["scales"]))
        bias = site.input(2)
        if bias is None:
            return result
        per_channel = [-1] + [1] * (rank - 2)
        return op.Add(result, op.Reshape(site.cast(bias, FLOAT), per_channel))


def _round_input(site: Site, x: ir.Value, axes: list[int]) -> list[ir.Value]:
    """Bytes, and the size of their step, which is shared along `axes`."""
    op = site.op
    peaks = op.ReduceMax(op.Abs(x), axes=axes)
    steps = op.Add(op.Div(peaks, float(LARGEST_BYTE)), TINY)  # never 0, even for silence
    in_steps = op.Div(x, steps)
    if gap("QuantizeLinear", ALWAYS_RUNS, site.opset):  # ONNX Runtime has no kernel for it at this opset
        shifted = op.Add(op.Round(in_steps), float(_ZERO_POINT))
        return [op.Cast(shifted, to=int(ir.DataType.UINT8)), steps]
    return [op.QuantizeLinear(in_steps, 1.0, _ZERO_POINT), steps]
