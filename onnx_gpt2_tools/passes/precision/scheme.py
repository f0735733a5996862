"""The two things that a search for precisions works with: the choices, and an instrument."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import onnx_ir as ir

from ...promise import Values
from ...rewriting.base import Log
from ...storage.snapshot import Snapshot
from .search import Plan
from .weights import Weight


class Gauge(Protocol):
    """The pipeline's instrument, which runs models on real feeds. A pass never sees those it will be judged on."""

    budget: float  # of the lossy passes so far
    effort: int  # how many times the usual number of feeds to use
    tell: Callable[[str], None]
    attempt: Any  # what a pass keeps for when its result is over the budget, and it is applied again

    @property
    def given(self) -> Sequence[object]:
        """The user's feeds."""

    @property
    def can_measure(self) -> bool: ...

    @property
    def is_one_feed(self) -> bool:
        """Whether all the data there is must serve for judging too."""

    def require_data(self) -> None: ...

    @property
    def margin(self) -> float:
        """The share of the budget to aim at: the rest allows for other feeds than those that were tried."""

    @property
    def trial_work(self) -> float:
        """Roughly the seconds that the trial feeds take. It is worked out, not timed, so that results repeat."""

    def observe(self, model: Snapshot, fitting: bool = False, extreme: bool = False) -> Iterator[Values]: ...

    def loss(self, model: Snapshot) -> float:
        """Raises RunFailure."""

    def chose(self, loss: float) -> None:
        """Take note of the trial loss of the plan that is kept."""


class Rung(NamedTuple):
    name: str
    size: float  # in bytes for each value
    cost: float  # with what its slowness is worth in those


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

    def starts(self) -> list[Plan]:
        """The plans to search upwards from. A later one is tried only if it is smaller than what has been found."""
        return [[0] * len(self.weights)]
