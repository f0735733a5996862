"""Whether the runs on which the two sides of a region agreed are evidence that they always do.

A region is a place where two graphs differ. Its sides agree for no good reason if a gate in it stayed shut on all the
values tried: a Relu that saw only negative values, a threshold that nothing passed, a branch that was never taken. So
where a changed node may be such a gate, the output must have been seen to vary, and an If to go both ways.
"""

from __future__ import annotations

import math
from collections import defaultdict
from functools import cached_property

import numpy as np

from ...promise import Values
from ..circuit import Node
from ..judges.compare import arrays_in
from ..soundness import HIDING_NOTHING
from .parts import RegionInputs
from .regions import Region, Side
from .stress import float_scalars

# Where the sides are known to differ inside, an output that barely moves may be saturated, and hide that. It must vary
# by this share of its magnitude, or of 1 if that is more.
_MIN_SPREAD_WHEN_GROWN = 1e-3


class Evidence:
    def __init__(self, region: Region, compared_apart: set[Node], is_grown: bool) -> None:
        """The subgraphs of the nodes in `compared_apart` get tests of their own, and need no evidence here.

        A region `is_grown` if its sides are known to differ somewhere inside.
        """
        self._region = region
        self._is_grown = is_grown
        self._may_hide = any(
            node.full_op not in HIDING_NOTHING and node not in compared_apart for _, node in region.changed_on_contents
        )
        self._ifs = [
            (side, node)
            for side in region.sides
            for node in side.changed
            if node.op == "If" and node not in compared_apart and node.inputs[0] in side.circuit.varying
        ]
        self._ways: dict[str, set[bool]] = defaultdict(set)  # that each If has gone, by its description
        self._had_values = False  # an input that is read has not been empty
        self._lowest = math.inf  # of all the values that the old output has held
        self._highest = -math.inf

    def conditions_in(self, side: Side) -> list[str]:
        """The values that this side must give besides its output."""
        return [node.inputs[0] for own, node in self._ifs if own is side]

    @property
    def needs_outputs(self) -> bool:
        """Whether there is still something to learn from them, beyond that they agree."""
        return bool(self._ifs) or (self._may_hide and not self._has_varied())

    def note(self, inputs: RegionInputs, old_outputs: Values, new_outputs: Values) -> None:
        """Take in one run."""
        old = self._region.old
        for side, node in self._ifs:
            outputs = old_outputs if side is old else new_outputs
            self._ways[str(node)].add(bool(outputs[node.inputs[0]].any()))
        if not self._may_hide:
            return
        if any(array.size for number in old.read for array in arrays_in(inputs.get(number))):
            self._had_values = True
        for array in arrays_in(old_outputs[old.output]):
            numbers = _as_real_numbers(array)
            telling = numbers[np.isfinite(numbers) | np.isin(numbers, self._infinite_fills)]
            self._lowest = min(self._lowest, telling.min(initial=math.inf))
            self._highest = max(self._highest, telling.max(initial=-math.inf))

    def untaken_branch(self) -> str | None:
        """Words for an If that has gone only one way, if there is one."""
        for name, ways in self._ways.items():
            if len(ways) < 2:
                return f"no values were found that take both branches of {name}"
        return None

    def unvaried_output(self) -> str | None:
        """Words for an output that had to vary and did not, if that is so."""
        if not self._may_hide or not self._had_values or self._has_varied():
            return None
        state = "empty" if self._lowest > self._highest else "constant"
        return f"{self._region.old.output!r} was {state} on all the values tried"

    def _has_varied(self) -> bool:
        spread = self._highest - self._lowest
        if self._is_grown and math.isfinite(self._lowest):
            return spread > _MIN_SPREAD_WHEN_GROWN * max(1, abs(self._lowest))
        return spread > 0

    @cached_property
    def _infinite_fills(self) -> list[float]:
        """Where a mask holds one of these, its gate has opened. Any other infinity is only an overflow."""
        return [value for value in float_scalars(self._region.old) if np.isinf(value)]


def _as_real_numbers(array: np.ndarray) -> np.ndarray:
    """That vary if the array's entries do."""
    if array.dtype.kind in "OU":
        return np.array([hash(word) for word in array.flat], float)
    if array.dtype.kind == "c":
        return np.abs(array)
    return array.astype(float)
