"""Finds the cheapest layers to raise so that a model fits its budget, in few trials.

Small losses add up. So the loss of a group of layers is measured with all others exact, and the group with the most is
split in two, until the trials run out. Within a group, the blame is shared by each layer's own error.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

Plan = list[int]  # for each layer, its rung: 0 for the lowest precision, and the last for the one that it had
RUINOUS = 1e4  # stands for an infinite loss
_NEAR, _LARGE = 1.25, 8  # times the target
_SURPRISE = 1.5  # a loss of so many times the one expected means that the blame was wrong


class Search:
    def __init__(
        self,
        costs: list[list[float]],
        error: Callable[[int, int], float],
        loss: Callable[[Plan], float],
        allowance: int,
    ) -> None:
        """Each layer has a cost and an `error` at each rung. `allowance` trials may go to sharing out the blame."""
        self._costs, self._error, self._loss, self._allowance = costs, error, loss, allowance
        self._exact = [len(rungs) - 1 for rungs in costs]
        self._sizes = np.array([rungs[-1] for rungs in costs], float)
        self.trials, self.first_loss = 0, 0.0

    def find(self, target: float) -> Plan:
        """The last plan tried is the one returned, unless it leaves every layer as it was."""
        plan = [0] * len(self._costs)
        self.first_loss = loss = self._try(plan)
        weights, goal = np.zeros(len(plan)), target  # how much loss each layer's noise makes
        while loss > target:
            powers = np.array([self._power(*step) for step in enumerate(plan)])
            if self.trials == 1 and loss < _NEAR * target:  # one guess is cheaper than finding out
                plan = self._raised(plan, np.full(len(plan), loss / powers.sum()), loss - target / _NEAR)
                loss = self._try(plan)
                continue
            if loss > _SURPRISE * (weights @ powers):
                weights = self._blame(plan, powers, loss, target) / np.maximum(powers, 1e-30)
            weights *= loss / (weights @ powers)
            goal *= 0.93
            plan = self._raised(plan, weights, loss - goal)
            if plan == self._exact:
                break
            loss = self._try(plan)
        return plan

    def _try(self, plan: Plan) -> float:
        self.trials += 1
        loss = self._loss(plan)
        return loss if loss < RUINOUS else RUINOUS

    def _power(self, layer: int, rung: int) -> float:
        """The layer's own noise. No rung below the last counts as harmless."""
        steps = self._exact[layer] - rung
        return min(self._error(layer, rung), 10) ** 2 + 1e-12 * steps if steps else 0.0

    def _blame(self, plan: Plan, powers: np.ndarray, loss: float, target: float) -> np.ndarray:
        groups = [(loss, np.flatnonzero(powers))]
        last_trial, self._allowance = self.trials + self._allowance, self._allowance // 2

        def alone(members: np.ndarray) -> float:
            return self._try([rung if at in members else self._exact[at] for at, rung in enumerate(plan)])

        while self.trials < last_trial:
            groups.sort(key=lambda group: group[0] * (len(group[1]) > 1))
            if len(groups[-1][1]) == 1 or groups[-1][0] < target / 8:
                break
            total, members = groups.pop()
            first, second = self._halves(members, powers)
            part = alone(first)
            # Large losses do not add up, and a small remainder is lost in the noise.
            can_subtract = total < _LARGE * target and part < 0.7 * total
            groups += [(part, first), (total - part if can_subtract else alone(second), second)]
        blame = np.zeros(len(plan))
        for found, members in groups:
            blame[members] = (found + 1e-6 * loss) * powers[members] / powers[members].sum()
        return blame

    def _halves(self, members: np.ndarray, powers: np.ndarray) -> list[np.ndarray]:
        """A layer that stands out by its size or its error goes alone. Otherwise, the suspects go together."""
        shares = (powers[members] / powers[members].sum(), self._sizes[members] / self._sizes[members].sum())
        if (largest := np.maximum(*shares)).max() > 0.25:
            return [members[[largest.argmax()]], np.delete(members, largest.argmax())]
        order = np.argsort(-shares[0] / shares[1])
        middle = int(np.searchsorted(np.add(*shares)[order].cumsum(), 1)) + 1
        return np.split(members[order], [middle])

    def _raised(self, plan: Plan, weights: np.ndarray, excess: float) -> Plan:
        """Take the steps that gain most for their cost, until the loss should have fallen by `excess`."""

        def gain(layer: int, old: int, new: int) -> float:
            return weights[layer] * (self._power(layer, old) - self._power(layer, new))

        def best_step(layer: int) -> tuple[float, int]:
            old, costs = raised[layer], self._costs[layer]
            steps = ((gain(layer, old, new) / (costs[new] - costs[old]), new) for new in range(old + 1, len(costs)))
            return max(steps, default=(0.0, old))

        raised, taken = list(plan), list[tuple[int, int, int]]()
        steps = [best_step(layer) for layer in range(len(plan))]
        while excess > 0 and max(steps)[0] > 0:
            layer = steps.index(max(steps))
            taken.append((layer, raised[layer], steps[layer][1]))
            excess -= gain(*taken[-1])
            raised[layer] = steps[layer][1]
            steps[layer] = best_step(layer)
        for layer, old, new in taken[-2::-1]:  # a large last step may make earlier ones needless
            if raised[layer] == new and excess + gain(layer, old, new) <= 0:
                raised[layer], excess = old, excess + gain(layer, old, new)
        return raised if taken else self._exact
