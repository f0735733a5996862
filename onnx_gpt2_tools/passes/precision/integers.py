"""`int8` and `int4`, with real data.

Each weight has a ladder: the forms in which it may be stored, from the cheapest to the most precise. The scheme here
runs the model once, to sample what each weight is multiplied with. It then builds the model for whichever rungs the
search asks for, and rounds a weight to a form only when that is first needed.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...adapters import bridge
from ...adapters.tensors import on_disk
from ...closeness import DEFAULT_BUDGET
from ...graph.values import opset
from ...rewriting.base import Log
from ...rewriting.targets import targets_of
from ...rewriting.workspace import Workspace
from ...signature.roles import Role, describe_inputs, with_role
from ...storage.snapshot import parked
from ..opset import convert
from .arrays import thinned
from .base import Lowering
from .eligible import worth_shrinking
from .forms import Form, Nibbles
from .gauge import Gauge
from .ladders import Ladder, Menu, Mode
from .samples import Samples
from .scheme import Rung, Scheme
from .search import Plan
from .storing import Parts
from .taps import Tap, observe
from .weights import Weight, find_weights

_OLDEST_OPSET = 11  # the first that has every op that the forms use, such as Round
_ROWS_PER_FEED = 1024  # that are kept of each product's input, so that a long feed's samples stay small
_LARGE_SHARE = 0.25  # of the weights: fewer are worth neither a newer opset nor feeds set aside to fit them
_SECONDS_BETWEEN_LINES = 5  # of progress


@dataclass(frozen=True)
class Int8(Lowering):
    """Store weights in 8 bits. Layers that would break the budget, by default 0.005, stay higher and are named.

    mode=weights rounds the weights alone, which is fastest for a decoder with a cache. mode=dynamic also rounds each
    layer's input as it runs, which is fastest on many rows at once. The default picks by the kind of model.
    portable=true uses standard ops only. With no real data to measure on, it only stores the weights in 8 bits.
    """

    mode: Mode = "auto"
    portable: bool = False
    default_budget = DEFAULT_BUDGET

    def why_it_needs_data(self) -> str | None:
        return "rounded activations bring a loss" if self.mode == "dynamic" else super().why_it_needs_data()

    def scheme(self, model: ir.Model, gauge: Gauge, log: Log) -> Scheme:
        _require_opset(model, _OLDEST_OPSET, log)
        menu = _menu(model, self.mode, self.portable, opset(model), log)
        ladders = [menu.int8_ladder(weight) for weight in worth_shrinking(model, log)]
        return _IntegerScheme(model, ladders, gauge)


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
        _require_opset(model, self._opset_needed(model), log)
        menu = _menu(model, "auto", self.portable, opset(model), log)
        ladders = [menu.int4_ladder(weight) for weight in worth_shrinking(model, log)]
        return _IntegerScheme(model, ladders, gauge)

    def _opset_needed(self, model: ir.Model) -> int:
        menu = _menu(model, "auto", self.portable, max(opset(model), Nibbles.OPSET), Log())
        weights = worth_shrinking(model, Log())
        in_nibbles = [weight for weight in weights if menu.wants_nibbles(weight)]
        return Nibbles.OPSET if _are_many(in_nibbles, weights) else _OLDEST_OPSET


def _require_opset(model: ir.Model, version: int, log: Log) -> None:
    if opset(model) < version:
        convert(model, version, log)


def _menu(model: ir.Model, mode: Mode, portable: bool, in_opset: int, log: Log) -> Menu:
    inputs = describe_inputs(bridge.from_ir(model).proto)
    has_cache = bool(with_role(inputs, Role.CACHE))
    targets = targets_of(model)
    samples = Samples(targets, in_opset, log, has_cache) if targets else None
    return Menu(mode, portable, has_cache, in_opset, samples)


def _are_many(some: list[Weight], weights: list[Weight]) -> bool:
    return sum(weight.size for weight in some) > _LARGE_SHARE * sum(weight.size for weight in weights)


class _IntegerScheme(Scheme):
    def __init__(self, model: ir.Model, ladders: list[Ladder], gauge: Gauge) -> None:
        self._source = bridge.from_ir(model)
        self._gauge = gauge
        ladder_of = {ladder[0].weight: ladder for ladder in ladders if ladder}
        weights = list(ladder_of)
        # Only 4-bit products are fitted to their samples, which then take a set of feeds of their own.
        fittable = [weight for weight in weights if weight.is_product and ladder_of[weight][0].bits == 4]
        self._fits_to_samples = _are_many(fittable, weights) and not gauge.is_one_feed
        self._samples = self._sample({weight.number for weight in weights})
        self.weights = [weight for weight in weights if weight.number in self._samples]
        self.unreached = [weight for weight in weights if weight.number not in self._samples]
        self._ladders = [ladder_of[weight] for weight in self.weights]
        self._parts: dict[Form, Parts] = {}
        self._errors: dict[Form, float] = {}  # estimates, until a form is encoded

    def rungs(self, index: int) -> list[Rung]:
        return [Rung(form.name, form.size, form.cost) for form in self._ladders[index]]

    def starts(self) -> list[Plan]:
        """The second is where `int8` starts, so that `int4` never ends larger than that would."""
        starts = super().starts()
        past_4_bits = [[form.bits for form in ladder].count(4) for ladder in self._ladders]
        if any(past_4_bits):
            starts.append(past_4_bits)
        return starts

    def error(self, index: int, rung: int) -> float:
        form = self._ladders[index][rung]
        if form not in self._errors:
            self._errors[form] = form.estimate(self._samples_for(form))
        return self._errors[form]

    def build(self, plan: Plan, log: Log | None = None) -> ir.Model:
        model = bridge.to_ir(self._source)
        space = Workspace(model, Log())
        weights = find_weights(model)
        forms = [ladder[rung] for ladder, rung in zip(self._ladders, plan) if rung < len(ladder)]
        if new_forms := [form for form in forms if form not in self._parts]:
            self._parts.update(zip(new_forms, on_disk(self._encode_each(new_forms))))
        for form in forms:
            parts = self._parts[form]
            form.install(space, weights[form.weight.number], parts)
            if log and "exact" in parts:
                log.changed("product with its outlying inputs in float")
        return model

    def _encode_each(self, forms: list[Form]) -> Iterator[dict[str, ir.Tensor]]:
        """One at a time, so that each is on disk before the next is made."""
        last_told = time.monotonic()
        for done, form in enumerate(forms):
            if time.monotonic() - last_told > _SECONDS_BETWEEN_LINES:
                self._gauge.tell(f"rounded {done} of {len(forms)} weights")
                last_told = time.monotonic()
            encoding = form.encode(self._samples_for(form), fitted=self._fits_to_samples and form.bits == 4)
            self._errors[form] = encoding.error
            yield encoding.parts

    def _sample(self, numbers: set[int]) -> dict[int, list[np.ndarray]]:
        """For each of these weights that a feed reaches, rows of what it is multiplied with."""
        samples = defaultdict(list)
        for seen in observe(self._source, lambda model: _taps(model, numbers), self._gauge, self._fits_to_samples):
            kept = {key: thinned(rows, _ROWS_PER_FEED) for key, rows in seen.items()}
            for (number, _), rows in parked(kept).items():
                samples[number].append(rows)
            del seen, kept  # before the next feed is run, or two feeds' values would be in memory
        return dict(samples)

    def _samples_for(self, form: Form) -> np.ndarray | None:
        width = form.sample_width
        if width is None:
            return None
        found = [rows for rows in self._samples[form.weight.number] if rows.shape[1] == width]
        if not found:
            return None
        rows = np.concatenate(found)
        finite_rows = rows[np.isfinite(rows).all(axis=1)]
        return finite_rows if len(finite_rows) else None


def _taps(model: ir.Model, numbers: set[int]) -> list[Tap]:
    """The input of each product with one of these weights. Of their other layers, only whether they are reached."""
    taps = []
    for weight in find_weights(model):
        if weight.number not in numbers:
            continue
        for index, use in enumerate(weight.uses):
            key = (weight.number, index)
            if weight.is_matrix and use.kind == "product":
                taps.append(Tap(key, use.node, use.node.inputs[0], width=weight.shape[use.summed_axis]))
            else:
                taps.append(Tap(key, use.node))
    return taps
