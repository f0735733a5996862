"""Takes a candidate through the stages, by the contract of its promise."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from ..errors import RefusedError
from ..inputs.sources import GivenFeed, UserData
from ..promise import Promise, SameOutputs
from ..report.record import Step, TriedFeed
from ..runtime.session import LoadFailure, Runtime
from ..storage.snapshot import Snapshot
from .background import Background
from .cases import Baseline, Case, CaseFinder, always_nan, check_informative
from .check import Check, Difference
from .contracts import contract_for
from .feeds.maker import CannotGenerate, FeedMaker
from .in_a_row import check_in_a_row
from .program import Program
from .quality.gauge import Gauge
from .randomness import has_generators
from .settings import Settings
from .stages import STAGES
from .unknown_ops import WAY_ON, UnknownOps

_FIRST_FEEDS = 3  # of a heavy text model: two of unlike sizes and padding, and one in which every size is 1


class Candidate(NamedTuple):
    model: Snapshot
    declared: Snapshot  # as the pass left it, if wrong declarations have been mended since
    step: Step


class Verifier:
    """It holds what it found of the original, and nothing of any later model: each check is given its baseline."""

    def __init__(
        self,
        original: Snapshot,
        runtime: Runtime,
        settings: Settings,
        tried: list[TriedFeed],
        gauge: Gauge,
        pinned: Callable[[], Snapshot | None] = lambda: None,
    ) -> None:
        """`pinned` gives the original with the input sizes that the user asks for, in case it runs at no others."""
        self._model = original
        self._runtime = runtime
        self._settings = settings
        self._tried = tried
        self._gauge = gauge
        self._pinned = pinned
        self._unknown: UnknownOps | None = None
        self._so_far: Baseline | None = None
        self._put_off: Iterator[Case] | None = None

    def restarted(self, model: Snapshot) -> Verifier:
        """For the passes after one that gave up exactness: they must keep exactly what that one made."""
        suited = self._gauge.suited([feed.values for feed in self._gauge.given], model)
        feeds = [GivenFeed(f"given feed {number}", values) for number, values in enumerate(suited, 1)]
        only_inputs = self._settings.only_inputs and bool(feeds)
        settings = replace(self._settings, data=UserData(feeds), only_inputs=only_inputs)
        return Verifier(model, self._runtime, settings, self._tried, self._gauge)

    @property
    def original(self) -> Baseline:
        """With its answers to every feed. Refuses a model that cannot be verified."""
        self.put_off_cases()
        return self.original_so_far

    @property
    def original_so_far(self) -> Baseline:
        """Perhaps without the feeds that are put off, which a change that agrees bit for bit can do without."""
        self._so_far = self._so_far or self._first_baseline()
        return self._so_far

    def put_off_cases(self) -> tuple[Case, ...]:
        """Run the original on the feeds that it has yet to answer. Returns those, so a second call returns none."""
        so_far = self.original_so_far
        cases = tuple(self._put_off or ())
        self._put_off = None
        if cases:
            self._so_far = replace(so_far, cases=so_far.cases + cases)
        return cases

    @property
    def favours_one_load(self) -> bool:
        """Whether runs are few and loads are dear. A model that draws random values is loaded for each run anyway."""
        return self._put_off is not None and not has_generators(self._model)

    def _first_baseline(self) -> Baseline:
        try:
            return self._baseline()
        except LoadFailure as failure:
            refusal = f"The input model cannot be verified, because ONNX Runtime does not load it: {failure}\n{WAY_ON}"
        self._unknown = UnknownOps.of(self._model, self._runtime.known_ops())
        try:
            if self._unknown.results and not self._settings.custom_ops:
                return self._baseline()
        except (LoadFailure, RefusedError):  # what surrounds the unknown ops does not run without them
            pass
        raise RefusedError(refusal)

    def _baseline(self) -> Baseline:
        program = Program(self._runnable(self._model), self._runtime)
        finder = CaseFinder.asking(program.run, self._tried, program.source)
        maker = FeedMaker(program.source)
        cases = list(finder.given(self._settings.inputs))
        generated: Iterator[Case] = iter(())
        if not self._settings.only_inputs:
            try:
                generated = finder.generating(maker, required=not cases)
                cases += islice(generated, _FIRST_FEEDS if _can_put_off(maker) else None)
            except CannotGenerate:
                pinned = self._pinned()
                if pinned is None:
                    raise
                maker = FeedMaker(self._runnable(pinned))
                cases += finder.generated(maker, required=True, where=" at the sizes given")
        if always_nan(cases):
            cases += generated
        elif not self._settings.only_inputs and _can_put_off(maker):
            self._put_off = generated
        check_informative(cases)
        return Baseline(self._model, program, tuple(cases), maker)

    def _runnable(self, model: Snapshot) -> Snapshot:
        return self._unknown.without(model) if self._unknown else model

    @contextmanager
    def preparing(self, on_all_feeds: bool = True) -> Iterator[None]:
        """Run the original while the block runs. Raises, once the block is done, if it cannot be verified."""
        finding: Background[Baseline] | None = None
        try:
            finding = Background(lambda: self.original if on_all_feeds else self.original_so_far)
            yield
            finding.result()
        finally:
            if not (finding and finding.is_done):
                self._runtime.cancel()

    def prepare(
        self,
        baseline: Baseline,
        model: Snapshot,
        promise: Promise,
        step: Step,
        strict: bool = True,
        declared: Snapshot | None = None,
    ) -> Check:
        """`strict` also holds the model to onnx's checks and to the declared dims."""
        candidate = Program(self._runnable(model), self._runtime, baseline.program)
        contract = contract_for(promise)(promise, baseline, candidate, self._settings, self._tried)
        check = Check(contract, model, declared or model, strict, step, gauge=self._gauge, put_off=self.put_off_cases)
        check.coverage.whole_model = self._unknown is None
        return check

    def run(self, check: Check) -> Baseline:
        """The baseline for the next pass. Raises Difference or Unchecked."""
        check.step.coverage = check.coverage
        try:
            for stage in check.contract.stages(STAGES):
                stage(check)
        except Difference as difference:
            check.step.coverage = None
            check.contract.on_difference(str(difference), difference.case)
            raise
        return check.contract.next_baseline(check.model, check.accepted)

    def can_check_in_a_row(self, promise: Promise) -> bool:
        """On the user's feeds alone no region is tried, so nothing but whole runs would judge a pass."""
        return promise == SameOutputs() and not self._settings.only_inputs

    def run_in_a_row(
        self, baseline: Baseline, candidates: Sequence[Candidate], optimised_first: bool
    ) -> tuple[Check, Baseline]:
        """The check of the last candidate's outputs, and the next baseline. Raises Difference or Unchecked.

        The steps and the list of feeds get the findings only if all pass.
        """
        tried = list(self._tried)  # a copy, by which further feeds are numbered
        known = len(tried)
        checks = []
        before = baseline
        for model, declared, step in candidates:
            with step.timed():
                check = self.prepare(before, model, SameOutputs(), Step(step.name), declared=declared)
            check.contract.tried = tried
            check.step.coverage = check.coverage
            checks.append(replace(check, put_off=tuple))  # those feeds are for the whole model
            before = replace(baseline, model=model, program=check.contract.candidate)
        whole = replace(check, contract=replace(check.contract, baseline=baseline))
        check_in_a_row(checks, whole, optimised_first)

        self._tried += tried[known:]
        for candidate, check in zip(candidates, checks):
            if check.step.largest_error is None:
                check.step.largest_error = check.largest_error_in_regions
            candidate.step.take_findings(check.step)
        return whole, whole.contract.next_baseline(whole.model, whole.accepted)


def _can_put_off(maker: FeedMaker) -> bool:
    """Only where runs are dear and no later feed has a purpose, such as to reach a kernel or to take a branch."""
    return not maker.is_light and maker.tokens is not None and not maker.switches
