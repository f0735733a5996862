"""Judges a runtime's logits against the NumPy forward pass."""

from __future__ import annotations

import numpy as np

from ..errors import MismatchError, RefusedError
from .model import Config

TOLERANCE = 1e-4  # of the largest logit; float32 rounding makes about a fiftieth of that


def sample_tokens(config: Config, rows: int, count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(config.vocabulary, size=(rows, count))


def relative_error(got: np.ndarray, wanted: np.ndarray) -> float:
    if not np.isfinite(wanted).all():
        raise RefusedError("The model's output is not finite, so nothing can be checked. Its weights may hold NaN.")
    if got.shape != wanted.shape or not np.isfinite(got).all():
        return np.inf
    return float(np.abs(got - wanted).max() / max(np.abs(wanted).max(), np.finfo(np.float32).tiny))


def require_agreement(got: np.ndarray, wanted: np.ndarray, what: str) -> float:
    if (error := relative_error(got, wanted)) > TOLERANCE:
        raise MismatchError(f"{what} differs from NumPy's by {error:.2g} of the largest logit. Nothing was written.")
    return error
