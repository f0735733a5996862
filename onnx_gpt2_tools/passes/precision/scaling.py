"""Rounds a weight for storage alone: the graph turns it back into floats as the model loads.

No integer kernel reads the result, so the layout is free. The weight is seen as a matrix, and each of its rows is cut
into blocks. A value is then stored as a code in int8 or float16:

    value = code * the scale of its block * the size of its column

With a scale both ways, a loud row or column does not drown the quiet ones.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph.editor import Builder
from ...protos.noise import TINY, row_blocks, worst_line_error
from .arrays import FLOAT
from .storing import Stored
from .weights import Weight

# How many values share a scale, at most. A weight with spikes needs the smaller blocks.
_BLOCKS = (128, 32, 8)
_CONVOLUTION_BLOCKS = (32, 8)  # with their normalisation folded in, they are far more sensitive than dense layers
_LARGEST_CODE = {"int8": 127, "float16": 1024}  # which leaves a float16 seven decades of full precision
_SCALE_BYTES = 4
_FLOAT16_BYTES = 2


class Rounded(NamedTuple):
    """A matrix as codes [rows, blocks, values] times scales [rows, blocks, 1] times columns [blocks, values].

    Or else as plain float16 codes, in the weight's own shape.
    """

    codes: np.ndarray
    scales: np.ndarray | None = None
    columns: np.ndarray | None = None

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(part.nbytes for part in self if part is not None)

    def parts(self) -> dict[str, ir.Tensor]:
        """The tensors to store."""
        return {name: ir.Tensor(array) for name, array in self._asdict().items() if array is not None}

    def restored(self, rows: slice, width: int) -> np.ndarray:
        """These rows of the matrix, as the graph will compute them."""
        if self.scales is None or self.columns is None:
            return self.codes.reshape(-1, width)[rows].astype(np.float32)
        values = self.codes[rows] * self.scales[rows]
        values *= self.columns
        return values.reshape(-1, width)


def restore(op: Builder, stored: Stored, shape: Sequence[int]) -> ir.Value:
    """The weight in float32, from the parts of a `Rounded`. Runtimes compute it once, as they load the model."""
    values = op.Cast(stored["codes"], to=int(FLOAT))
    if "scales" not in stored:
        return values
    values = op.Mul(values, stored["scales"])
    values = op.Mul(values, stored["columns"])
    return op.Reshape(values, list(shape))


class Scaler:
    """The ways to round one weight."""

    def __init__(self, weight: Weight) -> None:
        self._array = weight.tensor.numpy()
        self.matrix = _as_matrix(self._array)
        self.width = self.matrix.shape[1]
        self._is_convolution = weight.kinds == {"convolution"}

    @property
    def blocks(self) -> list[int]:
        """The block sizes with which 8 bits are smaller than 16, from the largest."""
        limits = _CONVOLUTION_BLOCKS if self._is_convolution else _BLOCKS
        sizes = dict.fromkeys(_largest_divisor(self.width, limit) for limit in limits)
        return [size for size in sizes if self.bytes_per_value(size) < _FLOAT16_BYTES]

    def bytes_per_value(self, block: int) -> float:
        """In 8 bits: its code, and its share of its block's scale and of its column's."""
        return 1 + _SCALE_BYTES / block + _SCALE_BYTES / len(self.matrix)

    def in_8_bits(self, block: int) -> Iterator[Rounded]:
        """The first suits rows of very different sizes, and the second a weight with rows that are all but dead."""
        yield self._scaled(self._levelled_column_sizes, block, "int8")
        yield self._scaled(self._unlevelled_column_sizes, block, "int8")

    def in_16_bits(self) -> Iterator[Rounded]:
        """The first has no scales. The second is for a weight with rows or columns beyond float16's range."""
        with np.errstate(over="ignore"):
            unscaled = Rounded(self._array.astype(np.float16))
        yield unscaled
        yield self._scaled(self._levelled_column_sizes, self.width, "float16")

    def worst_error(self, rounded: Rounded) -> float:
        """Of any row or column, as a share of its own size."""
        pieces = (rounded.restored(rows, self.width) for rows in row_blocks(self.matrix))
        return worst_line_error(self.matrix, (piece.astype(self.matrix.dtype, copy=False) for piece in pieces))

    @cached_property
    def _unlevelled_column_sizes(self) -> np.ndarray:
        return _column_sizes(self.matrix, level_rows=False)

    @cached_property
    def _levelled_column_sizes(self) -> np.ndarray:
        return _column_sizes(self.matrix, level_rows=True)

    def _scaled(self, column_sizes: np.ndarray, block: int, dtype: str) -> Rounded:
        columns = column_sizes.reshape(-1, block)
        codes = np.empty((len(self.matrix), *columns.shape), dtype)
        scales = np.empty((len(self.matrix), len(columns), 1), np.float32)
        for rows in row_blocks(self.matrix):  # a few rows at a time, which stay in the processor's cache
            with np.errstate(all="ignore"):  # what overflows shows in `worst_error`
                values = self.matrix[rows].reshape(-1, *columns.shape) / columns
                peaks = np.abs(values).max(axis=2, keepdims=True)
                scales[rows] = np.maximum(peaks / _LARGEST_CODE[dtype], np.finfo(np.float32).tiny)
                values /= scales[rows]
                if dtype == "float16":
                    codes[rows] = values
                elif self._is_convolution:
                    codes[rows] = _rounded_to_cancel(values, columns)
                else:
                    codes[rows] = np.rint(values, out=values)
        return Rounded(codes, scales, columns)


