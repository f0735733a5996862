"""What "right in a target" means for a whole model: the original's answers, exactly or within a budget."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property

from ...promise import Values
from ...report.record import TargetRun
from ...runtime.deployment import Deployment
from ...storage.snapshot import Snapshot
from ..cases import Baseline, Case, Run
from ..program import Program
from ..quality.gauge import Gauge
from ..randomness import has_generators
from ..settings import Settings
from .crosscheck import Crosscheck, Fault, exact_share, failures_as_faults, require_runs, showing
from .draws import without_spread
from .feeds import cases_for_targets


class Standard(ABC):
    def __init__(self, baseline: Baseline, settings: Settings) -> None:
        self.home = baseline.program.runtime
        self.settings = settings
        self.baseline = baseline

    @abstractmethod
    def judge(self, model: Snapshot, deployment: Deployment) -> TargetRun:
        """`model` computes what the baseline's does. Raises Fault."""

    @cached_property
    def cases(self) -> list[Case]:
        return cases_for_targets(self.baseline, self.settings)


class Exact(Standard):
    def judge(self, model: Snapshot, deployment: Deployment) -> TargetRun:
        crosscheck = Crosscheck(model, self.home, exact_share(model), self.settings.tolerance)
        crosscheck.require_agreement(self.cases, deployment)
        notes = [*crosscheck.notes, *deployment.remarks()]
        return TargetRun(str(deployment.target), deployment.title, len(self.cases), crosscheck.largest_error, notes)


class WithinBudget(Standard):
    """The loss is measured on real feeds. On the generated ones, which are of other sizes, the model need only run."""

    def __init__(self, baseline: Baseline, settings: Settings, gauge: Gauge, budget: float) -> None:
        super().__init__(baseline, settings)
        self._gauge = gauge
        self._budget = max(budget, gauge.budget)

    def judge(self, model: Snapshot, deployment: Deployment) -> TargetRun:
        require_runs(model, self.cases, deployment)
        measured = [_as_case(run.feed) for run in self._runs]
        with failures_as_faults(measured[:1]):
            quality, feed = self._gauge.measure(without_spread(model), self._runs, self._budget, target=deployment)
        if not quality.loss <= self._budget:
            worst = quality.outputs[0]
            problem = worst.problem or f"is over the budget, with {worst}: {quality}"
            raise Fault(f"output {worst.output!r} {problem}", showing(measured, _as_case(feed)))
        notes = deployment.remarks()
        return TargetRun(str(deployment.target), deployment.title, len(measured), None, notes, quality.loss)

    @cached_property
    def _runs(self) -> list[Run]:
        runs = self._gauge.judging_runs()
        if not has_generators(self._gauge.original):
            return runs
        steady = Program(without_spread(self._gauge.reference.source), self.home, dropout_off=True)
        return [Run(run.feed, steady.run(run.feed)) for run in runs]


def _as_case(feed: Values) -> Case:
    return Case("a measured feed", (Run(feed, {}),), feed)
