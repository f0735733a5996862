"""Tries a region on feeds whose sizes bring it to each of its limits, just past it, and well past it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from ..feeds.stretches import Stretch
from .limits import Limit, Need
from .meters import Meters, Reading
from .parts import Inputs
from .trial import Sample, Trial

_MAX_STEPS = 6  # towards a limit's edge; a stride makes the first guesses miss it
_GROWTH = 1.4  # more than this, with a size that doubles, is not by chance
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

    def is_rejected(self, stretch: Stretch, size: int) -> bool:
        """By the original. To run out of time or to crash is not to reject."""

    def confirm(self, stretch: Stretch, size: int) -> bool:
        """Run both models, and raise if they differ. False if the original does not run on it."""


@dataclass
class Straddling:
    trial: Trial
    sizes: Sizes
    inputs_on: Callable[[Sample], Inputs | None]  # the region's; None if the nodes before it fail
    _inputs: dict[tuple[Stretch, int], Inputs | None] = field(default_factory=dict)
    _readings: dict[tuple[Stretch, int, Meters], Reading] = field(default_factory=dict)
    _tried: dict[tuple[Stretch, int], bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._known_partings = len(self.trial.partings)  # on made-up values, to which a feed may yet be found

    @property
    def _has_parted(self) -> bool:
        return len(self.trial.partings) > self._known_partings

    def shortfall(self, limits: list[Limit]) -> str | None:
        """Goes past each limit until the sides part. Returns why one that must be passed was not."""
        for limit in limits:
            if not _is_straddled(limit) and (needed := self._straddle(limit)):
                return f"it would take a feed with a dim of {needed:,} to get past the limit in {limit.node}"
            if self._has_parted:
                break
        return None

    def _straddle(self, limit: Limit) -> int | None:
        """Returns the size that it takes, if it must be passed, is too large to try, and the original may run on it."""
        needed = None
        for stretch in self.sizes.stretches:
            seen = self._growth(limit, stretch)
            if not seen:
                continue
            edge = _size_for(limit.size + 1, seen)
            if edge <= self.sizes.largest and self.sizes.sample(stretch, edge):
                self._cross(limit, stretch, seen)
                return None
            if limit.need is Need.ALWAYS and self._goes_on_growing(limit, stretch, seen):
                needed = needed or edge
        return needed

    def _growth(self, limit: Limit, stretch: Stretch) -> dict[int, float]:
        """What the limit's meter reads at two sizes, if it grows with them."""
        low = self._read(limit, stretch, stretch.start)
        if low is None:
            return {}
        least = max(1, _GROWTH * low) if limit.meters.follows_contents(limit.meter) else low
        for size in (2 * stretch.start, 4 * stretch.start):
            high = self._read(limit, stretch, size)
            if high is None:
                self._try(stretch, size)  # it may be the new nodes alone that fail
                break
            if high > least:
                return {stretch.start: low, size: high}
        return {}

    def _goes_on_growing(self, limit: Limit, stretch: Stretch, seen: dict[int, float]) -> bool:
        """No feed gets to the limit if the meter levels off, or if the original has a lower limit of its own."""
        value = self._read(limit, stretch, self.sizes.long)
        if value is not None and value <= _GROWTH * max(seen.values()) and self.sizes.long > 2 * max(seen):
            return False
        return not self.sizes.is_rejected(stretch, self.sizes.long)

    def _cross(self, limit: Limit, stretch: Stretch, seen: dict[int, float]) -> None:
        for wanted in (limit.size, limit.size + 1):
            size = self._home_in(limit, stretch, wanted, seen)
            if not self._try(stretch, size) and wanted == limit.size:
                self._try(stretch, size - 1)  # a table's last row is one short of its size
        most = self.sizes.long if limit.need is Need.ALWAYS else self.sizes.roomy
        for far in _far_sizes(size, stretch):
            if far <= most and self._try(stretch, far):
                break

    def _home_in(self, limit: Limit, stretch: Stretch, wanted: int, seen: dict[int, float]) -> int:
        """A size at which the meter reads `wanted`, or about that."""
        for _ in range(_MAX_STEPS):
            size = min(_size_for(wanted, seen), self.sizes.largest)
            if size in seen or (value := self._read(limit, stretch, size)) is None:
                break
            seen[size] = value
            if value == wanted:
                break
        return size

    def _read(self, limit: Limit, stretch: Stretch, size: int) -> float | None:
        key = stretch, size, limit.meters
        if key not in self._readings:
            inputs = self._inputs_at(stretch, size)
            self._readings[key] = {} if inputs is None else limit.meters.read(inputs)
        return self._readings[key].get(limit.meter)

    def _inputs_at(self, stretch: Stretch, size: int) -> Inputs | None:
        if (stretch, size) not in self._inputs:
            sample = self.sizes.sample(stretch, size)
            self._inputs[stretch, size] = sample and self.inputs_on(sample)
        return self._inputs[stretch, size]

    def _try(self, stretch: Stretch, size: int) -> bool:
        """Whether nothing more is to be learnt from a smaller size."""
        if (stretch, size) not in self._tried:
            self._tried[stretch, size] = self._has_parted or self._runs_at(stretch, size)
        return self._tried[stretch, size]

    def _runs_at(self, stretch: Stretch, size: int) -> bool:
        """Run the region alone, which spares a heavy model its other layers, unless anything is amiss."""
        sample = self.sizes.sample(stretch, size)
        if sample is None:
            return False
        inputs = self._inputs_at(stretch, size)
        if inputs is None:
            return self.sizes.confirm(stretch, size)
        if self.trial.conditions.is_light and not self.sizes.confirm(stretch, size):
            return False
        self.trial.run_briefly(sample, inputs)
        if self._has_parted and not self.sizes.confirm(stretch, size):
            del self.trial.partings[self._known_partings :]
            return False
        return True


def _is_straddled(limit: Limit) -> bool:
    """A limit that one side alone has may be off by one, which shows only at its very edge."""
    seen = limit.meters.seen(limit.meter)
    if limit.need is Need.IF_CHEAP:
        return max(seen) > limit.size
    return {limit.size, limit.size + 1} <= seen


def _size_for(wanted: int, seen: dict[int, float]) -> int:
    """From the reading that came closest, by the slope over at least the upper half of the sizes seen."""
    long = max(seen)
    short = max((size for size in seen if 2 * size <= long), default=min(seen))
    slope = (seen[long] - seen[short]) / (long - short)
    nearest = min(seen, key=lambda size: abs(seen[size] - wanted))
    step = (wanted - seen[nearest]) / slope if slope > 0 else 0
    return max(1, nearest + math.ceil(step))


def _far_sizes(edge: int, stretch: Stretch) -> Iterator[int]:
    """In multiples of a size that runs, since many a model takes only those."""
    for factor in _FAR_FACTORS:
        yield max(1, factor * edge // stretch.start) * stretch.start
