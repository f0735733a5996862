"""A judge decides whether an output is close enough. Each has its own reason to allow more than is usual."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...promise import Values
from .compare import Deviation, Tolerance, Yardstick, arrays_in, compare, is_float

_LARGE = 20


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
    found = compare(seen.expected, seen.actual, seen.yardstick)
    for other in judges:
        if not found.passes:
            found = other(seen, found)
    return found


def within_rounding(seen: Observation, so_far: Deviation) -> Deviation:
    """Allows what the reference's own rounding does to this output on this feed, unless the user set a tolerance."""
    found, nudged = so_far, []
    for answer in seen.nudged() if seen.yardstick.tolerance == Tolerance() else ():
        nudged.append(answer)
        if (found := compare(seen.expected, seen.actual, replace(seen.yardstick, nudged=nudged))).passes:
            return replace(found, note="rounding alone moves an output by more than is usual, and that was allowed for")
    return found


def without_overflow(seen: Observation) -> Observation:
    """On very large inputs, where the reference has itself overflowed, anything goes."""
    expected, actual = seen.expected, seen.actual
    if not (isinstance(expected, np.ndarray) and is_float(expected.dtype) and np.shape(actual) == expected.shape):
        return seen
    overflowed = ~np.isfinite(expected)
    floats = (array for value in seen.feed.values() for array in arrays_in(value) if is_float(array.dtype))
    if not overflowed.any() or not any((np.abs(array[np.isfinite(array)]) > _LARGE).any() for array in floats):
        return seen
    return replace(seen, actual=np.where(overflowed, expected, actual))


def only_where_not_finite(seen: Observation) -> Observation:
    """Any number passes for any other."""
    expected, actual = seen.expected, seen.actual
    if not (isinstance(expected, np.ndarray) and np.shape(actual) == expected.shape):
        return seen
    is_lost = ~np.isfinite(actual) & np.isfinite(expected) if is_float(expected.dtype) else False
    return replace(seen, actual=np.where(is_lost, actual, expected))
