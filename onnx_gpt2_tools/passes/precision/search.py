"""Finds the cheapest layers to raise so that a model fits its budget, in few trials.

Small losses add up. So the loss of a group of layers is measured with all others exact, and the group with the most is
split in two, until the trials run out. Within a group, the blame is shared by each layer's own error. Layers are raised
by that blame until the model fits. What is then left of the budget is spent on lowering some of them again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Plan = list[int]  # for each layer, its rung: 0 for the lowest precision, and the last for the one that it had
RUINOUS = 1e4  # stands for an infinite loss
_NEAR = 1.25  # times the target: so small an excess is mended by one guess, which is cheaper than finding the blame
_LARGE = 8  # times the target: such losses no longer add up
_SURPRISE = 1.5  # a loss of so many times the one expected means that the blame was wrong
_CAUTION = 0.93  # each attempt to fit aims so much lower than the last, so that the attempts end
_SPENT = 0.8  # the share of the target from which further trials would gain too little
_NEGLIGIBLE = 0.01  # the share of the size that is not worth another trial
_SPENDING_TRIALS = 4


class _Raise(NamedTuple):
    layer: int
    old: int
    new: int


class Search:
    def __init__(
        self,
        costs: list[list[float]],
        error: Callable[[int, int], float],
        loss: Callable[[Plan], float],
        allowance: int,
    ) -> None:
        """Each layer has a cost and an `error` at each rung. `allowance` trials may go to sharing out the blame."""
        self._costs = costs
        self._error = error
        self._loss = loss
        self._allowance = allowance
        self._exact = [len(rungs) - 1 for rungs in costs]
        self._sizes = np.array([rungs[-1] for rungs in costs], float)
        self._harm = np.zeros(len(costs))  # the loss that a unit of each layer's own noise makes
        self._has_blame = False
        self._trials = 0
        self._found: dict[tuple[int, ...], Plan] = {}  # by where the search started

    def find(self, start: Plan, target: float) -> Plan:
        """No layer goes below its rung in `start`. A later call, with a lower target, goes on from what was found."""
        plan, loss = self._fitting(self._found.get(tuple(start), start), target)
        self._found[tuple(start)] = self._spending(start, plan, loss, target)
        return self._found[tuple(start)]

    def _fitting(self, plan: Plan, target: float) -> tuple[Plan, float]:
        loss = self._try(plan)
        goal = target
        if target < loss < _NEAR * target and not self._has_blame:
            self._harm[:] = loss / self._powers(plan).sum()
            plan = self._raised(plan, loss - target / _NEAR)
            loss = self._try(plan)
        while loss > target:
            powers = self._powers(plan)
            lowered = powers > 0  # what is known of the others is kept, for when the rest of the budget is spent
            if not self._has_blame or loss > _SURPRISE * (self._harm @ powers):
                self._harm[lowered] = self._blame(plan, powers, loss, target)[lowered] / powers[lowered]
                self._has_blame = True
            self._harm[lowered] *= loss / (self._harm @ powers)
            goal *= _CAUTION
            plan = self._raised(plan, loss - goal)
            loss = self._try(plan)
        return plan, loss

    def _spending(self, start: Plan, plan: Plan, loss: float, target: float) -> Plan:
        """Undo the raises that gain least for their cost. A trial that goes over halves how many the next undoes."""
        least_saving = _NEGLIGIBLE * sum(costs[rung] for costs, rung in zip(self._costs, plan))
        room = _CAUTION * target - loss
        stuck: set[int] = set()  # layers that broke the budget alone
        for _ in range(_SPENDING_TRIALS):
            undone = self._undoable(start, plan, room, stuck)
            if loss > _SPENT * target or sum(map(self._cost, undone)) < least_saving:
                break
            lower = list(plan)
            for step in undone:
                lower[step.layer] = step.old
            if (found := self._try(lower)) <= target:
                plan, loss = lower, found
                room = _CAUTION * target - loss
            elif len(undone) == 1:
                stuck.add(undone[0].layer)
            else:
                room = sum(map(self._gain, undone)) / 2
        return plan

    def _undoable(self, start: Plan, plan: Plan, room: float, stuck: set[int]) -> list[_Raise]:
        """The raises, at most one for each layer, whose undoing should add no more than `room` to the loss."""
        layers = (layer for layer in range(len(plan)) if layer not in stuck)
        steps = [_Raise(layer, old, plan[layer]) for layer in layers for old in range(start[layer], plan[layer])]
        undone: dict[int, _Raise] = {}
        for step in sorted(steps, key=self._worth):
            already = self._gain(undone[step.layer]) if step.layer in undone else 0.0
            is_lower = step.layer not in undone or step.old < undone[step.layer].old
            if is_lower and self._gain(step) - already <= room:
                undone[step.layer] = step
                room -= self._gain(step) - already
        return list(undone.values())

    def _try(self, plan: Plan) -> float:
        if plan == self._exact:
            return 0.0
        self._trials += 1
        loss = self._loss(plan)
        return loss if loss < RUINOUS else RUINOUS

    def _power(self, layer: int, rung: int) -> float:
        """The layer's own noise. No rung below the last counts as harmless."""
        steps = self._exact[layer] - rung
        return min(self._error(layer, rung), 10) ** 2 + 1e-12 * steps if steps else 0.0

    def _powers(self, plan: Plan) -> np.ndarray:
        return np.array([self._power(layer, rung) for layer, rung in enumerate(plan)])

    def _gain(self, step: _Raise) -> float:
        return self._harm[step.layer] * (self._power(step.layer, step.old) - self._power(step.layer, step.new))

    def _cost(self, step: _Raise) -> float:
        return self._costs[step.layer][step.new] - self._costs[step.layer][step.old]

    def _worth(self, step: _Raise) -> float:
        return self._gain(step) / self._cost(step)

    def _blame(self, plan: Plan, powers: np.ndarray, loss: float, target: float) -> np.ndarray:
        groups = [(loss, np.flatnonzero(powers))]
        last_trial = self._trials + self._allowance
        self._allowance //= 2

        def alone(members: np.ndarray) -> float:
            return self._try([rung if at in members else self._exact[at] for at, rung in enumerate(plan)])

        while self._trials < last_trial:
            groups.sort(key=lambda group: group[0] * (len(group[1]) > 1))
            if len(groups[-1][1]) == 1 or groups[-1][0] < target / _LARGE:
                break
            total, members = groups.pop()
            first, second = self._halves(members, powers)
            part = alone(first)
            # Large losses do not add up, and a small remainder is lost in the noise.
            can_subtract = total < _LARGE * target and part < 0.7 * total
            groups += [(part, first), (total - part if can_subtract else alone(second), second)]
        blame = np.zeros(len(plan))
        for found, members in groups:
            share = powers[members] / powers[members].sum()
            blame[members] = (found + 1e-6 * min(loss, target)) * share  # never 0, so that the layers keep an order
        return blame

    def _halves(self, members: np.ndarray, powers: np.ndarray) -> list[np.ndarray]:
        """A layer that stands out by its size or its error goes alone. Otherwise, the suspects go together."""
        shares = (powers[members] / powers[members].sum(), self._sizes[members] / self._sizes[members].sum())
        if (largest := np.maximum(*shares)).max() > 0.25:
            return [members[[largest.argmax()]], np.delete(members, largest.argmax())]
        order = np.argsort(-shares[0] / shares[1])
        middle = int(np.searchsorted(np.add(*shares)[order].cumsum(), 1)) + 1
        return np.split(members[order], [middle])

    def _raised(self, plan: Plan, excess: float) -> Plan:
        """Take the steps that gain most for their cost, until the loss should have fallen by `excess`."""
        raised = list(plan)
        taken: list[_Raise] = []
        offers = {layer: self._best_raise(layer, rung) for layer, rung in enumerate(plan) if rung < self._exact[layer]}
        while excess > 0 and offers:
            _, step = max(offers.values())
            taken.append(step)
            excess -= self._gain(step)
            raised[step.layer] = step.new
            del offers[step.layer]
            if step.new < self._exact[step.layer]:
                offers[step.layer] = self._best_raise(step.layer, step.new)
        for step in taken[-2::-1]:  # a large last step may make earlier ones needless
            if raised[step.layer] == step.new and excess + self._gain(step) <= 0:
                raised[step.layer] = step.old
                excess += self._gain(step)
        return raised

    def _best_raise(self, layer: int, old: int) -> tuple[float, _Raise]:
        steps = (_Raise(layer, old, new) for new in range(old + 1, self._exact[layer] + 1))
        return max((self._worth(step), step) for step in steps)
