"""Whether two traced tensors, such as two rows of one constant, hold the same."""

from __future__ import annotations

import numpy as np

from ....ops.masking import MASKING

_ROUNDING = 1e-6  # about eight steps of float32


def equal_but_for_rounding(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Rounding is judged against the largest entry too. The huge numbers of a mask do not count as that."""
    ours = ours.astype(np.float64)
    theirs = theirs.astype(np.float64)
    magnitudes = np.abs(theirs)
    largest = magnitudes.max(initial=0, where=magnitudes < MASKING)
    return np.allclose(ours, theirs, rtol=_ROUNDING, atol=_ROUNDING * largest, equal_nan=True)
