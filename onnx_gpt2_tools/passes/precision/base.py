"""What the passes that lower precision share: they measure the model, and raise layers until it fits the budget."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import onnx_ir as ir
from threadpoolctl import threadpool_limits

from ...adapters import bridge
from ...closeness import CloseOutputs, LayerError, check_budget
from ...errors import RefusedError
from ...graph.editor import require_ir_version
from ...promise import Values
from ...rewriting.base import Log, Pass
from ...rewriting.inlining import inline_functions
from ...storage.snapshot import Snapshot
from .search import RUINOUS, Plan, Search
from .weights import Weight

GAUGE = "onnx_gpt2_tools.gauge"  # in a model's `meta`
_RUINED = "an output changes its shape, is no longer finite or is far off"
_FULL_COST = 4
_WORTHWHILE = 0.2  # the least share of the weights that must be lowered
_TRIAL_BYTES, _BYTES_PER_NODE = 4e9, 200_000  # a trial's time follows the model's size, and its number of nodes
_FEW_TRIALS, _MANY_TRIALS = 6, 60


class Gauge(Protocol):
    """The pipeline's instrument, which runs models on realistic feeds. A pass never sees those it will be judged on."""

    budget: float  # of the lossy passes so far
    effort: int  # how many times the usual number of feeds to use
    tell: Callable[[str], None]

    @property
    def margin(self) -> float:
        """The share of the budget to aim at: the rest allows for other feeds than those that were tried."""

    def observe(self, model: Snapshot, fitting: bool = False, extreme: bool = False) -> Iterator[Values]: ...

    def loss(self, model: Snapshot) -> float: ...


class Rung(NamedTuple):
    name: str
    cost: float  # in bytes for each value, or what its slowness is worth in those


class Scheme(ABC):
    """The precisions that each weight of one model can have. A plan picks one for each, by its rung from the lowest."""

    weights: list[Weight]  # those that a plan is about
    unreached: list[Weight]

    @abstractmethod
    def rungs(self, index: int) -> list[Rung]:
        """Those of one weight, from the lowest, without its present precision."""

    @abstractmethod
    def error(self, index: int, rung: int) -> float:
        """The share by which its layer's result is off."""

    @abstractmethod
    def build(self, plan: Plan, log: Log | None = None) -> ir.Model:
        """The model with this plan. Without a log, it is only for a trial."""


@dataclass(frozen=True)
class Lowering(Pass):
    budget: float
    effort: ClassVar[int] = 1

    def __post_init__(self) -> None:
        check_budget(self.budget)

    @abstractmethod
    def scheme(self, model: ir.Model, gauge: Gauge, log: Log) -> Scheme:
        """It may first edit the model in ways that keep its outputs."""

    def apply(self, model: ir.Model, log: Log) -> CloseOutputs:
        gauge: Gauge | None = model.meta.get(GAUGE)
        if gauge is None:
            raise RefusedError("it measures the model, so it must be given to `transform` as a pass of its own.")
        gauge.effort = max(gauge.effort, self.effort)
        require_ir_version(model, 4)
        inline_functions(model, log)
        gauge.tell(f"{self.name}: measuring the model")
        scheme = self.scheme(model, gauge, log)
        if not scheme.weights:
            raise RefusedError(f"it has no weights that {self.name} would make smaller, among those that feeds reach.")
        with threadpool_limits(1):  # on a busy machine, BLAS's threads make many small products ten times slower
            plan = self._search(scheme, gauge, bridge.from_ir(model))
        layers = _account(scheme, plan, log)
        bridge.take_over(model, scheme.build(plan, log))
        return CloseOutputs(self.budget, layers)

    def _search(self, scheme: Scheme, gauge: Gauge, model: Snapshot) -> Plan:
        budget = max(self.budget, gauge.budget)
        spent = gauge.loss(model) if gauge.budget else 0.0
        target = spent + gauge.margin * max(0.0, budget - spent)
        costs = [
            [weight.size * cost for cost in (*(rung.cost for rung in scheme.rungs(index)), _FULL_COST)]
            for index, weight in enumerate(scheme.weights)
        ]

        def loss(plan: Plan) -> float:
            found = gauge.loss(bridge.from_ir(scheme.build(plan)))
            state = f"{plan.count(0)} of {len(plan)} weights at their lowest"
            gauge.tell(f"{self.name}: trial {search.trials}, {state}: loss {found:.2g} (aim {target:.2g})")
            return max(0.0, found - spent)

        cost = model.weight_bytes() + _BYTES_PER_NODE * len(model.proto.graph.node)
        allowance = min(max(_TRIAL_BYTES / cost, _FEW_TRIALS), _MANY_TRIALS)
        search = Search(costs, scheme.error, loss, int(allowance))
        plan = search.find(target - spent)
        lowered = sum(rungs[-1] for rungs, rung in zip(costs, plan) if rung < len(rungs) - 1)
        if lowered < _WORTHWHILE * sum(rungs[-1] for rungs in costs):
            outcome = f"the loss is {search.first_loss + spent:.2g}" if search.first_loss < RUINOUS else _RUINED
            raise RefusedError(
                f"nothing worthwhile fits a budget of {budget:g}. With every layer lowered, {outcome}. "
                f"Give real feeds with --inputs FEED.npz, or a larger budget, as in {self.name}:budget={budget * 4:g}."
            )
        return plan


def _account(scheme: Scheme, plan: Plan, log: Log) -> tuple[LayerError, ...]:
    layers = []
    for index, (weight, rung) in enumerate(zip(scheme.weights, plan)):
        precisions = [*(step.name for step in scheme.rungs(index)), weight.dtype_name]
        is_lowered = rung < len(precisions) - 1
        layers.append(LayerError(weight.label, scheme.error(index, rung) if is_lowered else 0.0, precisions[rung]))
        if is_lowered:
            log.changed(f"weight to {precisions[rung]}")
        if rung:
            log.declined(weight.uses[-1].node, f"at {precisions[rung]}, to stay within the budget")
    for weight in scheme.unreached:
        log.declined(weight.uses[-1].node, "no feed reaches it, so it cannot be measured")
    return tuple(layers)
