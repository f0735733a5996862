"""What the passes that lower precision share: they measure the model, and raise layers until it fits the budget."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import onnx_ir as ir
from threadpoolctl import threadpool_limits

from ...adapters import bridge
from ...closeness import WAY_TO_MEASURE, CloseOutputs, Lossy, check_budget
from ...errors import RefusedError
from ...graph.editor import require_ir_version
from ...rewriting.base import Log, Pass
from ...rewriting.inlining import inline_functions
from .scheme import Gauge, Scheme
from .trials import Trials
from .unmeasured import round_weights
from .weights import no_weights

GAUGE = "onnx_gpt2_tools.gauge"  # in a model's `meta`


@dataclass(frozen=True)
class Lowering(Pass):
    budget: float | None = None
    measures = True
    default_budget: ClassVar[float]
    effort: ClassVar[int] = 1

    def __post_init__(self) -> None:
        if self.budget is not None:
            check_budget(self.budget)

    @abstractmethod
    def scheme(self, model: ir.Model, gauge: Gauge, log: Log) -> Scheme:
        """It may first edit the model in ways that keep its outputs."""

    def why_it_needs_data(self) -> str | None:
        """None if it can do without, by rounding weights and nothing else."""
        return None if self.budget is None else "a budget limits a loss"

    def apply(self, model: ir.Model, log: Log) -> Lossy:
        gauge: Gauge | None = model.meta.get(GAUGE)
        if gauge is None:
            raise RefusedError("it measures the model, so it must be given to `transform` as a pass of its own.")
        require_ir_version(model, 4)
        with threadpool_limits(1):  # on a busy machine, BLAS's threads make many small products ten times slower
            if gauge.given or gauge.can_measure:
                return self._lower_within_budget(model, gauge, log)
            if reason := self.why_it_needs_data():
                raise RefusedError(f"{reason}, which can only be measured on real data. {WAY_TO_MEASURE}")
            return round_weights(model, self.name, log)

    def _lower_within_budget(self, model: ir.Model, gauge: Gauge, log: Log) -> CloseOutputs:
        budget = self.budget or self.default_budget
        if gauge.attempt is None:
            gauge.attempt = self._prepare(model, gauge, budget)
        trials, preparation = gauge.attempt
        log.changes.update(preparation.changes)
        log.refusals.update(preparation.refusals)
        log.notes += preparation.notes
        lowered, layers = trials.result(log)
        bridge.take_over(model, lowered)
        return CloseOutputs(budget, layers)

    def _prepare(self, model: ir.Model, gauge: Gauge, budget: float) -> tuple[Trials, Log]:
        """What a second attempt need not do again, and the log of it."""
        gauge.require_data()
        gauge.effort = max(gauge.effort, self.effort)
        log = Log()
        inline_functions(model, log)
        gauge.tell(f"{self.name}: measuring the model")
        scheme = self.scheme(model, gauge, log)
        for weight in scheme.unreached:
            log.declined(weight.uses[-1].node, "no feed reaches it, so it cannot be measured")
        if not scheme.weights:
            raise no_weights(model, self.name, log)
        return Trials(self.name, scheme, gauge, bridge.from_ir(model), budget), log
