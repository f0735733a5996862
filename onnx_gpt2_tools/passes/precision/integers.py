"""`int8` and `int4`."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from ...adapters import bridge
from ...adapters.tensors import on_disk
from ...closeness import DEFAULT_BUDGET
from ...graph.values import opset
from ...rewriting.base import Log
from ...rewriting.workspace import Workspace
from ...signature.roles import Role, describe_inputs, with_role
from ...storage.snapshot import parked
from ..opset import convert
from .base import Lowering
from .encoding import AnyForm, encode, estimate, install
from .forms import BLOCK, Blocks, Channels, Dynamic, Form, Nibbles
from .restored import Restored, in_8_bits, in_16_bits
from .scheme import Gauge, Rung, Scheme
from .search import Plan
from .taps import Tap, observe
from .weights import Weight, find_weights, worth_shrinking

_MIN_DYNAMIC_VALUES = 1 << 14  # in a smaller product, rounding the input takes longer than integers save
_OLDEST_OPSET, _NIBBLES_OPSET = 11, 21
_ROWS_PER_FEED = 1024
_LARGE_SHARE = 0.25  # of the weights: fewer are worth neither a newer opset nor feeds set aside to fit them
_SECONDS_BETWEEN_LINES = 5


@dataclass(frozen=True)
class Int8(Lowering):
    """Store weights in 8 bits. Layers that would break the budget, by default 0.005, stay higher and are named.

    mode=weights rounds the weights alone, which is fastest for a decoder with a cache. mode=dynamic also rounds each
    layer's input as it runs, which is fastest on many rows at once. The default picks by the kind of model.
    portable=true uses standard ops only. With no real data to measure on, it only stores the weights in 8 bits.
    """

    mode: Literal["auto", "weights", "dynamic"] = "auto"
    portable: bool = False
    default_budget = DEFAULT_BUDGET

    def why_it_needs_data(self) -> str | None:
        return "rounded activations bring a loss" if self.mode == "dynamic" else super().why_it_needs_data()

    def scheme(self, model: ir.Model, gauge: Gauge, log: Log) -> Scheme:
        _require_opset(model, _OLDEST_OPSET, log)
        return _Integers(model, self.ladders(model, log), gauge)

    def ladders(self, model: ir.Model, log: Log) -> list[list[AnyForm]]:
        """The forms of each weight, from the smallest."""
        decodes = bool(with_role(describe_inputs(bridge.from_ir(model).proto), Role.CACHE))
        packs = not self.portable and (self.mode == "weights" or (self.mode == "auto" and decodes))
        ladders = ([*self._forms(weight, packs), *in_16_bits(weight)] for weight in worth_shrinking(model, log))
        return [ladder for ladder in map(_rising, ladders) if ladder]

    def _forms(self, weight: Weight, packs: bool) -> Sequence[AnyForm]:
        if weight.is_matrix and not weight.is_product:
            return [Blocks(weight, 8)]
        if weight.is_product and packs:
            return [Blocks(weight, 8), Blocks(weight, 8, careful=True)]
        pays = self.mode == "auto" and weight.size >= _MIN_DYNAMIC_VALUES
        if weight.is_product and (pays or self.mode == "dynamic"):
            in_integers = [Dynamic(weight, 7, careful, self.portable) for careful in (False, True)]
            return [*in_integers, Channels(weight, 8, careful=True)]
        if weight.is_product:
            return [Channels(weight, 8), Channels(weight, 8, careful=True)]
        if weight.kinds == {"convolution"} and self.mode == "dynamic":
            return [Dynamic(weight, 8), *in_8_bits(weight)]
        return in_8_bits(weight)


@dataclass(frozen=True)
class Int4(Lowering):
    """Store weights in 4 bits, rounded so that their errors cancel on the model's own activations. It needs real data.

    Layers that would break the budget, by default 0.05, get int8's forms or stay as they are, and are named.
    portable=true uses standard ops only, which need opset 21.
    """

    portable: bool = False
    default_budget = 0.05
    effort = 2

    def why_it_needs_data(self) -> str:
        return "four bits can bring a large loss"

    def scheme(self, model: ir.Model, gauge: Gauge, log: Log) -> Scheme:
        weights = worth_shrinking(model, Log())
        standard = [weight for weight in weights if any(isinstance(form, Nibbles) for form in self._forms(weight))]
        _require_opset(model, _NIBBLES_OPSET if _are_many(standard, weights) else _OLDEST_OPSET, log)
        ladders = []
        for wider in Int8(portable=self.portable).ladders(model, log):
            forms = self._forms(wider[0].weight)
            allowed = [form for form in forms if opset(model) >= _NIBBLES_OPSET or not isinstance(form, Nibbles)]
            # Padding and scales can make a narrow weight larger in 4 bits.
            ladders.append([*(form for form in allowed if form.size < wider[0].size), *wider])
        return _Integers(model, ladders, gauge)

    def _forms(self, weight: Weight) -> list[Form]:
        if weight.is_product and not self.portable:
            return [Blocks(weight, 4), Blocks(weight, 4, careful=True)]
        if weight.is_matrix and not weight.is_product:
            return [Blocks(weight, 4)]
        is_long = weight.tensor.shape.numpy()[weight.uses[-1].summed_axis] >= BLOCK // 2
        return [Nibbles(weight, 4)] if is_long and "lookup" not in weight.kinds else []


def _rising(forms: list[AnyForm]) -> list[AnyForm]:
    """Without those that cost no less than a more precise one, as the padding of a narrow weight can make them."""
    forms = [form for form in forms if form.size < form.weight.tensor.dtype.itemsize]
    return [form for index, form in enumerate(forms) if all(form.cost < later.cost for later in forms[index + 1 :])]


def _require_opset(model: ir.Model, version: int, log: Log) -> None:
    if opset(model) < version:
        convert(model, version, log)


def _are_many(some: list[Weight], weights: list[Weight]) -> bool:
    return sum(weight.size for weight in some) > _LARGE_SHARE * sum(weight.size for weight in weights)


class _Integers(Scheme):
    def __init__(self, model: ir.Model, ladders: list[list[AnyForm]], gauge: Gauge) -> None:
        self._source = bridge.from_ir(model)
        self._gauge = gauge
        fittable = [ladder[0].weight for ladder in ladders if ladder[0].bits == 4 and ladder[0].weight.is_product]
        self._fitted = _are_many(fittable, [ladder[0].weight for ladder in ladders]) and not gauge.is_one_feed
        self._samples = self._sample({ladder[0].weight.number for ladder in ladders})
        self._ladders = [ladder for ladder in ladders if ladder[0].weight.number in self._samples]
        self.weights = [ladder[0].weight for ladder in self._ladders]
        self.unreached = [ladder[0].weight for ladder in ladders if ladder not in self._ladders]
        self._tensors: dict[AnyForm, dict[str, ir.TensorProtocol]] = {}
        self._errors: dict[AnyForm, float] = {}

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
        return [Rung(f"{form}{' (loudest inputs in float)' * form.careful}", form.size, form.cost) for form in ladder]

    def starts(self) -> list[Plan]:
        """The second is where `int8` starts, so that `int4` never ends larger than that would."""
        past_4_bits = [sum(form.bits == 4 for form in ladder) for ladder in self._ladders]
        return [*super().starts(), past_4_bits] if any(past_4_bits) else super().starts()

    def error(self, index: int, rung: int) -> float:
        if (form := self._ladders[index][rung]) not in self._errors:
            self._errors[form] = estimate(form, self._inputs(form))
        return self._errors[form]

    def _forms(self, plan: Plan) -> list[AnyForm | None]:
        """They are encoded when first asked for."""
        forms = [ladder[rung] if rung < len(ladder) else None for ladder, rung in zip(self._ladders, plan)]
        new = [form for form in forms if form and form not in self._tensors]
        if new:
            self._tensors |= zip(new, on_disk(self._encoded(new)))
        return forms

    def _encoded(self, forms: list[AnyForm]) -> Iterator[dict[str, ir.Tensor]]:
        told = time.monotonic()
        for done, form in enumerate(forms):
            if time.monotonic() - told > _SECONDS_BETWEEN_LINES:
                self._gauge.tell(f"rounded {done} of {len(forms)} weights")
                told = time.monotonic()
            tensors, self._errors[form] = encode(form, self._inputs(form), self._fitted and form.bits == 4)
            yield tensors

    def _inputs(self, form: AnyForm) -> np.ndarray | None:
        if isinstance(form, Restored) or not form.weight.is_product:
            return None
        height = form.height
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
