"""`float16`."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...adapters import bridge
from ...adapters.tensors import on_disk
from ...protos.noise import relative_error
from ...rewriting.base import Log
from ...rewriting.workspace import Workspace
from .base import Lowering
from .halving import COMPUTED, KEPT, STORED, Halving, fits
from .scheme import Gauge, Rung, Scheme
from .search import Plan
from .taps import Tap, observe
from .weights import FLOAT, Weight, find_weights, lowerable

_SAMPLE_VALUES = 1 << 14
_ARITHMETIC_ERROR = 4  # times that of a weight: every result up to the next layer is rounded too


@dataclass(frozen=True)
class Float16(Lowering):
    """Store weights and compute in float16, behind the same interface.

    Whatever would overflow or vanish stays in float32, as do masks, positions, sums over many values, and the layers
    that would break the budget, by default 0.0001. It uses standard ops only, so portable changes nothing.
    With no real data to measure on, it only stores the weights in float16.
    """

    portable: bool = False
    default_budget = 1e-4

    def scheme(self, model: ir.Model, gauge: Gauge, log: Log) -> Scheme:
        return _Halves(model, gauge, log)


class _Halves(Scheme):
    def __init__(self, model: ir.Model, gauge: Gauge, log: Log) -> None:
        self._source = bridge.from_ir(model)
        weights = [weight for weight in lowerable(model, log) if weight.tensor.dtype == FLOAT]
        for weight in (weight for weight in weights if not fits(weight.peak)):
            log.declined(weight.uses[-1].node, "its weights are out of float16's range")
        weights = [weight for weight in weights if fits(weight.peak)]
        self._peaks, reached = self._measure({weight.number for weight in weights}, gauge)
        self.weights = [weight for weight in weights if weight.number in reached]
        self.unreached = [weight for weight in weights if weight.number not in reached]
        self._tensors = on_disk({"": ir.Tensor(weight.tensor.numpy().astype(np.float16))} for weight in self.weights)
        self._errors = [_rounding_error(weight) for weight in self.weights]

    def _measure(self, numbers: set[int], gauge: Gauge) -> tuple[dict[str, float], set[int]]:
        """The largest magnitude of each value that could be halved, by its name, and the weights that are reached."""

        def taps(model: ir.Model) -> list[Tap]:
            rungs = {weight: COMPUTED if weight.number in numbers else KEPT for weight in find_weights(model)}
            weights = [weight for weight in rungs if weight.number in numbers]
            found = Halving(Workspace(model, Log()), rungs, None).values()
            reach = [
                Tap((weight.number, index), use.node, None)
                for weight in weights
                for index, use in enumerate(weight.uses)
            ]
            return [Tap((value.name, index), node, value) for index, (node, value) in enumerate(found)] + reach

        peaks: dict[str | int, float] = {}
        for seen in observe(self._source, taps, gauge, extreme=True):
            for (name, _), rows in seen.items():
                peak = float(rows.max())
                peaks[name] = max(peaks.get(name, 0.0), math.inf if math.isnan(peak) else peak)
        return {name: peak for name, peak in peaks.items() if isinstance(name, str)}, numbers & peaks.keys()

    def rungs(self, index: int) -> list[Rung]:
        return [Rung("float16", size=2, cost=2), Rung("float16 (computed in float32)", size=2, cost=2.3)]

    def error(self, index: int, rung: int) -> float:
        return self._errors[index] * (_ARITHMETIC_ERROR if rung == COMPUTED else 1)

    def starts(self) -> list[Plan]:
        """It is mostly the arithmetic that breaks a budget, so the weights alone get a try of their own."""
        return [[COMPUTED] * len(self.weights), [STORED] * len(self.weights)]

    def build(self, plan: Plan, log: Log | None = None) -> ir.Model:
        model = bridge.to_ir(self._source)
        found = find_weights(model)
        rungs = dict.fromkeys(found, KEPT) | {found[weight.number]: rung for weight, rung in zip(self.weights, plan)}
        halves = {found[weight.number]: half[""] for weight, half in zip(self.weights, self._tensors)}
        halving = Halving(Workspace(model, log or Log()), rungs, self._peaks)
        halving.apply({weight: half for weight, half in halves.items() if rungs[weight] != KEPT}, emulate=log is None)
        return model


def _rounding_error(weight: Weight) -> float:
    values = weight.tensor.numpy().ravel()[:: -(-weight.size // _SAMPLE_VALUES)]
    return relative_error(values, values.astype(np.float16))
