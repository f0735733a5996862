"""The simplest integer form: the W [K, N] of x @ W as signed codes, with one scale for each column.

Standard ops turn it into floats, which runtimes do as they load the model. So it is smaller on disk, and no faster.
A W that is also a table is stored as the table, [N, K], so that a lookup reads only its own rows.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ....graph.editor import Builder
from ....rewriting.site import Site
from ..arrays import FLOAT
from ..rounding import Grid
from ..storing import Stored
from .base import FLOAT_SLOWNESS
from .integer import IntegerForm


@dataclass(frozen=True)
class PerColumn(IntegerForm):
    slowness = FLOAT_SLOWNESS

    @property
    def grid(self) -> Grid:
        return Grid(self.bits)

    @property
    def _is_stored_as_a_table(self) -> bool:
        return "lookup" in self.weight.kinds

    def pack(self, codes: np.ndarray, scales: np.ndarray) -> tuple[ir.Tensor, ir.Tensor]:
        if self._is_stored_as_a_table:
            return ir.Tensor(np.ascontiguousarray(codes.T)), ir.Tensor(np.ascontiguousarray(scales.T))
        return ir.Tensor(codes), ir.Tensor(scales[0])

    def as_multiplied(self, op: Builder, stored: Stored) -> tuple[ir.Value, ir.Value]:
        """The codes [K, N] and the scales [N]."""
        if self._is_stored_as_a_table:
            return op.Transpose(stored["codes"]), op.Reshape(stored["scales"], [-1])
        return stored["codes"], stored["scales"]

    def dequantised(self, op: Builder, stored: Stored) -> ir.Value:
        codes, scales = self.as_multiplied(op, stored)
        return op.Mul(op.Cast(codes, to=int(FLOAT)), scales)

    def look_up(self, site: Site, indices: ir.Value, stored: Stored) -> ir.Value:
        op = site.op
        codes = op.Cast(op.Gather(stored["codes"], indices), to=int(FLOAT))
        return op.Mul(codes, op.Gather(stored["scales"], indices))
