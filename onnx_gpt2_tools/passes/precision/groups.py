"""A search among groups of weights, each of which climbs its ladders as one.

To the search, a group is a single layer. Its rung is that of each member, or the member's last if it has fewer.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from .search import Plan, Search


class GroupSearch:
    """As `Search`. What it is given and what it finds is by weight."""

    def __init__(
        self,
        groups: list[list[int]],
        costs: list[list[float]],
        error: Callable[[int, int], float],
        loss: Callable[[Plan], float],
        allowance: int,
        is_erratic: bool,
    ) -> None:
        self._groups = groups
        self._costs = costs
        self._error = error
        group_costs = [self._costs_of(group) for group in groups]
        self._search = Search(
            group_costs, self._error_of, lambda plan: loss(self._by_weight(plan)), allowance, is_erratic
        )

    def find(self, start: Plan, target: float) -> Plan:
        by_group = [max(start[index] for index in group) for group in self._groups]
        return self._by_weight(self._search.find(by_group, target))

    def _exact(self, index: int) -> int:
        return len(self._costs[index]) - 1

    def _costs_of(self, group: list[int]) -> list[float]:
        rungs = range(max(map(self._exact, group)) + 1)
        return [sum(self._costs[index][min(rung, self._exact(index))] for index in group) for rung in rungs]

    def _error_of(self, number: int, rung: int) -> float:
        """Its members' errors are independent, so their squares add up."""
        return math.hypot(*(self._error(index, rung) for index in self._groups[number] if rung < self._exact(index)))

    def _by_weight(self, by_group: Plan) -> Plan:
        plan = [0] * len(self._costs)
        for group, rung in zip(self._groups, by_group):
            for index in group:
                plan[index] = min(rung, self._exact(index))
        return plan
