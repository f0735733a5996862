"""The candidate takes any number of rows. The reference answers for them in groups of the old model's fixed size."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from ...errors import RefusedError
from ...promise import AnyBatch, BatchAxis, Values
from ...runtime.process import RunFailure
from ...signature.sizes import FeedShapes
from ..cases import SKIP, Case, Run
from ..feeds.maker import CannotGenerate, Feed, FeedMaker, Group
from ..feeds.ordinary import TAME_STYLES, style_of_turn
from ..references import Reference
from .other_sizes import OtherSizesContract, differ_plainly

# How many of the row counts are tried where each costs more: on the user's rows, and on a heavy model.
_COUNTS_FOR_GIVEN_ROWS = 2
_COUNTS_IF_HEAVY = 3


class AnyBatchContract(OtherSizesContract, promise=AnyBatch):
    promise: AnyBatch

    def interface_problem(self, declared: onnx.ModelProto, strict: bool) -> str | None:
        return super().interface_problem(declared, strict=False)

    @cached_property
    def maker(self) -> FeedMaker:
        return FeedMaker(self.candidate.source)

    def answer(self, feed: Values, reference: Reference) -> tuple[Run, ...]:
        count = self._row_count(feed)
        if not count:
            raise RunFailure("the old model has no answer for inputs of unlike or empty batches")
        groups = []
        for start in range(0, count, self.promise.size):
            rows = np.arange(start, start + self.promise.size) % count  # a last group is filled with the first rows
            groups.append(reference(self._with_rows(feed, rows)))
        return (Run(feed, self._joined(groups, count)),)

    def _row_count(self, feed: Values) -> int | None:
        """None if the inputs disagree."""
        counts = {feed[name].shape[axis] for name, axis in self.promise.inputs.items()}
        return counts.pop() if len(counts) == 1 else None

    def _with_rows(self, feed: Values, rows: np.ndarray) -> Values:
        return feed | {name: feed[name].take(rows, axis) for name, axis in self.promise.inputs.items()}

    def _joined(self, groups: list[Values], count: int) -> Values:
        """An output without the batch is the last group's, which differs from the first's if rows do reach it."""
        outputs = dict(groups[-1])
        for name, place in self.promise.outputs.items():
            parts = [group[name] for group in groups]
            outputs[name] = _take_rows(parts, place, self.promise.size, np.arange(count))
        return outputs

    def cases(self) -> list[Case]:
        """Those with other numbers of rows, and then the baseline's own."""
        given = self.given_cases
        generated = self.baseline.cases[len(given) :]
        groups = [*self._groups_from_given(given), *self._groups_like(generated)]
        at_new_sizes = list(self.finder.first_of_each(groups))
        if not at_new_sizes:
            raise CannotGenerate(
                "it cannot be verified at other batch sizes, because the input model runs on none of the generated "
                f"rows. Give a feed that it runs on with --inputs FEED.npz, or {SKIP}."
            )
        full = [case for case in self.baseline.cases if self._row_count(case.feed) == self.promise.size]
        if not self.maker.is_light:
            full = full[: len(given) + 1]
        return at_new_sizes + [self._as_one_group(case) for case in full]

    def _as_one_group(self, case: Case) -> Case:
        expected = self._joined([case.expected], self.promise.size)
        return replace(case, runs=(Run(case.feed, expected),), source=None)

    def _row_counts(self) -> list[int]:
        """Fewer rows than the old model takes, and more."""
        size = self.promise.size
        return [count for count in dict.fromkeys([3, size + 1, 1, 2, 2 * size + 3]) if count != size]

    def _groups_from_given(self, cases: Sequence[Case]) -> Iterator[Group]:
        """Each row of the user's feeds, in other company."""
        alike: dict[tuple[tuple[int, ...], ...], list[Values]] = {}
        for case in cases:
            if self._row_count(case.feed):
                shapes = tuple(case.feed[name].shape for name in self.promise.inputs)
                alike.setdefault(shapes, []).append(case.feed)
        for feeds in alike.values():
            for feed in self._dealt_out(feeds):
                yield iter([Feed(feed)])

    def _dealt_out(self, feeds: list[Values]) -> Iterator[Values]:
        """The rows of feeds of one shape, backwards and in batches of other sizes. The last starts over if need be."""
        axes = self.promise.inputs
        pool = {name: np.concatenate([feed[name] for feed in feeds], axis) for name, axis in axes.items()}
        rows_per_feed = self._row_count(feeds[0]) or 1
        total = rows_per_feed * len(feeds)
        start = 0
        while start < total:
            for count in self._row_counts()[:_COUNTS_FOR_GIVEN_ROWS]:
                rows = np.arange(start, start + count) % total
                owner = feeds[rows[0] // rows_per_feed]  # for the inputs that all rows share
                yield owner | self._with_rows(pool, rows[::-1])
                start += count

    def _groups_like(self, cases: Sequence[Case]) -> Iterator[Group]:
        """New feeds, whose other dims are those of feeds that the old model has run on."""
        examples = [case.feed for case in cases if all(case.feed[port.name].size for port in self.maker.inputs)]
        if not examples:
            return
        if self.maker.is_light:
            counts = self._row_counts()
            turns = max(len(counts), len(examples))
        else:
            counts = self._row_counts()[:_COUNTS_IF_HEAVY]
            turns = len(counts)
        random = np.random.default_rng(0)
        for turn in range(turns):
            shapes = self._shapes_like(examples[turn % len(examples)], counts[turn % len(counts)])
            if self.maker.fits(shapes):
                yield self._alternatives(shapes, turn, random)

    def _shapes_like(self, feed: Values, row_count: int) -> FeedShapes:
        shapes = {port.name: feed[port.name].shape for port in self.maker.inputs}
        for name, axis in self.promise.inputs.items():
            shapes[name] = (*shapes[name][:axis], row_count, *shapes[name][axis + 1 :])
        return shapes

    def _alternatives(self, shapes: FeedShapes, turn: int, random: np.random.Generator) -> Group:
        for style in (style_of_turn(turn), *TAME_STYLES):
            yield Feed(self.maker.make(shapes, style, random, turn))

    def on_difference(self, problem: str, case: Case) -> None:
        """It is no fault of the pass if the old model answers otherwise for the same rows in another order."""
        if self.promise.size > 1 and self._depends_on_order(case.feed):
            raise RefusedError(
                f"its rows are not independent, since their order changes their results: {problem}\n"
                "If no real feed is like this one, give some with --inputs FEED.npz --only-inputs."
            )

    def _depends_on_order(self, feed: Values) -> bool:
        count = self._row_count(feed)
        if not count:
            return False
        order = np.roll(np.arange(count), 1)
        try:
            [usual] = self.answer(feed, self.reference)
            [turned] = self.answer(self._with_rows(feed, order), self.reference)
        except RunFailure:  # it ran on the usual order
            return True
        expected = {
            name: _take_rows([usual.expected[name]], replace(place, is_new=False), count, order)
            for name, place in self.promise.outputs.items()
        }
        return differ_plainly(turned.expected, expected)


def _take_rows(parts: list[Any], place: BatchAxis, size: int, rows: np.ndarray) -> Any:
    """These rows of an output that comes in `parts` of `size` rows each."""
    if isinstance(parts[0], list):
        return [parts[row // size][row % size] for row in rows]
    if place.is_new:
        parts = [part[None] for part in parts]
    shape = parts[0].shape
    if any(part.shape != shape for part in parts):
        raise RunFailure("the dims of an output differ from row to row")

    # The rows may share their axis with other dims, as with heads. Give them one of their own, and merge it again.
    before = shape[: place.axis]
    after = shape[place.axis + 1 :]
    rest = shape[place.axis] // (size * abs(place.outer * place.inner))
    outer = rest if place.outer < 0 else place.outer
    inner = rest if place.inner < 0 else place.inner
    row_axis = place.axis + 1
    all_rows = np.concatenate([part.reshape(*before, outer, size, inner, *after) for part in parts], row_axis)
    return all_rows.take(rows, row_axis).reshape(*before, outer * len(rows) * inner, *after)
