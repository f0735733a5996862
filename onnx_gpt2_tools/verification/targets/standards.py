"""What "right in a target" means for a whole model: the original's answers, exactly or within a budget."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from functools import cached_property

from ... import protos
from ...promise import Values
from ...report.record import TargetRun
from ...runtime.deployment import Deployment
from ...storage.snapshot import Snapshot
from ...text import listing
from ..cases import Baseline, Case, Run
from ..check import where
from ..feeds.maker import describe_feed
from ..program import Program
from ..quality.gauge import Gauge
from ..randomness import has_generators
from ..settings import Settings
from .crosscheck import Crosscheck, Fault, exact_share, failures_as_faults, require_runs, showing
from .draws import without_spread
from .feeds import cases_for_targets, is_very_short


class Standard(ABC):
    def __init__(self, baseline: Baseline, settings: Settings) -> None:
        self.home = baseline.program.runtime
        self.settings = settings
        self._excused: defaultdict[Deployment, list[Case]] = defaultdict(list)
        self.baseline = baseline

    def judge(self, model: Snapshot, deployment: Deployment) -> TargetRun:
        """`model` computes what the baseline's does. Raises Fault."""
        excused = self._excused[deployment]
        run = self._judge(model, [case for case in self.cases if case not in excused], deployment)
        if excused:
            run.notes.append(f"it ends in an error there on inputs as short as those of {where(excused[0])}")
        if untried := self._untried_defaults():
            run.notes.append(f"it may take these inputs for constants, as no feed overrode them: {listing(untried, 3)}")
        run.notes += deployment.remarks()
        return run

    @abstractmethod
    def _judge(self, model: Snapshot, cases: list[Case], deployment: Deployment) -> TargetRun: ...

    def _untried_defaults(self) -> list[str]:
        fed = {name for case in self.cases for name in case.feed}
        return [repr(info.name) for info in protos.feedable_inputs(self.baseline.model.proto) if info.name not in fed]

    @cached_property
    def cases(self) -> list[Case]:
        return cases_for_targets(self.baseline, self.settings)

    def excuse_short_feeds(self, model: Snapshot, deployment: Deployment) -> bool:
        """Drop the very short generated feeds on which the target ends in an error, if it runs all others.

        An error is no wrong result, and real inputs are seldom that short. Returns whether any was dropped.
        """
        failing = [case for case in self.cases if not _runs(model, case, deployment)]
        are_short = all(is_very_short(case, self.baseline, self.settings) for case in failing)
        sizes_left = {str(describe_feed(case.feed)) for case in self.cases if case not in failing}
        if not are_short or len(sizes_left) < 2 or set(failing) <= set(self._excused[deployment]):
            return False
        self._excused[deployment] = failing
        return True


def _runs(model: Snapshot, case: Case, deployment: Deployment) -> bool:
    try:
        require_runs(model, [case], deployment)
    except Fault:
        return False
    return True


class Exact(Standard):
    def _judge(self, model: Snapshot, cases: list[Case], deployment: Deployment) -> TargetRun:
        crosscheck = Crosscheck(model, self.home, exact_share(model), self.settings.tolerance)
        crosscheck.require_agreement(cases, deployment)
        return TargetRun(
            str(deployment.target), deployment.title, len(cases), crosscheck.largest_error, crosscheck.notes
        )


class WithinBudget(Standard):
    """The loss is measured on real feeds. On the generated ones, which are of other sizes, the model need only run."""

    def __init__(self, baseline: Baseline, settings: Settings, gauge: Gauge, budget: float) -> None:
        super().__init__(baseline, settings)
        self._gauge = gauge
        self._budget = max(budget, gauge.budget)

    def _judge(self, model: Snapshot, cases: list[Case], deployment: Deployment) -> TargetRun:
        require_runs(model, cases, deployment)
        measured = [_as_case(run.feed) for run in self._runs]
        with failures_as_faults(measured[:1]):
            quality, feed = self._gauge.measure(without_spread(model), self._runs, self._budget, target=deployment)
        if not quality.loss <= self._budget:
            worst = quality.outputs[0]
            problem = worst.problem or f"is over the budget, with {worst}: {quality}"
            raise Fault(f"output {worst.output!r} {problem}", showing(measured, _as_case(feed)))
        return TargetRun(str(deployment.target), deployment.title, len(measured), None, [], quality.loss)

    @cached_property
    def _runs(self) -> list[Run]:
        runs = self._gauge.judging_runs()
        if not has_generators(self._gauge.original):
            return runs
        steady = Program(without_spread(self._gauge.reference.source), self.home, dropout_off=True)
        return [Run(run.feed, steady.run(run.feed)) for run in runs]


def _as_case(feed: Values) -> Case:
    return Case("a measured feed", (Run(feed, {}),), feed)
