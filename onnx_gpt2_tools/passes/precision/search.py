"""Finds the cheapest layers to raise so that a model fits its budget, in few trials.

Small losses add up. So the loss of a group of layers is measured with all others exact, and the group with the most is
split in two, until the trials run out. Within a group, the blame is shared by each layer's own error.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Plan = list[int]  # for each layer, its rung
_RUINOUS = 1e4  # stands for an infinite loss
_LATER_STEP_COST = 6  # the step to full precision costs so many times the first
_SURPRISE = 1.5


class Layer(NamedTuple):
    size: int
    rungs: int  # below full precision, which is the rung of this number


class Search:
    def __init__(
        self, layers: list[Layer], errors: Callable[[Plan], list[float]], loss: Callable[[Plan], float], allowance: int
    ) -> None:
        """`allowance` is the number of trials to spend on sharing out the blame."""
        self._layers, self._errors, self._loss, self._allowance = layers, errors, loss, allowance
        self._sizes = np.array([layer.size for layer in layers], float)
        self.trials, self.first_loss = 0, 0.0

    def find(self, target: float) -> Plan:
        """The last plan tried is the one returned, unless it leaves every layer as it was."""
        plan, exact = [0] * len(self._layers), [layer.rungs for layer in self._layers]
        self.first_loss = loss = self._try(plan)
        blame, goal = np.zeros(len(plan)), target
        while loss > target:
            if loss > _SURPRISE * blame.sum():
                blame = self._blame(plan, loss, target)
            blame *= loss / blame.sum()
            goal *= 0.93
            plan, blame = self._raised(plan, blame, goal)
            if plan == exact:
                break
            loss = self._try(plan)
        return plan

    def _try(self, plan: Plan) -> float:
        self.trials += 1
        loss = self._loss(plan)
        return loss if loss < _RUINOUS else _RUINOUS

    def _powers(self, plan: Plan) -> np.ndarray:
        """Each layer's own noise. None that is lowered counts as harmless."""
        is_lowered = np.array([rung < layer.rungs for rung, layer in zip(plan, self._layers)])
        return (np.square(self._errors(plan)) + 1e-12) * is_lowered

    def _blame(self, plan: Plan, loss: float, target: float) -> np.ndarray:
        powers = self._powers(plan)
        groups = [(loss, np.flatnonzero(powers))]
        last_trial, self._allowance = self.trials + self._allowance, self._allowance // 2

        def alone(members: np.ndarray) -> float:
            return self._try([rung if at in members else self._layers[at].rungs for at, rung in enumerate(plan)])

        while self.trials < last_trial:
            groups.sort(key=lambda group: group[0] * (len(group[1]) > 1))
            if len(groups[-1][1]) == 1 or groups[-1][0] < target / 8:
                break
            total, members = groups.pop()
            first, second = self._halves(members, powers)
            part = alone(first)
            # A small remainder is lost in the noise, so it is measured too.
            groups += [(part, first), (total - part if part < 0.7 * total < _RUINOUS / 2 else alone(second), second)]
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

    def _raised(self, plan: Plan, blame: np.ndarray, goal: float) -> tuple[Plan, np.ndarray]:
        """The plan whose loss should be `goal`, and its blame. Each layer goes up one rung at most."""
        higher = [min(rung + 1, layer.rungs) for rung, layer in zip(plan, self._layers)]
        powers = self._powers(plan)
        # Where the first rung's fault is not in its weights, the next has as large an error, and may yet be harmless.
        gains = blame * (1 - np.minimum(self._powers(higher) / np.maximum(powers, 1e-30), 0.25))
        worth = gains / (self._sizes * np.where(np.array(plan) > 0, _LATER_STEP_COST, 1))
        chosen, excess = list[int](), blame.sum() - goal
        for index in np.argsort(-worth)[: np.count_nonzero(gains)]:
            if excess > 0:
                chosen.append(index)
                excess -= gains[index]
        for index in chosen[-2::-1]:  # a large last step may make earlier ones needless
            if excess + gains[index] <= 0:
                chosen.remove(index)
                excess += gains[index]
        is_chosen = np.isin(np.arange(len(plan)), chosen)
        return np.where(is_chosen, higher, plan).tolist(), blame - gains * is_chosen
