"""Tries a region on feeds whose sizes bring it to each of its limits, just past it, and well past it.

A region is a place where two graphs differ, and its *trial* collects the inputs on which its two sides part. A *limit*
is an integer in it, such as a table's length, together with the *meter* that reads the inner size which it limits. A
*stretch* is one way in which a feed can grow, such as the text's length. The meter follows the stretched dim in some
unknown way, so a few readings are taken, and the size that reaches the limit is worked out from their slope.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Protocol

from ..feeds.stretches import Stretch
from .conditions import Sample
from .limits import Limit, Need
from .meters import Meters, Reading
from .real_inputs import RealInputs
from .trial import Trial

_Curve = dict[int, float]  # what a meter has read, by the size of the stretched dim
_MAX_STEPS = 6  # towards a limit's edge; a stride makes the first guesses miss it
_GROWTH = 1.4  # a reading that grows by more than this, with a size that doubles, does not do so by chance
# One item past a limit seldom decides a maximum, and only about one random box in four survives NonMaxSuppression.
_FAR_FACTORS = (4, 2)


class Sizes(Protocol):
    """Whole-model feeds of any size."""

    largest: int  # of a dim, for a run to be affordable
    long: int  # of a dim, for a run to be affordable and to need little memory
    roomy: int  # of a dim, for a run to cost little

    @property
    def stretches(self) -> list[Stretch]:
        """The ways in which they can grow."""

    def sample(self, stretch: Stretch, size: int) -> Sample | None:
        """None if no such feed can be made."""

    def is_dear(self, stretch: Stretch, size: int) -> bool:
        """Whether a run takes long for the feed's other dims, as one of many pictures does."""

    def is_rejected(self, stretch: Stretch, size: int) -> bool:
        """By the original. To run out of time or to crash is not to reject."""

    def confirm(self, stretch: Stretch, size: int) -> bool:
        """Run both models, and raise if they differ. False if the original does not run on it."""


