"""Rounds a matrix to integers and scales, for a kernel that reads them as they are.

The matrix is the W of x @ W. It has a row for each of its K inputs, and a column for each of its N results. Each column
is cut into blocks, and a value is stored as an integer code, which is multiplied by the scale of its block.

Usually each value goes to its nearest code. Given samples of x, the rounding is fitted instead, as GPTQ does: inputs
are correlated, so the error in one row can be made up for in the rows that are rounded after it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...protos.noise import TINY

# A matrix is read a few columns at a time, which hold about so many values.
_PART_VALUES = 1 << 18  # they fit the processor's cache
_FITTED_PART_VALUES = 1 << 22  # fitting loops over the rows of each part, so fewer parts are quicker
_MIN_PART_COLUMNS = 16  # however tall the matrix

_MAX_COUPLED = 2048  # inputs whose errors make up for each other; the work grows with the cube
_ROWS_AT_ONCE = 32  # they take over the errors of all earlier rows in one product

# Damping pulls a fit towards plain rounding, so that it holds on other data than the samples.
_LEAST_DAMPING = 0.03  # however many samples there are
_OWN_DAMPING = 0.3  # of an input's own energy
_COMMON_DAMPING = 0.6  # of the usual input's, so that a quiet one is damped too
_SILENT_DAMPING = 1e-20  # so that inputs which are all 0 can still be factorised


@dataclass(frozen=True)
class Grid:
    """The values that codes can stand for."""

    bits: int
    block: int = 0  # how many values of a column share a scale; 0 for all
    signed_scales: bool = False  # a block's largest value then takes the lowest code, which has no opposite

    @property
    def lowest_code(self) -> int:
        return -(2 ** (self.bits - 1))

    @property
    def highest_code(self) -> int:
        return 2 ** (self.bits - 1) - 1

    def scales(self, blocks: np.ndarray) -> np.ndarray:
        """[blocks, values, N] -> [blocks, 1, N]"""
        high = blocks.max(axis=1, keepdims=True)
        low = blocks.min(axis=1, keepdims=True)
        if self.signed_scales:
            scales = np.where(high > -low, high, low) / self.lowest_code
        else:
            # Only 4 bits have so few codes that the one without an opposite is worth using.
            lowest_used = self.lowest_code if self.bits <= 4 else -self.highest_code
            scales = np.maximum(high / self.highest_code, low / lowest_used)
        return np.where(np.abs(scales) < TINY, np.float32(TINY), scales)  # values are divided by them

    def nearest(self, steps: np.ndarray) -> np.ndarray:
        """The codes for values that have been divided by their scales. It works in place."""
        return np.rint(steps, out=steps).clip(self.lowest_code, self.highest_code, out=steps)


class _CoupledRows(NamedTuple):
    """Rows of the matrix that make up for each other's errors."""

    rows: np.ndarray  # in the order of rounding: those of the loudest inputs first
    shares: np.ndarray  # [i, j]: how much of the error of the j-th the later i-th takes over


def quantise(
    matrix: np.ndarray, grid: Grid, gain: np.ndarray | None = None, samples: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Codes [K padded to whole blocks, N] and scales [blocks, N], of the matrix with its rows times `gain`.

    Given `samples` [rows, K] of its input, the rounding is fitted to them.
    """
    height, width = matrix.shape
    block = grid.block or height
    block_count = math.ceil(height / block)
    codes = np.empty((block_count * block, width), np.int8)
    scales = np.empty((block_count, width), np.float32)
    groups = [] if samples is None else _coupled_groups(samples)
    part_values = _FITTED_PART_VALUES if groups else _PART_VALUES
    part_width = max(_MIN_PART_COLUMNS, part_values // height)
    for start in range(0, width, part_width):
        columns = slice(start, start + part_width)
        part = np.zeros(codes[:, columns].shape, np.float32)
        part[:height] = matrix[:, columns]
        if gain is not None:
            part[:height] *= gain[:, None]
        blocks = part.reshape(block_count, block, -1)  # a view, so it follows the changes to `part`
        part_scales = grid.scales(blocks)
        scales[:, columns] = part_scales[:, 0]
        for rows, shares in groups:
            part[rows] = _fitted(part[rows], part_scales[rows // block, 0], shares, grid)
        blocks /= part_scales
        codes[:, columns] = grid.nearest(blocks).reshape(part.shape)
    return codes, scales


def _coupled_groups(samples: np.ndarray) -> list[_CoupledRows]:
    norms = np.linalg.norm(samples, axis=1, keepdims=True)
    samples = samples / np.maximum(norms, np.median(norms) + TINY)  # or a few loud tokens would decide everything
    loudest_first = np.argsort(-np.square(samples).mean(axis=0))
    group_count = math.ceil(len(loudest_first) / _MAX_COUPLED)
    return [_CoupledRows(rows, _error_shares(samples, rows)) for rows in np.array_split(loudest_first, group_count)]


def _error_shares(samples: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """GPTQ's correction in its LDL form, which needs no inverse. That form takes the inputs in reverse."""
    inputs = samples[:, rows[::-1]]
    moments = inputs.T @ inputs
    energies = moments.diagonal().copy()
    strength = max(_LEAST_DAMPING, len(rows) / len(samples))  # the fewer the samples, the more is chance
    damping = strength * (_OWN_DAMPING * energies + _COMMON_DAMPING * np.median(energies))
    moments[np.diag_indices(len(rows))] += damping + _SILENT_DAMPING
    lower = np.linalg.cholesky(moments)
    unit_lower = lower / lower.diagonal()
    return np.ascontiguousarray(unit_lower[::-1, ::-1].T)


def _fitted(values: np.ndarray, scales: np.ndarray, shares: np.ndarray, grid: Grid) -> np.ndarray:
    """The values on the grid, rounded row by row. Each row first takes over its shares of the errors before it."""
    errors = np.empty_like(values)
    for start in range(0, len(values), _ROWS_AT_ONCE):
        batch = slice(start, start + _ROWS_AT_ONCE)
        targets = values[batch] + shares[batch, :start] @ errors[:start]
        for row, target in enumerate(targets, start):
            # Not with @, for which BLAS would wake its threads each time.
            target += np.einsum("i,ij->j", shares[row, start:row], errors[start:row])
            rounded = grid.nearest(target / scales[row]) * scales[row]
            errors[row] = values[row] - rounded
    return values - errors
