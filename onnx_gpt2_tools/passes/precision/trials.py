"""Tries plans on the gauge until one fits the budget, and says what the budget cost."""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from ...adapters import bridge
from ...closeness import LayerError
from ...errors import RefusedError
from ...rewriting.base import Log
from ...runtime.process import RunFailure
from ...storage.snapshot import Snapshot
from ...text import byte_size
from .scheme import Gauge, Scheme
from .search import RUINOUS, Plan, Search

_FULL_COST = 4  # bytes for each value that stays a float
_WORTHWHILE = 0.2  # the least share of the weights that must be lowered
_SPARE = 1.25
_WORTH_TELLING = 0.05  # the least share of the size that a larger budget must save
# Sharing out the blame may take about eight seconds. A trial's time follows its feeds, its weights and its nodes.
_SECONDS, _BYTES_A_SECOND, _NODES_A_SECOND = 8, 4e8, 2000
_FEW_TRIALS, _MANY_TRIALS = 6, 60


class _Trial(NamedTuple):
    loss: float
    size: int  # of the weights, in bytes
    failure: str = ""  # why ONNX Runtime did not run it


class Trials:
    def __init__(self, name: str, scheme: Scheme, gauge: Gauge, model: Snapshot, budget: float) -> None:
        self._name = name
        self._scheme = scheme
        self._gauge = gauge
        self._model = model
        self._budget = max(budget, gauge.budget)
        self._spent = gauge.loss(model) if gauge.budget else 0.0  # by the lossy passes before
        self._tried: dict[tuple[int, ...], _Trial] = {}
        self._costs = [
            [*(weight.size * rung.cost for rung in scheme.rungs(index)), weight.size * _FULL_COST]
            for index, weight in enumerate(scheme.weights)
        ]
        self._search = Search(self._costs, scheme.error, self._added_loss, self._allowance)

    @property
    def _room(self) -> float:
        """The loss that this pass aims to add."""
        return self._gauge.margin * max(0.0, self._budget - self._spent)

    def _best_plan(self) -> Plan:
        """Asked again, after the gauge has lowered its aim, it goes on from what it has learnt."""
        if not self._gauge.given:  # there is more sampled text by then
            self._tried.clear()
        first, *others = self._scheme.starts()
        best = self._search.find(first, self._room)
        for start in others:
            if self._size(start) < self._size(best):
                best = min(best, self._search.find(start, self._room), key=self._size)
        lowered = sum(costs[-1] for costs, rung in zip(self._costs, best) if rung < len(costs) - 1)
        if lowered < _WORTHWHILE * sum(costs[-1] for costs in self._costs):
            self._added_loss(first)
            raise RefusedError(self._why_nothing_fits(self._tried[tuple(first)]))
        self._gauge.chose(self._tried[tuple(best)].loss)
        return best

    def _size(self, plan: Plan) -> float:
        total = 0.0
        for index, (weight, rung) in enumerate(zip(self._scheme.weights, plan)):
            sizes = [*(step.size for step in self._scheme.rungs(index)), weight.tensor.dtype.itemsize]
            total += weight.size * sizes[rung]
        return total

    @property
    def _allowance(self) -> int:
        model = self._model
        seconds = self._gauge.trial_work + model.weight_bytes() / _BYTES_A_SECOND
        seconds += model.census.ops.total() / _NODES_A_SECOND
        return min(max(int(_SECONDS / seconds), _FEW_TRIALS), _MANY_TRIALS)

    def _added_loss(self, plan: Plan) -> float:
        if tuple(plan) not in self._tried:
            self._tried[tuple(plan)] = self._try(plan)
        return max(0.0, self._tried[tuple(plan)].loss - self._spent)

    def _try(self, plan: Plan) -> _Trial:
        model = bridge.from_ir(self._scheme.build(plan))
        try:
            trial = _Trial(self._gauge.loss(model), model.weight_bytes())
            outcome = f"loss {trial.loss:.2g} (aim {self._spent + self._room:.2g})"
        except RunFailure as failure:
            trial = _Trial(math.inf, model.weight_bytes(), str(failure))
            outcome = f"it does not run: {failure}"
        state = f"{plan.count(0)} of {len(plan)} weights at their lowest"
        self._gauge.tell(f"{self._name}: trial {len(self._tried) + 1}, {state}: {outcome}")
        return trial

    def _why_nothing_fits(self, lowest: _Trial) -> str:
        if lowest.failure:
            return f"ONNX Runtime does not run it at a lower precision: {lowest.failure}"
        if not lowest.loss < RUINOUS:
            return (
                "at a lower precision, an output changes its shape, is no longer finite or is far off. If a threshold "
                "decides how long an output is, lower only the part before it, which `cut` gives."
            )
        return (
            f"nothing worthwhile fits a budget of {self._budget:g}. With every layer lowered, the loss is "
            f"{lowest.loss:.2g}, which {self._name}:budget={self._budget_for(lowest):g} would allow."
        )

    def _budget_for(self, trial: _Trial) -> float:
        """With room to spare, since the judge's feeds may be harder. Rounded up to two digits."""
        needed = self._spent + _SPARE * (trial.loss - self._spent) / self._gauge.margin
        step = 10 ** (math.floor(math.log10(needed)) - 1)
        return math.ceil(needed / step) * step

    def result(self, log: Log) -> tuple[ir.Model, tuple[LayerError, ...]]:
        """The model with the best plan, and the error of each layer."""
        plan = self._best_plan()
        layers = self._account(plan, log)
        return self._scheme.build(plan, log), layers

    def _account(self, plan: Plan, log: Log) -> tuple[LayerError, ...]:
        """Log what became of each weight, and why."""
        layers = []
        for index, (weight, rung) in enumerate(zip(self._scheme.weights, plan)):
            precisions = [*(step.name for step in self._scheme.rungs(index)), weight.dtype_name]
            is_lowered = rung < len(precisions) - 1
            error = self._scheme.error(index, rung) if is_lowered else 0.0
            layers.append(LayerError(weight.label, error, precisions[rung]))
            if is_lowered:
                log.changed(f"weight to {precisions[rung]}")
            if rung:
                log.declined(weight.uses[-1].node, f"at {precisions[rung]}, {self._why_not_lower(index, rung)}")
        self._tell_of_a_larger_budget(self._tried[tuple(plan)], log)
        return tuple(layers)

    def _why_not_lower(self, index: int, rung: int) -> str:
        lower = [trial for plan, trial in self._tried.items() if plan[index] < rung]
        if lower and all(trial.failure for trial in lower):
            return f"since ONNX Runtime did not run the model with it lower: {lower[0].failure}"
        return "to stay within the budget"

    def _tell_of_a_larger_budget(self, chosen: _Trial, log: Log) -> None:
        """The smallest model that was tried, and the smallest that up to four times the budget would allow."""
        over = [trial for trial in self._tried.values() if self._spent + self._room < trial.loss < RUINOUS]
        smaller = [trial for trial in over if trial.size < (1 - _WORTH_TELLING) * chosen.size]
        near = [trial for trial in smaller if self._budget_for(trial) <= 4 * self._budget]
        picks = dict.fromkeys(min(trials, key=lambda trial: trial.size) for trials in (near, smaller) if trials)
        if offers := [
            f"budget={self._budget_for(trial):g} would give about {byte_size(trial.size)}" for trial in picks
        ]:
            log.note(f"the budget binds at {byte_size(chosen.size)}; {', and '.join(offers)}")
