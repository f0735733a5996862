"""Feeds of the sizes that a limit calls for."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ...promise import Values
from ..changes.trial import Sample
from ..check import Check
from ..feeds.maker import Feed
from ..feeds.stretches import Stretch, stretches

_MAX_WORK = 3e12  # a dim's size times the weights' bytes: about a minute
_ROOMY_WORK = 1e11  # a second or two
_MAX_TOKENS, _MAX_SIZE = 8200, 1 << 21  # attention takes memory by the square of a text's length
_ROOMY_TOKENS, _ROOMY_SIZE = 2100, 1 << 18


class AimedSizes:
    """They grow from some `samples`, and keep those samples' switches, so as to take the same branches."""

    def __init__(self, check: Check, samples: list[Sample]) -> None:
        self._check = check
        self._maker = check.contract.maker
        self._feeds = [sample.old for sample in samples]
        self._samples: dict[tuple[Stretch, int], Sample | None] = {}
        self._about: dict[int, str] = {}  # by a sample's id, as is the next
        self._confirmed: dict[int, bool] = {}
        weights = max(1, self._maker.weight_bytes)
        self.largest = int(min(_MAX_WORK / weights, _MAX_TOKENS if self._maker.tokens else _MAX_SIZE))
        self.roomy = int(min(_ROOMY_WORK / weights, _ROOMY_TOKENS if self._maker.tokens else _ROOMY_SIZE))

    @cached_property
    def stretches(self) -> list[Stretch]:
        return stretches(self._maker.inputs, self._feeds)

    def sample(self, stretch: Stretch, size: int) -> Sample | None:
        if (stretch, size) not in self._samples:
            feed = next(self._maker.at(stretch.shapes(size), ""), None) if size > 0 else None
            sample = None
            if feed is not None:
                values = feed.values | self._switches
                sample = Sample(values, self._check.contract.candidate_feed(values))
                self._about[id(sample)] = f"a dim of {size:,}, at or past a limit in the graph"
            self._samples[stretch, size] = sample
        return self._samples[stretch, size]

    @cached_property
    def _switches(self) -> Values:
        first = self._feeds[0]
        single = (port.name for port in self._maker.inputs if port.dims in ([], [1]))
        return {
            name: first[name]
            for name in single
            if isinstance(first.get(name), np.ndarray) and first[name].dtype.kind in "bi"
        }

    def confirm(self, sample: Sample) -> bool:
        if id(sample) not in self._confirmed:
            group = iter([Feed(sample.old, self._about[id(sample)])])
            case = next(self._check.contract.finder.first_of_each([group], "aimed feed"), None)
            if case is not None:
                self._check.compare(case)
            self._confirmed[id(sample)] = case is not None
        return self._confirmed[id(sample)]
