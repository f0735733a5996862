"""Finds the cheapest layers to raise in precision so that a model's loss meets a target, in few trials.

Each layer has a ladder of precisions, whose rungs are numbered from the lowest. The last rung is exact. A plan gives
each layer a rung, and a trial measures the loss of one plan, which is slow. So the search keeps an estimate:

    loss = the sum, over the layers, of sensitivity * noise

A layer's noise is the square of its own error at its rung, and is known. Its sensitivity has to be learnt. For that,
the loss of a group of layers is measured with all others exact, and the group with the most is split in two, until the
trials run out. This is sharing out the blame.

Layers are raised by the estimate until a trial fits. Then some are lowered again, to spend what is left of the target.

Where activations are rounded coarsely, the loss is erratic: on a few feeds, two layers' errors may cancel by luck.
A plan must then fit by the estimate as well as by its trial, and no trial lowers the estimate. If the trials
allow it, each layer is tried alone.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Plan = list[int]  # for each layer, its rung: 0 for the lowest precision, and the last for the one that it had
RUINOUS = 1e4  # stands for an infinite loss, so that it can be shared out like any other

# Fitting
_NEAR = 1.25  # times the target: so small an excess is mended by one guess, which is cheaper than finding the blame
_SURPRISE = 1.5  # a loss of so many times the one expected means that the blame was wrong
_CAUTION = 0.93  # each attempt to fit aims so much lower than the last, so that the attempts end
_LARGEST_ERROR = 10  # a layer that is further off is no more ruined, and an infinite error could not be ranked
_NOISE_PER_RUNG = 1e-12  # so that no inexact rung counts as harmless, and every raise gains something

# Sharing out the blame
_LARGE = 8  # times the target: such losses no longer add up
_SLIGHT = 1 / 8  # of the target: a group with less loss is not worth a trial
_MOST_TO_SUBTRACT = 0.7  # of a group's loss: if one half has more, the remainder is lost in the noise
_STANDS_OUT = 0.25  # of a group's noise or size: a layer with more is tried alone
_LEAST_BLAME = 1e-6  # of the loss: never 0, so that the layers of a blameless group keep an order

# Spending
_SPENT = 0.8  # the share of the target from which further trials would gain too little
_NEGLIGIBLE = 0.01  # the share of the cost that is not worth another trial
_SPENDING_TRIALS = 4  # at most, since the plan fits already


class _Raise(NamedTuple):
    """One layer's move from one rung to a higher one."""

    layer: int
    old: int
    new: int


class _Group(NamedTuple):
    loss: float  # with all other layers exact
    layers: np.ndarray

    @property
    def splittable_loss(self) -> float:
        return self.loss if len(self.layers) > 1 else 0.0


