"""Measures models against the last exact one: for a pass while it chooses, and for the verifier afterwards."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from ... import protos
from ...closeness import CloseOutputs
from ...errors import RefusedError
from ...promise import NewInterface, Promise, SameOutputs, Values
from ...protos.roles import Input, Role, describe_inputs, token_input
from ...report.record import Quality
from ...runtime.process import RunFailure
from ...runtime.session import LoadFailure, Runtime
from ...storage.snapshot import Snapshot, parked
from ..cases import Run, label_of
from ..feeds.files import read_feed
from ..interface import accepts
from ..program import Program
from ..settings import Settings
from .feeds import Feeds, Purpose
from .measures import Tally, with_scores
from .parts import in_types_of, run_optimised

_MARGIN = 0.75
_FIT_EFFORT = 2  # times that of the other sets


class Gauge:
    """One for a whole pipeline, so that its lossy passes share a budget: the largest that any of them was given."""

    def __init__(
        self, model: Snapshot, runtime: Runtime, settings: Settings, tell: Callable[[str], None] = lambda message: None
    ) -> None:
        self.tell, self.effort, self._margin = tell, 1, _MARGIN
        self.budget = 0.0  # until a pass gives up exactness
        self.last_loss = self._trial_loss = 0.0
        self._original, self._runtime, self._settings = model, runtime, settings
        self._mappings: list[Callable[[Values], Values]] = []
        self._has_chosen = False
        self._anchor(model)

    def _anchor(self, model: Snapshot) -> None:
        self._model, self.spent = model, self.last_loss
        self._sets: dict[tuple[Purpose, int, bool], list[Run]] = {}
        for name in ("reference", "feeds"):
            vars(self).pop(name, None)

    @property
    def original(self) -> Snapshot:
        """The model that others are measured against."""
        return self._model

    def follow(self, promise: Promise, model: Snapshot) -> None:
        """Take note of a pass. Past a change of interface the old answers are of no use, so the loss is carried."""
        if isinstance(promise, CloseOutputs):
            self.budget = max(self.budget, promise.budget)
        elif not (self.budget and isinstance(promise, SameOutputs)):
            self._mappings += [promise.feed] if isinstance(promise, NewInterface) else []
            self._anchor(model)

    @property
    def margin(self) -> float:
        """The share of the budget to aim at. The fewer the feeds, the less their loss says about others."""
        share = self.feeds.share_of_a_set([run.feed for run in self.runs(Purpose.TRIAL)])
        return self._margin * min(max(math.sqrt(share), 0.55), 1)

    def tighten(self, missed: Quality) -> None:
        """For another attempt after a result was over its budget: aim lower, and judge on fresh feeds."""
        self.tell(f"on other feeds the loss is {missed.loss:.2g}, so the layers are chosen again")
        reached = min(self.margin, max(self._trial_loss / missed.budget, 1e-3))
        self._margin *= reached / self.margin * max(0.8 * missed.budget / missed.loss, 0.1)
        judged = self._sets.pop((Purpose.JUDGE, self.effort, self._has_chosen))
        if not self._settings.inputs:  # the user's feeds cannot be renewed, so they are never chosen by
            self.runs(Purpose.TRIAL).extend(judged)

    @cached_property
    def reference(self) -> Program:
        return Program(with_scores(self._model), self._runtime, dropout_off=True)

    @cached_property
    def feeds(self) -> Feeds:
        return Feeds(self.reference, self.given(), self._settings.only_inputs)

    def given(self) -> list[Values]:
        """The user's feeds, as far as they suit the model's present interface."""
        sources, model = self._settings.inputs, self._model.proto
        feeds = [read_feed(feed, self._original.proto, label_of(feed, index)) for index, feed in enumerate(sources, 1)]
        for mapping in self._mappings:
            feeds = [
                {
                    name: np.asarray(value) if isinstance(value, np.generic) else value
                    for name, value in mapping(dict(feed)).items()
                }
                for feed in feeds
            ]
        names, inputs = {info.name for info in protos.feedable_inputs(model)}, describe_inputs(model) if feeds else []
        feeds = [_completed({name: feed[name] for name in feed if name in names}, inputs) for feed in feeds]
        required = {port.name for port in inputs if not port.type.HasField("optional_type")}
        return [feed for feed in feeds if required <= feed.keys() and accepts(model, feed)]

    def program(self, model: Snapshot) -> Program:
        return Program(with_scores(model), self._runtime, self.reference, dropout_off=True)

    def runs(self, purpose: Purpose) -> list[Run]:
        """The feeds for a purpose, with the answers of the last exact model."""
        self._has_chosen |= purpose is not Purpose.JUDGE
        effort = self.effort * (_FIT_EFFORT if purpose is Purpose.FIT else 1)
        if (key := (purpose, effort, self._has_chosen)) not in self._sets:
            with _refusing():
                runs = self.feeds.make(purpose, effort, self._has_chosen, self.tell)
                self._sets[key] = [
                    Run(run.feed, {} if purpose is Purpose.FIT else parked(run.expected)) for run in runs
                ]
        return self._sets[key]

    def observe(self, model: Snapshot, fitting: bool = False, extreme: bool = False) -> Iterator[Values]:
        """A model's outputs on the trial feeds, or on those kept for `fitting`. Raises RunFailure."""
        feeds = [run.feed for run in self.runs(Purpose.FIT if fitting else Purpose.TRIAL)]
        with _refusing():
            feeds += self.feeds.extreme(feeds) if extreme else []
        yield from map(self.program(model).run, feeds)
        self._runtime.release()

    def loss(self, model: Snapshot) -> float:
        """On the trial feeds. A model that does not run has no finite one."""
        runs = self.runs(Purpose.TRIAL)
        try:
            self._trial_loss = self.measure(model, runs, self.budget)[0].loss
        except RunFailure as failure:
            self.tell(f"it does not run: {failure}")
            self._trial_loss = math.inf
        return self._trial_loss

    def measure(
        self, model: Snapshot, runs: list[Run], budget: float, hard: Sequence[Run] = ()
    ) -> tuple[Quality, Values]:
        """With the feed to blame. On `hard` feeds there must only be no new NaN or infinity. Raises RunFailure."""
        tally, blamed = Tally(self.feeds.inputs), runs[0].feed
        everything = [*runs, *hard]
        feeds = [in_types_of(model, run.feed) for run in everything]
        for number, outputs in enumerate(run_optimised(self.program(model), feeds)):
            run, was_sound = everything[number], tally.is_sound
            tally.add(run.feed, run.expected, outputs) if number < len(runs) else tally.add_hard(run.expected, outputs)
            blamed = run.feed if was_sound and not tally.is_sound else blamed
        results = tally.results()
        self.last_loss = self.spent + max((output.loss for output in results), default=0.0)
        return Quality(budget, self.last_loss, self.feeds.kind, results), blamed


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


def _completed(feed: Values, inputs: list[Input]) -> Values:
    """With the mask, positions and empty cache that a pass may have added."""
    tokens = token_input(inputs)
    if tokens is None or np.ndim(feed.get(tokens.name, 0)) != 2:
        return feed
    ones = np.ones_like(feed[tokens.name])
    for port in (port for port in inputs if port.name not in feed):
        if port.role is Role.CACHE:
            shape = [len(ones) if axis == port.batch_axis else size or 0 for axis, size in enumerate(port.sizes)]
            feed[port.name] = np.zeros(shape, port.dtype)
        elif port.role in (Role.MASK, Role.POSITIONS):
            feed[port.name] = (ones if port.role is Role.MASK else ones.cumsum(axis=1) - 1).astype(port.dtype)
    return feed
