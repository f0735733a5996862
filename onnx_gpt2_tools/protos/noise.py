"""How far one layer's result is from another's."""

from __future__ import annotations

import math

import numpy as np

MASKING = 1e30  # from here, a value hides something and has no size
_MIN_WIDTH = 8


def relative_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """Each row along the last axis counts alike, and by its spread: a few tokens are often far larger than the rest."""
    if not expected.size:
        return 0.0
    width = expected.shape[-1] if expected.ndim in (2, 3) and expected.shape[-1] >= _MIN_WIDTH else expected.size
    old, new = (values.astype(np.float64).reshape(-1, width) for values in (expected, actual))
    real = np.abs(old) < MASKING
    old, new = np.where(real, old, 0), np.where(real, new, 0)
    if not np.isfinite(new).all():
        return math.inf
    spreads = old.var(axis=1) if width >= _MIN_WIDTH else np.square(old).mean(axis=1)
    floor = max(np.median(spreads), 1e-6 * np.square(old).mean(), 1e-60)  # a quiet row matters no more than a usual one
    return float(np.sqrt((np.square(old - new).mean(axis=1) / np.maximum(spreads, floor)).mean()))
