"""Feeds of the sizes that a limit calls for."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ...promise import Values
from ...runtime.process import Aborted, RunFailure
from ..changes.conditions import Sample
from ..check import Check
from ..feeds.maker import Feed
from ..feeds.stretches import Stretch, stretches

# A dim's size times the weights' bytes, for a run of about a minute, and of a second or two.
_MAX_WORK = 3e12
_ROOMY_WORK = 1e11
# Attention takes memory by the square of a text's length. Both lie just past a common context.
_MAX_TOKENS = 8200
_LONG_TOKENS = 2100
# Of any other dim: two minutes of sound, and a quarter of a minute.
_MAX_SIZE = 1 << 21
_LONG_SIZE = 1 << 18
_DEAR_WORK = 1e15  # a feed's bytes times the weights': ten pictures through a ResNet, which take a second and 200 MB


class AimedSizes:
    """They grow from some `samples`, and keep the first one's switches, so as to take the same branches."""

    def __init__(self, check: Check, samples: list[Sample]) -> None:
        self._check = check
        self._maker = check.contract.maker
        self._feeds = [sample.old for sample in samples]
        self._samples: dict[tuple[Stretch, int], Sample | None] = {}
        self._confirmed: dict[tuple[Stretch, int], bool] = {}
        weights = max(1, self._maker.weight_bytes)
        is_text = self._maker.tokens is not None
        self.largest = min(int(_MAX_WORK / weights), _MAX_TOKENS if is_text else _MAX_SIZE)
        self.long = min(self.largest, _LONG_TOKENS if is_text else _LONG_SIZE)
        self.roomy = min(self.long, int(_ROOMY_WORK / weights))

    @cached_property
    def stretches(self) -> list[Stretch]:
        return stretches(self._maker.inputs, self._feeds, self._maker.is_costly)

    @cached_property
    def _switches(self) -> Values:
        single = {port.name: self._feeds[0].get(port.name) for port in self._maker.inputs if port.dims in ([], [1])}
        return {name: value for name, value in single.items() if np.asarray(value).dtype.kind in "bi"}

    def sample(self, stretch: Stretch, size: int) -> Sample | None:
        if (stretch, size) not in self._samples:
            self._samples[stretch, size] = self._made(stretch, size)
        return self._samples[stretch, size]

    def _made(self, stretch: Stretch, size: int) -> Sample | None:
        feed = next(self._maker.at(stretch.shapes(size), ""), None) if size > 0 else None
        if feed is None:
            return None
        values = feed.values | self._switches
        return Sample(values, self._check.contract.candidate_feed(values))

    def is_dear(self, stretch: Stretch, size: int) -> bool:
        return self._maker.work(stretch.shapes(size)) > _DEAR_WORK

    def is_rejected(self, stretch: Stretch, size: int) -> bool:
        try:
            if sample := self.sample(stretch, size):
                self._check.contract.old.run(sample.old)
        except RunFailure as failure:
            return not isinstance(failure, Aborted)
        return False

    def confirm(self, stretch: Stretch, size: int) -> bool:
        if (stretch, size) not in self._confirmed:
            sample = self.sample(stretch, size)
            feeds = [Feed(sample.old, f"a dim of {size:,}, at or past a limit in the graph")] if sample else []
            case = next(self._check.contract.finder.first_of_each([iter(feeds)], "aimed feed"), None)
            if case is not None:
                self._check.compare(case)
            self._confirmed[stretch, size] = case is not None
        return self._confirmed[stretch, size]
