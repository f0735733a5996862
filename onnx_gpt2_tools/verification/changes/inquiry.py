"""Decides of one region, a place where two graphs differ, whether its old and new side have been shown to agree.

That takes three things. In a *trial*, the sides agree on real and on made-up values. They agree at and past each
*limit*: an integer in the region, such as a table's length, that a size of the feed could outgrow. And those runs are
evidence, which they are not if the output never varied. Anything less is a *doubt*.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property

from ..soundness import Interval
from .bounds import ANY, Bounds
from .branches import Branches
from .conditions import Conditions, Sample
from .limits import limits
from .matching import Match, Sides
from .real_inputs import InputReader, RealInputs
from .regions import Region, Side
from .straddling import Sizes, Straddling
from .trial import Parting, Trial


@dataclass
class Doubt:
    """A region that is not shown to agree: its sides part, or else there is a `reason`."""

    region: Region
    partings: list[Parting] = field(default_factory=list)
    reason: str = ""
    loudest: float = math.inf  # the largest scale of values that it is fair to give the region
    is_real: bool = False  # they part on values that a feed gave them

    def lies_in(self, other: Doubt) -> bool:
        return not set(self.region.new.nodes).isdisjoint(other.region.new.nodes)


@dataclass
class Inquiry:
    """What is needed to look into the regions of two graphs."""

    sides: Sides
    conditions: Conditions
    branches: Branches
    make_sizes: Callable[[], Sizes | None]  # gives feeds of any size, if such can be made
    is_taken: Callable[[Sample], bool]  # whether a feed gets to these graphs, if they are branches
    drift: float = 0.0  # the largest share of the tolerance that any region has used
    largest_error: float = 0.0  # of any region on real values, where its sides agreed

    def doubt(
        self, match: Match, region: Region, reals: list[RealInputs], is_grown: bool, within_bounds: bool
    ) -> Doubt | None:
        """None if the sides agree. A region `is_grown` if they are known to differ somewhere inside.

        `within_bounds` leaves out the values that cannot reach the region. To work those out may read every weight,
        so it is for a second look at a region that has raised a doubt.
        """
        if not reals:
            return Doubt(region, reason="its inputs could not be read")
        conditions = self.conditions if self._is_fed_alike(region) else self.conditions.without_stress()
        holders = {node for pair in self.branches.counterparts(region) for node in pair}
        bounds = self._input_bounds(region) if within_bounds else {}
        trial = Trial(region, conditions, [real.of(region) for real in reals], holders, is_grown, bounds)
        trial.run()

        reason = None
        # What parts on made-up values alone gets that second look, so its limits can wait until then.
        if not trial.partings or (within_bounds and not trial.parts_on_real_values):
            reason = self._unreached_limit(match, trial, reals)
        reason = reason or self._lack_of_evidence(trial, within_bounds)
        self.drift = max(self.drift, trial.drift)
        self.largest_error = max(self.largest_error, trial.largest_error)
        if not trial.partings and not reason:
            return None
        return Doubt(region, trial.partings, reason or "", trial.loudest, trial.parts_on_real_values)

    def _is_fed_alike(self, region: Region) -> bool:
        """Not so at a new interface, whose inputs only the pass's own mapping relates. No values can be made up."""
        old_only = _required_inputs(region.old).difference(self.sides.inputs.values())
        new_only = _required_inputs(region.new).difference(self.sides.inputs.keys())
        return not old_only and not new_only

    @cached_property
    def _bounds(self) -> tuple[Bounds, Bounds]:
        return Bounds(self.sides.old), Bounds(self.sides.new)

    def _input_bounds(self, region: Region) -> dict[int, Interval]:
        """By the inputs' numbers."""
        found = {}
        for side, bounds in zip(region.sides, self._bounds):
            for name, number in side.inputs.items():
                found[number] = bounds.of(name)
        return {number: interval for number, interval in found.items() if interval != ANY}

    @cached_property
    def _sizes(self) -> Sizes | None:
        return self.make_sizes()

    def _unreached_limit(self, match: Match, trial: Trial, reals: list[RealInputs]) -> str | None:
        """Carry the trial on at and past the region's limits. Returns words for one that no feed can get past."""
        if not trial.conditions.stress or self._sizes is None or not self._sizes.stretches:
            return None
        region = trial.region
        runtime = self.conditions.runtime
        # Where a difference has been undone, or lies in a branch, it may come back past a limit that both sides have.
        with_shared = self.conditions.is_light or trial.is_grown or region.changes_any(["If"])
        found = limits(region, [real.inputs for real in reals], runtime, with_shared)
        reader = cache(lambda: InputReader(match, [region], runtime))  # most regions never need it

        def read(sample: Sample) -> RealInputs | None:
            real = reader().read(sample) if self.is_taken(sample) else None
            return None if real is None else real.of(region)

        return Straddling(trial, self._sizes, read).unreached_limit(found)

    def _lack_of_evidence(self, trial: Trial, within_bounds: bool) -> str | None:
        reason = trial.evidence.untaken_branch()
        if reason is None and trial.conditions.stress:
            reason = trial.evidence.unvaried_output()
        if reason and within_bounds and self._cannot_vary(trial.region):
            return None
        return reason

    def _cannot_vary(self, region: Region) -> bool:
        """Whether it is in the region's nature that the output is constant or empty."""
        if _has_nothing_to_work_on(region.old):
            return True
        return all(_is_fixed(side, bounds) for side, bounds in zip(region.sides, self._bounds))


def _required_inputs(side: Side) -> set[str]:
    """Those of the model's inputs without a default that the side reads."""
    circuit = side.circuit
    return {name for name in side.inputs if name in circuit.inputs and name not in circuit.defaults}


def _has_nothing_to_work_on(side: Side) -> bool:
    """Whether the output is empty by its fixed dims, or all that goes into it is, but for lists of axes or dims."""
    circuit = side.circuit
    if 0 in circuit.outline(side.output).dims:
        return True
    read = [circuit.outline(name) for name, number in side.inputs.items() if number in side.read]
    filled = [outline for outline in read if 0 not in outline.dims]
    are_only_lists = all(outline.dtype == "int64" and len(outline.dims) == 1 and outline.dims[0] for outline in filled)
    return len(filled) < len(read) and are_only_lists


def _is_fixed(side: Side, bounds: Bounds) -> bool:
    """Whether no contents of any input can change what the output holds."""
    if side.output not in side.circuit.varying:
        return True
    low, high = bounds.of(side.output)
    return low == high
