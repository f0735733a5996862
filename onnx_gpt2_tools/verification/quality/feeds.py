"""Real feeds for one model: the user's, and text that it samples. Those that judge a result do not make it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from functools import cached_property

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
from .given import are_dummies, distinct, each_once, halves
from .outputs import Outputs
from .streams import find_states, stream
from .text import RUN_OVERHEAD, Writer

_TOKENS = 384  # sampled for one set, at an effort of 1
_ENOUGH_ROWS = 8  # for a mean, where a feed has no tokens
# What a trial may take of the user's feeds, so that it runs in about a second.
_TRIAL_VALUES = 2_000_000
_TRIAL_TOKEN_BYTES = 6e11  # tokens times the weights' bytes
_MAX_TRIAL_TOKENS = 4096
_STREAM_PARTS = 16  # which go to choosing and to judging in turn


class Purpose(Enum):
    FIT = 1  # rounding is fitted to them
    TRIAL = 2  # layers are chosen by them
    JUDGE = 3  # a result that was made with the others is judged on them
    JUDGE_ALL = 4  # a model that was made elsewhere is judged on them, so none of the user's is held back


class RealFeeds:
    def __init__(self, program: Program, given: list[Values], only_given: bool, tell: Callable[[str], None]) -> None:
        self._program = program
        self._given = given
        self._only_given = only_given and bool(given)
        self._tell = tell
        self._inputs = describe_inputs(program.source.proto)
        self._tokens = token_input(self._inputs)

    @property
    def kind(self) -> FeedKind | None:
        """None if there are none."""
        if self._given:
            return "given and sampled" if self._writer else "given"
        return "sampled" if self._writer else None

    @property
    def is_one_feed(self) -> bool:
        """Whether all there is must serve both for choosing and for judging."""
        return len(self._distinct) == 1 and not self._halves[0] and not self._writer

    @property
    def are_dummies(self) -> bool:
        return self.kind == "given" and are_dummies(self._given)

    @cached_property
    def _distinct(self) -> list[Values]:
        return distinct(self._given)

    @cached_property
    def outputs(self) -> Outputs:
        return Outputs(self._program.source, self._inputs, self._states.values())

    @cached_property
    def _writer(self) -> Writer | None:
        """None too where the user's own text is enough."""
        if self._tokens is None or self._only_given or self._token_count(self._distinct) >= _TOKENS:
            return None
        return Writer.of(self._program, self._inputs)

    def _token_count(self, feeds: list[Values]) -> int:
        assert self._tokens is not None
        return sum(math.prod(np.shape(feed[self._tokens.name])[:2]) for feed in feeds)

    @cached_property
    def _states(self) -> dict[str, str]:
        return find_states(self._program, self._given) if len(self._distinct) > 1 else {}

    @cached_property
    def _stream(self) -> list[Run]:
        return stream(self._program, self._given, self._states)

    @cached_property
    def _halves(self) -> tuple[list[Values], list[Values]]:
        return halves(self._distinct, self._program, self._inputs)

    def runs(self, purpose: Purpose, effort: int, is_fitted: bool) -> list[Run]:
        """With their answers, unless they are for fitting. Sampled text is fresh each time. Raises RunFailure."""
        if self._states:
            return self._stream_for(purpose)
        feeds = self._share_for(purpose, effort, is_fitted)
        if self._writer:
            feeds = [*feeds, *self._writer.feeds(_TOKENS * effort, self._tell)]
        return [Run(feed, {} if purpose is Purpose.FIT else parked(self._program.run(feed))) for feed in feeds]

    def _share_for(self, purpose: Purpose, effort: int, is_fitted: bool) -> list[Values]:
        if purpose is Purpose.JUDGE_ALL:
            return each_once(self._given)
        if self.is_one_feed:
            return self._distinct
        chosen, judged = self._halves
        if purpose is Purpose.JUDGE:
            return self._affordable(judged, 2 * effort)  # it runs only once
        if is_fitted and len(chosen) > 1:  # a trial on the feeds that it was fitted to would flatter a rounding
            chosen = chosen[::2] if purpose is Purpose.FIT else chosen[1::2]
        return self._affordable(chosen, effort if purpose is Purpose.FIT else 1)

    def _affordable(self, feeds: list[Values], trials: int) -> list[Values]:
        """As many as take the time of so many trials."""
        work = self.work(feeds)
        return feeds if work <= trials else spread(feeds, max(2, int(len(feeds) * trials / work)))

    def work(self, feeds: list[Values]) -> float:
        """How long these take to run, as a share of what a trial may."""
        if self._tokens is None:
            return sum(array.size for feed in feeds for array in arrays_in([*feed.values()])) / _TRIAL_VALUES
        affordable = _TRIAL_TOKEN_BYTES / max(1, self._program.source.weight_bytes())
        tokens = self._token_count(feeds) + RUN_OVERHEAD * len(feeds)
        return tokens / min(max(affordable, 2 * _TOKENS), _MAX_TRIAL_TOKENS)

    def _stream_for(self, purpose: Purpose) -> list[Run]:
        """Every frame is run, so that errors add up as they will in use. Only some have their answers."""
        if purpose is Purpose.JUDGE_ALL:
            return self._stream
        parts = min(_STREAM_PARTS, len(self._stream))
        runs = []
        for index, run in enumerate(self._stream):
            is_judged = index * parts // len(self._stream) % 2 == 1
            runs.append(run if is_judged == (purpose is Purpose.JUDGE) else replace(run, expected={}))
        return [run for run in runs if run.expected] if purpose is Purpose.FIT else runs

    def share_of_enough(self, feeds: list[Values]) -> float:
        """How much these hold, as a share of what a steady mean needs."""
        if self._tokens:
            return self._token_count(feeds) / (0.9 * _TOKENS)  # a set may fall a little short
        shapes = (np.shape(next(arrays_in([*feed.values()]), ())) for feed in feeds)
        return sum(shape[0] if len(shape) > 1 else 1 for shape in shapes) / _ENOUGH_ROWS

    def extreme(self) -> list[Values]:
        """Loud, quiet and padded ones, as for an exact pass. They show how large values can get, and no loss."""
        if self._only_given:
            return []
        finder = CaseFinder(lambda feed: (Run(feed, self._program.run(feed)),), [])
        return [case.feed for case in finder.generated(FeedMaker(self._program.source), required=False)]
