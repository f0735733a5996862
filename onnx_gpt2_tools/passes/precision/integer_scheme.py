"""The scheme of `int8` and `int4`.

Each weight has a ladder: the forms in which it may be stored, from the cheapest to the most precise. The scheme runs
the model once, to sample what each weight is multiplied with. It then builds the model for whichever rungs the search
asks for, and rounds a weight to a form only when that is first needed.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ...adapters import bridge
from ...adapters.tensors import on_disk
from ...rewriting.base import Log
from ...rewriting.workspace import Workspace
from ...storage.snapshot import parked
from .arrays import thinned
from .forms import Form, Recurrent
from .forms.recurrent import W
from .gauge import Gauge
from .ladders import Ladder
from .scheme import Rung, Scheme
from .search import Plan
from .storing import Parts
from .taps import Tap, observe
from .weights import Weight, find_weights

_ROWS_PER_FEED = 1024  # that are kept of each product's input, so that a long feed's samples stay small
_FEWEST_UNJUDGED_ROWS = 8  # in fewer, inputs are loud by chance, and with one feed no other would show the mistake
_LARGE_SHARE = 0.25  # of the weights: fewer are worth neither a newer opset nor feeds set aside to fit them
_SECONDS_BETWEEN_LINES = 5  # of progress


def are_many(some: list[Weight], weights: list[Weight]) -> bool:
    return sum(weight.size for weight in some) > _LARGE_SHARE * sum(weight.size for weight in weights)


class IntegerScheme(Scheme):
    def __init__(self, model: ir.Model, ladders: list[Ladder], gauge: Gauge) -> None:
        self._source = bridge.from_ir(model)
        self._gauge = gauge
        ladder_of = {ladder[0].weight: ladder for ladder in ladders if ladder}
        weights = list(ladder_of)
        # 4-bit products are fitted to their samples, which then take a set of feeds of their own.
        fittable = [weight for weight in weights if weight.is_product and ladder_of[weight][0].bits == 4]
        self._fits_to_samples = are_many(fittable, weights) and not gauge.is_one_feed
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
        self._finish(space, [replace(form, weight=weights[form.weight.number]) for form in forms])
        return model

    def _finish(self, space: Workspace, installed: list[Form]) -> None:
        """For what no form can do alone."""

    def _encode_each(self, forms: list[Form]) -> Iterator[dict[str, ir.Tensor]]:
        """One at a time, so that each is on disk before the next is made."""
        last_told = time.monotonic()
        for done, form in enumerate(forms):
            if time.monotonic() - last_told > _SECONDS_BETWEEN_LINES:
                self._gauge.tell(f"rounded {done} of {len(forms)} weights")
                last_told = time.monotonic()
            encoding = form.encode(self._samples_for(form), fitted=self._fits_to_samples and form.is_fitted)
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
        fewest = _FEWEST_UNJUDGED_ROWS if self._gauge.is_one_feed else 1
        return finite_rows if len(finite_rows) >= fewest else None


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
            elif Recurrent.suits(weight):
                taps.append(_lstm_tap(key, weight))
            else:
                taps.append(Tap(key, use.node))
    return taps


def _lstm_tap(key: Hashable, weight: Weight) -> Tap:
    """The LSTM's input or its hidden states, with the directions side by side."""
    node = weight.layer
    directions, _, width = weight.shape
    if weight.main_use.index == W:
        return Tap(key, node, node.inputs[0], directions * width, lambda op, x: op.Tile(x, [1, 1, directions]))
    states = node.outputs[0]  # [steps, directions, batch, hidden]
    states.name = states.name or f"{weight.value.name}.states"
    return Tap(key, node, states, directions * width, lambda op, y: op.Transpose(y, perm=[0, 2, 1, 3]))
