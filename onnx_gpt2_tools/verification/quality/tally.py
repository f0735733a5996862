"""Compares two models' outputs, one feed at a time."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...promise import Values
from ...report.record import OutputQuality
from ..judges.compare import arrays_in, is_float
from ..judges.padding import at_tokens, padding_mask
from .measures import Measure
from .outputs import Outputs, is_silent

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
        """On a feed unlike real ones, a size that the model computes may differ, and only overflow counts."""
        for name, value in expected.items():
            if unmeasurable(value, actual.get(name)) == NOT_FINITE:
                self._problems.setdefault(name, NOT_FINITE)

    @property
    def is_sound(self) -> bool:
        return not self._problems

    def _add(self, name: str, feed: Values, expected: np.ndarray, actual: np.ndarray) -> None:
        inputs = self._outputs.inputs
        mask = padding_mask(inputs, feed)
        padded = np.array(False) if mask is None else at_tokens(mask == 0, expected, inputs, feed)
        with np.errstate(all="ignore"):
            if name not in self._measures:
                self._measures[name] = self._outputs.measure_for(name, expected)
            self._measures[name].add(expected, actual, np.broadcast_to(~padded, expected.shape))

    def results(self) -> list[OutputQuality]:
        """The worst first."""
        found = {name: measure.result(str(name)) for name, measure in self._measures.items()}
        found |= {name: OutputQuality(str(name), math.inf, problem=why) for name, why in self._problems.items()}
        return sorted(found.values(), key=lambda output: -output.loss)


def unmeasurable(expected: Any, actual: Any) -> str | None:
    """What no budget allows."""
    olds, news = list(arrays_in(expected)), list(arrays_in(actual))
    if [old.shape for old in olds] != [new.shape for new in news]:
        return "has another shape"
    for old, new in zip(olds, news):
        is_finite = not is_float(new.dtype) or np.isfinite(new).all()
        if not is_finite and (~np.isfinite(new) & ~np.isnan(old) & (new != old)).any():
            return NOT_FINITE
    return None
