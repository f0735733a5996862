"""The forms in which a weight can be stored as integers, each with the nodes that read it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from ...rewriting.site import Site
from ..opset.runtime import ALWAYS_RUNS, gap
from .rounding import Grid
from .weights import FLOAT, Weight

Stored = Mapping[str, ir.Value]  # "codes" and "scales"
BLOCK = 32
_BYTES = {4: 0.5, 7: 1, 8: 1}  # for a value of so many bits
_CAREFUL_BYTES = 0.1  # a 64th of the rows once more in float, and their product
SLOWNESS = 0.5  # what it is worth, in bytes for each value, that a product is taken in float
_MIDDLE = np.uint8(128)


@dataclass(frozen=True)
class Form(ABC):
    weight: Weight
    bits: int
    careful: bool = False  # a product takes its loudest inputs in float, even if they are not outliers
    slowness: ClassVar[float] = 0

    def __str__(self) -> str:
        return f"int{self.bits}"

    @property
    def size(self) -> float:
        """In bytes for each value, with its scales and the padding of its last block."""
        height = self.height
        block = self.grid.block or height
        blocks = -(-height // block)
        return blocks * (block * _BYTES[self.bits] + 4) / height + _CAREFUL_BYTES * self.careful

    @property
    def cost(self) -> float:
        return self.size + self.slowness

    @property
    def height(self) -> int:
        """K, of `matrix`."""
        return self.weight.size // self.weight.tensor.shape.numpy()[self.axis]

    @property
    @abstractmethod
    def grid(self) -> Grid: ...

    @property
    def axis(self) -> int:
        """The axis of the weight that `matrix` keeps whole."""
        return self.weight.uses[-1].channel_axis

    def matrix(self) -> np.ndarray:
        """The weight as [K, N]."""
        moved = np.moveaxis(self.weight.tensor.numpy(), self.axis, 0)
        return moved.reshape(len(moved), -1).T

    def _restored(self, rows: np.ndarray) -> np.ndarray:
        """An array of as many rows as are kept whole, in the weight's own layout."""
        others = (
            np.delete(self.weight.tensor.shape.numpy(), self.axis)
            if rows[0].size > 1
            else [1] * (len(self.weight.tensor.shape) - 1)
        )
        return np.ascontiguousarray(np.moveaxis(rows.reshape(len(rows), *others), 0, self.axis))

    def as_rounded(self, rows: np.ndarray) -> np.ndarray:
        """A product's input as its kernel sees it."""
        return rows

    @abstractmethod
    def pack(self, codes: np.ndarray, scales: np.ndarray) -> tuple[ir.Tensor, ir.Tensor]:
        """The tensors to store, from what `quantise` gives."""

    def whole(self, site: Site, stored: Stored) -> ir.Value:
        """The float weight: as [K, N] if it `is_matrix`, or else as it was."""
        raise NotImplementedError

    def multiply(self, site: Site, x: ir.Value, stored: Stored) -> ir.Value:
        # Beside the codes: ONNX Runtime does not load a subgraph that dequantises those of an outer graph.
        home = site if (graph := stored["codes"].graph) in (None, site.node.graph) else Site(site.space, graph[0])
        [matrix] = home.once(stored["codes"], lambda: [self.whole(home, stored)])
        return site.op.MatMul(x, matrix)

    def look_up(self, site: Site, indices: ir.Value, stored: Stored) -> ir.Value:
        raise NotImplementedError


