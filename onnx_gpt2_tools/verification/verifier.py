"""Takes a candidate through the stages, by the contract of its promise."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from ..inputs.sources import GivenFeed, UserData
from ..promise import Promise, SameOutputs
from ..report.record import Step, TriedFeed
from ..runtime.session import Runtime
from ..storage.snapshot import Snapshot
from .background import Background
from .cases import Baseline
from .check import Check, Difference
from .contracts import contract_for
from .in_a_row import check_in_a_row
from .original import Original
from .program import Program
from .quality.gauge import Gauge
from .randomness import has_generators
from .settings import Settings
from .stages import STAGES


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
        self.start = Original(original, runtime, settings, tried, pinned)
        self._runtime = runtime
        self._settings = settings
        self._tried = tried
        self._gauge = gauge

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
        return self.start.in_full()

    @property
    def favours_one_load(self) -> bool:
        """Whether runs are few and loads are dear. A model that draws random values is loaded for each run anyway."""
        return self.start.has_put_off_feeds and not has_generators(self.start.so_far().model)

    @contextmanager
    def preparing(self, on_all_feeds: bool = True) -> Iterator[None]:
        """Run the original while the block runs. Raises, once the block is done, if it cannot be verified."""
        finding: Background[Baseline] | None = None
        try:
            finding = Background(self.start.in_full if on_all_feeds else self.start.so_far)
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
        candidate = Program(self.start.runnable(model), self._runtime, baseline.program)
        contract = contract_for(promise)(promise, baseline, candidate, self._settings, self._tried)
        check = Check(contract, model, declared or model, strict, step, gauge=self._gauge)
        check.put_off = self.start.put_off_cases
        check.coverage.whole_model = self.start.unknown is None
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
