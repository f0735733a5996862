"""Runs the search for one pass on one model, and tells the user what came of it.

A plan gives each weight a precision, by its rung on that weight's ladder. The search proposes plans, the scheme builds
the model for each, and the gauge measures that model's loss on real feeds: this is one trial. Every trial is kept, so
none is run twice, and so that the log can say why a weight stayed high and what a larger budget would buy.
"""

from __future__ import annotations

import math
from collections.abc import Container
from typing import NamedTuple

import onnx_ir as ir

from ...adapters import bridge
from ...closeness import LayerError
from ...errors import RefusedError
from ...rewriting.base import Log
from ...runtime.process import RunFailure
from ...storage.snapshot import Snapshot
from ...text import byte_size
from .gauge import Gauge
from .groups import GroupSearch
from .scheme import Scheme
from .search import RUINOUS, Plan
from .shrinking import shrunk
from .weights import Weight

_WORTHWHILE = 0.2  # the least share of the weights that must be lowered, or else the pass refuses
_FAR_OVER = 2  # times the aim: more than the luck of a few feeds explains

# A larger budget that is suggested to the user
_SPARE = 1.25  # times the loss of its trial, since the judge's feeds may be harder and the budget should still do
_WORTH_TELLING = 0.05  # the least share of the size that it must save
_MODEST = 4  # times the present budget: the best within that is named too, since the smallest model may be far worse

# Sharing out the blame may take about eight seconds. A trial's time follows its feeds, its weights and its nodes.
_SECONDS_FOR_BLAME = 8
_BYTES_A_SECOND = 4e8
_NODES_A_SECOND = 2000
_FEWEST_TRIALS = 6  # however slow the model
_MOST_TRIALS = 60  # however quick


class _Trial(NamedTuple):
    loss: float
    size: int  # of the weights, in bytes
    failure: str = ""  # why ONNX Runtime did not run it