@dataclass(frozen=True)
class Blocks(Form):
    """For ONNX Runtime's MatMulNBits: [N, blocks, bytes]. A lookup reads the same bytes, with standard ops.

    GatherBlockQuantized could too, but it gives zeros for an index that is out of range, where Gather fails.
    """

    @property
    def grid(self) -> Grid:
        # With 8 bits there is precision to spare, and fewer scales are faster.
        is_wide = self.bits == 8 and not self.careful
        block = 2 * BLOCK if is_wide and self.height % (2 * BLOCK) == 0 else BLOCK if self.height > 16 else 16
        return Grid(self.bits, block, signed_scales=self.bits == 4)

    def pack(self, codes: np.ndarray, scales: np.ndarray) -> tuple[ir.Tensor, ir.Tensor]:
        codes = codes.view(np.uint8)
        codes += 2 ** (self.bits - 1)
        rows = np.ascontiguousarray((codes[::2] | codes[1::2] << 4 if self.bits == 4 else codes).T)
        shape = (len(rows), len(scales), -1) if "product" in self.weight.kinds else rows.shape
        return ir.Tensor(rows.reshape(shape)), ir.Tensor(np.ascontiguousarray(scales.T))

    def as_rounded(self, rows: np.ndarray) -> np.ndarray:
        padded = np.pad(rows, ((0, 0), (0, -self.height % self.grid.block)))
        return _in_bytes(padded.reshape(-1, self.grid.block)).reshape(len(rows), -1)[:, : self.height]

    def multiply(self, site: Site, x: ir.Value, stored: Stored) -> ir.Value:
        sizes = {
            "K": self.height,
            "N": self.weight.size // self.height,
            "bits": self.bits,
            "block_size": self.grid.block,
        }
        # At any other accuracy level, the weights are turned to floats anew on each run.
        return site.op.MatMulNBits(
            x, stored["codes"], stored["scales"], domain="com.microsoft", accuracy_level=4, **sizes
        )

    def look_up(self, site: Site, indices: ir.Value, stored: Stored) -> ir.Value:
        op, block = site.op, self.grid.block
        count, leading = -(-self.height // block), op.Shape(indices)
        codes = op.Cast(op.Gather(stored["codes"], indices), to=int(FLOAT))
        if self.bits == 4:
            codes = op.Mod(op.Floor(op.Mul(op.Reshape(codes, [-1, 1]), [1, 1 / 16])), 16.0, fmod=1)
        steps = op.Sub(op.Reshape(codes, [-1, block]), 2.0 ** (self.bits - 1))
        rows = op.Mul(steps, op.Reshape(op.Gather(stored["scales"], indices), [-1, 1]))
        rows = op.Reshape(rows, op.Concat(leading, [count * block], axis=0))
        return rows if count * block == self.height else op.Slice(rows, [0], [self.height], [-1])


@dataclass(frozen=True)
class Channels(Form):
    """A matrix with one scale for each result. Runtimes turn it to floats as they load it, so it is no faster."""

    slowness = SLOWNESS

    @property
    def grid(self) -> Grid:
        return Grid(self.bits)

    def pack(self, codes: np.ndarray, scales: np.ndarray) -> tuple[ir.Tensor, ir.Tensor]:
        if "lookup" in self.weight.kinds:
            return ir.Tensor(np.ascontiguousarray(codes.T)), ir.Tensor(np.ascontiguousarray(scales.T))
        return ir.Tensor(codes), ir.Tensor(scales[0])

    def _as_multiplied(self, site: Site, stored: Stored) -> tuple[ir.Value, ir.Value]:
        if "lookup" in self.weight.kinds:
            return site.op.Transpose(stored["codes"]), site.op.Reshape(stored["scales"], [-1])
        return stored["codes"], stored["scales"]

    def whole(self, site: Site, stored: Stored) -> ir.Value:
        codes, scales = self._as_multiplied(site, stored)
        return site.op.Mul(site.op.Cast(codes, to=int(FLOAT)), scales)

    def look_up(self, site: Site, indices: ir.Value, stored: Stored) -> ir.Value:
        op = site.op
        return op.Mul(op.Cast(op.Gather(stored["codes"], indices), to=int(FLOAT)), op.Gather(stored["scales"], indices))


@dataclass(frozen=True)
class Dynamic(Channels):
    """The input is rounded too, as the model runs, and the product is taken in integers.

    Each row of the input has its own scale, so that a result depends neither on padding nor on the rest of its batch.
    Products have 7 bits, since x86 without VNNI adds pairs of them in 16.
    """

    portable: bool = False
    slowness = 0.0

    def __str__(self) -> str:
        return "int8 with dynamic activations"

    def pack(self, codes: np.ndarray, scales: np.ndarray) -> tuple[ir.Tensor, ir.Tensor]:
        if self.weight.is_matrix:
            return super().pack(codes, scales)
        unsigned = self._restored(codes.T).view(np.uint8) + _MIDDLE  # ConvInteger is four times as slow on signed ones
        return ir.Tensor(unsigned), ir.Tensor(self._restored(scales.T)[:, 0])

    def as_rounded(self, rows: np.ndarray) -> np.ndarray:
        return _in_bytes(rows)

    def multiply(self, site: Site, x: ir.Value, stored: Stored) -> ir.Value:
        op, (codes, scales) = site.op, self._as_multiplied(site, stored)
        rounded, peaks = site.once(("rounded", x), lambda: _rounded(site, x, [-1]))
        if self.portable:
            product = op.Mul(op.Cast(op.MatMulInteger(rounded, codes, _MIDDLE), to=int(FLOAT)), scales)
        else:
            product = op.MatMulIntegerToFloat(rounded, codes, 1.0, scales, _MIDDLE, domain="com.microsoft")
        return op.Mul(product, peaks)

    def convolve(self, site: Site, x: ir.Value, stored: Stored) -> ir.Value:
        op, rank = site.op, len(self.weight.tensor.shape)
        rounded, peaks = site.once(("rounded image", x), lambda: _rounded(site, x, list(range(1, rank))))
        sums = op.ConvInteger(rounded, stored["codes"], _MIDDLE, _MIDDLE, **site.node.attributes)
        result = op.Mul(op.Cast(sums, to=int(FLOAT)), op.Mul(peaks, stored["scales"]))
        bias = site.input(2)
        return op.Add(result, op.Reshape(site.cast(bias, FLOAT), [-1, *[1] * (rank - 2)])) if bias else result


def _in_bytes(rows: np.ndarray) -> np.ndarray:
    steps = np.abs(rows).max(axis=1, keepdims=True) / 127 + 1e-30
    return np.rint(rows / steps) * steps


def _rounded(site: Site, x: ir.Value, axes: list[int]) -> list[ir.Value]:
    """Bytes, and the size of their step."""
    op = site.op
    steps = op.Add(op.Div(op.ReduceMax(op.Abs(x), axes=axes), 127.0), 1e-30)
    if gap("QuantizeLinear", ALWAYS_RUNS, site.opset):
        return [op.Cast(op.Add(op.Round(op.Div(x, steps)), float(_MIDDLE)), to=int(ir.DataType.UINT8)), steps]
    return [op.QuantizeLinear(op.Div(x, steps), 1.0, _MIDDLE), steps]


@dataclass(frozen=True)
class Nibbles(Form):
    """The standard form of 4 bits in blocks, from opset 21. ONNX Runtime reads its MatMul as a MatMulNBits."""

    @property
    def grid(self) -> Grid:
        return Grid(self.bits, BLOCK)

    @property
    def axis(self) -> int:
        return self.weight.uses[-1].summed_axis

    @property
    def height(self) -> int:
        return self.weight.tensor.shape.numpy()[self.axis]

    def matrix(self) -> np.ndarray:
        return super().matrix().T

    def pack(self, codes: np.ndarray, scales: np.ndarray) -> tuple[ir.Tensor, ir.Tensor]:
        codes = codes[: self.weight.tensor.shape.numpy()[self.axis]]
        if not self.weight.is_matrix:
            codes, scales = self._restored(codes), self._restored(scales)
        return ir.Tensor(codes, ir.DataType.INT4), ir.Tensor(scales)

    def whole(self, site: Site, stored: Stored) -> ir.Value:
        axis = 0 if self.weight.is_matrix else self.axis
        return site.op.DequantizeLinear(stored["codes"], stored["scales"], axis=axis, block_size=BLOCK)
