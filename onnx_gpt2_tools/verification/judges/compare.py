"""Measures one output against its expected value.

Integers, bools and strings must be equal, and so must types and shapes. A float may be off by as much as
`allowances.py` gives it, or as the user allows. Sequences and maps are compared item by item.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from .allowances import Allowances, distances, finite_magnitudes

# The allowed error as a share of the output's scale, by the precision that the output was computed in.
SHARES = {"float64": 1e-10, "complex128": 1e-10, "float32": 1e-5, "complex64": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}


@dataclass(frozen=True)
class Tolerance:
    """A value passes if |error| <= atol + rtol * |expected|. What is not set follows the dtype and the scale."""

    rtol: float | None = None
    atol: float | None = None


@dataclass(frozen=True)
class Yardstick:
    """All that decides how large an error may be."""

    tolerance: Tolerance = Tolerance()
    precision: str = ""  # the coarsest float type in which the expected value was computed
    peers: Sequence[Any] = ()  # the same output on other feeds
    nudged: Sequence[Any] = ()  # the same output on this feed, with other rounding
    floor: float = 0.0  # an error that is always allowed
    least_share: float = 0.0  # of the output's scale, however fine the precision


@dataclass(frozen=True)
class Deviation:
    """How far an output is from what was expected."""

    error: float = 0.0  # of the value that came closest to failing
    tolerance: float = 0.0  # of that value
    largest: float = 0.0  # of all errors
    detail: str = ""
    place: tuple[int, ...] = ()
    note: str = ""  # why it was allowed more than usual

    @property
    def passes(self) -> bool:
        return self.error <= self.tolerance

    @property
    def severity(self) -> float:
        """The error as a share of the tolerance."""
        if self.tolerance:
            return self.error / self.tolerance
        return math.inf if self.error else 0.0


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind in "fc" or (dtype.kind == "V" and "float" in dtype.name)


def coarsest(*precisions: str) -> str:
    return max(precisions, key=lambda name: SHARES.get(name, 0.0))


def arrays_in(value: Any) -> Iterator[np.ndarray]:
    """Those of a tensor, a sequence or a map."""
    if isinstance(value, list):
        for item in value:
            yield from arrays_in(item)
    elif isinstance(value, dict):
        yield np.array(list(value.values()))
    elif value is not None:
        yield np.asarray(value)


def is_all_nan(value: Any) -> bool:
    arrays = list(arrays_in(value))
    return bool(arrays) and all(is_float(array.dtype) and array.size and np.isnan(array).all() for array in arrays)


def compare(expected: Any, actual: Any, by: Yardstick) -> Deviation:
    if isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray):
        return _compare_arrays(expected, actual, by)
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        return _compare_maps(expected, actual, by)
    if isinstance(expected, list) and isinstance(actual, list):
        return _compare_sequences(expected, actual, by)
    if expected is None and actual is None:
        return Deviation()
    return _unlike(f"it is {type(actual).__name__} instead of {type(expected).__name__}")


def _unlike(detail: str) -> Deviation:
    """For a difference that has no size."""
    return Deviation(error=math.inf, largest=math.inf, detail=detail)


def _compare_maps(expected: dict[Any, Any], actual: dict[Any, Any], by: Yardstick) -> Deviation:
    def in_order(entries: dict[Any, Any]) -> np.ndarray:
        return np.array([entries[key] for key in expected])

    precision = coarsest(by.precision, "float32")  # a map's floats arrive as Python's
    by = replace(by, precision=precision, peers=(), nudged=[in_order(entries) for entries in by.nudged])
    return _compare_arrays(in_order(expected), in_order(actual), by)


def _compare_sequences(expected: list[Any], actual: list[Any], by: Yardstick) -> Deviation:
    if len(expected) != len(actual):
        return _unlike(f"it has {len(actual)} items instead of {len(expected)}")
    nudged = [items for items in by.nudged if len(items) == len(expected)]
    deviations = []
    for index in range(len(expected)):
        for_item = replace(by, peers=(), nudged=[items[index] for items in nudged])
        deviations.append(compare(expected[index], actual[index], for_item))
    return max(deviations, key=lambda deviation: deviation.severity, default=Deviation())


def _compare_arrays(expected: np.ndarray, actual: np.ndarray, by: Yardstick) -> Deviation:
    if expected.dtype != actual.dtype or expected.shape != actual.shape:
        is_by_rounding = any(other.dtype == actual.dtype and other.shape == actual.shape for other in by.nudged)
        if is_by_rounding:
            return Deviation()
        return _unlike(f"it is {actual.dtype}{[*actual.shape]} instead of {expected.dtype}{[*expected.shape]}")
    if np.array_equal(expected, actual):
        return Deviation(error=0.0, tolerance=by.tolerance.atol or 0.0)
    nudged = [other for other in by.nudged if other.shape == expected.shape]
    with np.errstate(all="ignore"):
        if is_float(expected.dtype):
            return _compare_floats(np.atleast_1d(expected), np.atleast_1d(actual), replace(by, nudged=nudged))
        return _compare_exactly(expected, actual, nudged)


def _compare_exactly(expected: np.ndarray, actual: np.ndarray, nudged: list[np.ndarray]) -> Deviation:
    is_wrong = expected != actual
    for other in nudged:  # a value that rounding alone changes does not count
        is_wrong = is_wrong & (other == expected)
    wrong = np.flatnonzero(is_wrong)
    if not wrong.size:
        return Deviation()
    first = int(wrong[0])
    is_text = expected.dtype.kind in "OU"
    error = math.inf if is_text else float(abs(int(actual.flat[first]) - int(expected.flat[first])))
    deviation = _deviation_at(first, expected, actual, error, tolerance=0.0)
    return replace(deviation, detail=f"{deviation.detail}, and {wrong.size:,} values differ")


def _compare_floats(expected: np.ndarray, actual: np.ndarray, by: Yardstick) -> Deviation:
    errors = distances(expected, actual)
    for other in by.nudged:  # where rounding alone makes or unmakes a NaN, nothing can be told
        errors[np.isinf(distances(expected, other))] = 0
    allowed = np.broadcast_to(_allowed_errors(expected, by, errors.dtype), errors.shape)
    severities = np.divide(errors, allowed, out=np.zeros_like(errors), where=errors > 0)
    worst = int(np.argmax(severities))
    deviation = _deviation_at(worst, expected, actual, float(errors.flat[worst]), float(allowed.flat[worst]))
    return replace(deviation, largest=float(errors.max()))


def _allowed_errors(expected: np.ndarray, by: Yardstick, dtype: np.dtype) -> Any:
    """A number, or an array in dims that broadcast."""
    precision = coarsest(expected.dtype.name, by.precision)
    share = SHARES.get(precision, 0.0)
    floor = by.floor
    if share:  # below the smallest normal number, steps no longer shrink
        floor = max(floor, share * float(ml_dtypes.finfo(precision).smallest_normal))
    allowances = Allowances(expected, max(share, by.least_share), floor, by.peers, by.nudged)
    absolute = allowances.by_scale(dtype) if by.tolerance.atol is None else by.tolerance.atol
    if by.tolerance.rtol is None:
        return absolute + allowances.for_masking_constants()
    return absolute + by.tolerance.rtol * finite_magnitudes(expected)


def _deviation_at(index: int, expected: np.ndarray, actual: np.ndarray, error: float, tolerance: float) -> Deviation:
    place = tuple(map(int, np.unravel_index(index, expected.shape)))
    detail = f"at {list(place)} it is {actual[place]!s} instead of {expected[place]!s}"
    return Deviation(error, tolerance, largest=error, detail=detail, place=place)
