"""Holds each edit of a pipeline to its promise, and the last model to the optimiser that users will run."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

import onnx_ir as ir

from ..adapters import bridge
from ..errors import RefusedError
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
from ..verification.verifier import Verifier
from .applying import Edit
from .editing import named_in_refusals
from .failures import WAY_ON, fail


class OverBudget(Exception):
    """A pass that measures is to choose again."""


class Checks:
    def __init__(
        self, verifier: Verifier, gauge: Gauge, report: Report, to_editable: Callable[[Snapshot], ir.Model]
    ) -> None:
        self._verifier = verifier
        self._gauge = gauge
        self._report = report
        self._to_editable = to_editable
        self._last: Check | None = None  # of the exact ones since the verifier started
        self._after_last: Baseline | None = None
        self._lossy: Promise | None = None  # the last promise that gave up exactness

    @property
    def baseline(self) -> Baseline:
        """The model that was last accepted, with the answers that it is held to."""
        return self._after_last or self._verifier.original

    @property
    def closeness(self) -> Promise | None:
        """The promise that holds the result within a budget, if that can still be measured."""
        if self._lossy and self._lossy.allowed_loss and self._gauge.can_measure:
            return self._lossy
        return None

    def while_the_original_runs(self, first: Pass) -> AbstractContextManager[None]:
        if first.measures and self._gauge.can_measure:
            self._verifier.original  # noqa: B018 (now, and not meanwhile, since the pass needs the runtime too)
        return self._verifier.preparing()

    def verify(self, edit: Edit, step: Step, preset: Preset | None = None, may_retry: bool = False) -> None:
        """A difference is traced to a member of the `preset`, if that made this edit from the last accepted model."""
        baseline = self.baseline
        try:
            with named_in_refusals(step.name):
                check = self._verifier.prepare(baseline, edit.corrected, edit.promise, step, declared=edit.edited)
                after = self._verifier.run(check)
        except Difference as difference:
            if may_retry and step.quality:
                self._gauge.tighten(step.quality)
                raise OverBudget from None
            if preset:
                self._blame_a_member(preset, baseline)
            fail(self._report, f"{step.name} broke the model", difference, check)
        except Unchecked as unchecked:
            raise RefusedError(f"{step.name} cannot be verified: {unchecked}\n{WAY_ON}") from None
        self._last = check
        self._after_last = after

    def accept(self, edit: Edit) -> None:
        """After a lossy edit, the verifier starts afresh from its result."""
        if not edit.promise.is_exact:
            self._lossy = edit.promise
            self._verifier = self._verifier.restarted(edit.corrected)
            self._last = None
            self._after_last = None

    def finish(self) -> None:
        """The last check is under the default optimiser, as that of a lossy pass was already."""
        check = self._last
        if check is None:
            return
        try:
            if self.closeness:
                self._gauge.spent = 0.0  # exact passes add nothing to it: the question is whether they broke a kernel
                check = self._verifier.prepare(self.baseline, check.model, self.closeness, Step(""))
                self._verifier.run(check)
            else:
                compare_optimised(check, self._verifier.original)
        except Difference as difference:
            fail(self._report, "The passes broke the model", difference, check)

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
