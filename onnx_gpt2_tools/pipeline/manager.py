"""Applies one pass after another, and has each result verified."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress

import onnx_ir as ir

from ..adapters import bridge
from ..closeness import CloseOutputs
from ..errors import InputError, RefusedError
from ..passes.precision.base import GAUGE, Lowering
from ..promise import Promise, SameOutputs
from ..report import Report
from ..report.record import Step
from ..report.summary import summarise
from ..rewriting.base import Log, Pass, Preset, joint_promise
from ..storage import writing
from ..storage.snapshot import Snapshot
from ..verification.cases import Baseline
from ..verification.check import Check, Difference, Unchecked
from ..verification.quality.gauge import Gauge
from ..verification.stages.runs import compare_optimised
from ..verification.validity import without_stale_shapes
from ..verification.verifier import Verifier
from .applying import editable, is_unchanged, logged, named_in_refusals, without_cycle_collection
from .failures import WAY_ON, fail

Edit = tuple[Snapshot, Promise]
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
        self._gauge, self._closeness = gauge, list[CloseOutputs]()  # as promised so far
        self._retries = 0

    def run_all(
        self, passes: Sequence[Pass], file: writing.Output | None, announce: Callable[[Pass], None]
    ) -> Snapshot:
        """The last model is written to `file` while it is checked."""
        for number, pass_ in enumerate(passes, 1):
            announce(pass_)
            self._run(pass_, file if number == len(passes) else None)
        self._finish()
        return self._current

    def _run(self, pass_: Pass, file: writing.Output | None) -> None:
        """A pass that chooses by measuring can be unlucky with its feeds, so it gets further attempts."""
        self._retries, start = _RETRIES * isinstance(pass_, Lowering), time.perf_counter()
        while True:
            with suppress(_OverBudget):
                return self._attempt(pass_, file, start)
            self._report.steps.pop()
            self._retries -= 1

    def _attempt(self, pass_: Pass, file: writing.Output | None, start: float) -> None:
        step = Step(str(pass_))
        self._report.steps.append(step)
        try:
            if self._verifier and isinstance(pass_, Lowering):
                self._verifier.original  # noqa: B018 (not meanwhile, since the pass needs the runtime too)
            with self._verifier.preparing() if self._verifier else nullcontext(), named_in_refusals(pass_):
                edits = self._apply(pass_, step)
            for number, (edited, promise) in enumerate(edits, 1):
                mended, notes = without_stale_shapes(self._current, edited)
                step.after, step.notes = summarise(mended), step.notes + notes
                if file and number == len(edits):
                    file.begin(mended)
                self._verify(pass_, step, edited, mended, promise, is_first=number == 1)
                self._accept(mended, promise)
            step.verdict = "unchanged" if not edits else "verified" if self._verifier else "unverified"
            if not edits:
                step.changes, step.after = {}, self._report.after
        finally:
            step.seconds = time.perf_counter() - start

    def _accept(self, model: Snapshot, promise: Promise) -> None:
        self._current = model
        if self._gauge:
            self._gauge.follow(promise, model)
        if self._verifier and isinstance(promise, CloseOutputs):
            self._closeness.append(promise)
            self._verifier, self._baseline, self._last = self._verifier.restarted(model), None, None

    def _finish(self) -> None:
        """The last check is under the default optimiser, as that of a lossy pass was already."""
        if (verifier := self._verifier) is None or (check := self._last) is None:
            return
        try:
            if self._gauge and self._baseline and self._closeness:
                self._gauge.spent = 0.0  # exact passes add nothing to it: the question is whether they broke a kernel
                check = verifier.prepare(self._baseline, self._current, self._closeness[-1], Step(""))
                verifier.run(check)
            else:
                compare_optimised(check, verifier.original)
        except Difference as difference:
            fail(self._report, "The passes broke the model", difference, check)

    def _apply(self, pass_: Pass, step: Step) -> list[Edit]:
        """The model after each promise that the pass makes. Empty if it is as it was."""
        with nullcontext() if isinstance(pass_, Lowering) else without_cycle_collection():
            model = editable(self._current, self._timeout)
            model.meta[GAUGE] = self._gauge if isinstance(pass_, Lowering) else None
            with logged(step) as log:
                edits = [(bridge.from_ir(model), promise or SameOutputs()) for promise in _promises(pass_, model, log)]
            if not isinstance(edits[0][1], Promise):
                raise InputError(
                    f"{pass_} returned a {type(edits[0][1]).__name__}. "
                    "A pass edits the model it is given, and returns None or a promise."
                )
            befores = [self._current, *(edited for edited, _ in edits)]
            return [edit for before, edit in zip(befores, edits) if not is_unchanged(before, edit[0])]

    def _verify(
        self, pass_: Pass, step: Step, edited: Snapshot, mended: Snapshot, promise: Promise, is_first: bool
    ) -> None:
        if (verifier := self._verifier) is None:
            return
        baseline = self._baseline or verifier.original
        try:
            with named_in_refusals(pass_):
                self._last = check = verifier.prepare(baseline, mended, promise, step, declared=edited)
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


def _promises(pass_: Pass, model: ir.Model, log: Log) -> Iterator[Promise | None]:
    """Apply a pass, pausing after each promise. A preset's members that keep the outputs make one together."""
    if not isinstance(pass_, Preset):
        yield pass_.apply(model, log)
        return
    steps = pass_.steps(model, log)
    while not isinstance(promise := joint_promise(steps), SameOutputs | None):
        yield promise
    yield promise
