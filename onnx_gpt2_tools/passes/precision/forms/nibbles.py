"""The standard form of 4 bits: a tensor of type int4, which DequantizeLinear turns into floats.

Its blocks, each with a scale, lie along the axis that the layer sums over. It needs opset 21, and suits any layer but a
lookup. Where a MatMul follows, ONNX Runtime reads the two nodes as one MatMulNBits.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from ....graph.editor import Builder
from ....rewriting.workspace import Workspace
from ..rounding import Grid
from ..storing import Stored, replace_weight
from .integer import BLOCK, IntegerForm


@dataclass(frozen=True)
class Nibbles(IntegerForm):
    OPSET = 21
    SHORTEST_AXIS = BLOCK // 2  # one that fills less of a block is not worth a scale

    @property
    def grid(self) -> Grid:
        return Grid(self.bits, BLOCK)

    @property
    def axis(self) -> int:
        return self.weight.main_use.summed_axis

    @property
    def height(self) -> int:
        return self.weight.shape[self.axis]

    def matrix(self) -> np.ndarray:
        """A row for each place along the summed axis."""
        return self.flattened()

    def pack(self, codes: np.ndarray, scales: np.ndarray) -> tuple[ir.Tensor, ir.Tensor]:
        codes = codes[: self.height]  # the last block needs no padding
        if not self.weight.is_matrix:
            codes = self.unflattened(codes)
            scales = self.unflattened(scales)
        return ir.Tensor(codes, ir.DataType.INT4), ir.Tensor(scales)

    def dequantised(self, op: Builder, stored: Stored) -> ir.Value:
        """A product's matrix comes out as [K, N], and any other weight in its own layout."""
        axis = 0 if self.weight.is_matrix else self.axis
        return op.DequantizeLinear(stored["codes"], stored["scales"], axis=axis, block_size=BLOCK)

    def connect(self, space: Workspace, stored: Stored) -> None:
        if self.weight.is_matrix:
            super().connect(space, stored)
        else:  # its layers stay as they are
            compute = partial(self.dequantised, stored=stored)
            replace_weight(space.editor, self.weight.value, self.weight.tensor.dtype, compute)
