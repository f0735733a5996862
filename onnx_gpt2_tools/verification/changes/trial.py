"""The trial of one region: the values that its two sides are run on, in turn, and those on which they part.

A region is a place where two graphs differ, with an old and a new side. Its *real* inputs are what a sample, a feed of
the whole model, gives it. If the sides agree on those, they get *hard* values in the same dims: made-up ones, such as
very large values, ties, or the region's own constants.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...signature.roles import Role
from ..circuit import Node
from ..feeds.hard import hard_feeds
from ..judges import View, only_where_not_finite, without_overflow
from ..judges.compare import Deviation
from ..soundness import Interval
from . import stress
from .conditions import Conditions, Sample
from .evidence import Evidence
from .parts import RegionInputs, value_count
from .real_inputs import RealInputs
from .referee import OldSideAborted, Referee
from .regions import Region
from .slots import region_slots

_ENOUGH_PARTINGS = 4  # each is a start for the search for a whole-model feed, which has only so many runs


class Parting(NamedTuple):
    """Inputs on which the two sides part."""

    about: str  # words for what they hold
    sample: Sample
    real: RegionInputs  # those that the sample gives
    inputs: RegionInputs
    deviation: Deviation

    @property
    def is_real(self) -> bool:
        return self.inputs is self.real


class Trial:
    def __init__(
        self,
        region: Region,
        conditions: Conditions,
        reals: list[RealInputs],
        compared_apart: set[Node],
        is_grown: bool,
        bounds: Mapping[int, Interval],
    ) -> None:
        """The subgraphs of the nodes in `compared_apart` get trials of their own.

        A region `is_grown` if its sides are known to differ somewhere inside. Hard values stay within the `bounds`,
        which go by the inputs' numbers.
        """
        self.region = region
        self.conditions = conditions
        self.is_grown = is_grown
        self.loudest = stress.loudest(region)  # the largest scale of hard values
        self.evidence = Evidence(region, compared_apart, is_grown)
        self.partings: list[Parting] = []
        self.drift = 0.0  # the largest share of the tolerance that the sides have used
        self.largest_error = 0.0  # on real values, where they agreed
        self._reals = reals
        self._bounds = bounds
        self._random = np.random.default_rng(0)
        self._referee = Referee(region, conditions, self.evidence, [real.inputs for real in reals])

    @property
    def parts_on_real_values(self) -> bool:
        return any(parting.is_real for parting in self.partings)

    def run(self) -> None:
        """Each sample as it is. Then hard values in the dims of the first, and a few in those of the largest."""
        for real in self._reals:
            self._try_real(real)
        if self.partings or not self.conditions.stress:
            return
        largest = max(self._reals, key=lambda real: value_count(real.inputs))
        first = next((real for real in self._reals if value_count(real.inputs)), largest)
        if not self._try_hard(first, stress.ALL_KINDS):
            return
        if largest is not first and not stress.is_large(largest.inputs):
            goes_on = self._try_hard(largest, stress.FEW_KINDS)
            if not goes_on:
                return
        if not self.partings:
            self._try_row_of_padding(first)

    def run_briefly(self, real: RealInputs) -> None:
        """A further sample, and the most telling of the hard values in its dims."""
        self._try_real(real)
        if not self.partings and not stress.is_large(real.inputs):
            self._try_hard(real, stress.FEW_KINDS)

    def _try_real(self, real: RealInputs) -> None:
        deviation = self._referee.on_real(real.inputs)
        if deviation.passes:
            self.largest_error = max(self.largest_error, deviation.largest)
        self._record("its real values", real, real.inputs, deviation)

    def _try_made_up(self, about: str, real: RealInputs, inputs: RegionInputs, view: View) -> bool:
        """False if no further values should be tried."""
        try:
            deviation = self._referee.on_made_up(inputs, view)
        except OldSideAborted:
            return False
        self._record(about, real, inputs, deviation)
        return len(self.partings) < _ENOUGH_PARTINGS

    def _record(self, about: str, real: RealInputs, inputs: RegionInputs, deviation: Deviation) -> None:
        self.drift = max(self.drift, min(1.0, deviation.severity))
        if not deviation.passes:
            self.partings.append(Parting(about, real.sample, real.inputs, inputs, deviation))

    def _try_hard(self, real: RealInputs, max_kinds: int) -> bool:
        """False if it stopped early, and no further values should be tried."""
        hard = self._hard_inputs(real.inputs, max_kinds)
        return all(self._try_made_up(about, real, inputs, without_overflow) for about, inputs in hard)

    def _hard_inputs(self, real: RegionInputs, max_kinds: int) -> Iterator[tuple[str, RegionInputs]]:
        """Each with words for what it holds."""
        kinds = min(max_kinds, stress.kinds_needed(self.region, real, self.is_grown))
        slots = region_slots(self.region, real, self.conditions.fed, self._random, self.loudest)
        for number, (low, high) in self._bounds.items():
            if number in slots:
                slot = slots[number]
                slots[number] = replace(slot, low=max(low, slot.low), high=min(high, slot.high))
        return hard_feeds(slots, real, self._random, kinds, self.loudest, self.conditions.left_padding)

    def _try_row_of_padding(self, real: RealInputs) -> None:
        """A batch is often filled up with rows of only padding."""
        masks = self._masks(real.inputs)
        if not masks or not self.conditions.left_padding:
            return
        if self.region.attends and stress.is_half_precision(self.region):
            return  # rounding alone decides whether a masked score overflows
        inputs = dict(real.inputs)
        for number in masks:
            inputs[number] = inputs[number].copy()
            inputs[number][0] = 0
        # Attention to no token at all has no right answer. Any number will do, but a NaN spreads.
        view = only_where_not_finite if self.region.attends else without_overflow
        self._try_made_up("a row of only padding", real, inputs, view)

    def _masks(self, real: RegionInputs) -> list[int]:
        """The numbers of the model's masks that the region reads, unless they are empty."""
        mask_names = {name for name, slot in self.conditions.fed.items() if slot.role is Role.MASK}
        numbers = [number for name, number in self.region.old.inputs.items() if name in mask_names]
        return [number for number in numbers if number in real and np.size(real[number])]
