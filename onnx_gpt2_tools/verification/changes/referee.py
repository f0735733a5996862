"""Runs the old and the new side of a region on one set of inputs, and judges whether they agree.

A region is a place where two graphs differ, and a side is one graph's nodes there. Inputs are *real* if a feed of the
whole model gave them, and otherwise *made up*. The old side sets the standard: made-up inputs that it fails on count
for nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...promise import Values
from ...runtime.process import Aborted, RunFailure
from ...runtime.session import LoadFailure
from ..judges import Observation, View, judge, within_rounding
from ..judges.compare import Deviation, Tolerance, Yardstick
from ..judges.rounding import LAST_BITS_OF_ONE, Nudged, precision
from ..program import Program
from ..soundness import INEXACT_NEAR_ZERO
from .conditions import Conditions
from .evidence import Evidence
from .parts import RegionInputs, feed_of, part_program
from .regions import Region, Side

_MAX_SECONDS = 5.0  # for the old side on made-up values, which can keep a loop from ending


class OldSideAborted(Exception):
    """It ran out of time, crashed or does not load, and other made-up values would fare no better."""


class Referee:
    def __init__(
        self, region: Region, conditions: Conditions, evidence: Evidence, examples: list[RegionInputs]
    ) -> None:
        """The `examples` show the inputs' types. `evidence` is told what the runs give."""
        self._region = region
        self._conditions = conditions
        self._evidence = evidence
        self._old = self._program(region.old, examples)
        self._new = self._program(region.new, examples)
        self._nudged = Nudged(self._old)
        self._yardstick = Yardstick(
            precision=precision(region.old.circuit, region.old.nodes),
            floor=LAST_BITS_OF_ONE if region.changes_any(INEXACT_NEAR_ZERO) else 0.0,
        )
        self._has_been_exact = True  # so far, the sides have given the same bits

    def _program(self, side: Side, examples: list[RegionInputs]) -> Program:
        # ONNX Runtime can drop a Cast that only a subgraph reads, unless it is an output.
        captured = [
            name
            for node in side.nodes
            for name in node.reads
            if name not in node.inputs and name not in side.inputs and name not in side.constants
        ]
        outputs = [side.output, *self._evidence.conditions_in(side), *captured]
        return part_program(side, outputs, examples, self._conditions.runtime)

    def on_real(self, inputs: RegionInputs) -> Deviation:
        """How far the new side's output is from the old one's."""
        try:
            return self._compare(inputs, view=None, seconds=math.inf)
        except RunFailure as failure:
            return Deviation(math.inf, detail=f"the old nodes fail alone: {failure}")

    def on_made_up(self, inputs: RegionInputs, view: View) -> Deviation:
        """The same, through a `view` that hides the differences which do not count. Raises OldSideAborted."""
        try:
            return self._compare(inputs, view, _MAX_SECONDS)
        except (Aborted, LoadFailure):
            raise OldSideAborted from None
        except RunFailure:  # such values are none of the region's business
            return Deviation()

    def _compare(self, inputs: RegionInputs, view: View | None, seconds: float) -> Deviation:
        """Raises RunFailure if the old side fails."""
        old_feed = feed_of(self._region.old, inputs)
        new_feed = feed_of(self._region.new, inputs)
        if self._give_same_bits(old_feed, new_feed, seconds):
            return Deviation()
        old_outputs = self._old.run(old_feed, limit=seconds)
        try:
            new_outputs = self._new.run(new_feed, limit=2 * seconds)  # to be a little slower is not to differ
        except RunFailure as failure:
            return Deviation(math.inf, detail=f"the new nodes fail: {failure}")
        self._evidence.note(inputs, old_outputs, new_outputs)
        return self._judge(old_feed, old_outputs[self._region.old.output], new_outputs[self._region.new.output], view)

    def _give_same_bits(self, old_feed: Values, new_feed: Values, seconds: float) -> bool:
        """A short cut, on which no output leaves the runtime. It is given up once the sides have rounded otherwise."""
        if not self._has_been_exact or self._evidence.needs_outputs:
            return False
        try:
            self._has_been_exact = self._old.gives_same_bits(old_feed, self._new, new_feed, seconds)
        except RunFailure:  # the long way tells which side it was
            return False
        return self._has_been_exact

    def _judge(self, old_feed: Values, expected: Any, actual: Any, view: View | None) -> Deviation:
        name = self._region.old.output

        def with_other_rounding() -> Iterator[Any]:
            for outputs in self._nudged.answers(lambda run: run(old_feed)):
                yield outputs[name]

        seen = Observation(old_feed, name, expected, actual, self._yardstick, with_other_rounding)
        if view is not None:
            seen = view(seen)
        deviation = judge(seen, [within_rounding])
        users_tolerance = self._conditions.tolerance
        if deviation.passes or users_tolerance == Tolerance():
            return deviation
        # The user's tolerance is meant for the model's outputs. Inside the model it only ever allows more.
        return judge(replace(seen, yardstick=replace(self._yardstick, tolerance=users_tolerance)), [])