class Trials:
    def __init__(
        self, name: str, scheme: Scheme, gauge: Gauge, model: Snapshot, budget: float, preparation: Log
    ) -> None:
        """`name` is the pass's. `preparation` is what it logged as it made the scheme, which is part of any result."""
        self._name = name
        self.scheme = scheme
        self._gauge = gauge
        self._preparation = preparation
        self._budget = max(budget, gauge.budget)  # the lossy passes of a pipeline share the largest
        self._spent = gauge.loss(model) if gauge.budget else 0.0  # by the lossy passes before
        self._tried: dict[tuple[int, ...], _Trial] = {}
        self._costs = [
            [*(weight.size * rung.cost for rung in scheme.rungs(index)), weight.size * scheme.exact_cost(index)]
            for index, weight in enumerate(scheme.weights)
        ]
        allowance = scheme.patience * _affordable_trials(model, gauge)
        self._search = GroupSearch(
            scheme.groups(), self._costs, scheme.error, self._added_loss, allowance, scheme.is_erratic
        )
        self.plan: Plan = []  # of the latest result

    def result(self, log: Log) -> tuple[ir.Model, tuple[LayerError, ...]]:
        """The model with the best plan, and the error of each layer.

        Asked again, after the gauge has lowered its aim, it goes on from what it has learnt.
        """
        log.changes.update(self._preparation.changes)
        log.refusals.update(self._preparation.refusals)
        log.notes += self._preparation.notes
        plan = self.plan = self._best_plan()
        layers = tuple(self._account_for(index, rung, log) for index, rung in enumerate(plan))
        self._tell_of_a_larger_budget(self._tried[tuple(plan)], log)
        return self.scheme.build(plan, log), layers

    def is_far_over(self, lowered: Container[Weight]) -> bool:
        """Whether the loss is far over the aim with just these weights at their lowest."""
        weights = enumerate(self.scheme.weights)
        plan = [0 if weight in lowered else len(self.scheme.rungs(index)) for index, weight in weights]
        return self._added_loss(plan) > _FAR_OVER * self._room

    # Searching

    @property
    def _room(self) -> float:
        """The loss that this pass aims to add."""
        return self._gauge.margin * max(0.0, self._budget - self._spent)

    def _best_plan(self) -> Plan:
        if not self._gauge.given:  # after a miss there is more sampled text, so the old losses no longer hold
            self._tried.clear()
        lowest, *other_starts = self.scheme.starts()
        best = self._search.find(lowest, self._room)
        for start in other_starts:
            if self._size(start) < self._size(best):
                best = min(best, self._search.find(start, self._room), key=self._size)
        whole = sum(weight.size for weight in self.scheme.weights)
        best = shrunk(best, self.scheme.savings(best), whole, lambda plan: self._added_loss(plan) <= self._room)
        if not self._is_worthwhile(best):
            raise RefusedError(self._why_nothing_fits(self._trial(lowest)))
        self._gauge.chose(self._tried[tuple(best)].loss)
        return best

    def _is_worthwhile(self, plan: Plan) -> bool:
        whole = sum(costs[-1] for costs in self._costs)
        lowered = sum(costs[-1] for costs, rung in zip(self._costs, plan) if rung < len(costs) - 1)
        return lowered >= _WORTHWHILE * whole

    def _size(self, plan: Plan) -> float:
        """Of the weights, in bytes."""
        total = 0.0
        for index, weight in enumerate(self.scheme.weights):
            sizes = [*(rung.size for rung in self.scheme.rungs(index)), weight.tensor.dtype.itemsize]
            total += weight.size * sizes[plan[index]]
        return total

    def _added_loss(self, plan: Plan) -> float:
        return max(0.0, self._trial(plan).loss - self._spent)

    def _trial(self, plan: Plan) -> _Trial:
        if tuple(plan) not in self._tried:
            self._tried[tuple(plan)] = self._measure(plan)
        return self._tried[tuple(plan)]

    def _measure(self, plan: Plan) -> _Trial:
        model = bridge.from_ir(self.scheme.build(plan))
        try:
            trial = _Trial(self._gauge.loss(model), model.weight_bytes())
            outcome = f"loss {trial.loss:.2g} (aim {self._spent + self._room:.2g})"
        except RunFailure as failure:
            trial = _Trial(math.inf, model.weight_bytes(), str(failure))
            outcome = f"it does not run: {failure}"
        state = f"{plan.count(0)} of {len(plan)} weights at their lowest"
        self._gauge.tell(f"{self._name}: trial {len(self._tried) + 1}, {state}: {outcome}")
        return trial

    # Telling the user

    def _account_for(self, index: int, rung: int, log: Log) -> LayerError:
        """Log what became of one weight, and why."""
        weight = self.scheme.weights[index]
        ladder = self.scheme.rungs(index)
        if rung < len(ladder):
            precision = ladder[rung].name
            error = self.scheme.error(index, rung)
            log.changed(f"weight to {precision}")
        else:
            precision = weight.dtype_name
            error = 0.0
        if rung > 0:
            log.declined(weight.layer, f"at {precision}, {self._why_not_lower(index, rung)}")
        return LayerError(weight.label, error, precision)

    def _why_not_lower(self, index: int, rung: int) -> str:
        if rung == self.scheme.starts()[0][index]:
            return "since integers do not make it faster"
        lower = [trial for plan, trial in self._tried.items() if plan[index] < rung]
        if lower and all(trial.failure for trial in lower):
            return f"since ONNX Runtime did not run the model with it lower: {lower[0].failure}"
        return "to stay within the budget"

    def _why_nothing_fits(self, lowest: _Trial) -> str:
        if lowest.failure:
            return f"ONNX Runtime does not run it at a lower precision: {lowest.failure}"
        if not lowest.loss < RUINOUS:  # or NaN
            return (
                "at a lower precision, an output changes its shape, is no longer finite or is far off. If a threshold "
                "decides how long an output is, lower only the part before it, which `cut` gives."
            )
        return (
            f"nothing worthwhile fits a budget of {self._budget:g}. With every layer lowered, the loss is "
            f"{lowest.loss:.2g}, which {self._name}:budget={self._budget_for(lowest):g} would allow."
        )

    def _tell_of_a_larger_budget(self, chosen: _Trial, log: Log) -> None:
        """The smallest model that a modest rise would allow, and the smallest that was tried at all."""
        aim = self._spent + self._room
        over = [trial for trial in self._tried.values() if aim < trial.loss < RUINOUS]
        smaller = [trial for trial in over if trial.size < (1 - _WORTH_TELLING) * chosen.size]
        modest = [trial for trial in smaller if self._budget_for(trial) <= _MODEST * self._budget]
        picks = [min(trials, key=lambda trial: trial.size) for trials in (modest, smaller) if trials]
        offers = [
            f"budget={self._budget_for(trial):g} would give about {byte_size(trial.size)}"
            for trial in dict.fromkeys(picks)
        ]
        if offers:
            log.note(f"the budget binds at {byte_size(chosen.size)}; {', and '.join(offers)}")

    def _budget_for(self, trial: _Trial) -> float:
        """The budget with which the pass would settle on this trial's model."""
        needed = self._spent + _SPARE * (trial.loss - self._spent) / self._gauge.margin
        return _up_to_two_digits(needed)


def _affordable_trials(model: Snapshot, gauge: Gauge) -> int:
    seconds_each = gauge.trial_work + model.weight_bytes() / _BYTES_A_SECOND
    seconds_each += model.census.ops.total() / _NODES_A_SECOND
    trials = int(_SECONDS_FOR_BLAME / seconds_each)
    return min(max(trials, _FEWEST_TRIALS), _MOST_TRIALS)


def _up_to_two_digits(number: float) -> float:
    last_place = 10 ** (math.floor(math.log10(number)) - 1)
    return math.ceil(number / last_place) * last_place
