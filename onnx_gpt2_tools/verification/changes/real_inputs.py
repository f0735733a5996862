"""Reads the values that a feed of the whole model gives to some regions, the places where two graphs differ.

A region's inputs go by number. Each is an input of the model, or a *cut*: an inner value that both graphs have. The
cuts are read from the new graph, of which only the nodes before them are run.
"""

from __future__ import annotations

from typing import NamedTuple

from ...runtime.process import RunFailure
from ...runtime.session import Runtime
from ...storage.snapshot import parked
from ..program import tap
from .conditions import Sample
from .matching import Match
from .parts import RegionInputs
from .regions import Region

_MAX_HELD_BYTES = 16 << 20  # for one feed. More go to a file, since they are kept until the last region has been tried


class RealInputs(NamedTuple):
    """A feed, and the values that it gives."""

    sample: Sample
    inputs: RegionInputs

    def of(self, region: Region) -> RealInputs:
        """Only those of this region."""
        own = {number: self.inputs[number] for number in region.inputs if number in self.inputs}
        return RealInputs(self.sample, own)


class InputReader:
    """One run serves all the regions."""

    def __init__(self, match: Match, regions: list[Region], runtime: Runtime) -> None:
        self._match = match
        new = match.new.circuit
        numbers = (number for region in regions for number in region.inputs)
        self._cuts = {number: match.cuts[number] for number in numbers if match.cuts.get(number) in new.maker}
        self._run_to_cuts = tap(new, self._cuts.values(), runtime)

    def read(self, sample: Sample) -> RealInputs | None:
        """None if the nodes before the regions fail, as a branch may on a feed that does not take it."""
        try:
            inner = self._run_to_cuts(sample.new)
        except RunFailure:
            return None
        if sum(getattr(value, "nbytes", 0) for value in inner.values()) > _MAX_HELD_BYTES:
            inner = parked(inner)
        inputs = {}
        for graph, feed in ((self._match.old, sample.old), (self._match.new, sample.new)):
            for name, value in (graph.circuit.defaults | feed).items():
                if name in graph.circuit.inputs:
                    inputs[graph.values[name]] = value
        for number, name in self._cuts.items():
            inputs[number] = inner[name]
        return RealInputs(sample, inputs)

    def read_all(self, samples: list[Sample]) -> list[RealInputs]:
        """Of those samples that get to the regions."""
        return [real for real in map(self.read, samples) if real is not None]
