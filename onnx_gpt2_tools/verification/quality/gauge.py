"""The gauge measures the loss of a model: how far its outputs are from those of the last exact one, on real feeds.

That model is the anchor. A lossy pass uses the gauge to try its choices, and the verifier then uses it to judge the
result, on other feeds. There is one gauge for a whole pipeline, so that its lossy passes share one budget: the largest
loss that any of them was allowed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TypeVar, cast

from ...closeness import WAY_TO_MEASURE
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
from . import timing
from .feeds import Order, Purpose, RealFeeds
from .given import for_interface
from .parts import run_optimised, run_whole
from .sigmoids import with_scores
from .tally import Tally

T = TypeVar("T")

_MARGIN = 0.75  # of the budget: the rest allows for other feeds than those that were tried
_LEAST_TRUST = 0.55  # the margin's own factor, where there are very few feeds
_FIT_EFFORT = 2  # times that of the other sets

# After a result was judged to be over its budget
_AIM_AFTER_A_MISS = 0.8  # of the budget, for the judge's loss, so that the next result does not just miss again
_STEEPEST_CUT = 0.1  # of the aim, however large or infinite the judge's loss was
_LEAST_REACHED = 1e-3  # of the budget: a trial loss of 0 would leave nothing to aim at


class _Anchor:
    """The model that others are measured against, and its answers."""

    def __init__(self, model: Snapshot, runtime: Runtime, make_feeds: Callable[[Program], RealFeeds]) -> None:
        self.model = model
        self.runs: dict[Order, list[Run]] = {}
        self._runtime = runtime
        self._make_feeds = make_feeds

    @cached_property
    def program(self) -> Program:
        return Program(with_scores(self.model), self._runtime, dropout_off=True)

    @cached_property
    def feeds(self) -> RealFeeds:
        return self._make_feeds(self.program)


class Gauge:
    def __init__(
        self, model: Snapshot, runtime: Runtime, settings: Settings, tell: Callable[[str], None] = lambda message: None
    ) -> None:
        self.tell = tell
        self.effort = 1  # how many times the usual number of feeds to use; a pass may raise it
        self.budget = 0.0  # until a pass gives up exactness
        self.spent = 0.0  # the loss before the last change of interface
        self._first_model = model
        self._runtime = runtime
        self._settings = settings
        self._anchor = _Anchor(model, runtime, self._real_feeds)
        self._mappings: list[Callable[[Values], Values]] = []  # from the user's feeds to the present interface
        self._margin = _MARGIN
        self._last_loss = 0.0  # of the latest model, with what was spent
        self._trial_loss = 0.0  # of the model that the pass in hand settled on
        self._has_chosen = False  # a pass has seen some feeds, so they cannot judge
        self._has_fitted = False  # a rounding was fitted to some, so they cannot be used for trials either
        self._search: object = None  # of the pass in hand, which alone knows what it is
        self._has_missed = False  # its result was over the budget, and it is about to be applied again

    # Following the pipeline

    def follow(self, promise: Promise, model: Snapshot) -> None:
        """Take note of a pass that is done, and of its result."""
        self._search = None
        if promise.allowed_loss:
            self.budget = max(self.budget, promise.allowed_loss)
            return
        if self.budget and isinstance(promise, SameOutputs):  # the last exact model lies before the lossy passes
            return
        # Past a change of interface the old answers are of no use, so the loss so far is carried.
        if isinstance(promise, NewInterface):
            self._mappings.append(promise.feed)
        self.spent = self._last_loss
        self._anchor = _Anchor(model, self._runtime, self._real_feeds)

    def tighten(self, missed: Quality) -> None:
        """For another attempt after a result was over its budget: aim lower, and judge on fresh text."""
        self.tell(f"on other feeds the loss is {missed.loss:.2g}, so the layers are chosen again")
        self._has_missed = True
        # The trial loss may have been well under the aim. It is that loss which must fall.
        reached = min(self.margin, max(self._trial_loss / missed.budget, _LEAST_REACHED))
        cut = max(_AIM_AFTER_A_MISS * missed.budget / missed.loss, _STEEPEST_CUT)
        self._margin *= reached / self.margin * cut
        judged = self._anchor.runs.pop(self._order(Purpose.JUDGE))
        if not self.given:  # the user's feeds cannot be renewed, so they are never chosen by
            self._runs(Purpose.TRIAL).extend(judged)

    @property
    def original(self) -> Snapshot:
        """The last exact model."""
        return self._anchor.model

    @property
    def reference(self) -> Program:
        """The last exact model, as it is run."""
        return self._anchor.program

    # The data

    @property
    def given(self) -> list[GivenFeed]:
        """The user's feeds, as they suit the first model."""
        return self._settings.inputs

    def suited(self, feeds: Sequence[Values], model: Snapshot) -> list[Values]:
        """The user's feeds, as far as they suit the present interface."""
        return for_interface(feeds, self._mappings, model.proto)

    @property
    def can_measure(self) -> bool:
        """Whether there is real data."""
        with _refusing_if_it_fails():
            return self._anchor.feeds.kind is not None

    @property
    def is_one_feed(self) -> bool:
        return self._anchor.feeds.is_one_feed

    def require_data(self) -> None:
        if self.can_measure:
            if self._anchor.feeds.are_dummies:
                raise RefusedError(
                    "each input holds one value throughout the given feeds, as in a warm-up, so they show no loss. "
                    f"{WAY_TO_MEASURE}"
                )
        elif self.given:
            raise RefusedError(
                "none of the given feeds suits it, since the passes before changed its inputs. "
                "Put those passes after this one, or run them first and record feeds of their result."
            )
        else:
            raise RefusedError(f"a loss can only be measured on real data, and there is none. {WAY_TO_MEASURE}")

    def _real_feeds(self, program: Program) -> RealFeeds:
        given = self._settings.data.frames
        if self._anchor.model is not self._first_model:
            given = self.suited(given, program.source)
        return RealFeeds(program, given, self._settings.only_inputs, self.tell)

    def _runs(self, purpose: Purpose) -> list[Run]:
        """The feeds for a purpose, with the answers of the last exact model."""
        if purpose in (Purpose.FIT, Purpose.SURVEY, Purpose.TRIAL):
            self._has_chosen = True
        order = self._order(purpose)
        if order not in self._anchor.runs:
            with _refusing_if_it_fails():
                self._anchor.runs[order] = self._anchor.feeds.runs(order)
        return self._anchor.runs[order]

    def _order(self, purpose: Purpose) -> Order:
        effort = self.effort * _FIT_EFFORT if purpose is Purpose.FIT else self.effort
        return Order(purpose, effort, self._has_fitted)

    # For a pass that is choosing

    def start_or_resume(self, start: Callable[[], T]) -> T:
        """The search that `start` begins. Right after `tighten`, the one that missed instead, to go on with."""
        if not self._has_missed:
            self._search = start()
        self._has_missed = False
        return cast(T, self._search)

    @property
    def margin(self) -> float:
        """The share of the budget to aim at. The fewer the feeds, the less their loss says about others."""
        share_of_enough = self._anchor.feeds.share_of_enough(self._trial_feeds())
        trust = min(max(math.sqrt(share_of_enough), _LEAST_TRUST), 1)  # a mean's error falls with the root of the count
        return self._margin * trust

    @property
    def trial_work(self) -> float:
        return self._anchor.feeds.work(self._trial_feeds())

    def _trial_feeds(self) -> list[Values]:
        return [run.feed for run in self._runs(Purpose.TRIAL)]

    def observe(
        self, model: Snapshot, fitting: bool = False, extreme: bool = False, widely: bool = False
    ) -> Iterator[Values]:
        """A model's outputs on the trial feeds, on those kept for `fitting`, or `widely` on more. Raises RunFailure."""
        if fitting:
            self._has_fitted = True
            feeds = [run.feed for run in self._runs(Purpose.FIT)]
        elif widely:
            feeds = [run.feed for run in self._runs(Purpose.SURVEY)]
        else:  # a stream's frames without an answer belong to the judge
            feeds = [run.feed for run in self._runs(Purpose.TRIAL) if run.expected]
        feeds = spread(feeds, MAX_FEEDS)
        if extreme:
            with _refusing_if_it_fails():
                feeds += self._anchor.feeds.extreme()
        yield from map(self.program(model).run, feeds)
        self._runtime.release()

    def loss(self, model: Snapshot) -> float:
        """On the trial feeds. Raises RunFailure."""
        quality, _ = self.measure(model, self._runs(Purpose.TRIAL), self.budget)
        return quality.loss

    def seconds(self, models: Sequence[Snapshot]) -> list[float]:
        """How long each takes for a trial feed of the usual size, on one thread. Raises RunFailure."""
        feeds = sorted(self._trial_feeds(), key=lambda feed: self._anchor.feeds.work([feed]))
        self._runtime.release()
        return timing.fastest_runs(models, feeds[len(feeds) // 2], self._runtime.libraries)

    def chose(self, loss: float) -> None:
        """Take note of the trial loss of the model that the pass settles on."""
        self._trial_loss = loss
        self._last_loss = loss

    # For the judge

    def judging_runs(self) -> list[Run]:
        self.require_data()
        return self._runs(Purpose.JUDGE if self._has_chosen else Purpose.JUDGE_ALL)

    @property
    def judges_on_what_chose(self) -> bool:
        return self._has_chosen and self.is_one_feed

    def program(self, model: Snapshot) -> Program:
        """A model, made ready to run as the reference is."""
        return Program(with_scores(model), self._runtime, self.reference, dropout_off=True)

    def measure(
        self, model: Snapshot, runs: list[Run], budget: float, hard: Sequence[Run] = (), target: Runtime | None = None
    ) -> tuple[Quality, Values]:
        """With the feed to blame. On `hard` feeds there must only be no new NaN or infinity. Raises RunFailure."""
        feeds = self._anchor.feeds
        tally = Tally(feeds.outputs)
        blamed = next(run.feed for run in runs if run.expected)
        all_runs = [*runs, *hard]
        if target is None:
            answers = run_optimised(self.program(model), all_runs)
        else:
            answers = run_whole(Program(with_scores(model), target, dropout_off=True), all_runs)
        for number, outputs in enumerate(answers):
            run = all_runs[number]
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
def _refusing_if_it_fails() -> Iterator[None]:
    """Around runs of the last exact model, without whose answers nothing can be measured."""
    try:
        yield
    except LoadFailure as failure:
        raise RefusedError(
            f"it cannot be measured, because ONNX Runtime does not load it: {failure}\n"
            "If it has custom ops, give their library with --custom-ops LIBRARY."
        ) from None
    except RunFailure as failure:
        raise RefusedError(f"it cannot be measured, because it does not run: {failure}") from None
