"""Measures one output against its expected value."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

# The allowed error as a share of the output's scale, by the precision that the output was computed in.
SHARES = {"float64": 1e-10, "complex128": 1e-10, "float32": 1e-5, "complex64": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}
_CHANNEL_MARGIN = 16  # a quiet channel is made of the same terms as its neighbours, and rounds with them
_LAST_BITS = 64
_NOISE_MARGIN = 8  # a few samples of the noise may all be low
# Masking constants (the lowest float, -1e9, -1e4) say nothing about the scale of the values beside them.
MASKING_FLOORS = (1e30, 9e7, 9e3)
_MASKING_GAP = 30
_FEW_CHANNELS = 32  # among more, one value that is tiny by chance is to be expected
_ENOUGH_FOR_A_SCALE, _ENOUGH_FOR_A_CHANNEL = 8, 3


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


@dataclass(frozen=True)
class Deviation:
    error: float = 0.0  # of the value that came closest to failing
    tolerance: float = 0.0  # of that value
    largest: float = 0.0
    detail: str = ""
    place: tuple[int, ...] = ()
    note: str = ""  # why it was allowed more than usual

    @property
    def passes(self) -> bool:
        return self.error <= self.tolerance

    @property
    def severity(self) -> float:
        return self.error / self.tolerance if self.tolerance else math.inf if self.error else 0.0


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind in "fc" or (dtype.kind == "V" and "float" in dtype.name)


def coarsest(*precisions: str) -> str:
    return max(precisions, key=lambda name: SHARES.get(name, 0.0))


def arrays_in(value: Any) -> Iterator[np.ndarray]:
    """Those of a tensor, a sequence or a map."""
    if isinstance(value, list):
        for item in value:
            yield from arrays_in(item)
    elif value is not None:
        yield np.array(list(value.values())) if isinstance(value, dict) else np.asarray(value)


def is_all_nan(value: Any) -> bool:
    arrays = list(arrays_in(value))
    return bool(arrays) and all(is_float(array.dtype) and array.size and np.isnan(array).all() for array in arrays)


def _unlike(detail: str) -> Deviation:
    return Deviation(math.inf, 0.0, math.inf, detail)


def compare(expected: Any, actual: Any, by: Yardstick) -> Deviation:
    if isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray):
        return _compare_arrays(expected, actual, by)
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        ours, theirs, *nudged = (np.array([row[key] for key in expected]) for row in (expected, actual, *by.nudged))
        precision = coarsest(by.precision, "float32")  # a map's floats arrive as Python's
        return _compare_arrays(ours, theirs, replace(by, precision=precision, peers=(), nudged=nudged))
    if isinstance(expected, list) and isinstance(actual, list):
        return _compare_sequences(expected, actual, by)
    same = expected is None and actual is None
    return Deviation() if same else _unlike(f"it is {type(actual).__name__} instead of {type(expected).__name__}")


def _compare_sequences(expected: list[Any], actual: list[Any], by: Yardstick) -> Deviation:
    if len(expected) != len(actual):
        return _unlike(f"it has {len(actual)} items instead of {len(expected)}")
    rows = zip(expected, actual, *(items for items in by.nudged if len(items) == len(expected)))
    found = [compare(ours, theirs, replace(by, peers=(), nudged=nudged)) for ours, theirs, *nudged in rows]
    return max(found, key=lambda item: item.severity, default=Deviation())


def _compare_arrays(expected: np.ndarray, actual: np.ndarray, by: Yardstick) -> Deviation:
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        if any((other.dtype, other.shape) == (actual.dtype, actual.shape) for other in by.nudged):  # by rounding alone
            return Deviation()
        return _unlike(f"it is {actual.dtype}{[*actual.shape]} instead of {expected.dtype}{[*expected.shape]}")
    if np.array_equal(expected, actual):
        return Deviation(0.0, by.tolerance.atol or 0.0)
    nudged = [other for other in by.nudged if other.shape == expected.shape]
    with np.errstate(all="ignore"):
        if is_float(expected.dtype):
            return _compare_floats(np.atleast_1d(expected), np.atleast_1d(actual), replace(by, nudged=nudged))
        return _compare_exactly(expected, actual, nudged)


def _located(expected: np.ndarray, actual: np.ndarray, index: int, error: float, allowed: float) -> Deviation:
    place = tuple(map(int, np.unravel_index(index, expected.shape)))
    return Deviation(
        error, allowed, error, f"at {list(place)} it is {actual[place]!s} instead of {expected[place]!s}", place
    )


def _compare_exactly(expected: np.ndarray, actual: np.ndarray, nudged: list[np.ndarray]) -> Deviation:
    wrong = np.flatnonzero(np.logical_and.reduce([expected != actual, *(other == expected for other in nudged)]))
    if not wrong.size:
        return Deviation()
    index = int(wrong[0])
    error = math.inf if expected.dtype.kind in "OU" else float(abs(int(actual.flat[index]) - int(expected.flat[index])))
    found = _located(expected, actual, index, error, 0.0)
    return replace(found, detail=f"{found.detail}, and {wrong.size:,} values differ")


def _wide(values: np.ndarray) -> np.ndarray:
    return values if values.dtype.kind in "fc" and values.itemsize >= 4 else values.astype(np.float32)


def _gaps(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Infinite where only one is NaN, and 0 where both are."""
    expected, actual = _wide(expected), _wide(actual)
    gaps = np.atleast_1d(np.abs(actual - expected))
    if not np.isfinite(gaps.max()):
        gaps[np.isnan(gaps)] = math.inf
        gaps[(expected == actual) | (np.isnan(expected) & np.isnan(actual))] = 0
    return gaps


