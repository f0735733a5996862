"""Rounds a matrix [K, N], whose columns each give one result, to integers and scales. It is read a part at a time."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

_PART_VALUES, _FITTED_PART_VALUES = 1 << 18, 1 << 22  # the first fits the cache; the second spares turns of a loop
_MAX_COUPLED = 2048  # inputs whose errors make up for each other; the work grows with the cube
_LAZY_ROWS = 32
_OUTLIER_ENERGY, _OUTLIER_SHARE, _INPUTS_PER_OUTLIER = 16, 0.6, 64


@dataclass(frozen=True)
class Grid:
    bits: int
    block: int = 0  # how many values of a column share a scale; 0 for all
    signed_scales: bool = False  # a block's largest value then takes the lowest code, which has no opposite

    def scales(self, blocks: np.ndarray) -> np.ndarray:
        """[blocks, values, N] -> [blocks, 1, N]"""
        half = 2 ** (self.bits - 1)
        high, low = blocks.max(axis=1, keepdims=True), blocks.min(axis=1, keepdims=True)
        if self.signed_scales:
            scales = np.where(high > -low, high, low) / -half
        else:
            scales = np.maximum(high / (half - 1), low / -(half - (self.bits > 4)))
        return np.where(np.abs(scales) < 1e-30, np.float32(1e-30), scales)

    def nearest(self, steps: np.ndarray) -> np.ndarray:
        half = 2 ** (self.bits - 1)
        return np.rint(steps, out=steps).clip(-half, half - 1, out=steps)


def quantise(
    matrix: np.ndarray, grid: Grid, gain: np.ndarray | None = None, samples: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Codes [K padded to whole blocks, N] and scales [blocks, N], of the matrix with its rows times `gain`.

    Given `samples` [rows, K] of its input, each rounding error is made up for in the values that are still to come.
    """
    height, width = matrix.shape
    block = grid.block or height
    count = -(-height // block)
    codes, scales = np.empty((count * block, width), np.int8), np.empty((count, width), np.float32)
    couplings = [] if samples is None else _couplings(samples)
    step = max(16, (_FITTED_PART_VALUES if couplings else _PART_VALUES) // height)
    for columns in (slice(start, start + step) for start in range(0, width, step)):
        part = np.zeros(codes[:, columns].shape, np.float32)
        part[:height] = matrix[:, columns]
        if gain is not None:
            part[:height] *= gain[:, None]
        blocks = part.reshape(count, block, -1)
        found = grid.scales(blocks)
        scales[:, columns] = found[:, 0]
        for rows, coupling in couplings:
            part[rows] = _compensated(part[rows], found[rows // block, 0], coupling, grid)
        codes[:, columns] = grid.nearest(np.divide(blocks, found, out=blocks)).reshape(part.shape)
    return codes, scales


def _couplings(samples: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Groups of inputs, the loudest first. With each, how much of one's error each later one should take over.

    This is GPTQ's correction in its LDL form, which needs no inverse.
    """
    found, norms = [], np.linalg.norm(samples, axis=1, keepdims=True)
    samples = samples / np.maximum(norms, np.median(norms) + 1e-30)  # or a few loud tokens would decide everything
    order = np.argsort(-np.square(samples).mean(axis=0))
    for rows in np.array_split(order, -(-len(order) // _MAX_COUPLED)):
        inputs = samples[:, rows[::-1]]
        moments = inputs.T @ inputs
        energies = moments.diagonal().copy()
        # The fewer the samples, the more of their correlation is chance.
        damping = max(0.03, len(rows) / len(samples)) * (0.3 * energies + 0.6 * np.median(energies))
        moments[np.diag_indices(len(rows))] += damping + 1e-20
        lower = np.linalg.cholesky(moments)
        found.append((rows, np.ascontiguousarray((lower / lower.diagonal())[::-1, ::-1].T)))
    return found


def _compensated(values: np.ndarray, scales: np.ndarray, coupling: np.ndarray, grid: Grid) -> np.ndarray:
    """The values on the grid, rounded row by row."""
    errors = np.empty_like(values)
    for start in range(0, len(values), _LAZY_ROWS):
        wanted = values[start : start + _LAZY_ROWS] + coupling[start : start + _LAZY_ROWS, :start] @ errors[:start]
        for row, target in enumerate(wanted, start):
            # Not with @, for which BLAS would wake its threads each time.
            target += np.einsum("i,ij->j", coupling[row, start:row], errors[start:row])
            errors[row] = values[row] - grid.nearest(target / scales[row]) * scales[row]
    return values - errors


def outliers(samples: np.ndarray, careful: bool) -> np.ndarray:
    """The few loudest inputs. Unless `careful`, only if their share of the error would drown that of all others."""
    energies = np.square(samples).mean(axis=0)
    loudest = np.argsort(-energies)[: max(1, len(energies) // _INPUTS_PER_OUTLIER)]
    found = loudest[energies[loudest] > _OUTLIER_ENERGY * np.median(energies)]
    is_drowning = energies[found].sum() > _OUTLIER_SHARE * energies.sum()
    return np.sort(loudest if careful else found if is_drowning else found[:0])


def balancing(samples: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """A factor for each input that brings the matrix's rows to one size. Ones, unless that at least halves the error.

    It does where inputs come in different units, as a table's columns do, and the weights make up for that.
    """
    rows = np.square(matrix, dtype=np.float64).mean(axis=1)
    rows = np.maximum(rows / max(np.median(rows), 1e-60), 1e-20)
    inputs = np.square(samples, dtype=np.float64).mean(axis=0)
    # A rounding error follows the size of the weights beside it, and is multiplied by its own input.
    plain_noise = inputs.sum() * rows.mean()
    balanced_noise = inputs @ rows
    return np.sqrt(rows if 4 * balanced_noise < plain_noise else np.ones(len(rows))).astype(np.float32)


def levelling(samples: np.ndarray) -> np.ndarray:
    """A factor for each input that brings loud and quiet ones halfway together. The weights take the other half."""
    peaks = np.abs(samples).max(axis=0)
    usual = max(np.median(peaks), 1e-3 * peaks.max(), 1e-30)
    return np.sqrt(usual / np.maximum(peaks, usual / 2)).astype(np.float32)
