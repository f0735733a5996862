"""`float16`, with real data.

Each weight has three rungs: its layer computes in float16, or it is only stored so, or it is kept as it is. The scheme
here runs the model once, to find the largest magnitude of each value that might be halved, that is, held in float16.
It then builds the model for whichever rungs the search asks for.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ... import ops
from ...adapters import bridge
from ...adapters.tensors import on_disk
from ...graph.values import opset
from ...protos.noise import relative_error
from ...rewriting.base import Log
from ...rewriting.targets import targets_of
from ...rewriting.workspace import Workspace
from .arrays import FLOAT, fits_float16, thinned
from .base import Lowering
from .casting import convert_to_float16
from .eligible import lowerable
from .gauge import Gauge
from .halving import COMPUTED, KEPT, STORED, Halving
from .samples import Samples
from .scheme import Rung, Scheme
from .search import Plan
from .taps import Tap, observe
from .weights import Weight, find_weights

_SAMPLE_VALUES = 1 << 14  # on which a weight's error is measured
_ARITHMETIC_ERROR = 4  # times that of a weight: every result up to the next layer is rounded too
_RUNGS = [
    Rung("float16", size=2, cost=2),
    Rung("float16 (computed in float32)", size=2, cost=2.3),  # as small, but it forgoes the faster arithmetic
]


@dataclass(frozen=True)
class Float16(Lowering):
    """Store weights and compute in float16, behind the same interface.

    Layers that would break the budget, by default 0.0001, stay in float32. It uses standard ops only, so portable
    changes nothing. With no real data to measure on, it only stores the weights in float16.

    Arithmetic in float16 starts at the layers with weights, and goes on through common ops whose inputs are all
    float16. These stay in float32, although a weight of theirs is still stored in float16 if it fits:

    - a node with a value over 8,188 on any feed, or with none over 2^-12, for eightfold room and so that nothing
      vanishes;
    - masks, positions and whatever they meet, so that masking constants and long sequences survive;
    - a node with a tiny epsilon, Pow, Sqrt, Exp, reductions, division by a computed value, pools that sum and Softplus,
      which may overflow inside or divide by zero;
    - a last layer whose results pass 32, so that logits are not rounded to steps of 1/32 or more;
    - Attention, control flow and ops of other domains, whose inner values cannot be measured.
    """

    portable: bool = False
    default_budget = 1e-4

    def scheme(self, model: ir.Model, gauge: Gauge, log: Log) -> Scheme:
        return _Float16Scheme(model, self.halvable_ops(), gauge, log)

    def halvable_ops(self) -> frozenset[str]:
        """The ops that may compute in float16. This is decided here, and nowhere else.

        Only standard ones, since no schema says which inputs of the others can be float16.
        """
        return frozenset(name for name in ops.SAFE_IN_FLOAT16 if "." not in name)


class _Float16Scheme(Scheme):
    def __init__(self, model: ir.Model, halvable_ops: Collection[str], gauge: Gauge, log: Log) -> None:
        self._source = bridge.from_ir(model)
        self._halvable_ops = halvable_ops
        weights = _weights_in_range(model, log)
        self._peaks, reached = self._measure({weight.number for weight in weights}, gauge)
        self.weights = [weight for weight in weights if weight.number in reached]
        self.unreached = [weight for weight in weights if weight.number not in reached]
        parts = on_disk({"half": ir.Tensor(weight.tensor.numpy().astype(np.float16))} for weight in self.weights)
        self._half_tensors = [part["half"] for part in parts]
        self._errors = [_rounding_error(weight) for weight in self.weights]
        self._lowest_rungs = _lowest_rungs(model, self.weights, log)

    def rungs(self, index: int) -> list[Rung]:
        return _RUNGS

    def error(self, index: int, rung: int) -> float:
        return self._errors[index] * (_ARITHMETIC_ERROR if rung == COMPUTED else 1)

    def starts(self) -> list[Plan]:
        """It is mostly the arithmetic that breaks a budget, so the weights alone get a try of their own."""
        return [self._lowest_rungs, [STORED] * len(self.weights)]

    def build(self, plan: Plan, log: Log | None = None) -> ir.Model:
        model = bridge.to_ir(self._source)
        copies = find_weights(model)
        rungs = dict.fromkeys(copies, KEPT)
        half_tensors = {}
        for weight, rung, tensor in zip(self.weights, plan, self._half_tensors):
            copy = copies[weight.number]
            rungs[copy] = rung
            if rung != KEPT:
                half_tensors[copy] = tensor
        space = Workspace(model, log or Log())
        halving = Halving(space, self._halvable_ops, rungs, self._peaks)
        convert_to_float16(space, half_tensors, halving.nodes, emulate=log is None)
        return model

    def _measure(self, numbers: set[int], gauge: Gauge) -> tuple[dict[str, float], set[int]]:
        """The largest magnitude of each value that could be halved, by its name, and the weights that are reached."""
        peaks: dict[str, float] = {}
        reached: set[int] = set()
        for seen in observe(self._source, lambda model: self._taps(model, numbers), gauge, extreme=True):
            for (subject, _), rows in seen.items():
                if subject in numbers:
                    reached.add(subject)
                    continue
                peak = float(rows.max())
                if math.isnan(peak):
                    peak = math.inf
                peaks[subject] = max(peaks.get(subject, 0.0), peak)
        return peaks, reached

    def _taps(self, model: ir.Model, numbers: set[int]) -> list[Tap]:
        """A tap's key begins with its value's name, or with the number of the weight whose layer it watches."""
        weights = find_weights(model)
        rungs = {weight: COMPUTED if weight.number in numbers else KEPT for weight in weights}
        at_most = Halving(Workspace(model, Log()), self._halvable_ops, rungs, peaks=None)
        taps = [Tap((value.name, index), node, value) for index, (node, value) in enumerate(at_most.computed_values())]
        for weight in weights:
            if weight.number in numbers:
                taps += [Tap((weight.number, index), use.node) for index, use in enumerate(weight.uses)]
        return taps


def _lowest_rungs(model: ir.Model, weights: list[Weight], log: Log) -> Plan:
    """A runtime that `--for` names may compute wrongly or slowly in float16. Its weights are then only stored so."""
    targets = targets_of(model)
    if targets is None:
        return [COMPUTED] * len(weights)
    samples = Samples(targets, opset(model), log)
    is_convolutional = any(weight.kinds == {"convolution"} for weight in weights)
    return [COMPUTED if samples.suit_float16(is_convolutional) else STORED] * len(weights)


def _weights_in_range(model: ir.Model, log: Log) -> list[Weight]:
    weights = []
    for weight in lowerable(model, log):
        if weight.tensor.dtype != FLOAT:
            continue
        if fits_float16(weight.peak):
            weights.append(weight)
        else:
            log.declined(weight.layer, "its weights are out of float16's range")
    return weights


def _rounding_error(weight: Weight) -> float:
    values = thinned(weight.tensor.numpy().ravel(), _SAMPLE_VALUES)
    return relative_error(values, values.astype(np.float16))
