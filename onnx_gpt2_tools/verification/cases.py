"""Finds feeds that a reference model runs on, and records what it answers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from ..errors import RefusedError
from ..inputs.sources import GivenFeed
from ..promise import NewInterface, SameOutputs, Values
from ..report.record import TriedFeed
from ..runtime.process import Aborted, RunFailure
from ..runtime.session import LoadFailure
from ..storage.snapshot import Snapshot
from .feeds.maker import CannotGenerate, Feed, FeedMaker, Group, describe_feed
from .judges.compare import arrays_in, is_all_nan
from .program import Program

_FEW_CRASHES, _MAX_CRASHES = 2, 8  # in one group of alternatives, since each costs a new process
_MIN_FEEDS, _MAX_HELD_BYTES = 3, 512 << 20  # every feed is kept with its outputs, so very large ones come in threes
SKIP = "skip verification with --no-verify"
_GIVE_FEED = f"Give a feed that it runs on with --inputs FEED.npz, or {SKIP}."


@dataclass(frozen=True)
class Run:
    feed: Values
    expected: Values
    carried: Mapping[str, str] = field(default_factory=dict)  # input -> the output of the run before that it is fed


@dataclass(frozen=True, eq=False)
class Case:
    """Runs of the candidate, one after another, and what each should give."""

    name: str
    runs: tuple[Run, ...]
    asked: Values  # the feed from which the reference worked out the answers
    about: str = ""  # what sets it apart
    source: Snapshot | None = None  # a model that gives these very answers

    @property
    def feed(self) -> Values:
        return self.runs[0].feed

    @property
    def expected(self) -> Values:
        return self.runs[0].expected


@dataclass(frozen=True)
class Baseline:
    """The model that was last accepted, and the answers that the original gave, so that small errors cannot add up."""

    model: Snapshot
    program: Program
    cases: tuple[Case, ...]
    maker: FeedMaker
    origin: Origin | None = None  # None if that is this very model


@dataclass(frozen=True)
class Origin:
    """The model that a run of exact passes began with, and what they have promised and done since."""

    baseline: Baseline
    promise: SameOutputs | NewInterface
    ignores_padding: bool = False
    drift: float = 0.0  # the sum of the shares of the tolerance that each of them used


Oracle = Callable[[Values], tuple[Run, ...]]


class CaseFinder:
    """Asks an oracle, and lists each feed that it keeps or drops in `tried`."""

    def __init__(self, oracle: Oracle, tried: list[TriedFeed], source: Snapshot | None = None) -> None:
        self._oracle, self._tried, self._source = oracle, tried, source

    def case(self, name: str, feed: Feed) -> Case:
        return Case(name, self._oracle(feed.values), feed.values, feed.about, self._source)

    def record(self, case: Case) -> None:
        self._tried.append(TriedFeed(case.name, describe_feed(case.asked)))

    def next_name(self, label: str) -> str:
        return f"{label} {len(self._tried) + 1}"

    def given(self, feeds: Iterable[GivenFeed]) -> Iterator[Case]:
        for name, values in feeds:
            try:
                case = self.case(name, Feed(values))
            except LoadFailure:
                raise
            except RunFailure as failure:
                raise RefusedError(f"The input model does not run on {name}: {failure}\n{_GIVE_FEED}") from None
            self.record(case)
            yield case

    def first_of_each(self, groups: Iterable[Group], label: str = "feed") -> Iterator[Case]:
        held: list[int] = []
        for group in groups:
            if len(held) >= _MIN_FEEDS and sum(held) > _MAX_HELD_BYTES:
                return
            if case := self._best_of(self.next_name(label), group, must_end=label == "feed"):
                held.append(sum(array.nbytes for array in arrays_in([*case.feed.values(), *case.expected.values()])))
                yield case

    def _best_of(self, name: str, feeds: Group, must_end: bool) -> Case | None:
        """The first feed that runs, and gives more than NaN if any does."""
        found, rejection, crashed_at = None, None, list[int]()
        for feed in feeds:
            if len(crashed_at) >= _FEW_CRASHES and _longest(feed.values) <= 4 * max(crashed_at):
                continue  # it is mostly an input too short for a single frame that crashes it
            try:
                case = self.case(name, feed)
            except LoadFailure:
                raise
            except RunFailure as failure:
                rejection = rejection or TriedFeed(name, describe_feed(feed.values), str(failure))
                if isinstance(failure, Aborted):
                    _refuse_if_endless(failure, name if must_end else None)
                    crashed_at.append(_longest(feed.values))
                    if len(crashed_at) >= _MAX_CRASHES or failure.timed_out:
                        break
                continue
            found = found or case
            # A much smaller fallback may avoid the NaN, but would not exercise what this group is for.
            if not any(map(is_all_nan, case.expected.values())) and _size(case.feed) * 2 >= _size(found.feed):
                found = case
                break
        if found:
            self.record(found)
        elif rejection:
            self._tried.append(rejection)
        return found

    def generated(self, maker: FeedMaker, required: bool, where: str = "") -> list[Case]:
        """With `required`, finding nothing is a refusal."""
        start = len(self._tried)
        try:
            cases = list(self.first_of_each(maker.groups()))
        except CannotGenerate:
            if required:
                raise
            return []
        if required and not cases:
            cases = list(self.first_of_each(maker.rescue_groups()))
        if required and not cases:
            raise CannotGenerate(
                f"The input model cannot be verified{where}, because it runs on none of the generated feeds. "
                f"On the first: {self._tried[start].rejected}\n{_GIVE_FEED}"
            )
        return cases + list(self._with_empty_inputs(maker))

    def _with_empty_inputs(self, maker: FeedMaker) -> Iterator[Case]:
        """Only those on which the model has something to say, as it has of the mean of no items."""
        for feed in maker.empty_feeds():
            try:
                case = self.case(self.next_name("feed"), feed)
            except RunFailure:
                continue
            if all(array.size and not is_all_nan(array) for array in arrays_in(list(case.expected.values()))):
                self.record(case)
                yield case


def _refuse_if_endless(failure: Aborted, name: str | None) -> None:
    if failure.timed_out and name:
        raise RefusedError(
            f"The input model cannot be verified: on {name}, {failure}.\n"
            f"Give a feed that it runs on with --inputs FEED.npz --only-inputs, or {SKIP}."
        ) from None


def _size(feed: Values) -> int:
    return sum(array.size for array in arrays_in(list(feed.values())))


def _longest(feed: Values) -> int:
    return max((size for array in arrays_in(list(feed.values())) for size in array.shape), default=0)


def check_informative(cases: list[Case]) -> None:
    for name in cases[0].expected:
        if all(is_all_nan(case.expected[name]) for case in cases if name in case.expected):
            raise RefusedError(
                f"The input model cannot be verified: its output {name!r} is all NaN on every feed.\n{_GIVE_FEED}"
            )
