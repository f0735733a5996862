"""Small things that the precision passes ask of arrays and numbers."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

FLOAT = ir.DataType.FLOAT
HALF = ir.DataType.FLOAT16

_FLOAT16_MAX = 65504
_HEADROOM = 8  # other inputs may give larger values than any feed did
_LEAST_PEAK = 2.0**-12  # float16 is subnormal below 2^-14, so most other values of the tensor would then lose digits


def peak(array: np.ndarray) -> float:
    """The largest magnitude, or NaN. Unlike `abs`, it copies nothing."""
    return float(np.maximum(array.max(initial=0), -array.min(initial=0)))


def fits_float16(largest: float) -> bool:
    """Whether a tensor with this largest magnitude neither comes near overflow nor vanishes in float16."""
    return largest == 0 or _LEAST_PEAK <= largest <= _FLOAT16_MAX / _HEADROOM


def stride(length: int, most: int) -> int:
    """The step that takes at most `most` of `length` items, evenly spread."""
    return math.ceil(length / most)


def thinned(array: np.ndarray, most: int) -> np.ndarray:
    """At most so many of its rows, evenly spread."""
    return array[:: stride(len(array), most)]