class Search:
    def __init__(
        self,
        costs: list[list[float]],
        error: Callable[[int, int], float],
        loss: Callable[[Plan], float],
        allowance: int,
        is_erratic: bool = False,
    ) -> None:
        """Each layer has a cost and an `error` at each rung. `allowance` trials may go to sharing out the blame."""
        self._costs = costs
        self._error = error
        self._loss = loss
        self._allowance = allowance
        self._is_erratic = is_erratic
        self._exact = [len(rungs) - 1 for rungs in costs]
        self._sizes = np.array([rungs[-1] for rungs in costs], float)
        self._sensitivities = np.zeros(len(costs))
        self._has_blame = False
        self._trials = 0
        self._found: dict[tuple[int, ...], Plan] = {}  # by where the search started

    def find(self, start: Plan, target: float) -> Plan:
        """No layer goes below its rung in `start`. A later call, with a lower target, goes on from what was found."""
        plan = self._found.get(tuple(start), start)
        plan, loss = self._raise_until_it_fits(plan, target)
        plan = self._spend_the_rest(start, plan, loss, target)
        self._found[tuple(start)] = plan
        return plan

    def _try(self, plan: Plan) -> float:
        if plan == self._exact:
            return 0.0
        self._trials += 1
        loss = self._loss(plan)
        return loss if loss < RUINOUS else RUINOUS  # also for a NaN

    # The estimate

    def _noise(self, layer: int, rung: int) -> float:
        rungs_above = self._exact[layer] - rung
        if not rungs_above:
            return 0.0
        error = min(self._error(layer, rung), _LARGEST_ERROR)
        return error**2 + _NOISE_PER_RUNG * rungs_above

    def _noises(self, plan: Plan) -> np.ndarray:
        return np.array([self._noise(layer, rung) for layer, rung in enumerate(plan)])

    def _believed(self, plan: Plan, loss: float) -> float:
        """The loss to reckon with, for a plan whose trial gave this one."""
        return max(loss, self._sensitivities @ self._noises(plan)) if self._is_erratic else loss

    def _gain(self, step: _Raise) -> float:
        """By how much the loss should fall."""
        less_noise = self._noise(step.layer, step.old) - self._noise(step.layer, step.new)
        return self._sensitivities[step.layer] * less_noise

    def _cost(self, step: _Raise) -> float:
        return self._costs[step.layer][step.new] - self._costs[step.layer][step.old]

    def _gain_per_cost(self, step: _Raise) -> float:
        return self._gain(step) / self._cost(step)

    # Fitting

    def _raise_until_it_fits(self, plan: Plan, target: float) -> tuple[Plan, float]:
        """The plan, and its loss."""
        loss = self._try(plan)
        if target < loss < _NEAR * target and not (self._has_blame or self._is_erratic):
            self._sensitivities[:] = loss / self._noises(plan).sum()  # the guess: all layers are alike
            plan = self._raised(plan, loss - target / _NEAR)
            loss = self._try(plan)
        goal = target
        while self._believed(plan, loss) > target:
            self._learn_from(plan, loss, target)
            goal *= _CAUTION
            plan = self._raised(plan, self._believed(plan, loss) - goal)
            loss = self._try(plan)
        return plan, self._believed(plan, loss)

    def _learn_from(self, plan: Plan, loss: float, target: float) -> None:
        """Make the estimate agree with this trial. What is known of the layers that are exact in it is kept."""
        noises = self._noises(plan)
        lowered = noises > 0
        expected = self._sensitivities @ noises
        if not self._has_blame or loss > _SURPRISE * expected:
            blame = self._blame(plan, noises, loss, target)
            self._sensitivities[lowered] = blame[lowered] / noises[lowered]
            self._has_blame = True
        self._sensitivities[lowered] *= self._believed(plan, loss) / (self._sensitivities @ noises)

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
        for step in reversed(taken[:-1]):  # a large last step may make earlier ones needless
            is_its_layers_last = raised[step.layer] == step.new
            if is_its_layers_last and excess + self._gain(step) <= 0:
                raised[step.layer] = step.old
                excess += self._gain(step)
        return raised

    def _best_raise(self, layer: int, old: int) -> tuple[float, _Raise]:
        """Its gain for its cost, and the step, which may skip rungs."""
        steps = (_Raise(layer, old, new) for new in range(old + 1, self._exact[layer] + 1))
        return max((self._gain_per_cost(step), step) for step in steps)

    # Sharing out the blame

    def _blame(self, plan: Plan, noises: np.ndarray, loss: float, target: float) -> np.ndarray:
        """Each layer's part of the loss. Within a group, it follows the layers' own noise."""
        lowered = np.flatnonzero(noises)
        groups = [_Group(loss, lowered)]
        if self._is_erratic and len(lowered) <= self._allowance:  # one half's loss says too little about the other's
            groups = [_Group(self._try_alone(layer, plan), layer) for layer in np.split(lowered, len(lowered))]
        last_trial = self._trials + self._allowance
        self._allowance //= 2  # so that all sharings together take at most twice the allowance
        while self._trials < last_trial:
            groups.sort(key=lambda group: group.splittable_loss)
            worst = groups[-1]
            if len(worst.layers) == 1 or worst.loss < target * _SLIGHT:
                break
            groups.pop()
            groups += self._split(worst, plan, noises, target)
        blame = np.zeros(len(plan))
        for group in groups:
            shares = noises[group.layers] / noises[group.layers].sum()
            blame[group.layers] = (group.loss + _LEAST_BLAME * min(loss, target)) * shares
        return blame

    def _split(self, group: _Group, plan: Plan, noises: np.ndarray, target: float) -> list[_Group]:
        """One half is tried. The other has the rest of the loss, or else needs a trial too."""
        first, second = self._halves(group.layers, noises)
        first_loss = self._try_alone(first, plan)
        if group.loss < _LARGE * target and first_loss < _MOST_TO_SUBTRACT * group.loss:
            second_loss = group.loss - first_loss
        else:
            second_loss = self._try_alone(second, plan)
        return [_Group(first_loss, first), _Group(second_loss, second)]

    def _try_alone(self, layers: np.ndarray, plan: Plan) -> float:
        alone = list(self._exact)
        for layer in layers:
            alone[layer] = plan[layer]
        return self._try(alone)

    def _halves(self, layers: np.ndarray, noises: np.ndarray) -> list[np.ndarray]:
        """A layer that stands out by its size or its noise goes alone. Otherwise, the suspects go together."""
        noise_shares = noises[layers] / noises[layers].sum()
        size_shares = self._sizes[layers] / self._sizes[layers].sum()
        prominence = np.maximum(noise_shares, size_shares)
        if prominence.max() > _STANDS_OUT:
            place = prominence.argmax()
            return [layers[[place]], np.delete(layers, place)]
        suspects_first = np.argsort(-noise_shares / size_shares)
        shares_so_far = (noise_shares + size_shares)[suspects_first].cumsum()  # they come to 2, so 1 is halfway
        middle = int(np.searchsorted(shares_so_far, 1)) + 1
        return np.split(layers[suspects_first], [middle])

    # Spending

    def _spend_the_rest(self, start: Plan, plan: Plan, loss: float, target: float) -> Plan:
        """Undo the raises that gain least for their cost. A trial that goes over halves how much the next undoes."""
        least_saving = _NEGLIGIBLE * sum(costs[rung] for costs, rung in zip(self._costs, plan))
        room = _CAUTION * target - loss
        stuck: set[int] = set()  # layers that broke the target alone
        for _ in range(_SPENDING_TRIALS):
            undone = self._undoable(start, plan, room, stuck)
            saving = sum(map(self._cost, undone))
            if loss > _SPENT * target or saving < least_saving:
                break
            lower = list(plan)
            for step in undone:
                lower[step.layer] = step.old
            lower_loss = self._believed(lower, self._try(lower))
            if lower_loss <= target:
                plan = lower
                loss = lower_loss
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
        for step in sorted(steps, key=self._gain_per_cost):
            added_loss = self._gain(step)
            if earlier := undone.get(step.layer):
                if step.old >= earlier.old:
                    continue
                added_loss -= self._gain(earlier)  # this step goes further down, and takes its place
            if added_loss <= room:
                undone[step.layer] = step
                room -= added_loss
        return list(undone.values())
