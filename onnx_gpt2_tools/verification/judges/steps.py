"""A quantiser, a threshold or a float16 step turns the last bit into a whole step. That is told by where it starts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from ..cases import Case
from ..changes.examination import Examination
from ..changes.matching import Matcher, Sides
from ..changes.trial import Conditions, Sample
from ..circuit import Circuit, Node
from . import Observation
from .compare import Deviation, Tolerance
from .rounding import COMPARISONS

_STEPS = COMPARISONS | {"Round", "Floor", "Ceil", "Sign", "ArgMax", "ArgMin", "TopK", "Hardmax", "NonMaxSuppression"}


@dataclass
class AmplifiedBySteps:
    """Passes a difference behind such a step, if on this feed each region alone merely rounds otherwise."""

    sides: Sides
    matcher: Callable[[], Matcher]
    case: Case
    conditions: Conditions

    def __call__(self, seen: Observation, so_far: Deviation) -> Deviation:
        old, output = self.sides.old, self.sides.outputs.get(seen.output)
        if output is None or seen.yardstick.tolerance != Tolerance():
            return so_far
        step = next((node for node in old.cone([output]) if _is_step(old, node)), None)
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


def _is_step(circuit: Circuit, node: Node) -> bool:
    if circuit.data.isdisjoint(node.reads):
        return False
    narrows = node.op == "Cast" and circuit.dtype_name(node.outputs[0]) not in ("float32", "float64")
    return narrows or node.op in _STEPS or "Quantize" in node.op or node.op.startswith("TreeEnsemble")
