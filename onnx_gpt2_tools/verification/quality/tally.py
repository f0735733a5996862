"""Compares two models' outputs, one feed at a time, and ends in a loss for each output.

Each output gets the measure that suits it, which gathers its sums over all feeds. Some differences have no measure,
since no budget allows them: another shape, or a new NaN or infinity. Such a problem makes the loss infinite.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...promise import Values
from ...report.record import OutputQuality
from ..judges.compare import arrays_in, is_float
from ..judges.padding import at_tokens, padding_mask
from .measures import ByChannel, Measure
from .outputs import Outputs
from .sigmoids import is_silent

NOT_FINITE = "has a new NaN or infinity"


class Tally:
    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs
        self._measures: dict[str, Measure] = {}
        self._problems: dict[str, str] = {}

    def add(self, feed: Values, expected: Values, actual: Values) -> None:
        for name, value in expected.items():
            if name not in actual:  # scores, where the other model has no Sigmoid of its own
                continue
            if problem := unmeasurable(value, actual[name]):
                self._problems.setdefault(name, problem)
            elif not is_silent(name, expected, actual):
                for old, new in zip(arrays_in(value), arrays_in(actual[name])):
                    if old.size:
                        self._add(name, feed, np.atleast_1d(old), np.atleast_1d(new))

    def add_hard(self, expected: Values, actual: Values) -> None:
        """On a feed unlike real ones, a size that the model computes may differ, and only gross damage counts."""
        for name, value in expected.items():
            problem = unmeasurable(value, actual.get(name))
            measure = self._measures.get(name)
            if problem == NOT_FINITE:
                self._problems.setdefault(name, NOT_FINITE)
            elif not problem and isinstance(measure, ByChannel) and isinstance(value, np.ndarray):
                with np.errstate(all="ignore"):
                    measure.add_hard(value, actual[name])

    @property
    def is_sound(self) -> bool:
        """Whether no problem has been found."""
        return not self._problems

    def _add(self, name: str, feed: Values, expected: np.ndarray, actual: np.ndarray) -> None:
        real = self._real_places(expected, feed)
        with np.errstate(all="ignore"):
            if name not in self._measures:
                self._measures[name] = self._outputs.measure_for(name, expected)
            self._measures[name].add(expected, actual, real)

    def _real_places(self, output: np.ndarray, feed: Values) -> np.ndarray:
        """False where the output belongs to a padded token."""
        inputs = self._outputs.inputs
        mask = padding_mask(inputs, feed)
        if mask is None:
            return np.broadcast_to(True, output.shape)
        padded = at_tokens(mask == 0, output, inputs, feed)
        return np.broadcast_to(~padded, output.shape)

    def results(self) -> list[OutputQuality]:
        """The worst first."""
        found = {name: measure.result(str(name)) for name, measure in self._measures.items()}
        found |= {name: OutputQuality(str(name), math.inf, problem=why) for name, why in self._problems.items()}
        return sorted(found.values(), key=lambda output: -output.loss)


def unmeasurable(expected: Any, actual: Any) -> str | None:
    """What no budget allows."""
    olds = list(arrays_in(expected))
    news = list(arrays_in(actual))
    if [old.shape for old in olds] != [new.shape for new in news]:
        return "has another shape"
    if any(map(_is_newly_not_finite, olds, news)):
        return NOT_FINITE
    return None


def _is_newly_not_finite(old: np.ndarray, new: np.ndarray) -> bool:
    """An infinity that the original has too is nothing new, and nor is anything in the place of its NaN."""
    if not is_float(new.dtype):
        return False
    is_finite = np.isfinite(new)
    if is_finite.all():
        return False
    return bool((~is_finite & ~np.isnan(old) & (new != old)).any())
