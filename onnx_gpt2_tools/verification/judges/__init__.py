"""Decides whether an output is close enough to what is expected.

It is first compared with the usual tolerance. If it fails, each *judge* in turn may know a reason to allow more. A
*view* comes before all that, and hides the differences that do not count.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...promise import Values
from .compare import Deviation, Tolerance, Yardstick, arrays_in, compare, is_float

_LARGE_INPUT = 20  # five deviations of the largest ordinary floats, on which a NaN or an infinity counts


@dataclass(frozen=True)
class Observation:
    """One output on one feed."""

    feed: Values
    output: str
    expected: Any
    actual: Any
    yardstick: Yardstick
    nudged: Callable[[], Iterable[Any]] = list  # what is expected under other rounding; each takes a further run


Judge = Callable[[Observation, Deviation], Deviation]  # given what has been found so far, which does not pass
View = Callable[[Observation], Observation]  # hides the differences that do not count


def judge(seen: Observation, judges: Iterable[Judge]) -> Deviation:
    deviation = compare(seen.expected, seen.actual, seen.yardstick)
    for next_judge in judges:
        if not deviation.passes:
            deviation = next_judge(seen, deviation)
    return deviation


def within_rounding(seen: Observation, so_far: Deviation) -> Deviation:
    """Allows what the reference's own rounding does to this output on this feed, unless the user set a tolerance."""
    if seen.yardstick.tolerance != Tolerance():
        return so_far
    deviation = so_far
    nudged = []
    for answer in seen.nudged():  # each takes a run, so it stops at the first that is enough
        nudged.append(answer)
        deviation = compare(seen.expected, seen.actual, replace(seen.yardstick, nudged=nudged))
        if deviation.passes:
            note = "rounding alone moves an output by more than is usual, and that was allowed for"
            return replace(deviation, note=note)
    return deviation


def without_overflow(seen: Observation) -> Observation:
    """On very large inputs, where the reference has itself overflowed, anything goes."""
    if not _are_of_one_shape(seen) or not is_float(seen.expected.dtype):
        return seen
    overflowed = ~np.isfinite(seen.expected)
    if not overflowed.any() or not _has_large_floats(seen.feed):
        return seen
    return replace(seen, actual=np.where(overflowed, seen.expected, seen.actual))


def only_where_not_finite(seen: Observation) -> Observation:
    """Any number passes for any other. Only a NaN or an infinity in a number's place still differs."""
    if not _are_of_one_shape(seen):
        return seen
    is_lost = np.array(False)
    if is_float(seen.expected.dtype):
        is_lost = np.isfinite(seen.expected) & ~np.isfinite(seen.actual)
    return replace(seen, actual=np.where(is_lost, seen.actual, seen.expected))


def _are_of_one_shape(seen: Observation) -> bool:
    return isinstance(seen.expected, np.ndarray) and np.shape(seen.actual) == seen.expected.shape


def _has_large_floats(feed: Values) -> bool:
    arrays = (array for value in feed.values() for array in arrays_in(value))
    finite_floats = (array[np.isfinite(array)] for array in arrays if is_float(array.dtype))
    return any((np.abs(values) > _LARGE_INPUT).any() for values in finite_floats)