def _as_matrix(array: np.ndarray) -> np.ndarray:
    """As near to square as its axes allow. A slice along any axis is then a set of its rows, or of its columns."""
    heights = [math.prod(array.shape[:axes]) for axes in range(1, array.ndim)]
    best_height = min(heights, key=lambda height: height + array.size // height)
    return array.reshape(best_height, -1)


def _largest_divisor(number: int, most: int) -> int:
    return next(divisor for divisor in range(most, 0, -1) if number % divisor == 0)


def _column_sizes(matrix: np.ndarray, level_rows: bool) -> np.ndarray:
    """Root mean squares, as shares of the largest. With `level_rows`, each row is first brought to the same size."""
    powers = np.zeros(matrix.shape[1])
    for rows in row_blocks(matrix):
        squares = np.square(matrix[rows], dtype=np.float64)
        gains = 1 / (squares.mean(axis=1) + TINY**2) if level_rows else np.ones(len(squares))
        powers += gains @ squares
    sizes = np.sqrt(powers / max(powers.max(), TINY**2))
    return np.maximum(sizes, TINY).astype(np.float32)


def _rounded_to_cancel(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Whole numbers whose errors sum to about 0 in each block. The nearest ties are rounded the other way for that.

    A convolution's inputs share a large mean, as neighbouring pixels do. It multiplies the sum of the errors.
    """
    nearest = np.rint(values)
    errors = nearest - values
    excess = (errors * columns).sum(axis=2, keepdims=True)
    direction = np.sign(excess)
    errors *= direction  # now positive where a value adds to its block's excess, and near 0.5 for a tie

    # To round a value the other way takes its column's size off the excess. That helps until the excess is used up.
    ties_first = np.argsort(-errors, axis=2)
    reductions = np.take_along_axis(np.broadcast_to(columns, values.shape), ties_first, axis=2)
    helps_in_order = reductions.cumsum(axis=2) - reductions / 2 < np.abs(excess)
    helps = np.empty_like(helps_in_order)
    np.put_along_axis(helps, ties_first, helps_in_order, axis=2)

    flipped = np.where(helps & (errors > 0), nearest - direction, nearest)
    return flipped.clip(-128, 127)
