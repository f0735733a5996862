"""Takes a model through a pipeline: it applies a chain of passes, hands their edits to the checks, and goes on.

A whole chain is applied before any is handed on, so that the passes work while the original runs, and the result is
written while the checks run.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from ..report import Report
from ..report.summary import summarise
from ..rewriting.base import GAUGE, Pass, Preset
from ..storage import writing
from ..storage.snapshot import Snapshot
from ..verification.quality.gauge import Gauge
from .applying import Applied, Draft, chains
from .checking import Checks, Claim, OverBudget

_RETRIES = 2  # of a pass that chooses by measuring, which can be unlucky with its feeds


@dataclass
class Manager:
    current: Snapshot
    report: Report
    to_editable: Callable[[Snapshot], ir.Model]
    announce: Callable[[Pass], None]
    gauge: Gauge | None = None  # None if no model is to be run
    checks: Checks | None = None  # None under --no-verify

    def run(self, passes: Sequence[Pass], file: writing.Output | None) -> None:
        *earlier, last = chains(passes)
        try:
            for chain in earlier:
                self._run_chain(chain, None)
            self._run_chain(last, file)
        except Exception:
            if self.checks:
                self.checks.blame_waiting()
            raise

    def _run_chain(self, chain: list[Pass], file: writing.Output | None) -> None:
        self.announce(chain[0])
        start = time.perf_counter()
        retries = _RETRIES if chain[0].measures else 0
        while True:
            first, *others = self._apply(chain, file)
            # All the waiting so far counts towards the first step.
            first.step.seconds = time.perf_counter() - start - sum(other.step.seconds for other in others)
            with suppress(OverBudget):
                self.check(first, may_retry=retries > 0)
                break
            self.report.steps.pop()
            retries -= 1
        for pass_, applied in zip(chain[1:], others):
            self.announce(pass_)
            self.check(applied)

    def _apply(self, chain: list[Pass], file: writing.Output | None) -> list[Applied]:
        draft = Draft(self.current, partial(self._editable_for, chain[0]))
        with self.checks.while_the_original_runs(chain[0]) if self.checks else nullcontext():
            done = draft.apply(chain, snapshot_each=self.checks is not None)
            if file and not done[-1].error:
                file.begin(draft.latest)
        return done

    def _editable_for(self, pass_: Pass, snapshot: Snapshot) -> ir.Model:
        model = self.to_editable(snapshot)
        model.meta[GAUGE] = self.gauge if pass_.measures else None
        return model

    def check(self, applied: Applied, may_retry: bool = False) -> None:
        step = applied.step
        has_changed = step.after is not None
        self.report.steps.append(step)
        if applied.error:
            raise applied.error
        self._check_edits(applied, may_retry)
        if has_changed:
            step.verdict = "verified" if self.checks else "unverified"  # a check that waits may yet take that back
        else:
            step.verdict = "unchanged"
            step.changes = {}
            step.after = self.report.after

    def _check_edits(self, applied: Applied, may_retry: bool) -> None:
        preset = applied.pass_ if isinstance(applied.pass_, Preset) else None
        for edit in applied.edits:
            applied.step.after = summarise(edit.corrected)
            if self.checks:
                self.checks.add(Claim(edit, applied.step, preset), may_retry)
            preset = None  # its members can be run again only from the start
            self.current = edit.corrected
            if self.gauge:
                self.gauge.follow(edit.promise, edit.corrected)
            if self.checks:
                self.checks.accept(edit)
