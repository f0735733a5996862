"""The form that ONNX Runtime's MatMulNBits reads: 4 or 8 bits, with a scale for each block of a column.

The weight is the W [K, N] of x @ W. Its codes are unsigned bytes [N, blocks, bytes of a block], in which the middle
code stands for 0. Two codes of 4 bits share a byte, and the earlier is its lower half.

A table is stored in the same way, so that one which is tied to the head is stored once. Its rows are W's columns, and
are unpacked with standard ops. GatherBlockQuantized could do that too, but it gives zeros for an index that is out of
range, where Gather fails.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .... import ops
from ....rewriting.site import Site
from ..arrays import FLOAT
from ..rounding import Grid
from ..storing import Stored
from .integer import BLOCK, IntegerForm, rounded_to_bytes

_SMALLEST_BLOCK = 16  # that MatMulNBits takes
_WIDE_BLOCK = 2 * BLOCK
_IN_INTEGERS = 4  # at any other accuracy level, the weights are turned to floats anew on each run


@dataclass(frozen=True)
class Blocks(IntegerForm):
    @property
    def grid(self) -> Grid:
        return Grid(self.bits, self._block, signed_scales=self.bits == 4)

    @property
    def _block(self) -> int:
        has_precision_to_spare = self.bits == 8 and not self.careful
        if has_precision_to_spare and self.height % _WIDE_BLOCK == 0:  # fewer scales are faster
            return _WIDE_BLOCK
        return BLOCK if self.height > _SMALLEST_BLOCK else _SMALLEST_BLOCK

    @property
    def _middle_code(self) -> int:
        return 2 ** (self.bits - 1)

    def pack(self, codes: np.ndarray, scales: np.ndarray) -> tuple[ir.Tensor, ir.Tensor]:
        codes = codes.view(np.uint8)
        codes += self._middle_code  # in place, since a weight may be huge
        if self.bits == 4:
            codes = codes[::2] | (codes[1::2] << 4)
        columns = np.ascontiguousarray(codes.T)
        if "product" in self.weight.kinds:
            columns = columns.reshape(len(columns), len(scales), -1)
        return ir.Tensor(columns), ir.Tensor(np.ascontiguousarray(scales.T))

    def as_kernel_sees(self, x: np.ndarray) -> np.ndarray:
        """It rounds each block of a row to bytes."""
        padded = np.pad(x, ((0, 0), (0, -self.height % self._block)))
        blocks = rounded_to_bytes(padded.reshape(-1, self._block))
        return blocks.reshape(len(x), -1)[:, : self.height]

    def multiply(self, site: Site, x: ir.Value, stored: Stored) -> ir.Value:
        return site.op.MatMulNBits(
            x,
            stored["codes"],
            stored["scales"],
            domain=ops.RUNTIME_DOMAIN,
            accuracy_level=_IN_INTEGERS,
            K=self.height,
            N=self.weight.size // self.height,
            bits=self.bits,
            block_size=self._block,
        )

    def look_up(self, site: Site, indices: ir.Value, stored: Stored) -> ir.Value:
        op = site.op
        leading_dims = op.Shape(indices)
        codes = op.Cast(op.Gather(stored["codes"], indices), to=int(FLOAT))
        if self.bits == 4:  # each byte becomes [byte mod 16, byte // 16]
            shifted = op.Floor(op.Mul(op.Reshape(codes, [-1, 1]), [1, 1 / 16]))
            codes = op.Mod(shifted, 16.0, fmod=1)
        steps = op.Sub(op.Reshape(codes, [-1, self._block]), float(self._middle_code))
        scales = op.Reshape(op.Gather(stored["scales"], indices), [-1, 1])
        blocks = op.Mul(steps, scales)
        padded_width = math.ceil(self.height / self._block) * self._block
        rows = op.Reshape(blocks, op.Concat(leading_dims, [padded_width], axis=0))
        if padded_width == self.height:
            return rows
        return op.Slice(rows, [0], [self.height], [-1])
