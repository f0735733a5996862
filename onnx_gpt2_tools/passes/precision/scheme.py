"""The choices that a lossy pass has in one model.

Each weight has a ladder of precisions. Its rungs are numbered from 0, the lowest, and the number after its last rung
stands for leaving the weight as it is. A plan picks one of these numbers for each weight. A scheme knows the ladders,
and builds the model for any plan. It does not choose: a search does, by trying the models that the scheme builds.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import onnx_ir as ir

from ...rewriting.base import Log
from .search import Plan
from .shrinking import Saving
from .weights import Weight

FLOAT_COST = 4  # bytes for each value that stays a float


class Rung(NamedTuple):
    name: str  # as the report gives it
    size: float  # in bytes for each value
    cost: float  # what a search keeps low: the size, plus what the rung's slowness is worth in such bytes


class Scheme(ABC):
    """An `index` counts along `weights`."""

    weights: list[Weight]  # those that a plan is about
    unreached: list[Weight]  # no feed gets to their layers, so they stay as they are
    is_erratic: ClassVar[bool] = False  # a trial may fit the budget by luck
    patience: ClassVar[int] = 1  # how many times the usual number of trials a search may take

    @abstractmethod
    def rungs(self, index: int) -> list[Rung]:
        """The ladder of one weight, without its present precision."""

    @abstractmethod
    def error(self, index: int, rung: int) -> float:
        """The share by which the result of the weight's own layer is off at that rung."""

    @abstractmethod
    def build(self, plan: Plan, log: Log | None = None) -> ir.Model:
        """The model with this plan. Without a log, it is only for a trial."""

    def exact_cost(self, index: int) -> float:
        """As a rung's, of leaving the weight as it is."""
        return FLOAT_COST

    def groups(self) -> list[list[int]]:
        """The weights that climb their ladders together. Each is in one group."""
        return [[index] for index in range(len(self.weights))]

    def starts(self) -> list[Plan]:
        """The plans to search upwards from. A later one is tried only if it is smaller than what has been found."""
        return [[0] * len(self.weights)]

    def savings(self, plan: Plan) -> list[list[Saving]]:
        """Lots of the ways to make a plan smaller that a search passes over, if what it keeps low is not bytes."""
        return []
