"""What a candidate is held to: feeds, each with the outputs that a reference gave for it.

The candidate is the model under test. A run is one feed with its answers, and a case is one or more runs in a row.
The baseline holds the cases that the last accepted model passed, and the next candidate must pass them too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

from ..errors import RefusedError
from ..inputs.sources import GivenFeed
from ..promise import NewInterface, SameOutputs, Values
from ..report.record import TriedFeed
from ..runtime.process import Aborted, RunFailure
from ..runtime.session import LoadFailure
from ..storage.snapshot import Snapshot
from .feeds.maker import CannotGenerate, Feed, FeedMaker, Group, describe_feed
from .feeds.series import Series
from .judges.compare import arrays_in, is_all_nan
from .program import Program
from .references import Reference

# Each crash costs a new process. It is mostly an input too short for a single frame that causes one, so after a few
# in one group, only much longer feeds are tried.
_FEW_CRASHES = 2
_MUCH_LONGER = 4  # times the longest dim that crashed
_MAX_CRASHES = 8

# Every feed is kept with its outputs, so very large ones come in threes.
_MAX_HELD_BYTES = 512 << 20
_MIN_FEEDS = 3

_USUAL_LABEL = "feed"
SKIP = "skip verification with --no-verify"
_GIVE_FEED = f"Give a feed that it runs on with --inputs FEED.npz, or {SKIP}."


@dataclass(frozen=True)
class Run:
    feed: Values
    expected: Values
    carried: Mapping[str, str] = field(default_factory=dict)  # input -> the output of the run before that it is fed

    def feed_after(self, outputs: Values) -> Values:
        """The whole feed, given the outputs of the run before."""
        return self.feed | {name: outputs[source] for name, source in self.carried.items()}


@dataclass(frozen=True, eq=False)
class Case:
    """Runs of the candidate, one after another, and what each should give."""

    name: str
    runs: tuple[Run, ...]
    asked: Values  # the feed from which the reference worked out the answers
    about: str = ""  # what sets it apart
    source: Snapshot | None = None  # a model that gives these very answers
    is_excused: bool = False  # then some answers are the source's own, and it gives the others only within tolerance

    @property
    def feed(self) -> Values:
        return self.runs[0].feed

    @property
    def expected(self) -> Values:
        return self.runs[0].expected


@dataclass(frozen=True)
class Baseline:
    """The model that was last accepted, and the answers that the original gave, so that small errors cannot add up.

    No check changes it, so a check that is thrown away leaves no mark on the next.
    """

    model: Snapshot
    program: Program
    cases: tuple[Case, ...]
    maker: FeedMaker
    lineage: Lineage | None = None  # None if that is this very model
    reference: Reference | None = None  # what gave the answers, and answers further feeds; None for the program


@dataclass(frozen=True)
class Lineage:
    """The model that a run of exact passes began with, and what they have promised and done since."""

    baseline: Baseline
    promise: SameOutputs | NewInterface
    ignores_padding: bool = False
    drift: float = 0.0  # the sum of the shares of the tolerance that each of them used


Oracle = Callable[[Values], tuple[Run, ...]]  # from a feed of the reference, the runs that the candidate must pass


class CaseFinder:
    """Finds feeds that an oracle has answers for, and lists each one that it keeps or drops in `tried`."""

    def __init__(self, oracle: Oracle, tried: list[TriedFeed], source: Snapshot | None = None) -> None:
        """`source` is a model that gives the oracle's very answers, if there is one."""
        self._oracle = oracle
        self._tried = tried
        self._source = source

    @classmethod
    def asking(cls, reference: Reference, tried: list[TriedFeed], source: Snapshot | None = None) -> CaseFinder:
        """For a candidate that should give just what the reference gives."""
        return cls(lambda feed: (Run(feed, reference(feed)),), tried, source)

    def case(self, name: str, feed: Feed) -> Case:
        """Raises RunFailure."""
        return Case(name, self._oracle(feed.values), feed.values, feed.about, self._source)

    def record(self, case: Case) -> None:
        self._tried.append(TriedFeed(case.name, describe_feed(case.asked)))

    def next_name(self, label: str) -> str:
        return f"{label} {len(self._tried) + 1}"

    def given(self, feeds: Iterable[GivenFeed]) -> Iterator[Case]:
        """The user's feeds, each of which must run."""
        for name, values in feeds:
            try:
                case = self.case(name, Feed(values))
            except LoadFailure:
                raise
            except RunFailure as failure:
                raise RefusedError(
                    f"The input model does not run on {name}: {failure}\n"
                    f"Feeds must have its sizes and layout, even where the result takes others. {_GIVE_FEED}"
                ) from None
            self.record(case)
            yield case

    def generated(self, maker: FeedMaker, required: bool, where: str = "") -> list[Case]:
        """The feeds that every model is tried on. With `required`, finding none is a refusal."""
        return list(self.generating(maker, required, where))

    def generating(self, maker: FeedMaker, required: bool, where: str = "") -> Iterator[Case]:
        """The same, each run only when it is asked for."""
        start = len(self._tried)
        series = Series(maker)
        cases = self.first_of_each(series.groups())
        try:
            first = next(cases, None)
        except CannotGenerate:
            if required:
                raise
            return
        if required and first is None:
            cases = self.first_of_each(series.rescue_groups())
            first = next(cases, None)
        if required and first is None:
            raise CannotGenerate(
                f"The input model cannot be verified{where}, because it runs on none of the generated feeds. "
                f"On the first: {self._tried[start].rejected}\n{_GIVE_FEED}"
            )
        if first is not None:
            yield first
        with nullcontext() if required else suppress(CannotGenerate):
            yield from cases
        yield from self._with_answers(series.empty_feeds())

    def first_of_each(self, groups: Iterable[Group], label: str = _USUAL_LABEL) -> Iterator[Case]:
        """A case for each group of alternatives in which one runs."""
        held: list[int] = []
        for group in groups:
            if len(held) >= _MIN_FEEDS and sum(held) > _MAX_HELD_BYTES:
                return
            case = self._best_of(self.next_name(label), group, must_end=label == _USUAL_LABEL)
            if case is not None:
                held.append(_byte_count(case.feed) + _byte_count(case.expected))
                yield case

    def _best_of(self, name: str, feeds: Group, must_end: bool) -> Case | None:
        """The first feed that runs, and gives more than NaN if any does. If none runs, the first failure is listed."""
        rejections: list[TriedFeed] = []
        best = None
        for case in self._that_run(name, feeds, must_end, rejections):
            best = best or case
            has_numbers = not any(map(is_all_nan, case.expected.values()))
            # A much smaller fallback may avoid the NaN, but would not exercise what this group is for.
            is_large_enough = 2 * _value_count(case.feed) >= _value_count(best.feed)
            if has_numbers and is_large_enough:
                best = case
                break
        if best is None:
            self._tried += rejections[:1]
        else:
            self.record(best)
        return best

    def _that_run(self, name: str, feeds: Group, must_end: bool, rejections: list[TriedFeed]) -> Iterator[Case]:
        """The others are added to `rejections`. With `must_end`, a run that times out is a refusal."""
        crashed_at: list[int] = []
        for feed in feeds:
            if len(crashed_at) >= _FEW_CRASHES and _longest_dim(feed.values) <= _MUCH_LONGER * max(crashed_at):
                continue
            try:
                yield self.case(name, feed)
            except LoadFailure:
                raise
            except RunFailure as failure:
                rejections.append(TriedFeed(name, describe_feed(feed.values), str(failure)))
                if not isinstance(failure, Aborted):
                    continue
                if failure.timed_out and must_end:
                    raise _endless(name, failure) from None
                crashed_at.append(_longest_dim(feed.values))
                if failure.timed_out or len(crashed_at) >= _MAX_CRASHES:
                    return

    def _with_answers(self, empty_feeds: Iterable[Feed]) -> Iterator[Case]:
        """Only those on which the model has something to say, as it has of the mean of no items."""
        for feed in empty_feeds:
            try:
                case = self.case(self.next_name(_USUAL_LABEL), feed)
            except RunFailure:
                continue
            if all(array.size and not is_all_nan(array) for array in arrays_in(list(case.expected.values()))):
                self.record(case)
                yield case


def _endless(name: str, failure: Aborted) -> RefusedError:
    return RefusedError(
        f"The input model cannot be verified: on {name}, {failure}.\n"
        f"Give a feed that it runs on with --inputs FEED.npz --only-inputs, or {SKIP}."
    )


def _value_count(values: Values) -> int:
    return sum(array.size for array in arrays_in(list(values.values())))


def _byte_count(values: Values) -> int:
    return sum(array.nbytes for array in arrays_in(list(values.values())))


def _longest_dim(feed: Values) -> int:
    return max((size for array in arrays_in(list(feed.values())) for size in array.shape), default=0)


def always_nan(cases: list[Case]) -> list[str]:
    """The outputs with which any candidate would agree."""
    names = cases[0].expected
    return [name for name in names if all(is_all_nan(case.expected[name]) for case in cases if name in case.expected)]


def check_informative(cases: list[Case]) -> None:
    if names := always_nan(cases):
        raise RefusedError(
            f"The input model cannot be verified: its output {names[0]!r} is all NaN on every feed.\n{_GIVE_FEED}"
        )
