"""What "right in a target" means for a whole model: the original's answers, exactly or within a budget."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from ... import protos
from ...promise import Values
from ...report.record import TargetRun
from ...runtime.deployment import Deployment
from ...runtime.process import RunFailure
from ...storage.snapshot import Snapshot
from ...text import listing
from ..cases import Baseline, Case, Run
from ..circuit import Circuit
from ..feeds.maker import describe_feed
from ..judges.compare import is_float
from ..program import Program
from ..quality.gauge import Gauge
from ..randomness import has_generators
from ..settings import Settings
from .crosscheck import Crosscheck, Fault, exact_share, failures_as_faults, require_runs, showing
from .draws import without_spread
from .feeds import cases_for_targets
from .large_integers import LargeIntegers, may_be_large
from .parts import Untestable, require_right_part

# No loss is claimed on generated feeds. These only tell a fault from rounding, which noise may amplify.
_RUIN = 0.1  # an error of nearly half the signal
_TIMES_AT_HOME = 10


class Standard(ABC):
    def __init__(self, baseline: Baseline, settings: Settings) -> None:
        self.home = baseline.program.runtime
        self.settings = settings
        self.baseline = baseline

    def judge(self, model: Snapshot, deployment: Deployment) -> TargetRun:
        """`model` computes what the baseline's does. Raises Fault."""
        run = self._judge(model, deployment)
        if untried := self._untried_defaults():
            run.notes.append(f"it may take these inputs for constants, as no feed overrode them: {listing(untried, 3)}")
        run.notes += deployment.remarks()
        self._require_large_integers(model, deployment)
        return run

    @abstractmethod
    def _judge(self, model: Snapshot, deployment: Deployment) -> TargetRun: ...

    def _untried_defaults(self) -> list[str]:
        fed = {name for case in self.cases for name in case.feed}
        return [repr(info.name) for info in protos.feedable_inputs(self.baseline.model.proto) if info.name not in fed]

    @cached_property
    def cases(self) -> list[Case]:
        return cases_for_targets(self.baseline, self.settings)

    def _require_large_integers(self, model: Snapshot, deployment: Deployment) -> None:
        """Not if the user gave feeds, which show how large the integers are. Raises Fault."""
        ports = list(filter(may_be_large, self.baseline.maker.inputs))
        if self.settings.inputs or not ports:
            return
        circuit = Circuit(model.sorted())
        large = LargeIntegers(circuit, ports)
        if large.ends:
            with suppress(Untestable):
                cases = [large.case(self.cases[0])]
                require_right_part(circuit, large.ends, cases, exact_share(model), self.home, deployment)


class Exact(Standard):
    def _judge(self, model: Snapshot, deployment: Deployment) -> TargetRun:
        crosscheck = Crosscheck(model, self.home, exact_share(model), self.settings.tolerance)
        crosscheck.require_agreement(self.cases, deployment)
        return TargetRun(
            str(deployment.target), deployment.title, len(self.cases), crosscheck.largest_error, crosscheck.notes
        )


class WithinBudget(Standard):
    """The loss is measured on real feeds. On generated ones the model must run, and not be ruined by their sizes."""

    def __init__(self, baseline: Baseline, settings: Settings, gauge: Gauge, budget: float) -> None:
        super().__init__(baseline, settings)
        self._gauge = gauge
        self._budget = max(budget, gauge.budget)

    def _judge(self, model: Snapshot, deployment: Deployment) -> TargetRun:
        require_runs(model, self.cases, deployment)
        self._require_no_ruin(model, deployment)
        measured = [_as_case(run.feed) for run in self._runs]
        with failures_as_faults(measured[:1]):
            quality, feed = self._gauge.measure(without_spread(model), self._runs, self._budget, target=deployment)
        if not quality.loss <= self._budget:
            worst = quality.outputs[0]
            problem = worst.problem or f"is over the budget, with {worst}: {quality}"
            raise Fault(f"output {worst.output!r} {problem}", showing(measured, _as_case(feed)))
        return TargetRun(str(deployment.target), deployment.title, len(measured), None, [], quality.loss)

    def _require_no_ruin(self, model: Snapshot, deployment: Deployment) -> None:
        """A target may be right at the sizes of the real feeds, and wrong at others. Raises Fault."""
        cases = self._at_other_sizes
        if not cases:
            return
        runs = [case.runs[0] for case in cases]
        with failures_as_faults(cases):
            there = self._losses(model, runs, deployment)
            ruined = {name: loss for name, loss in there.items() if _RUIN < loss < math.inf}
            at_home = self._losses(model, runs, None) if ruined else {}
        for name, loss in ruined.items():
            if loss > _TIMES_AT_HOME * at_home[name]:
                problem = f"has a loss of {loss:.2g} at other sizes than those of the real feeds"
                raise Fault(f"output {name!r} {problem}, and of {at_home[name]:.2g} in ONNX Runtime", cases)

    def _losses(self, model: Snapshot, runs: list[Run], deployment: Deployment | None) -> dict[str, float]:
        quality, _ = self._gauge.measure(model, runs, self._budget, target=deployment)
        return {output.output: output.loss for output in quality.outputs}

    @cached_property
    def _at_other_sizes(self) -> list[Case]:
        """One of each, with the floats that the exact model gives. On noise, labels flip by chance."""
        if has_generators(self._gauge.original):
            return []
        seen = {str(describe_feed(run.feed)) for run in self._runs}
        cases = []
        for case in self.cases:
            sizes = str(describe_feed(case.feed))
            if sizes not in seen:
                seen.add(sizes)
                with suppress(RunFailure):
                    answers = self._gauge.reference.run(case.feed)
                    floats = {name: value for name, value in answers.items() if _holds_floats(value)}
                    cases += [replace(case, runs=(Run(case.feed, floats),))] if floats else []
        return cases

    @cached_property
    def _runs(self) -> list[Run]:
        runs = self._gauge.judging_runs()
        if not has_generators(self._gauge.original):
            return runs
        steady = Program(without_spread(self._gauge.reference.source), self.home, dropout_off=True)
        return [Run(run.feed, steady.run(run.feed)) for run in runs]


def _holds_floats(value: object) -> bool:
    return isinstance(value, np.ndarray) and is_float(value.dtype)


def _as_case(feed: Values) -> Case:
    return Case("a measured feed", (Run(feed, {}),), feed)
