"""The candidate takes any number of rows. The old model answers for them in groups of its own size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import cycle
from typing import Any

import numpy as np
import onnx

from ...errors import RefusedError
from ...promise import AnyBatch, BatchAxis, Values
from ...runtime.process import RunFailure
from ..cases import SKIP, Case, Run
from ..feeds.maker import CannotGenerate, Feed, FeedMaker, Group
from ..feeds.ordinary import STYLES, TAME_STYLES
from .base import Runner
from .other_sizes import OtherSizesContract, differ_plainly


class AnyBatchContract(OtherSizesContract, promise=AnyBatch):
    promise: AnyBatch

    def interface_problem(self, declared: onnx.ModelProto, strict: bool) -> str | None:
        return super().interface_problem(declared, strict=False)

    @cached_property
    def maker(self) -> FeedMaker:
        return FeedMaker(self.candidate.source)

    def answer(self, feed: Values, run: Runner) -> tuple[Run, ...]:
        """A last group that is not full starts again at the first row."""
        count, size = self._count(feed), self.promise.size
        if not count:
            raise RunFailure("the old model has no answer for inputs of unlike or empty batches")
        groups = [run(self._rows(feed, np.arange(start, start + size) % count)) for start in range(0, count, size)]
        return (Run(feed, self._joined(groups, count)),)

    def _count(self, feed: Values) -> int | None:
        counts = {feed[name].shape[axis] for name, axis in self.promise.inputs.items()}
        return counts.pop() if len(counts) == 1 else None

    def _rows(self, feed: Values, rows: np.ndarray) -> Values:
        return feed | {name: feed[name].take(rows, axis) for name, axis in self.promise.inputs.items()}

    def _joined(self, groups: list[Values], count: int) -> Values:
        """An output without the batch is the last group's, which differs from the first's if rows do reach it."""
        return groups[-1] | {
            name: _join([group[name] for group in groups], place, self.promise.size, np.arange(count))
            for name, place in self.promise.outputs.items()
        }

    def cases(self) -> list[Case]:
        size, given = self.promise.size, len(self.settings.inputs)
        old = [
            replace(case, runs=(Run(case.feed, self._joined([case.expected], size)),), source=None)
            for case in self.baseline.cases
            if self._count(case.feed) == size
        ]
        groups = [*self._from_given(self.baseline.cases[:given]), *self._generated(self.baseline.cases[given:])]
        if not (new := list(self.finder.first_of_each(groups))):
            raise CannotGenerate(
                "it cannot be verified at other batch sizes, because the input model runs on none of the generated "
                f"rows. Give a feed that it runs on with --inputs FEED.npz, or {SKIP}."
            )
        return new + old[: None if self.maker.is_light else given + 1]

    def _counts(self) -> list[int]:
        """Fewer rows than it was traced at and more, and none of them a multiple."""
        size = self.promise.size
        return [count for count in dict.fromkeys([3, size + 1, 1, 2, 2 * size + 3]) if count != size]

    def _from_given(self, cases: tuple[Case, ...]) -> Iterator[Group]:
        """The rows of the user's feeds, in other company."""
        axes = self.promise.inputs
        for case in (case for case in cases if self._count(case.feed)):
            alike = [
                other.feed for other in cases if all(other.feed[name].shape == case.feed[name].shape for name in axes)
            ]
            pool = case.feed | {name: np.concatenate([feed[name] for feed in alike], axes[name]) for name in axes}
            for count in self._counts()[:2]:
                yield iter([Feed(self._rows(pool, np.arange(count)[::-1] % (self._count(pool) or 1)))])

    def _generated(self, cases: tuple[Case, ...]) -> Iterator[Group]:
        """The other dims are those of feeds that the old model has run on."""
        usable = [case.feed for case in cases if all(case.feed[port.name].size for port in self.maker.inputs)]
        counts = self._counts()[: None if self.maker.is_light else 3]
        turns = range(max(len(counts), len(usable) * self.maker.is_light))
        for turn, count, feed in zip(turns, cycle(counts), cycle(usable)):
            shapes = {port.name: feed[port.name].shape for port in self.maker.inputs}
            for name, axis in self.promise.inputs.items():
                shapes[name] = (*shapes[name][:axis], count, *shapes[name][axis + 1 :])
            if self.maker.fits(shapes):
                yield self._alternatives(shapes, turn)

    def _alternatives(self, shapes: dict[str, tuple[int, ...]], turn: int) -> Group:
        return (Feed(self.maker.make(shapes, style, turn)) for style in (STYLES[turn % len(STYLES)], *TAME_STYLES))

    def on_difference(self, problem: str, case: Case) -> None:
        """It is no fault of the pass if the old model answers otherwise for the same rows in another order."""
        if self.promise.size > 1 and (count := self._count(case.feed)) and self._depends_on_order(case.feed, count):
            raise RefusedError(
                f"its rows are not independent, since their order changes their results: {problem}\n"
                "If no real feed is like this one, give some with --inputs FEED.npz --only-inputs."
            )

    def _depends_on_order(self, feed: Values, count: int) -> bool:
        order = np.roll(np.arange(count), 1)
        try:
            [usual], [turned] = (self.answer(rows, self.reference.run) for rows in (feed, self._rows(feed, order)))
        except RunFailure:  # it ran on the usual order
            return True
        expected = {
            name: _join([usual.expected[name]], replace(place, is_new=False), count, order)
            for name, place in self.promise.outputs.items()
        }
        return differ_plainly(turned.expected, expected)


def _join(parts: list[Any], place: BatchAxis, size: int, rows: np.ndarray) -> Any:
    """These rows of outputs that hold `size` rows each."""
    if isinstance(parts[0], list):
        return [parts[row // size][row % size] for row in rows]
    parts = [part[None] if place.is_new else part for part in parts]
    if len({part.shape for part in parts}) > 1:
        raise RunFailure("the dims of an output differ from row to row")
    before, dim, after = parts[0].shape[: place.axis], parts[0].shape[place.axis], parts[0].shape[place.axis + 1 :]
    outer, inner = (
        dim // (size * abs(place.outer * place.inner)) if part < 0 else part for part in (place.outer, place.inner)
    )
    split = np.concatenate([part.reshape(*before, outer, size, inner, *after) for part in parts], place.axis + 1)
    return split.take(rows, place.axis + 1).reshape(*before, outer * len(rows) * inner, *after)
