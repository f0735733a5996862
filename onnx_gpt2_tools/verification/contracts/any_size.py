"""The candidate takes other sizes of picture or sound.

A local output of a larger input is compared with the old model's for a crop, away from the edges that the crop has
made. The crop is the input's first corner, so that a detector's coordinates are the same in both.
"""

from __future__ import annotations

from functools import cached_property

from ...promise import AnySize, FreedDim, Values
from ...runtime.process import RunFailure
from ..cases import Case
from ..check import Check
from ..feeds.maker import Feed
from ..feeds.ordinary import UNPADDED_STYLE
from .freed_dims import DimSizes, FreedDimsContract

_GROWTH = 8  # a larger size is more by about one part in so many, which costs little and shows any fixed size


class AnySizeContract(FreedDimsContract, promise=AnySize):
    promise: AnySize

    @cached_property
    def compared_outputs(self) -> list[str]:
        """In a deep net, every entry of an output may see the edge."""
        old = self.example.expected
        local = [name for name in old if name in self.freed.local]
        larger = self._larger(0)
        return [
            name for name in local if all(len(each.old) for each in self.overlaps(name, old[name], larger).values())
        ]

    def at_traced_size(self, feed: Values) -> Values:
        dims = self.freed.dims
        gains = {name: size - dims[name].traced for name, size in self.sizes_of(feed).items()}
        if any(gain < 0 or gain % dims[name].period for name, gain in gains.items()):
            raise RunFailure("the old model has no answer at this size")
        return self.resized(feed, {name: dim.traced for name, dim in dims.items()})

    def try_other_sizes(self, check: Check) -> list[Case]:
        larger = [self._larger(turn) for turn in range(2 if self.maker.is_light else 1)]
        # Off the period, strides meet the edge in other ways. That tries what is said of the multiples.
        others = [{name: _smaller(dim, place) for place, (name, dim) in enumerate(self.freed.dims.items())}]
        if self.maker.is_light:
            others.append({name: dim.traced + dim.step for name, dim in self.freed.dims.items()})
        cases = []
        if self.compared_outputs:
            groups = [self.feeds_at(sizes, UNPADDED_STYLE) for sizes in larger]
            groups += [iter([Feed(self.resized(case.feed, larger[0]))]) for case in self.given_cases[:1]]
            cases = self.compared(check, iter(groups))
        if not cases:
            self.compared_outputs = []
            others = larger + others
        return cases + [self.only_run(self._any_feed(sizes)) for sizes in others]

    def _any_feed(self, sizes: DimSizes) -> Values:
        """Made from one that the old model runs on, so that only its size can be why a run fails."""
        return self.resized(self.example.feed, sizes)

    def _larger(self, turn: int) -> dict[str, int]:
        """Each dim gains another amount, so that one cannot pass for another."""
        sizes = {}
        for place, (name, dim) in enumerate(self.freed.dims.items()):
            periods = max(dim.traced // _GROWTH // dim.period, 1) + (place + turn) % 2 + turn
            sizes[name] = dim.traced + periods * dim.period
        return sizes


def _smaller(dim: FreedDim, place: int) -> int:
    """About three quarters of the traced size, and a step less for each later dim."""
    steps = dim.traced // 4 // dim.step + 1 + place
    return max(dim.traced - steps * dim.step, dim.least)
