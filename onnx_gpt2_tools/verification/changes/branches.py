"""Which way the Ifs of two graphs go on the samples, and so which of them may be compared branch by branch."""

from __future__ import annotations

from contextlib import suppress

from ...promise import Values
from ...runtime.process import RunFailure
from ...runtime.session import Runtime
from ..circuit import Circuit, Node
from ..program import tap
from .bodies import Opened, paired_holders
from .matching import Sides
from .regions import Region
from .trial import Sample


class Branches:
    def __init__(self, sides: Sides, samples: list[Sample], runtime: Runtime) -> None:
        self._sides = sides
        self._samples = samples
        self._runtime = runtime
        self._usual: dict[Node, list[bool | None]] = {}  # the way that each If goes on the samples

    def counterparts(self, region: Region) -> list[tuple[Node, Node]]:
        """The region's Ifs, Loops and Scans, in pairs. Two Ifs are a pair only if they take the same branch."""
        return [
            (old, new)
            for old, new in paired_holders(region)
            if old.op != "If" or _on_one_condition(region, old, new) or self._ways_of_old(old) == self._ways_of_new(new)
        ]

    def cover(self, region: Region) -> bool:
        """Whether it ends in two Ifs on one condition. Their branches, compared apart, then tell all that it could.

        A merged decoder would otherwise be run whole on every hard value, once for each of its outputs.
        """
        old = region.old.circuit.maker.get(region.old.output)
        new = region.new.circuit.maker.get(region.new.output)
        if not (old and new and old.op == "If" and (old, new) in paired_holders(region)):
            return False
        return (
            _on_one_condition(region, old, new)
            and len(old.outputs) == len(new.outputs)
            and old.outputs.index(region.old.output) == new.outputs.index(region.new.output)
            and {True, False} <= set(self._ways_of_new(new))
        )

    def leads_into(self, opened: Opened, sample: Sample) -> bool:
        if opened.taken_if is None:
            return True
        [way] = self._ways(self._sides.new, opened.holder, [sample.new])
        return way == opened.taken_if

    def samples_for(self, opened: Opened) -> list[Sample]:
        """Those that take the branch; or else those on which it can be made to run."""
        run = tap(opened.sides.old, opened.sides.old.outputs, self._runtime)
        running = []
        for sample in self._samples:
            whole = Sample(self._sides.old.defaults | sample.old, self._sides.new.defaults | sample.new)
            with suppress(RunFailure):
                run(whole.old)
                running.append(whole)
        if opened.taken_if is None:
            return running
        ways = self._ways(self._sides.new, opened.holder, [sample.new for sample in running])
        return [sample for sample, way in zip(running, ways) if way == opened.taken_if] or running

    def _ways_of_old(self, holder: Node) -> list[bool | None]:
        return self._ways(self._sides.old, holder, [sample.old for sample in self._samples])

    def _ways_of_new(self, holder: Node) -> list[bool | None]:
        if holder not in self._usual:
            self._usual[holder] = self._ways(self._sides.new, holder, [sample.new for sample in self._samples])
        return self._usual[holder]

    def _ways(self, circuit: Circuit, holder: Node, feeds: list[Values]) -> list[bool | None]:
        """An If's condition on each feed; None where the nodes before it fail."""
        condition = holder.inputs[0]
        decide = tap(circuit, [condition], self._runtime)
        ways: list[bool | None] = []
        for feed in feeds:
            try:
                ways.append(bool(decide(feed)[condition].any()))
            except RunFailure:
                ways.append(None)
        return ways


def _on_one_condition(region: Region, old: Node, new: Node) -> bool:
    return region.old.numbered.values.get(old.inputs[0]) == region.new.numbered.values.get(new.inputs[0])
