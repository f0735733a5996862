"""Applies one pass after another, and has each result verified."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from itertools import takewhile

from ..adapters import bridge
from ..closeness import CloseOutputs, Lossy
from ..errors import RefusedError
from ..passes.precision.base import Lowering
from ..promise import Promise, SameOutputs
from ..report import Report
from ..report.record import Step
from ..report.summary import summarise
from ..rewriting.base import Log, Pass, Preset
from ..storage import writing
from ..storage.snapshot import Snapshot
from ..verification.cases import Baseline
from ..verification.check import Check, Difference, Unchecked
from ..verification.quality.gauge import Gauge
from ..verification.stages.runs import compare_optimised
from ..verification.validity import without_stale_shapes
from ..verification.verifier import Verifier
from .applying import Applied, Edit, apply, editable, named_in_refusals
from .failures import WAY_ON, fail

_RETRIES = 2


class _OverBudget(Exception):
    """A pass is to choose again."""


class Manager:
    def __init__(
        self, original: Snapshot, report: Report, verifier: Verifier | None, gauge: Gauge | None, timeout: float | None
    ) -> None:
        self._current, self._report, self._verifier, self._timeout = original, report, verifier, timeout
        self._baseline: Baseline | None = None
        self._last: Check | None = None
        self._gauge = gauge
        self._closeness: CloseOutputs | None = None  # as the last lossy pass promised
        self._retries = 0
        self._ahead: list[Applied] = []

    def run_all(
        self, passes: Sequence[Pass], file: writing.Output | None, announce: Callable[[Pass], None]
    ) -> Snapshot:
        """The last model is written to `file` while the checks run."""
        for index, pass_ in enumerate(passes):
            announce(pass_)
            start, lent = time.perf_counter(), self._seconds_ahead()
            try:
                self._run(passes[index:], file)
            finally:
                for step in self._report.steps[index:]:  # none, if the original cannot be verified
                    step.seconds = time.perf_counter() - start + lent - self._seconds_ahead()
        self._finish()
        return self._current

    def _seconds_ahead(self) -> float:
        """Spent on passes that have been applied before their turn. It counts towards their own steps."""
        return sum(applied.step.seconds for applied in self._ahead)

    def _run(self, passes: Sequence[Pass], file: writing.Output | None) -> None:
        """The first of these. One that chooses by measuring can be unlucky with its feeds, so it may try again."""
        self._retries = _RETRIES * isinstance(passes[0], Lowering)
        while True:
            applied, *self._ahead = self._ahead or self._apply_ahead(passes, file)
            with suppress(_OverBudget):
                return self._check(applied)
            self._report.steps.pop()
            self._retries -= 1

    def _apply_ahead(self, passes: Sequence[Pass], file: writing.Output | None) -> list[Applied]:
        """The first pass, and the plain built-in ones after it, so that all can work while the original runs."""
        if self._verifier and self._gauge and isinstance(passes[0], Lowering) and self._gauge.can_measure:
            self._verifier.original  # noqa: B018 (not meanwhile, since the pass needs the runtime too)
        with self._verifier.preparing() if self._verifier else nullcontext():
            done = [apply(passes[0], self._current, self._gauge, self._timeout)]
            for pass_ in takewhile(lambda pass_: pass_.can_chain, passes[1:] if passes[0].can_chain else ()):
                if not done[-1].error:
                    done.append(apply(pass_, done[-1].result, self._gauge, self._timeout))
            if file and len(done) == len(passes) and not done[-1].error:
                file.begin(done[-1].result)
        return done

    def _check(self, applied: Applied) -> None:
        step = applied.step
        self._report.steps.append(step)
        if applied.error:
            raise applied.error
        for edit in applied.edits:
            step.after = summarise(edit.mended)
            self._verify(applied.pass_, step, edit, is_first=edit is applied.edits[0])
            self._accept(edit.mended, edit.promise)
        step.verdict = "unchanged" if not applied.edits else "verified" if self._verifier else "unverified"
        if not applied.edits:
            step.changes, step.after = {}, self._report.after

    def _accept(self, model: Snapshot, promise: Promise) -> None:
        self._current = model
        if self._gauge:
            self._gauge.follow(promise, model)
        if self._verifier and isinstance(promise, Lossy):
            self._closeness = promise if isinstance(promise, CloseOutputs) else None
            self._verifier, self._baseline, self._last = self._verifier.restarted(model), None, None

    def _finish(self) -> None:
        """The last check is under the default optimiser, as that of a lossy pass was already."""
        if (verifier := self._verifier) is None or (check := self._last) is None:
            return
        try:
            if self._gauge and self._baseline and self._closeness and self._gauge.can_measure:
                self._gauge.spent = 0.0  # exact passes add nothing to it: the question is whether they broke a kernel
                check = verifier.prepare(self._baseline, self._current, self._closeness, Step(""))
                verifier.run(check)
            else:
                compare_optimised(check, verifier.original)
        except Difference as difference:
            fail(self._report, "The passes broke the model", difference, check)

    def _verify(self, pass_: Pass, step: Step, edit: Edit, is_first: bool) -> None:
        if (verifier := self._verifier) is None:
            return
        baseline = self._baseline or verifier.original
        try:
            with named_in_refusals(pass_):
                self._last = check = verifier.prepare(baseline, edit.mended, edit.promise, step, declared=edit.edited)
                self._baseline = verifier.run(check)
        except Difference as difference:
            if self._retries and self._gauge and step.quality:
                self._gauge.tighten(step.quality)
                raise _OverBudget from None
            member = (
                self._member_at_fault(pass_, verifier, baseline) if isinstance(pass_, Preset) and is_first else None
            )
            fail(self._report, *member or (f"{pass_} broke the model", difference, check))
        except Unchecked as unchecked:
            raise RefusedError(f"{pass_} cannot be verified: {unchecked}\n{WAY_ON}") from None

    def _member_at_fault(
        self, preset: Preset, verifier: Verifier, baseline: Baseline
    ) -> tuple[str, Difference, Check] | None:
        model, previous = editable(self._current, self._timeout), self._current
        for member, promise in preset.steps(model, Log()):
            if (edited := bridge.from_ir(model)).proto == previous.proto:
                continue
            mended, previous = without_stale_shapes(self._current, edited)[0], edited
            check = verifier.prepare(baseline, mended, promise or SameOutputs(), Step(str(member)), declared=edited)
            try:
                baseline = verifier.run(check)
            except Difference as difference:
                return f"{member} (in {preset}) broke the model", difference, check
            except Unchecked:
                break
        return None
