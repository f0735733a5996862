"""Holds each edit of a pipeline to its promise, and the last model to the optimiser that users will run.

An edit that keeps the outputs *waits* until one of another kind comes, or the pipeline ends. Those that have waited are
checked in a row, which runs only the last one's model whole. If that fails, each is checked alone to name the culprit.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

import onnx_ir as ir

from ..adapters import bridge
from ..errors import RefusedError, ToolError
from ..promise import Promise, SameOutputs
from ..report import Report
from ..report.record import Step
from ..rewriting.base import Log, Pass, Preset
from ..storage.snapshot import Snapshot
from ..verification.cases import Baseline
from ..verification.check import Check, Difference, Unchecked
from ..verification.quality.gauge import Gauge
from ..verification.stages.runs import compare_optimised
from ..verification.validity import without_stale_shapes
from ..verification.verifier import Candidate, Verifier
from .applying import Edit
from .editing import named_in_refusals, without_cycle_collection
from .failures import WAY_ON, fail


class OverBudget(Exception):
    """A pass that measures is to choose again."""


class Claim(NamedTuple):
    """An edit that is to be checked, and the step that is to hold the findings."""

    edit: Edit
    step: Step
    preset: Preset | None = None  # if that made the edit from the model before, so that its members can be run again


class Checks:
    def __init__(
        self, verifier: Verifier, gauge: Gauge, report: Report, to_editable: Callable[[Snapshot], ir.Model]
    ) -> None:
        self._verifier = verifier
        self._gauge = gauge
        self._report = report
        self._to_editable = to_editable
        self._waiting: list[Claim] = []
        self._last: Check | None = None  # of the exact ones since the verifier started
        self._after_last: Baseline | None = None
        self._lossy: Promise | None = None  # the last promise that gave up exactness

    @property
    def baseline(self) -> Baseline:
        """The model that was last accepted, with the answers that it is held to. It lies before the waiting edits."""
        return self._after_last or self._verifier.start.so_far()

    @property
    def closeness(self) -> Promise | None:
        """The promise that holds the result within a budget, if that can still be measured."""
        if self._lossy and self._lossy.allowed_loss and self._gauge.can_measure:
            return self._lossy
        return None

    def while_the_original_runs(self, first: Pass) -> AbstractContextManager[None]:
        if first.measures and self._gauge.can_measure:
            self.catch_up()  # now, and not meanwhile, since the pass needs the runtime too
        # Passes that chain mostly agree bit for bit. For any other, the time in which it works is put to use.
        return self._verifier.preparing(on_all_feeds=not first.can_chain)

    def add(self, claim: Claim, may_retry: bool = False) -> None:
        """Check an edit, now or later."""
        if self._verifier.can_check_in_a_row(claim.edit.promise):
            self._waiting.append(claim)
            return
        self.catch_up()
        self._check_alone(claim, may_retry)

    def catch_up(self) -> None:
        """Check the waiting edits on every feed, so that `baseline` is the latest model and has all the answers."""
        self._verifier.start.put_off_cases()
        self._check_waiting()

    def accept(self, edit: Edit) -> None:
        """After a lossy edit, the verifier starts afresh from its result."""
        if not edit.promise.is_exact:
            self._lossy = edit.promise
            self._verifier = self._verifier.restarted(edit.corrected)
            self._last = None
            self._after_last = None

    def finish(self) -> None:
        """The last check is under the default optimiser, as that of a lossy pass was already."""
        if self.closeness:
            self.catch_up()
        self._check_waiting()
        check = self._last
        if check is None:
            return
        try:
            if self.closeness:
                self._gauge.spent = 0.0  # exact passes add nothing to it: the question is whether they broke a kernel
                check = self._verifier.prepare(self.baseline, check.model, self.closeness, Step(""))
                self._verifier.run(check)
            else:
                compare_optimised(check, self._verifier.start.so_far())
        except Difference as difference:
            fail(self._report, "The passes broke the model", difference, check)

    def blame_waiting(self) -> None:
        """Something else has gone wrong. Raises if a waiting edit is at fault, since that may well be the cause."""
        if self._waiting:
            self.catch_up()

    @without_cycle_collection()
    def _check_waiting(self) -> None:
        claims = self._waiting
        self._waiting = []
        optimised_first = self._verifier.favours_one_load  # only at the end, since `catch_up` leaves no feed put off
        if len(claims) > 1 or (claims and optimised_first):
            candidates = [Candidate(edit.corrected, edit.edited, step) for edit, step, _ in claims]
            with suppress(Difference, Unchecked, RefusedError):
                self._last, self._after_last = self._verifier.run_in_a_row(self.baseline, candidates, optimised_first)
                return
            self._verifier.start.put_off_cases()  # or a fault that only those show would be laid on a later pass
        for claim in claims:
            try:
                self._check_alone(claim)
            except ToolError:
                self._end_report_at(claim.step)
                raise

    def _check_alone(self, claim: Claim, may_retry: bool = False) -> None:
        edit, step, preset = claim
        try:
            with named_in_refusals(step.name), step.timed():
                check = self._verifier.prepare(self.baseline, edit.corrected, edit.promise, step, declared=edit.edited)
                after = self._verifier.run(check)
        except Difference as difference:
            if may_retry and step.quality:
                self._gauge.tighten(step.quality)
                raise OverBudget from None
            if preset:
                self._blame_a_member(preset, self.baseline)
            fail(self._report, f"{step.name} broke the model", difference, check)
        except Unchecked as unchecked:
            raise RefusedError(f"{step.name} cannot be verified: {unchecked}\n{WAY_ON}") from None
        self._last = check
        self._after_last = after

    def _end_report_at(self, culprit: Step) -> None:
        """The steps after it worked on a model that was not right. It takes the verdict of the whole run."""
        steps = self._report.steps
        while steps[-1] is not culprit:
            steps.pop()
        culprit.verdict = self._report.verdict

    def _blame_a_member(self, preset: Preset, baseline: Baseline) -> None:
        """Run its members again, with a check after each. Raises MismatchError at the first that fails."""
        start = baseline.model
        model = self._to_editable(start)
        previous = start
        for member, promise in preset.steps(model, Log()):
            edited = bridge.from_ir(model)
            if edited.proto == previous.proto:
                continue
            previous = edited
            corrected, _ = without_stale_shapes(start, edited)
            step = Step(str(member))
            check = self._verifier.prepare(baseline, corrected, promise or SameOutputs(), step, declared=edited)
            try:
                baseline = self._verifier.run(check)
            except Difference as difference:
                fail(self._report, f"{member} (in {preset}) broke the model", difference, check)
            except Unchecked:
                return

    def would_accept(self, model: Snapshot) -> bool:
        """Whether a model that should compute what the baseline's does would pass, as the last. Nothing is recorded."""
        try:
            check = self._verifier.prepare(self.baseline, model, self.closeness or SameOutputs(), Step(""))
            self._verifier.run(check)
            if not self.closeness:
                compare_optimised(check, self._verifier.original)
        except (Difference, Unchecked, RefusedError):
            return False
        return True
