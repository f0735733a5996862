"""The promises of passes that give up exactness.

A loss is one number for outputs of any kind: a mean KL divergence, one less a cosine, or half of a noise-to-signal
ratio. Each grows with the square of a small error, so the losses of independent errors add up.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from .errors import InputError
from .promise import Promise

DEFAULT_BUDGET = 0.005
WAY_TO_MEASURE = (
    "Record real feeds with `onnx-gpt2 record -o feeds -- python your_app.py`, and add --inputs feeds/MODEL. "
    "--inputs also takes a .npz feed, a text file, or a Python file that defines feeds()."
)


@dataclass(frozen=True)
class LayerError:
    layer: str
    error: float  # the size of the error that it adds, as a share of its output's
    precision: str = ""


class Lossy(Promise):
    """The outputs change. Later passes are held to those of the result."""

    is_exact = False


@dataclass(frozen=True)
class RoundedWeights(Lossy):
    """Only weights differ, and nothing is said of the outputs.

    The error of each row and each column of a weight is at most `precision` times its own root mean square. A weight
    keeps its name, and may now be computed from constants.
    """

    precision: float


@dataclass(frozen=True)
class CloseOutputs(Lossy):
    """The same interface, and outputs whose loss is at most `budget`. `layers` goes into the report."""

    budget: float = DEFAULT_BUDGET
    layers: tuple[LayerError, ...] = ()

    def __post_init__(self) -> None:
        check_budget(self.budget)

    @property
    def allowed_loss(self) -> float:
        return self.budget


def check_budget(budget: float) -> None:
    if not (isinstance(budget, int | float) and 0 < budget < math.inf):
        raise InputError(f"A budget must be a finite number above 0, such as {DEFAULT_BUDGET}, not {budget!r}.")
