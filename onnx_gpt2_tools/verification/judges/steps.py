"""A quantiser, a threshold or a float16 cast turns a change in the last bit into a whole step of the output.

So behind such a step function, the size of a difference says nothing. It is told from a fault by where it starts: each
region, a place where the two graphs differ, is run alone on what this feed gives it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from ..cases import Case
from ..changes.conditions import Conditions, Sample
from ..changes.examination import Examination
from ..changes.matching import Matcher, Sides
from ..circuit import Circuit, Node
from ..soundness import STEP_FUNCTIONS
from . import Observation
from .compare import Deviation, Tolerance


@dataclass
class AmplifiedBySteps:
    """Passes a difference behind a step function, if on this feed each region alone merely rounds otherwise."""

    sides: Sides
    matcher: Callable[[], Matcher]  # gives the one that all feeds share
    case: Case
    conditions: Conditions

    def __call__(self, seen: Observation, so_far: Deviation) -> Deviation:
        old = self.sides.old
        old_output = self.sides.outputs.get(seen.output)
        if old_output is None or seen.yardstick.tolerance != Tolerance():
            return so_far
        step = next((node for node in old.cone([old_output]) if _is_step_function(old, node)), None)
        if step is None or not self._regions_agree:
            return so_far
        note = (
            f"output {seen.output!r} moves by more than rounding, but only because steps such as {step.op} amplify it"
        )
        return replace(so_far, tolerance=so_far.error, note=note)

    @cached_property
    def _regions_agree(self) -> bool:
        sample = Sample(self.case.asked, self.case.feed)
        return not Examination(self.matcher(), [sample], self.conditions.without_stress()).doubts()


def _is_step_function(circuit: Circuit, node: Node) -> bool:
    """Shapes, positions and masks are exact, so only one that works on data counts."""
    if circuit.data.isdisjoint(node.reads):
        return False
    if node.op == "Cast":
        return circuit.dtype_name(node.outputs[0]) not in ("float32", "float64")
    return node.full_op in STEP_FUNCTIONS
