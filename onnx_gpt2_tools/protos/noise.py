"""How far one layer's result is from another's."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from ..ops.masking import ABSORBING

TINY = 1e-30  # a smaller weight is as good as 0, and near the end of float32's range
_MIN_WIDTH = 8  # fewer values have no spread to speak of
_BLOCK_VALUES = 1 << 16  # at a time, so that they stay in the processor's cache


def relative_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """Each row along the last axis counts alike, and by its spread: a few tokens are often far larger than the rest."""
    if not expected.size:
        return 0.0
    has_rows = expected.ndim in (2, 3) and expected.shape[-1] >= _MIN_WIDTH
    width = expected.shape[-1] if has_rows else expected.size
    old = expected.astype(np.float64).reshape(-1, width)
    new = actual.astype(np.float64).reshape(-1, width)
    is_quantity = np.abs(old) < ABSORBING  # and no mask
    old = np.where(is_quantity, old, 0)
    new = np.where(is_quantity, new, 0)
    if not np.isfinite(new).all():
        return math.inf
    spreads = old.var(axis=1) if width >= _MIN_WIDTH else np.square(old).mean(axis=1)
    floor = max(np.median(spreads), 1e-6 * np.square(old).mean(), 1e-60)  # a quiet row matters no more than a usual one
    errors = np.square(old - new).mean(axis=1) / np.maximum(spreads, floor)
    return float(np.sqrt(errors.mean()))


def row_blocks(array: np.ndarray) -> list[slice]:
    step = max(1, _BLOCK_VALUES * len(array) // array.size)
    return [slice(start, start + step) for start in range(0, len(array), step)]


def worst_line_error(old: np.ndarray, new: Iterable[np.ndarray]) -> float:
    """The largest error of a row, a column or a slice along any other axis, as a share of its own size.

    `new` comes in the pieces that `row_blocks` gives.
    """
    errors = _LinePowers(old.shape)
    sizes = _LinePowers(old.shape)
    with np.errstate(all="ignore"):
        for rows, piece in zip(row_blocks(old), new):
            values = old[rows].astype(np.float64)
            sizes.add(rows, values)
            values -= piece
            errors.add(rows, values)
        shares = np.concatenate(errors.means()) / np.maximum(np.concatenate(sizes.means()), TINY**2)
    return float(np.sqrt(np.nan_to_num(shares, nan=math.inf, posinf=math.inf).max()))


class _LinePowers:
    """Sums of squares for each row, and for each place in a row."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._rows = np.zeros(shape[0])
        self._places = np.zeros(shape[1:])

    def add(self, rows: slice, values: np.ndarray) -> None:
        flat = values.reshape(len(values), -1)
        self._rows[rows] = np.vecdot(flat, flat)
        self._places += np.einsum("ij,ij->j", flat, flat).reshape(self._places.shape)

    def means(self) -> list[np.ndarray]:
        """For each axis, the mean square of each slice along it."""
        places = self._places / len(self._rows)
        axes = range(places.ndim)
        others = (tuple(other for other in axes if other != axis) for axis in axes)
        return [self._rows / places.size, *(places.mean(axis=summed) for summed in others)]
