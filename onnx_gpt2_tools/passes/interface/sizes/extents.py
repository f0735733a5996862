"""An extent is a size inside a model as a function of one freed dim, such as (height + 1) // 2 behind a stride of 2."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np


class Scaling(NamedTuple):
    """size -> (size * times + plus) // over"""

    times: int = 1
    plus: int = 0
    over: int = 1


@dataclass(frozen=True)
class Extent:
    dim: str  # the name of the freed dim
    traced_dim: int  # its size in the old model
    scalings: tuple[Scaling, ...] = ()

    def at(self, size: Any) -> Any:
        """For this size of the freed dim, or for an array of them."""
        for times, plus, over in self.scalings:
            size = (size * times + plus) // over
        return size

    @cached_property
    def traced(self) -> int:
        return self.at(self.traced_dim)

    @cached_property
    def slope(self) -> Fraction:
        """What it gains on average when the freed dim gains 1."""
        return math.prod((Fraction(times, over) for times, _, over in self.scalings), start=Fraction(1))

    @property
    def period(self) -> int:
        """If the freed dim gains a multiple of this, each division leaves the remainder that it left before."""
        starts = (replace(self, scalings=self.scalings[: count + 1]) for count in range(len(self.scalings)))
        return math.lcm(*(start.slope.denominator for start in starts))

    def keeps_pace_with(self, other: Extent) -> bool:
        return self.dim == other.dim and self.slope == other.slope

    def scaled(self, times: int = 1, plus: int = 0, over: int = 1) -> Extent:
        """Scalings are merged wherever that is exact, so that the same function mostly has the same form."""
        earlier = self.scalings
        if earlier and (earlier[-1].over == 1 or times == 1):
            last = earlier[-1]
            merged = Scaling(times * last.times, times * last.plus + plus * last.over, over * last.over)
            return replace(self, scalings=earlier[:-1]).scaled(*merged)
        common = math.gcd(times, over)
        scaling = Scaling(times // common, plus // common, over // common)
        if scaling == Scaling():
            return self
        if common > 1:  # what is left may merge after all
            return self.scaled(*scaling)
        return replace(self, scalings=(*earlier, scaling))


def smallest_step(equal: Collection[tuple[Extent, Extent]], traced_dim: int, period: int) -> int:
    """By how much a dim may differ from its traced size, or by any multiple, for these pairs to stay equal."""
    sizes = traced_dim + np.arange(period)
    fits = np.ones(period, bool)
    for ours, theirs in equal:
        fits &= ours.at(sizes) == theirs.at(sizes)
    return next(step for step in range(1, period + 1) if period % step == 0 and fits[::step].all())


def smallest_size(filled: Collection[Extent], traced_dim: int, step: int) -> int:
    """The least size, in steps down from the traced one, at which none of these extents is empty."""
    sizes = np.arange(traced_dim, 0, -step)
    for extent in filled:
        sizes = sizes[extent.at(sizes) > 0]
    return int(sizes.min(initial=traced_dim))


def largest_size(extent: Extent, most: int) -> int:
    """The greatest size of the freed dim at which the extent is at most this, as it is at the traced size."""
    beyond = extent.traced_dim + math.ceil((most - extent.traced + 1) / extent.slope) + extent.period
    sizes = np.arange(extent.traced_dim, beyond)
    return int(sizes[extent.at(sizes) <= most].max(initial=extent.traced_dim))
