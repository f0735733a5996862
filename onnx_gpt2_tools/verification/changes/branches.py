"""Which way the Ifs of two graphs go, and so which of them may be compared branch by branch.

A *sample* is one feed, as each of the two graphs takes it. An If's *way* on a sample is the value of its condition. A
*region* is a place where the graphs differ, and an *opened* body is a subgraph that has been made a graph of its own.
"""

from __future__ import annotations

from ...promise import Values
from ...runtime.process import RunFailure
from ...runtime.session import Runtime
from ..circuit import Circuit, Node
from ..program import tap
from .bodies import OpenedBody, paired_holders
from .conditions import Sample
from .matching import Sides
from .regions import Region

_Ways = list[bool | None]  # one for each feed; None where the nodes before the If fail


class Branches:
    def __init__(self, sides: Sides, samples: list[Sample], runtime: Runtime) -> None:
        self._sides = sides
        self._samples = samples
        self._runtime = runtime
        self._known_ways: dict[Node, _Ways] = {}

    def counterparts(self, region: Region) -> list[tuple[Node, Node]]:
        """The region's changed Ifs, Loops and Scans, as old and new. Two Ifs are a pair only if they go one way."""
        return [(old, new) for old, new in paired_holders(region) if old.op != "If" or self._go_alike(region, old, new)]

    def _go_alike(self, region: Region, old: Node, new: Node) -> bool:
        return _have_one_condition(region, old, new) or self._ways_of_old(old) == self._ways_of_new(new)

    def account_for(self, region: Region) -> bool:
        """Whether it ends in two Ifs on one condition. Their branches, compared apart, then tell all that it could.

        A merged decoder would otherwise be run whole on every made-up value, once for each of its outputs.
        """
        old = region.old.circuit.maker.get(region.old.output)
        new = region.new.circuit.maker.get(region.new.output)
        if old is None or new is None or old.op != "If" or (old, new) not in paired_holders(region):
            return False
        if not _have_one_condition(region, old, new) or len(old.outputs) != len(new.outputs):
            return False
        if old.outputs.index(region.old.output) != new.outputs.index(region.new.output):
            return False
        ways = self._ways_of_new(new)
        return True in ways and False in ways

    def leads_into(self, opened: OpenedBody, sample: Sample) -> bool:
        if opened.taken_if is None:
            return True
        [way] = self._ways(self._sides.new, opened.holder, [sample.new])
        return way == opened.taken_if

    def samples_for(self, opened: OpenedBody) -> list[Sample]:
        """Those that take the branch; or else those on which it can be made to run."""
        running = self._samples_that_run(opened.sides.old)
        if opened.taken_if is None:
            return running
        ways = self._ways(self._sides.new, opened.holder, [sample.new for sample in running])
        taking = [sample for sample, way in zip(running, ways) if way == opened.taken_if]
        return taking or running

    def _samples_that_run(self, old_body: Circuit) -> list[Sample]:
        run = tap(old_body, old_body.outputs, self._runtime)
        running = []
        for sample in self._samples:
            # An opened body has inputs where the model has defaults.
            whole = Sample(self._sides.old.defaults | sample.old, self._sides.new.defaults | sample.new)
            try:
                run(whole.old)
            except RunFailure:
                continue
            running.append(whole)
        return running

    def _ways_of_old(self, holder: Node) -> _Ways:
        if holder not in self._known_ways:
            self._known_ways[holder] = self._ways(self._sides.old, holder, [sample.old for sample in self._samples])
        return self._known_ways[holder]

    def _ways_of_new(self, holder: Node) -> _Ways:
        if holder not in self._known_ways:
            self._known_ways[holder] = self._ways(self._sides.new, holder, [sample.new for sample in self._samples])
        return self._known_ways[holder]

    def _ways(self, circuit: Circuit, holder: Node, feeds: list[Values]) -> _Ways:
        condition = holder.inputs[0]
        run = tap(circuit, [condition], self._runtime)
        ways: _Ways = []
        for feed in feeds:
            try:
                ways.append(bool(run(feed)[condition].any()))
            except RunFailure:
                ways.append(None)
        return ways


def _have_one_condition(region: Region, old: Node, new: Node) -> bool:
    """Values that are the same in both graphs have one number."""
    return region.old.numbered.values.get(old.inputs[0]) == region.new.numbered.values.get(new.inputs[0])
