"""Finds feeds that a reference model runs on, and records what it answers."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ..errors import InputError, RefusedError
from ..promise import Values
from ..report.record import TriedFeed
from ..runtime.process import Aborted, RunFailure
from ..runtime.session import LoadFailure
from ..storage.snapshot import Snapshot
from .compare import is_all_nan
from .feed_files import FeedSource, read_feed
from .feeds import CannotGenerate, FeedMaker, describe_feed

Oracle = Callable[[Values], Values]
_MAX_CRASHES = 3
_MIN_FEEDS, _MAX_HELD_BYTES = 3, 512 << 20  # every feed is kept with its outputs, so very large ones come in threes
_SKIP = "skip verification with --no-verify"
_GIVE_FEED = f"Give a feed that it runs on with --inputs FEED.npz, or {_SKIP}."


@dataclass(frozen=True)
class Case:
    name: str
    feed: Values
    expected: Values


class CaseFinder:
    def __init__(self, tried: list[TriedFeed]) -> None:
        self._tried = tried
        self._crashes = 0

    def _attempt(self, oracle: Oracle, name: str, feed: Values) -> Case:
        try:
            return Case(name, feed, oracle(feed))
        except LoadFailure as failure:
            if "Failed to load library" in str(failure) or "RegisterCustomOps" in str(failure):
                raise InputError(f"A --custom-ops file is not a custom-op library: {failure}") from None
            raise RefusedError(
                f"The input model cannot be verified, because ONNX Runtime does not load it: {failure}\n"
                f"If it uses custom ops, name their library with --custom-ops LIBRARY. Otherwise mend it, or {_SKIP}."
            ) from None
        except Aborted as failure:
            self._crashes += 1
            if failure.timed_out or self._crashes >= _MAX_CRASHES:
                raise RefusedError(
                    f"The input model cannot be verified: on {name}, {failure}.\n"
                    f"Give a feed that it runs on with --inputs FEED.npz --only-inputs, or {_SKIP}."
                ) from None
            raise

    def given(self, oracle: Oracle, model: Snapshot, sources: Iterable[FeedSource]) -> Iterator[Case]:
        for number, source in enumerate(sources, 1):
            name = str(source) if isinstance(source, str | os.PathLike) else f"given feed {number}"
            feed = read_feed(source, model.proto, name)
            try:
                yield self._attempt(oracle, name, feed)
            except RunFailure as failure:
                raise RefusedError(f"The input model does not run on {name}: {failure}\n{_GIVE_FEED}") from None
            self._tried.append(TriedFeed(name, describe_feed(feed)))

    def first_of_each(self, oracle: Oracle, groups: Iterable[Iterable[Values]], label: str = "feed") -> Iterator[Case]:
        held: list[int] = []
        for group in groups:
            if len(held) >= _MIN_FEEDS and sum(held) > _MAX_HELD_BYTES:
                return
            name = f"{label} {len(self._tried) + 1}"
            if case := self._best_of(oracle, name, group):
                held.append(sum(getattr(each, "nbytes", 0) for each in (*case.feed.values(), *case.expected.values())))
                yield case

    def _best_of(self, oracle: Oracle, name: str, feeds: Iterable[Values]) -> Case | None:
        """The first feed that runs, and gives more than NaN if any does."""
        found, rejection = None, None
        for feed in feeds:
            try:
                case = self._attempt(oracle, name, feed)
            except RunFailure as failure:
                rejection = rejection or TriedFeed(name, describe_feed(feed), str(failure))
                continue
            found = found or case
            # A much smaller fallback may avoid the NaN, but would not exercise what this group is for.
            if not any(map(is_all_nan, case.expected.values())) and _size(case) * 2 >= _size(found):
                found = case
                break
        if record := TriedFeed(name, describe_feed(found.feed)) if found else rejection:
            self._tried.append(record)
        return found

    def generated(self, oracle: Oracle, model: Snapshot, required: bool, where: str = "") -> list[Case]:
        """With `required`, finding nothing is a refusal."""
        start = len(self._tried)
        try:
            maker = FeedMaker(model)
            cases = list(self.first_of_each(oracle, maker.groups()))
        except CannotGenerate:
            if required:
                raise
            return []
        if required and not cases:
            cases = list(self.first_of_each(oracle, maker.rescue_groups()))
        if required and not cases:
            raise RefusedError(
                f"The input model cannot be verified{where}, because it runs on none of the generated feeds. "
                f"On the first: {self._tried[start].rejected}\n{_GIVE_FEED}"
            )
        return cases


def _size(case: Case) -> int:
    return sum(getattr(each, "size", 1) for each in case.feed.values())


def check_informative(cases: list[Case]) -> None:
    for name in cases[0].expected:
        if all(is_all_nan(case.expected[name]) for case in cases if name in case.expected):
            raise RefusedError(
                f"The input model cannot be verified: its output {name!r} is all NaN on every feed.\n{_GIVE_FEED}"
            )
