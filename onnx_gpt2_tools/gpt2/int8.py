"""Matrices rounded to int8, a row at a time."""

from __future__ import annotations

import numpy as np

from ..errors import RefusedError
from .model import GPT2

_STEPS = 127
_BLOCK_ROWS = 128  # few enough to stay in the CPU's cache
_COLUMNS_PER_OUTLIER = 64


def rounded(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The int8 values, and the size of each row's step."""
    values = np.empty(matrix.shape, np.int8)
    steps = np.empty(len(matrix), np.float32)
    for start in range(0, len(matrix), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        block = np.array(matrix[rows], order="C")
        steps[rows] = np.maximum(np.abs(block).max(axis=1) / _STEPS, np.finfo(np.float32).tiny)
        if not np.isfinite(steps[rows]).all():
            raise RefusedError("The model's weights are not all finite.")
        block /= steps[rows, None]
        values[rows] = np.rint(block, out=block)
    return values, steps


def outliers(model: GPT2) -> np.ndarray:
    """The columns that the last norm makes largest, in GPT-2 a hundred times larger than the rest.

    In int8 they would drown the others, so their share of the head's product is taken in float.
    """
    return np.argsort(-np.abs(model.array("ln_f.weight")))[: model.config.width // _COLUMNS_PER_OUTLIER]


def without(columns: np.ndarray, width: int) -> np.ndarray:
    """A factor that zeroes these columns."""
    return np.isin(np.arange(width), columns, invert=True).astype(np.float32)
