"""Judges one output against its expected value."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_CHUNK = 1 << 18
# The allowed error as a share of the output's scale, by the precision that the output was computed in.
_SHARES = {"float64": 1e-10, "complex128": 1e-10, "float32": 1e-5, "complex64": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}
# Masking constants (the lowest float, -1e9, -1e4) say nothing about the scale of the values beside them.
_MASKING_FLOORS = (1e30, 9e7, 9e3)
_MASKING_GAP = 30
_ENOUGH_FOR_A_SCALE = 8


@dataclass(frozen=True)
class Tolerance:
    """A value passes if |error| <= atol + rtol * |expected|. What is not set follows the dtype and the scale."""

    rtol: float | None = None
    atol: float | None = None


@dataclass(frozen=True)
class Deviation:
    error: float = 0.0  # of the value that came closest to failing
    tolerance: float = 0.0  # of that value
    largest: float = 0.0
    detail: str = ""

    @property
    def passes(self) -> bool:
        return self.error <= self.tolerance

    @property
    def severity(self) -> float:
        return self.error / self.tolerance if self.tolerance else math.inf if self.error else 0.0


def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name or dtype.kind == "c"


def coarsest(*precisions: str) -> str:
    return max(precisions, key=lambda name: _SHARES.get(name, 0.0))


def _unlike(detail: str) -> Deviation:
    return Deviation(math.inf, 0.0, math.inf, detail)


def compare(
    expected: Any, actual: Any, tolerance: Tolerance, precision: str = "", peers: Sequence[Any] = ()
) -> Deviation:
    """`precision` is the coarsest float type in which the expected value was computed, and `peers` are the same
    output's expected values on other feeds."""
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        expected, actual = (np.array([each[key] for key in expected]) for each in (expected, actual))
        precision = coarsest(precision, "float32")  # a map's floats arrive as Python's
    if isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            return _unlike(f"it has {len(actual)} items instead of {len(expected)}")
        items = [compare(*pair, tolerance, precision) for pair in zip(expected, actual)]
        return max(items, key=lambda item: item.severity, default=Deviation())
    if not (isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)):
        same = expected is None and actual is None
        return Deviation() if same else _unlike(f"it is {type(actual).__name__} instead of {type(expected).__name__}")
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return _unlike(f"it is {actual.dtype}{[*actual.shape]} instead of {expected.dtype}{[*expected.shape]}")
    if not expected.size:
        return Deviation()
    with np.errstate(all="ignore"):
        if is_float(expected.dtype):
            # A few values may all be small by chance, which says nothing of the rounding that went into them.
            samples = [expected, *(peers if expected.size < _ENOUGH_FOR_A_SCALE else ())]
            scale = max(_scale(each) for each in samples if isinstance(each, np.ndarray) and each.size)
            return _compare_floats(expected, actual, tolerance, coarsest(expected.dtype.name, precision), scale)
        return _compare_exactly(expected, actual)


def _where(expected: np.ndarray, actual: np.ndarray, index: int) -> str:
    place = [int(each) for each in np.unravel_index(index, expected.shape)]
    return f"at {place} it is {actual.flat[index]!s} instead of {expected.flat[index]!s}"


def _compare_exactly(expected: np.ndarray, actual: np.ndarray) -> Deviation:
    wrong = np.flatnonzero(expected != actual)
    if not wrong.size:
        return Deviation()
    index = int(wrong[0])
    error = math.inf if expected.dtype.kind in "OU" else float(abs(int(actual.flat[index]) - int(expected.flat[index])))
    return Deviation(error, 0.0, error, f"{_where(expected, actual, index)}, and {wrong.size:,} values differ")


def _scale(values: np.ndarray) -> float:
    if values.dtype.kind == "f" and (top := float(max(values.max(), -values.min()))) < _MASKING_FLOORS[-1]:
        return top
    sizes = np.abs(values if values.itemsize >= 4 else values.astype(np.float32))
    sizes = sizes[np.isfinite(sizes)]
    for floor in _MASKING_FLOORS:
        rest = sizes[sizes < floor]
        if rest.size and sizes[sizes >= floor].min(initial=math.inf) > _MASKING_GAP * float(rest.max()):
            sizes = rest
    return float(sizes.max(initial=0))


def _compare_floats(
    expected: np.ndarray, actual: np.ndarray, tolerance: Tolerance, precision: str, scale: float
) -> Deviation:
    share = _SHARES.get(precision, 0.0)
    atol = share * scale if tolerance.atol is None else tolerance.atol
    if np.array_equal(expected, actual):
        return Deviation(0.0, atol)
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    flat_expected, flat_actual = expected.reshape(-1), actual.reshape(-1)
    worst, largest = Deviation(0.0, atol), 0.0
    for start in range(0, expected.size, _CHUNK):
        want, got = flat_expected[start : start + _CHUNK].astype(wide), flat_actual[start : start + _CHUNK].astype(wide)
        errors, sizes = np.abs(got - want), np.abs(want)
        if not np.isfinite(errors).all():
            errors[np.isnan(errors)] = math.inf
            errors[(want == got) | (np.isnan(want) & np.isnan(got))] = 0
            sizes[~np.isfinite(sizes)] = 0
        # By default, only masking constants, which lie beyond the scale, get an allowance of their own.
        allowed = atol + (share * np.maximum(sizes - scale, 0) if tolerance.rtol is None else tolerance.rtol * sizes)
        index = int(np.argmax(np.where(errors > 0, errors / allowed, 0)))
        found = Deviation(float(errors[index]), float(allowed[index]), 0, _where(expected, actual, start + index))
        worst, largest = max(worst, found, key=lambda each: each.severity), max(largest, float(errors.max()))
    return Deviation(worst.error, worst.tolerance, largest, worst.detail)


def is_all_nan(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(is_all_nan, value))
    return isinstance(value, np.ndarray) and is_float(value.dtype) and value.size > 0 and bool(np.isnan(value).all())