def _sizes(values: np.ndarray) -> np.ndarray:
    """Magnitudes, with 0 for what is not finite and for masking constants."""
    sizes = np.atleast_1d(np.abs(_wide(values)))
    if not sizes.max() < MASKING_FLOORS[-1]:
        sizes[~np.isfinite(sizes)] = 0
        for floor in MASKING_FLOORS:
            large = sizes >= floor
            if large.any() and not large.all() and sizes[large].min() > _MASKING_GAP * sizes[~large].max():
                sizes[large] = 0
    return sizes


def _along(values: np.ndarray, axis: int) -> np.ndarray:
    """The largest value at each index of an axis, in dims that broadcast."""
    return values.max(axis=tuple(other for other in range(values.ndim) if other != axis), keepdims=True)


def _channel_samples(sizes: np.ndarray, peers: list[np.ndarray], axis: int) -> list[np.ndarray]:
    """Other feeds help only where this one has few values in each channel."""
    if sizes.size >= _ENOUGH_FOR_A_SCALE * sizes.shape[axis]:
        return [sizes]
    return [sizes, *(peer for peer in peers if peer.ndim == sizes.ndim and peer.shape[axis] == sizes.shape[axis])]


def _allowances(expected: np.ndarray, by: Yardstick, share: float) -> Iterator[np.ndarray]:
    """That of the whole output, then that of each channel along each axis. An error must be within them all."""
    sizes = _sizes(expected)
    noise = np.maximum.reduce([_gaps(expected, other) for other in by.nudged]) if by.nudged else None
    if noise is not None:
        noise[np.isinf(noise)] = 0
    # A few values may all be small by chance, which says nothing of the rounding that went into them.
    peers = [_sizes(peer) for peer in by.peers if isinstance(peer, np.ndarray) and peer.size and peer is not expected]
    scale = max(float(sample.max()) for sample in [sizes, *(peers if sizes.size < _ENOUGH_FOR_A_SCALE else ())])
    yield np.array(max(share * scale, by.floor, 0 if noise is None else _NOISE_MARGIN * float(noise.max())))
    for axis, length in enumerate(sizes.shape):
        alike = _channel_samples(sizes, peers, axis)
        is_well_sampled = sum(sample.size for sample in alike) >= _ENOUGH_FOR_A_CHANNEL * length
        if length > 1 and (is_well_sampled or length <= _FEW_CHANNELS):
            channels = np.maximum.reduce([_along(sample, axis) for sample in alike])
            # A lone value may be what is left of terms that cancel, and is then good to a few of their last bits.
            floor = by.floor if is_well_sampled else max(by.floor, share * scale / _LAST_BITS)
            allowed = np.maximum(_CHANNEL_MARGIN * share * channels, floor)
            yield allowed if noise is None else np.maximum(allowed, _NOISE_MARGIN * _along(noise, axis))


def _compare_floats(expected: np.ndarray, actual: np.ndarray, by: Yardstick) -> Deviation:
    precision = coarsest(expected.dtype.name, by.precision)
    share, gaps = SHARES.get(precision, 0.0), _gaps(expected, actual)
    if share:  # below the smallest normal number, steps no longer shrink
        by = replace(by, floor=max(by.floor, share * float(ml_dtypes.finfo(precision).smallest_normal)))
    for other in by.nudged:  # where rounding alone makes or unmakes a NaN, nothing can be told
        gaps[np.isinf(_gaps(expected, other))] = 0
    allowed: Any = by.tolerance.atol
    if allowed is None:
        allowed = math.inf
        for allowance in _allowances(expected, by, share):
            allowed = np.minimum(allowed, allowance.astype(gaps.dtype))
    own = np.nan_to_num(np.abs(_wide(expected)), posinf=0)
    if by.tolerance.rtol is not None:
        allowed = allowed + by.tolerance.rtol * own
    elif own.max() >= MASKING_FLOORS[-1]:  # masking constants get an allowance of their own
        allowed = allowed + share * own * (_sizes(expected) == 0)
    allowed = np.broadcast_to(allowed, gaps.shape)
    index = int(np.argmax(np.divide(gaps, allowed, out=np.zeros_like(gaps), where=gaps > 0)))
    found = _located(expected, actual, index, float(gaps.flat[index]), float(allowed.flat[index]))
    return replace(found, largest=float(gaps.max()))
