"""`int8`'s choice by measured speed, among results that all fit the budget.

Integer kernels make a large convolution several times as fast, and a small or depthwise one slower. Which it will be
depends on the processor, so the models are timed on a real feed. There are up to three entrants, in this order:

| entrant | wins if |
| --- | --- |
| with convolutions and LSTMs in integer kernels | it is clearly faster than the input, and than it is without them |
| the usual one, where only products have such kernels | it is not slower than the input, or it is the last |
| with all arithmetic in float, and only the file smaller | it is left |

The first is dear to make, so one trial of the second may rule it out beforehand. A result that is slower than the
input says so.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import onnx_ir as ir

from ...adapters import bridge
from ...closeness import LayerError
from ...errors import RefusedError
from ...graph.values import is_op
from ...rewriting.base import Log
from ...runtime.process import RunFailure
from ...storage.snapshot import Snapshot
from .gauge import Gauge
from .kernels.scheme import KernelScheme
from .trials import Trials
from .weights import Weight

Entrant = Callable[[], Trials]

# Times of one model differ by a few percent, so only a larger difference decides, and the choice repeats.
_CLEARLY_FASTER = 1.15
_SLOWER = 0.95
_BULK = 0.9  # of the values in all weights
_KERNEL_ATTEMPTS = 2  # if the judge finds both over the budget, the pass's last attempt goes to a safer entrant


class _Result(NamedTuple):
    model: ir.Model
    layers: tuple[LayerError, ...]
    log: Log


class _Lost(Exception):
    """The entrant with kernels is out. The message says why."""


class Race:
    def __init__(
        self,
        source: Snapshot,
        gauge: Gauge,
        usual: Entrant,
        with_kernels: Entrant | None = None,
        in_float: Entrant | None = None,
    ) -> None:
        """`source` is the pass's input."""
        self._source = source
        self._gauge = gauge
        self._usual = cache(usual)
        self._with_kernels = with_kernels and cache(with_kernels)
        self._in_float = in_float and cache(in_float)
        self._attempts = 0
        self._notes: list[str] = []  # on the entrants that lost

    def result(self, log: Log) -> tuple[ir.Model, tuple[LayerError, ...]]:
        """Asked again, after the gauge has lowered its aim, it goes on with the entrants that have not lost."""
        self._attempts += 1
        winner = self._winner()
        log.changes.update(winner.log.changes)
        log.refusals.update(winner.log.refusals)
        for note in (*winner.log.notes, *self._notes):
            log.note(note)
        return winner.model, winner.layers

    def _winner(self) -> _Result:
        if self._with_kernels:
            try:
                return self._result_with_kernels(self._with_kernels)
            except _Lost as reason:
                self._notes.append(f"convolutions and LSTMs compute in float, since {reason}")
                self._with_kernels = None
        result = _result_of(self._usual())
        speed = self._speed_of(result)
        if speed >= _SLOWER:
            return result
        if self._in_float:
            self._notes.append(f"products compute in float, since in integers the model runs at {_times(speed)}")
            self._usual = self._in_float
            self._in_float = None
            return self._winner()
        result.log.note(f"the result is slower than its input: it runs at {_times(speed)}")
        return result

    def _speed_of(self, result: _Result) -> float:
        """As a multiple of the input's. 1 if it cannot be timed, which its log then says."""
        try:
            before, after = self._seconds([self._source, bridge.from_ir(result.model)])
        except RunFailure as failure:
            result.log.note(f"the result may be slower than its input. It was not timed, since {failure}")
            return 1.0
        return before / after

    def _result_with_kernels(self, entrant: Entrant) -> _Result:
        if self._attempts > _KERNEL_ATTEMPTS:
            raise _Lost("in integers their loss was over the budget on the feeds that judge")
        try:
            if self._attempts == 1 and self._in_float:
                self._require_tolerant_convolutions()
            trials = entrant()
            scheme = trials.scheme
            assert isinstance(scheme, KernelScheme)
            if self._attempts == 1:
                self._choose_start(scheme)
            result = _result_of(trials)
            if not scheme.has_kernels(trials.plan):
                raise _Lost("none of them fits the budget in integers")
            rival = scheme.build(scheme.without_kernels(trials.plan))
            before, without, after = self._seconds([self._source, *map(bridge.from_ir, (rival, result.model))])
        except RefusedError as refusal:
            raise _Lost(str(refusal).removesuffix(".")) from None
        except RunFailure as failure:
            raise _Lost(f"they cannot be timed in integers: {failure}") from None
        _require_clear_gain(min(before, without) / after, "with those that fit the budget in integers")
        result.log.note(f"the result runs at {_times(before / after)}")
        return result

    def _require_tolerant_convolutions(self) -> None:
        """Kernels round activations as well as weights, and lose about ten times as much as the weights alone."""
        try:
            usual = self._usual()
        except RefusedError:  # its weights are all too small for this entrant, which says nothing of the other
            return
        weights = usual.scheme.weights
        if any(is_op(weight.layer, "LSTM") for weight in weights):  # those may pay by themselves
            return
        bulk = _bulk([weight for weight in weights if is_op(weight.layer, "Conv")])
        if bulk and usual.is_far_over(bulk):
            raise _Lost("their weights alone are far over the budget in 8 bits; mode=static would try them anyway")

    def _choose_start(self, scheme: KernelScheme) -> None:
        """The search only takes layers out of integers, so it starts from the fastest candidate, if any is fast."""
        plans = scheme.candidates()
        if not plans:
            raise _Lost("no feed reaches them")
        before, *times = self._seconds([self._source, *(bridge.from_ir(scheme.build(plan)) for plan in plans)])
        best = 0
        for index, seconds in enumerate(times):
            if seconds * _CLEARLY_FASTER < times[best]:
                best = index
        _require_clear_gain(before / times[best], "in integers")
        scheme.start = plans[best]

    def _seconds(self, models: list[Snapshot]) -> list[float]:
        self._gauge.tell(f"int8: timing {len(models)} models")
        return self._gauge.seconds(models)


def _bulk(weights: list[Weight]) -> list[Weight]:
    """The largest ones. A net's narrow first layers may be ruinous in 8 bits, and the rest still run well on bytes."""
    room = _BULK * sum(weight.size for weight in weights)
    bulk = []
    for weight in sorted(weights, key=lambda weight: -weight.size):
        room -= weight.size
        if room >= 0:
            bulk.append(weight)
    return bulk


def _result_of(trials: Trials) -> _Result:
    log = Log()
    return _Result(*trials.result(log), log)


def _require_clear_gain(speed: float, how: str) -> None:
    if speed < _CLEARLY_FASTER:
        raise _Lost(f"{how} the model runs at {_times(speed)}; mode=static would use them anyway")


def _times(speed: float) -> str:
    return f"{speed:.2f} times the speed, on one thread of this processor"
