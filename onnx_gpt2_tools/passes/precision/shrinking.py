"""Spends what a search has left of the budget on a smaller file.

A search for speed hardly weighs bytes: a layer that it takes out of an integer kernel goes straight to float16. Most
such layers lose little in 8 bits, as long as they compute in float.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .search import Plan

_MOST_TRIALS = 6  # the plan fits already, and each further trial saves less
_WORTH_A_LOSS = 0.1  # of all the weights' values: a smaller lot would use up the budget's margin for little


class Saving(NamedTuple):
    """One weight's move to a rung that is smaller, and no slower."""

    size: int  # of the weight
    weight: int  # its index
    rung: int


def shrunk(plan: Plan, lots: list[list[Saving]], whole: int, fits: Callable[[Plan], bool]) -> Plan:
    """The plan with as many of the savings as fit. A lot that does not is halved, and the largest lot is tried next.

    Weights of like size stay together, since the small ones are the likeliest to be sensitive. `whole` is the size of
    all weights.
    """
    lots = [sorted(lot, reverse=True) for lot in lots]
    for _ in range(_MOST_TRIALS):
        lots = [lot for lot in lots if _size(lot) >= _WORTH_A_LOSS * whole]
        if not lots:
            break
        lot = max(lots, key=_size)
        lots.remove(lot)
        smaller = list(plan)
        for saving in lot:
            smaller[saving.weight] = saving.rung
        if fits(smaller):
            plan = smaller
        elif len(lot) > 1:
            middle = len(lot) // 2
            lots += [lot[:middle], lot[middle:]]
    return plan


def _size(lot: list[Saving]) -> int:
    return sum(saving.size for saving in lot)