class Straddling:
    def __init__(self, trial: Trial, sizes: Sizes, read_inputs: Callable[[Sample], RealInputs | None]) -> None:
        """`read_inputs` gives the region's inputs on a feed, or None if the nodes before it fail."""
        self._trial = trial
        self._sizes = sizes
        self._read_inputs = read_inputs
        self._earlier_partings = len(trial.partings)  # on made-up values, to which a feed may yet be found
        self._inputs: dict[tuple[Stretch, int], RealInputs | None] = {}
        self._readings: dict[tuple[Stretch, int, Meters], Reading] = {}
        self._tried: dict[tuple[Stretch, int], bool] = {}

    @property
    def _has_parted(self) -> bool:
        return len(self._trial.partings) > self._earlier_partings

    def unreached_limit(self, limits: list[Limit]) -> str | None:
        """Go past each limit until the sides part. Returns words for one that must be passed and cannot be."""
        for limit in limits:
            if _is_straddled_already(limit):
                continue
            size_needed = self._straddle(limit)
            if size_needed:
                return f"it would take a feed with a dim of {size_needed:,} to get past the limit in {limit.node}"
            if self._has_parted:
                break
        return None

    def _straddle(self, limit: Limit) -> int | None:
        """Returns the size that it takes, if it must be passed, is too large to try, and the original may run on it."""
        size_needed = None
        for stretch in self._sizes.stretches:
            curve = self._growth(limit, stretch)
            if not curve:
                continue
            edge = _size_for(limit.size + 1, curve)
            if edge <= self._sizes.largest and self._sizes.sample(stretch, edge):
                self._cross(limit, stretch, curve)
                return None
            if limit.need is Need.ALWAYS and self._goes_on_growing(limit, stretch, curve):
                size_needed = size_needed or edge
        return size_needed

    def _growth(self, limit: Limit, stretch: Stretch) -> _Curve:
        """What the limit's meter reads at two sizes. Empty if it does not grow with them."""
        low = self._read(limit, stretch, stretch.start)
        if low is None:
            return {}
        by_chance = max(1, _GROWTH * low) if limit.meters.follows_contents(limit.meter) else low
        for size in (2 * stretch.start, 4 * stretch.start):
            high = self._read(limit, stretch, size)
            if high is None:
                self._try(stretch, size)  # it may be the new nodes alone that fail
                break
            if high > by_chance:
                return {stretch.start: low, size: high}
        return {}

    def _goes_on_growing(self, limit: Limit, stretch: Stretch, curve: _Curve) -> bool:
        """No feed gets to the limit if the meter levels off, or if the original has a lower limit of its own."""
        long = self._sizes.long
        reading = self._read(limit, stretch, long)
        has_doubled = long > 2 * max(curve)
        if has_doubled and reading is not None and reading <= _GROWTH * max(curve.values()):
            return False
        return not self._sizes.is_rejected(stretch, long)

    def _cross(self, limit: Limit, stretch: Stretch, curve: _Curve) -> None:
        at_limit = self._home_in(limit, stretch, limit.size, curve)
        if not self._try(stretch, at_limit):
            self._try(stretch, at_limit - 1)  # a table's last row is one short of its size
        past_limit = self._home_in(limit, stretch, limit.size + 1, curve)
        self._try(stretch, past_limit)

        affordable = self._sizes.long if limit.need is Need.ALWAYS else self._sizes.roomy
        for factor in _FAR_FACTORS:
            # A multiple of a size that runs, since many a model takes only those.
            far = max(1, factor * past_limit // stretch.start) * stretch.start
            if far <= affordable and not self._sizes.is_dear(stretch, far) and self._try(stretch, far):
                break

    def _home_in(self, limit: Limit, stretch: Stretch, wanted: int, curve: _Curve) -> int:
        """A size at which the meter reads `wanted`, or about that. The curve gains the readings on the way."""
        for _ in range(_MAX_STEPS):
            size = min(_size_for(wanted, curve), self._sizes.largest)
            if size in curve:
                break
            reading = self._read(limit, stretch, size)
            if reading is None:
                break
            curve[size] = reading
            if reading == wanted:
                break
        return size

    def _read(self, limit: Limit, stretch: Stretch, size: int) -> float | None:
        """None if no feed of this size gets as far as the meter."""
        key = (stretch, size, limit.meters)
        if key not in self._readings:
            real = self._inputs_at(stretch, size)
            self._readings[key] = {} if real is None else limit.meters.read(real.inputs)
        return self._readings[key].get(limit.meter)

    def _inputs_at(self, stretch: Stretch, size: int) -> RealInputs | None:
        if (stretch, size) not in self._inputs:
            sample = self._sizes.sample(stretch, size)
            self._inputs[stretch, size] = None if sample is None else self._read_inputs(sample)
        return self._inputs[stretch, size]

    def _try(self, stretch: Stretch, size: int) -> bool:
        """Compare the sides at this size. False if the original does not take it, so that a smaller one is needed."""
        if (stretch, size) not in self._tried:
            self._tried[stretch, size] = self._has_parted or self._compare_at(stretch, size)
        return self._tried[stretch, size]

    def _compare_at(self, stretch: Stretch, size: int) -> bool:
        """Run the region alone, which spares a heavy model its other layers, unless anything is amiss."""
        if self._sizes.sample(stretch, size) is None:
            return False
        real = self._inputs_at(stretch, size)
        if real is None:
            return self._sizes.confirm(stretch, size)
        if self._trial.conditions.is_light and not self._sizes.confirm(stretch, size):
            return False
        self._trial.run_briefly(real)
        if self._has_parted and not self._sizes.confirm(stretch, size):
            del self._trial.partings[self._earlier_partings :]  # the original as a whole rejects this size
            return False
        return True


def _is_straddled_already(limit: Limit) -> bool:
    """By the ordinary feeds. A limit that one side alone has may be off by one, which shows only at its very edge."""
    seen = limit.meters.seen(limit.meter)
    if limit.need is Need.IF_CHEAP:
        return max(seen) > limit.size
    return limit.size in seen and limit.size + 1 in seen


def _size_for(wanted: int, curve: _Curve) -> int:
    """From the reading that came closest, by the slope over at least the upper half of the sizes seen."""
    long = max(curve)
    short = max((size for size in curve if 2 * size <= long), default=min(curve))
    slope = (curve[long] - curve[short]) / (long - short)
    nearest = min(curve, key=lambda size: abs(curve[size] - wanted))
    step = (wanted - curve[nearest]) / slope if slope > 0 else 0
    return max(1, nearest + math.ceil(step))
