"""The promise of a pass that gives up exactness, and its budget.

A loss is one number for outputs of any kind: a mean KL divergence, one less a cosine, or half of a noise-to-signal
ratio. Each grows with the square of a small error, so the losses of independent errors add up.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from .errors import InputError
from .promise import Promise

DEFAULT_BUDGET = 0.005


@dataclass(frozen=True)
class LayerError:
    layer: str
    error: float  # the size of the error that it adds, as a share of its output's
    precision: str = ""


@dataclass(frozen=True)
class CloseOutputs(Promise):
    """The same interface, and outputs whose loss is at most `budget`. `layers` goes into the report."""

    budget: float = DEFAULT_BUDGET
    layers: tuple[LayerError, ...] = ()

    def __post_init__(self) -> None:
        check_budget(self.budget)


def check_budget(budget: float) -> None:
    if not (isinstance(budget, int | float) and 0 < budget < math.inf):
        raise InputError(f"A budget must be a finite number above 0, such as {DEFAULT_BUDGET}, not {budget!r}.")
