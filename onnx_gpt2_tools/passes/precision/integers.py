"""`int8` and `int4`."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from ...adapters import bridge
from ...adapters.tensors import on_disk
from ...closeness import DEFAULT_BUDGET
from ...graph.values import opset
from ...protos.noise import MASKING
from ...protos.roles import Role, describe_inputs, with_role
from ...rewriting.base import Log
from ...rewriting.workspace import Workspace
from ...storage.snapshot import parked
from ..opset import convert
from .base import Gauge, Lowering, Rung, Scheme
from .encoding import encode, estimate, install
from .forms import BLOCK, Blocks, Channels, Dynamic, Form, Nibbles
from .search import Plan
from .taps import Tap, observe
from .weights import SCALES, Weight, find_weights, lowerable

_MIN_VALUES, _MIN_SHARE = 256, 0.01  # of the mean size: a smaller weight saves too little for the risk
_MIN_DYNAMIC_VALUES = 1 << 14  # in a smaller product, rounding the input takes longer than integers save
_OLDEST_OPSET, _NIBBLES_OPSET = 11, 21
_ROWS_PER_FEED = 1024
_SECONDS_BETWEEN_LINES = 5


@dataclass(frozen=True)
class Int8(Lowering):
    """Store weights in 8 bits. Layers that would break the budget stay at a higher precision, and are named.

    mode=weights rounds the weights alone, which is fastest for a decoder with a cache. mode=dynamic also rounds each
    layer's input as it runs, which is fastest on many rows at once. The default picks by the kind of model.
    portable=true uses standard ops only.
    """

    budget: float = DEFAULT_BUDGET
    mode: Literal["auto", "weights", "dynamic"] = "auto"
    portable: bool = False

    def scheme(self, model: ir.Model, gauge: Gauge, log: Log) -> Scheme:
        _require_opset(model, _OLDEST_OPSET, log)
        decodes = bool(with_role(describe_inputs(bridge.from_ir(model).proto), Role.CACHE))
        packs = not self.portable and (self.mode == "weights" or (self.mode == "auto" and decodes))
        return _Integers(model, [self._ladder(weight, packs) for weight in _weights(model, log)], gauge, fitted=False)

    def _ladder(self, weight: Weight, packs: bool) -> list[Form]:
        is_product = weight.is_matrix and "product" in weight.kinds
        if weight.is_matrix and (packs or not is_product):
            return [Blocks(weight, 8), *[Blocks(weight, 8, careful=True)] * is_product]
        pays = self.mode == "auto" and weight.size >= _MIN_DYNAMIC_VALUES
        if is_product and (pays or self.mode == "dynamic"):
            return [
                *(Dynamic(weight, 7, careful, self.portable) for careful in (False, True)),
                Channels(weight, 8, careful=True),
            ]
        if weight.kinds == {"convolution"} and self.mode == "dynamic":
            return [Dynamic(weight, 8), Channels(weight, 8)]
        return [Channels(weight, 8), *[Channels(weight, 8, careful=True)] * is_product]


@dataclass(frozen=True)
class Int4(Lowering):
    """Store weights in 4 bits, rounded so that their errors cancel on the model's own activations.

    Layers that would break the budget get 8 bits or stay as they are, and are named. portable=true uses standard ops
    only, which need opset 21.
    """

    budget: float = 0.05
    portable: bool = False
    effort = 2

    def scheme(self, model: ir.Model, gauge: Gauge, log: Log) -> Scheme:
        weights = _weights(model, Log())
        standard = sum(weight.size for weight in weights if isinstance(self._ladder(weight, True)[0], Nibbles))
        is_needed = 4 * standard > sum(weight.size for weight in weights)
        _require_opset(model, _NIBBLES_OPSET if is_needed else _OLDEST_OPSET, log)
        ladders = [self._ladder(weight, opset(model) >= _NIBBLES_OPSET) for weight in _weights(model, log)]
        return _Integers(model, ladders, gauge, fitted=True)

    def _ladder(self, weight: Weight, has_nibbles: bool) -> list[Form]:
        if weight.is_matrix and not (self.portable and "product" in weight.kinds):
            careful = [False, True] if "product" in weight.kinds else [False]
            return [Blocks(weight, bits, choice) for bits in (4, 8) for choice in careful]
        is_long = weight.tensor.shape.numpy()[weight.uses[-1].summed_axis] >= BLOCK // 2
        return [Nibbles(weight, 4)] * (has_nibbles and is_long and "lookup" not in weight.kinds) + [Channels(weight, 8)]


def _require_opset(model: ir.Model, version: int, log: Log) -> None:
    if opset(model) < version:
        convert(model, version, log)


def _weights(model: ir.Model, log: Log) -> list[Weight]:
    """Those that can be made smaller. One with a value like a masking constant has no scale that suits the rest."""
    found = [weight for weight in lowerable(model, log) if not str(weight.value.name).endswith(SCALES)]
    least = max(_MIN_VALUES, _MIN_SHARE * sum(weight.size for weight in found) / max(1, len(found)))
    return [weight for weight in found if weight.size >= least and weight.peak < MASKING]


class _Integers(Scheme):
    def __init__(self, model: ir.Model, ladders: list[list[Form]], gauge: Gauge, fitted: bool) -> None:
        self._source, self._fitted, self._gauge = bridge.from_ir(model), fitted, gauge
        self._samples = self._sample({ladder[0].weight.number for ladder in ladders})
        self._ladders = [ladder for ladder in ladders if ladder[0].weight.number in self._samples]
        self.weights = [ladder[0].weight for ladder in self._ladders]
        self.unreached = [ladder[0].weight for ladder in ladders if ladder not in self._ladders]
        self._tensors: dict[Form, dict[str, ir.TensorProtocol]] = {}
        self._errors: dict[Form, float] = {}

    def _sample(self, numbers: set[int]) -> dict[int, list[np.ndarray]]:
        """For each weight that is reached, rows of what it is multiplied with."""

        def taps(model: ir.Model) -> list[Tap]:
            return [
                Tap((weight.number, index), use.node, use.node.inputs[0], weight.tensor.shape.numpy()[use.summed_axis])
                if weight.is_matrix and use.kind == "product"
                else Tap((weight.number, index), use.node, None)
                for weight in find_weights(model)
                if weight.number in numbers
                for index, use in enumerate(weight.uses)
            ]

        samples = defaultdict(list)
        for seen in observe(self._source, taps, self._gauge, fitting=self._fitted):
            thinned = {key: rows[:: -(-len(rows) // _ROWS_PER_FEED)] for key, rows in seen.items()}
            for (number, _), rows in parked(thinned).items():
                samples[number].append(rows)
            del seen, thinned
        return dict(samples)

    def rungs(self, index: int) -> list[Rung]:
        ladder = self._ladders[index]
        return [Rung(f"{form}{' (loudest inputs in float)' * form.careful}", form.cost) for form in ladder]

    def error(self, index: int, rung: int) -> float:
        if (form := self._ladders[index][rung]) not in self._errors:
            self._errors[form] = estimate(form, self._inputs(form))
        return self._errors[form]

    def _forms(self, plan: Plan) -> list[Form | None]:
        """They are encoded when first asked for."""
        forms = [ladder[rung] if rung < len(ladder) else None for ladder, rung in zip(self._ladders, plan)]
        new = [form for form in forms if form and form not in self._tensors]
        if new:
            self._tensors |= zip(new, on_disk(self._encoded(new)))
        return forms

    def _encoded(self, forms: list[Form]) -> Iterator[dict[str, ir.Tensor]]:
        told = time.monotonic()
        for done, form in enumerate(forms):
            if time.monotonic() - told > _SECONDS_BETWEEN_LINES:
                self._gauge.tell(f"rounded {done} of {len(forms)} weights")
                told = time.monotonic()
            tensors, self._errors[form] = encode(form, self._inputs(form), self._fitted and form.bits == 4)
            yield tensors

    def _inputs(self, form: Form) -> np.ndarray | None:
        if not (form.weight.is_matrix and "product" in form.weight.kinds):
            return None
        height = len(form.matrix())
        rows = np.concatenate(
            [
                np.zeros((0, height), "f"),
                *(rows for rows in self._samples[form.weight.number] if rows.shape[1] == height),
            ]
        )
        rows = rows[np.isfinite(rows).all(axis=1)]
        return rows if len(rows) else None

    def build(self, plan: Plan, log: Log | None = None) -> ir.Model:
        model = bridge.to_ir(self._source)
        space, weights = Workspace(model, Log()), find_weights(model)
        for form in filter(None, self._forms(plan)):
            tensors = self._tensors[form]
            install(space, weights[form.weight.number], form, tensors)
            if log and "exact" in tensors:
                log.changed("product with its outlying inputs in float")
        return model
