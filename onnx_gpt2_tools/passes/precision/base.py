"""What `float16`, `int8` and `int4` share: the choice between measuring and not.

With real data, a pass sets out the precisions that each weight can have (its scheme), and tries models until one has
a loss within the budget. The data comes through the gauge, an instrument that the pipeline puts into the model's
`meta`. With no data, the pass only rounds weights, and claims no loss.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import onnx_ir as ir
from threadpoolctl import threadpool_limits

from ...adapters import bridge
from ...closeness import WAY_TO_MEASURE, CloseOutputs, LayerError, Lossy, check_budget
from ...errors import RefusedError
from ...graph.editor import require_ir_version
from ...rewriting.base import GAUGE, Log, Pass
from ...rewriting.inlining import inline_functions
from .eligible import no_weights
from .gauge import Gauge
from .scheme import Scheme
from .trials import Trials
from .unmeasured import round_weights

MakeScheme = Callable[[ir.Model, Gauge, Log], Scheme]


class Chooser(Protocol):
    def result(self, log: Log) -> tuple[ir.Model, tuple[LayerError, ...]]:
        """The lowered model, and the error of each layer. Asked again, it goes on from what it has learnt."""


@dataclass(frozen=True)
class Lowering(Pass):
    budget: float | None = None
    measures = True
    default_budget: ClassVar[float]
    effort: ClassVar[int] = 1  # how many times the usual number of feeds it needs

    def __post_init__(self) -> None:
        if self.budget is not None:
            check_budget(self.budget)

    @abstractmethod
    def scheme(self, model: ir.Model, gauge: Gauge, log: Log) -> Scheme:
        """The precisions that each weight can have. It may first edit the model in ways that keep its outputs."""

    def why_it_needs_data(self) -> str | None:
        """None if it can do without, by rounding weights and nothing else."""
        return None if self.budget is None else "a budget limits a loss"

    def apply(self, model: ir.Model, log: Log) -> Lossy:
        gauge: Gauge | None = model.meta.get(GAUGE)
        if gauge is None:
            raise RefusedError("it measures the model, so it must be given to `transform` as a pass of its own.")
        require_ir_version(model, 4)  # before that, every weight is listed as an input
        with threadpool_limits(1):  # on a busy machine, BLAS's threads make many small products ten times slower
            if gauge.given or gauge.can_measure:
                return self._lower_within_budget(model, gauge, log)
            if reason := self.why_it_needs_data():
                raise RefusedError(f"{reason}, which can only be measured on real data. {WAY_TO_MEASURE}")
            return round_weights(model, self.name, log)

    def _lower_within_budget(self, model: ir.Model, gauge: Gauge, log: Log) -> CloseOutputs:
        budget = self.budget or self.default_budget
        # If the judge finds the result over the budget, the pass is applied again, and goes on with the same trials.
        chooser = gauge.start_or_resume(lambda: self._start(model, gauge, budget))
        lowered, layers = chooser.result(log)
        bridge.take_over(model, lowered)
        return CloseOutputs(budget, layers)

    def _start(self, model: ir.Model, gauge: Gauge, budget: float) -> Chooser:
        gauge.require_data()
        gauge.effort = max(gauge.effort, self.effort)
        return self.start(model, gauge, budget)

    def start(self, model: ir.Model, gauge: Gauge, budget: float) -> Chooser:
        """What will choose the result. A pass with several schemes has more to do here."""
        return self.trials(model, gauge, budget, self.scheme)

    def trials(self, model: ir.Model, gauge: Gauge, budget: float, make_scheme: MakeScheme) -> Trials:
        preparation = Log()
        inline_functions(model, preparation)
        gauge.tell(f"{self.name}: measuring the model")
        scheme = make_scheme(model, gauge, preparation)
        for weight in scheme.unreached:
            preparation.declined(weight.layer, "no feed reaches it, so it cannot be measured")
        if not scheme.weights:
            raise no_weights(model, self.name, preparation)
        return Trials(self.name, scheme, gauge, bridge.from_ir(model), budget, preparation)
