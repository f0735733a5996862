"""Rounds a weight with a scale for each block of a row and one for each column, so that none drowns another."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph.editor import Builder
from ...protos.noise import TINY, row_blocks, worst_line_error
from .weights import FLOAT, Weight

# How many values share a scale, at most. A weight with spikes needs the smaller blocks.
_BLOCKS = (128, 32, 8)
_CONVOLUTION_BLOCKS = (32, 8)  # with their normalisation folded in, they are far more sensitive than dense layers
_LARGEST_CODE = {"int8": 127, "float16": 1024}  # which leaves a float16 seven decades of full precision


class Rounded(NamedTuple):
    """A matrix as codes [rows, blocks, values] times scales [rows, blocks, 1] times columns [blocks, values].

    Or else as plain float16 codes, in the weight's own shape.
    """

    codes: np.ndarray
    scales: np.ndarray | None = None
    columns: np.ndarray | None = None

    @property
    def size(self) -> int:
        return sum(part.nbytes for part in self if part is not None)

    def tensors(self) -> dict[str, ir.Tensor]:
        return {part: ir.Tensor(array) for part, array in self._asdict().items() if array is not None}

    def restored(self, rows: slice, width: int) -> np.ndarray:
        if self.scales is None or self.columns is None:
            return self.codes.reshape(-1, width)[rows].astype(np.float32)
        values = self.codes[rows] * self.scales[rows]
        values *= self.columns
        return values.reshape(-1, width)


def restore(op: Builder, stored: Mapping[str, ir.Value], shape: Sequence[int]) -> ir.Value:
    """The weight in float32, from the tensors of a `Rounded`. Runtimes compute it once, as they load the model."""
    values = op.Cast(stored["codes"], to=int(FLOAT))
    if "scales" not in stored:
        return values
    return op.Reshape(op.Mul(op.Mul(values, stored["scales"]), stored["columns"]), list(shape))


class Scaler:
    """The ways to round one weight."""

    def __init__(self, weight: Weight) -> None:
        self._array = weight.tensor.numpy()
        self.matrix = _as_matrix(self._array)
        self._is_convolution = weight.kinds == {"convolution"}

    @property
    def blocks(self) -> list[int]:
        """The sizes with which 8 bits are smaller than 16, from the largest."""
        width = self.matrix.shape[1]
        limits = _CONVOLUTION_BLOCKS if self._is_convolution else _BLOCKS
        sizes = dict.fromkeys(_largest_divisor(width, limit) for limit in limits)
        return [size for size in sizes if self.bytes_per_value(size) < 2]

    def bytes_per_value(self, block: int) -> float:
        """In 8 bits."""
        return 1 + 4 / block + 4 / len(self.matrix)

    def in_8_bits(self, block: int) -> Iterator[Rounded]:
        """The first suits rows of very different sizes, and the second a weight with rows that are all but dead."""
        yield self._scaled(self._levelled_column_sizes, block, "int8")
        yield self._scaled(self._plain_column_sizes, block, "int8")

    def in_16_bits(self) -> Iterator[Rounded]:
        """The second is for a weight with rows or columns beyond float16's range."""
        with np.errstate(over="ignore"):
            plain = Rounded(self._array.astype(np.float16))
        yield plain
        yield self._scaled(self._levelled_column_sizes, self.matrix.shape[1], "float16")

    def worst_error(self, rounded: Rounded) -> float:
        """Of any row or column."""
        pieces = (rounded.restored(rows, self.matrix.shape[1]) for rows in row_blocks(self.matrix))
        return worst_line_error(self.matrix, (piece.astype(self.matrix.dtype, copy=False) for piece in pieces))

    @cached_property
    def _plain_column_sizes(self) -> np.ndarray:
        return _column_sizes(self.matrix, rows_alike=False)

    @cached_property
    def _levelled_column_sizes(self) -> np.ndarray:
        return _column_sizes(self.matrix, rows_alike=True)

    def _scaled(self, column_sizes: np.ndarray, block: int, kind: str) -> Rounded:
        columns = column_sizes.reshape(-1, block)
        codes = np.empty((len(self.matrix), *columns.shape), kind)
        scales = np.empty((len(self.matrix), len(columns), 1), np.float32)
        for rows in row_blocks(self.matrix):
            with np.errstate(all="ignore"):  # what overflows shows in `worst_error`
                values = self.matrix[rows].reshape(-1, *columns.shape) / columns
                peaks = np.abs(values).max(axis=2, keepdims=True)
                scales[rows] = np.maximum(peaks / _LARGEST_CODE[kind], np.finfo(np.float32).tiny)
                values /= scales[rows]
                if kind == "int8":
                    values = _cancelling(values, columns) if self._is_convolution else np.rint(values, out=values)
                codes[rows] = values
        return Rounded(codes, scales, columns)


def _as_matrix(array: np.ndarray) -> np.ndarray:
    """As near to square as its axes allow. A slice along any axis is then a set of its rows, or of its columns."""
    heights = [math.prod(array.shape[:axes]) for axes in range(1, array.ndim)]
    return array.reshape(min(heights, key=lambda height: height + array.size // height), -1)


def _largest_divisor(number: int, most: int) -> int:
    return next(divisor for divisor in range(most, 0, -1) if number % divisor == 0)


def _column_sizes(matrix: np.ndarray, rows_alike: bool) -> np.ndarray:
    """Root mean squares, as shares of the largest. With `rows_alike`, each row is first brought to the same size."""
    powers = np.zeros(matrix.shape[1])
    for rows in row_blocks(matrix):
        squares = np.square(matrix[rows], dtype=np.float64)
        gains = 1 / (squares.mean(axis=1) + TINY**2) if rows_alike else np.ones(len(squares))
        powers += gains @ squares
    sizes = np.sqrt(powers / max(powers.max(), TINY**2))
    return np.maximum(sizes, TINY).astype(np.float32)


def _cancelling(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Whole numbers whose errors sum to about 0 in each block. The nearest ties are rounded the other way for that.

    A convolution's inputs share a large mean, as neighbouring pixels do. It multiplies the sum of the errors.
    """
    nearest = np.rint(values)
    errors = nearest - values
    excess = (errors * columns).sum(axis=2, keepdims=True)
    direction = np.sign(excess)
    errors *= direction
    order = np.argsort(-errors, axis=2)
    steps = np.take_along_axis(np.broadcast_to(columns, values.shape), order, axis=2)
    helps = steps.cumsum(axis=2) - steps / 2 < np.abs(excess)
    is_flipped = np.empty_like(helps)
    np.put_along_axis(is_flipped, order, helps, axis=2)
    return (nearest - direction * (is_flipped & (errors > 0))).clip(-128, 127)
