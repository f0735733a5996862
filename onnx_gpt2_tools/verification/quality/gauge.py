"""Measures how far a model is from the last exact one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TypeVar, cast

from ...closeness import WAY_TO_MEASURE, CloseOutputs
from ...errors import RefusedError
from ...inputs.sampling import MAX_FEEDS, spread
from ...inputs.sources import GivenFeed
from ...promise import NewInterface, Promise, SameOutputs, Values
from ...report.record import Quality
from ...runtime.machine import processor_name, runtime_name
from ...runtime.process import RunFailure
from ...runtime.session import LoadFailure, Runtime
from ...storage.snapshot import Snapshot
from ..cases import Run
from ..program import Program
from ..settings import Settings
from .feeds import Purpose, RealFeeds
from .given import for_interface
from .outputs import with_scores
from .parts import run_optimised
from .tally import Tally

T = TypeVar("T")
_MARGIN = 0.75  # of the budget: the rest allows for other feeds than those that were tried
_LEAST_TRUST = 0.55  # the margin's own factor, where there are very few feeds
_FIT_EFFORT = 2  # times that of the other sets


class _Anchor:
    """The model that others are measured against, and its answers."""

    def __init__(self, model: Snapshot, runtime: Runtime, make_feeds: Callable[[Program], RealFeeds]) -> None:
        self.model = model
        self.sets: dict[tuple[Purpose, int, bool], list[Run]] = {}
        self._runtime = runtime
        self._make_feeds = make_feeds

    @cached_property
    def program(self) -> Program:
        return Program(with_scores(self.model), self._runtime, dropout_off=True)

    @cached_property
    def feeds(self) -> RealFeeds:
        return self._make_feeds(self.program)


class Gauge:
    """One for a whole pipeline, so that its lossy passes share a budget: the largest that any of them was given."""

    def __init__(
        self, model: Snapshot, runtime: Runtime, settings: Settings, tell: Callable[[str], None] = lambda message: None
    ) -> None:
        self.tell = tell
        self.effort = 1
        self.budget = 0.0  # until a pass gives up exactness
        self.spent = 0.0  # before the last change of interface
        self._search: object = None
        self._has_missed = False
        self._first_model = model
        self._runtime = runtime
        self._settings = settings
        self._margin = _MARGIN
        self._last_loss = 0.0
        self._trial_loss = 0.0
        self._mappings: list[Callable[[Values], Values]] = []
        self._has_chosen = False
        self._is_fitted = False
        self._anchor = _Anchor(model, runtime, self._real_feeds)

    def _real_feeds(self, program: Program) -> RealFeeds:
        given = self._settings.data.frames
        if self._anchor.model is not self._first_model:
            given = self.suited(given, program.source)
        return RealFeeds(program, given, self._settings.only_inputs, self.tell)

    def suited(self, feeds: Sequence[Values], model: Snapshot) -> list[Values]:
        """The user's feeds, as far as they suit the present interface."""
        return for_interface(feeds, self._mappings, model.proto)

    @property
    def original(self) -> Snapshot:
        return self._anchor.model

    @property
    def reference(self) -> Program:
        return self._anchor.program

    def follow(self, promise: Promise, model: Snapshot) -> None:
        """Take note of a pass. Past a change of interface the old answers are of no use, so the loss is carried."""
        self._search = None
        if isinstance(promise, CloseOutputs):
            self.budget = max(self.budget, promise.budget)
        elif not (self.budget and isinstance(promise, SameOutputs)):
            if isinstance(promise, NewInterface):
                self._mappings.append(promise.feed)
            self.spent = self._last_loss
            self._anchor = _Anchor(model, self._runtime, self._real_feeds)

    @property
    def can_measure(self) -> bool:
        """Whether there is real data."""
        with _refusing():
            return self._anchor.feeds.kind is not None

    @property
    def given(self) -> list[GivenFeed]:
        """As they suit the first model."""
        return self._settings.inputs

    def require_data(self) -> None:
        if self.can_measure and self._anchor.feeds.are_dummies:
            raise RefusedError(
                "each input holds one value throughout the given feeds, as in a warm-up, so they show no loss. "
                f"{WAY_TO_MEASURE}"
            )
        if self.can_measure:
            return
        if self.given:
            raise RefusedError(
                "none of the given feeds suits it, since the passes before changed its inputs. "
                "Put those passes after this one, or run them first and record feeds of their result."
            )
        raise RefusedError(f"a loss can only be measured on real data, and there is none. {WAY_TO_MEASURE}")

    @property
    def is_one_feed(self) -> bool:
        return self._anchor.feeds.is_one_feed

    @property
    def judges_on_what_chose(self) -> bool:
        return self._has_chosen and self.is_one_feed

    @property
    def margin(self) -> float:
        """The share of the budget to aim at. The fewer the feeds, the less their loss says about others."""
        share = self._anchor.feeds.share_of_enough([run.feed for run in self._runs(Purpose.TRIAL)])
        return self._margin * min(max(math.sqrt(share), _LEAST_TRUST), 1)

    @property
    def trial_work(self) -> float:
        return self._anchor.feeds.work([run.feed for run in self._runs(Purpose.TRIAL)])

    def tighten(self, missed: Quality) -> None:
        """For another attempt after a result was over its budget: aim lower, and judge on fresh text."""
        self.tell(f"on other feeds the loss is {missed.loss:.2g}, so the layers are chosen again")
        self._has_missed = True
        reached = min(self.margin, max(self._trial_loss / missed.budget, 1e-3))
        self._margin *= reached / self.margin * max(0.8 * missed.budget / missed.loss, 0.1)
        judged = self._anchor.sets.pop(self._key(Purpose.JUDGE))
        if not self.given:  # the user's feeds cannot be renewed, so they are never chosen by
            self._runs(Purpose.TRIAL).extend(judged)

    def start_or_resume(self, start: Callable[[], T]) -> T:
        if not self._has_missed:
            self._search = start()
        self._has_missed = False
        return cast(T, self._search)

    def program(self, model: Snapshot) -> Program:
        return Program(with_scores(model), self._runtime, self.reference, dropout_off=True)

    def judging_runs(self) -> list[Run]:
        self.require_data()
        return self._runs(Purpose.JUDGE if self._has_chosen else Purpose.JUDGE_ALL)

    def _runs(self, purpose: Purpose) -> list[Run]:
        """The feeds for a purpose, with the answers of the last exact model."""
        self._has_chosen |= purpose in (Purpose.FIT, Purpose.TRIAL)
        key = self._key(purpose)
        if key not in self._anchor.sets:
            with _refusing():
                self._anchor.sets[key] = self._anchor.feeds.runs(*key)
        return self._anchor.sets[key]

    def _key(self, purpose: Purpose) -> tuple[Purpose, int, bool]:
        effort = self.effort * _FIT_EFFORT if purpose is Purpose.FIT else self.effort
        return purpose, effort, self._is_fitted

    def observe(self, model: Snapshot, fitting: bool = False, extreme: bool = False) -> Iterator[Values]:
        """A model's outputs on the trial feeds, or on those kept for `fitting`. Raises RunFailure."""
        self._is_fitted |= fitting
        runs = self._runs(Purpose.FIT if fitting else Purpose.TRIAL)
        feeds = spread([run.feed for run in runs if fitting or run.expected], MAX_FEEDS)
        if extreme:
            with _refusing():
                feeds += self._anchor.feeds.extreme()
        yield from map(self.program(model).run, feeds)
        self._runtime.release()

    def loss(self, model: Snapshot) -> float:
        """On the trial feeds. Raises RunFailure."""
        quality, _ = self.measure(model, self._runs(Purpose.TRIAL), self.budget)
        return quality.loss

    def chose(self, loss: float) -> None:
        self._trial_loss = self._last_loss = loss

    def measure(
        self, model: Snapshot, runs: list[Run], budget: float, hard: Sequence[Run] = ()
    ) -> tuple[Quality, Values]:
        """With the feed to blame. On `hard` feeds there must only be no new NaN or infinity. Raises RunFailure."""
        feeds = self._anchor.feeds
        tally = Tally(feeds.outputs)
        blamed = next(run.feed for run in runs if run.expected)
        everything = [*runs, *hard]
        for number, outputs in enumerate(run_optimised(self.program(model), everything)):
            run = everything[number]
            was_sound = tally.is_sound
            if number < len(runs):
                tally.add(run.feed, run.expected, outputs)
            else:
                tally.add_hard(run.expected, outputs)
            if was_sound and not tally.is_sound:
                blamed = run.feed
        results = tally.results()
        self._last_loss = self.spent + max((output.loss for output in results), default=0.0)
        assert feeds.kind is not None
        quality = Quality(budget, self._last_loss, feeds.kind, results, runtime_name(), processor_name())
        return quality, blamed


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except LoadFailure as failure:
        raise RefusedError(
            f"it cannot be measured, because ONNX Runtime does not load it: {failure}\n"
            "If it has custom ops, give their library with --custom-ops LIBRARY."
        ) from None
    except RunFailure as failure:
        raise RefusedError(f"it cannot be measured, because it does not run: {failure}") from None
