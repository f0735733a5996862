"""A fixed range: the 256 values that the bytes of one tensor stand for. Whatever lies outside it is clipped."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

_STEPS = 255
_NARROWEST = 1e-12  # for a tensor that is always 0: kernels divide by its step, and multiply it with other steps


class QuantisedRange(NamedTuple):
    """value = (byte - zero) * step"""

    step: float
    zero: int

    @classmethod
    def between(cls, low: float, high: float) -> QuantisedRange:
        """It always holds 0 exactly, since that is what a convolution pads with."""
        low = min(float(low), 0.0)
        high = max(float(high), 0.0)
        step = max(high - low, _NARROWEST) / _STEPS
        return cls(float(np.float32(step)), round(-low / step))

    @property
    def operands(self) -> tuple[np.float32, np.uint8]:
        """Of QuantizeLinear and DequantizeLinear."""
        return np.float32(self.step), np.uint8(self.zero)

    def codes(self, values: np.ndarray) -> np.ndarray:
        return (np.rint(values / self.step) + self.zero).clip(0, _STEPS).astype(np.uint8)

    def rounded(self, values: np.ndarray) -> np.ndarray:
        return (self.codes(values).astype(np.float32) - self.zero) * self.step
