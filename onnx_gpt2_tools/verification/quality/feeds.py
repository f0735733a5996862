"""Real feeds for one model: the user's, and text that a language model samples for itself.

They are shared out by purpose, so that those which judge a result have had no part in making it. The user's feeds are
split in two, and each purpose takes as many of its half as it can afford. Sampled text is fresh for each. A stream,
whose outputs are fed back as its state, is cut into stretches that choose and judge in turn.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...inputs.sampling import spread
from ...promise import Values
from ...report.record import FeedKind
from ...signature.roles import describe_inputs, token_input
from ...storage.snapshot import parked
from ..cases import CaseFinder, Run
from ..feeds.maker import FeedMaker
from ..judges.compare import arrays_in
from ..program import Program
from .given import Split, are_dummies, each_once, split, without_dummies
from .outputs import Outputs
from .streams import find_states, run_as_stream
from .text import RUN_OVERHEAD, TextSampler

# What a steady mean needs
_TOKENS = 384  # so many are sampled for one set, at an effort of 1
_NEARLY_ALL = 0.9  # of those, since a sampled set may fall a little short
_ENOUGH_ROWS = 8  # where a feed has no tokens

# What a trial may take of the user's feeds, so that it runs in about a second
_TRIAL_VALUES = 2_000_000
_TRIAL_TOKEN_BYTES = 6e11  # tokens times the weights' bytes
_MIN_TRIAL_TOKENS = 2 * _TOKENS
_MAX_TRIAL_TOKENS = 4096
_MIN_FEEDS = 2  # however large they are

_JUDGE_WORK = 2  # times a trial's, since the judge runs only once
_SURVEY_WORK = 4  # likewise, since a range from few feeds clips the next
_STREAM_STRETCHES = 16  # they choose and judge in turn, so that each purpose sees early frames and late ones


class Purpose(Enum):
    FIT = auto()  # a rounding is fitted to them
    SURVEY = auto()  # ranges are fixed by them; they are those of the trials, and more of their half
    TRIAL = auto()  # layers are chosen by them
    JUDGE = auto()  # a result that was made with the others is judged on them
    JUDGE_ALL = auto()  # a model that was made elsewhere is judged on them, so none of the user's is held back


_WITHOUT_ANSWERS = (Purpose.FIT, Purpose.SURVEY)


class Order(NamedTuple):
    """What a set of feeds is wanted for."""

    purpose: Purpose
    effort: int  # how many times the usual amount
    has_fitted: bool  # some feeds go to fitting, so trials must do without them


class RealFeeds:
    def __init__(self, program: Program, given: list[Values], only_given: bool, tell: Callable[[str], None]) -> None:
        self._program = program
        self._given = given
        self._only_given = only_given and bool(given)
        self._tell = tell
        self._inputs = describe_inputs(program.source.proto)
        self._tokens = token_input(self._inputs)

    # What there is

    @property
    def kind(self) -> FeedKind | None:
        """None if there are none."""
        if self._given:
            return "given and sampled" if self._sampler else "given"
        return "sampled" if self._sampler else None

    @property
    def is_one_feed(self) -> bool:
        """Whether all there is must serve both for choosing and for judging."""
        return len(self._informative) == 1 and not self._split.choosing and not self._sampler

    @property
    def are_dummies(self) -> bool:
        return self.kind == "given" and are_dummies(self._given)

    @cached_property
    def outputs(self) -> Outputs:
        return Outputs(self._program.source, self._inputs, self._states.values())

    @cached_property
    def _informative(self) -> list[Values]:
        """The user's feeds that a pass can learn from."""
        return each_once(without_dummies(self._given) or self._given)

    @cached_property
    def _split(self) -> Split:
        return split(self._informative, self._program, self._inputs)

    @cached_property
    def _sampler(self) -> TextSampler | None:
        """None too where the user's own text is enough."""
        if self._tokens is None or self._only_given or self._token_count(self._informative) >= _TOKENS:
            return None
        return TextSampler.of(self._program, self._inputs)

    @cached_property
    def _states(self) -> dict[str, str]:
        """Each input that is a stream's state, with the output that it is fed from."""
        return find_states(self._program, self._given) if len(self._informative) > 1 else {}

    @cached_property
    def _stream(self) -> list[Run]:
        return run_as_stream(self._program, self._given, self._states)

    # Sharing it out

    def runs(self, order: Order) -> list[Run]:
        """The feeds with their answers, where the purpose needs those. Raises RunFailure."""
        if self._states:
            return self._stream_for(order.purpose)
        feeds = self._given_for(order)
        if self._sampler:
            feeds = [*feeds, *self._sampler.feeds(_TOKENS * order.effort, self._tell)]
        if order.purpose in _WITHOUT_ANSWERS:
            return [Run(feed, {}) for feed in feeds]
        return [Run(feed, parked(self._program.run(feed))) for feed in feeds]

    def _given_for(self, order: Order) -> list[Values]:
        if order.purpose is Purpose.JUDGE_ALL:
            return each_once(self._given)  # or the repeats of one feed would drown the loss on the others
        if self.is_one_feed:
            return self._informative
        if order.purpose is Purpose.JUDGE:
            return self._affordable(self._split.judging, _JUDGE_WORK * order.effort)
        if order.purpose is Purpose.SURVEY:
            return self._affordable(self._split.choosing, _SURVEY_WORK)
        for_fitting = for_trials = self._split.choosing
        if order.has_fitted and len(for_trials) > 1:  # a trial on the feeds that it was fitted to flatters a rounding
            for_fitting = self._split.choosing[::2]
            for_trials = self._split.choosing[1::2]
        if order.purpose is Purpose.FIT:
            return self._affordable(for_fitting, order.effort)
        return self._affordable(for_trials, 1)

    def _affordable(self, feeds: list[Values], trials: int) -> list[Values]:
        """As many as take the time of so many trials."""
        work = self.work(feeds)
        if work <= trials:
            return feeds
        count = int(len(feeds) * trials / work)
        return spread(feeds, max(_MIN_FEEDS, count))

    def _stream_for(self, purpose: Purpose) -> list[Run]:
        """Every frame is run, so that errors add up as they will in use. Only the purpose's own have their answers."""
        if purpose is Purpose.JUDGE_ALL:
            return self._stream
        stretches = min(_STREAM_STRETCHES, len(self._stream))
        runs = []
        for index, run in enumerate(self._stream):
            stretch = index * stretches // len(self._stream)
            is_the_judges = stretch % 2 == 1
            if is_the_judges == (purpose is Purpose.JUDGE):
                runs.append(run)
            elif purpose not in _WITHOUT_ANSWERS:  # those take each frame alone
                runs.append(replace(run, expected={}))
        return runs

    def extreme(self) -> list[Values]:
        """Loud, quiet and padded ones, as for an exact pass. They show how large values can get, and no loss."""
        if self._only_given:
            return []
        finder = CaseFinder.asking(self._program.run, [])
        return [case.feed for case in finder.generated(FeedMaker(self._program.source), required=False)]

    # How much some feeds hold

    def work(self, feeds: list[Values]) -> float:
        """How long these take to run, as a share of what a trial may."""
        if self._tokens is None:
            values = sum(array.size for feed in feeds for array in arrays_in([*feed.values()]))
            return values / _TRIAL_VALUES
        affordable = _TRIAL_TOKEN_BYTES / max(1, self._program.source.weight_bytes())
        affordable = min(max(affordable, _MIN_TRIAL_TOKENS), _MAX_TRIAL_TOKENS)
        return (self._token_count(feeds) + RUN_OVERHEAD * len(feeds)) / affordable

    def share_of_enough(self, feeds: list[Values]) -> float:
        """How much these hold, as a share of what a steady mean needs."""
        if self._tokens:
            return self._token_count(feeds) / (_NEARLY_ALL * _TOKENS)
        return sum(map(_row_count, feeds)) / _ENOUGH_ROWS

    def _token_count(self, feeds: list[Values]) -> int:
        assert self._tokens is not None
        batches_and_lengths = (np.shape(feed[self._tokens.name])[:2] for feed in feeds)
        return sum(map(math.prod, batches_and_lengths))


def _row_count(feed: Values) -> int:
    """The batch of its first array. A vector is one row."""
    first = next(arrays_in([*feed.values()]), None)
    return len(first) if first is not None and first.ndim > 1 else 1
