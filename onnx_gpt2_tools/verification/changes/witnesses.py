"""Whole-model feeds that are likely to show at the outputs a difference that a part of the graph showed alone.

A *lead* is such a part, with its *partings*: the inputs on which its old and new nodes gave other results. Those inputs
were made up, so no feed need ever give them. A *witness* is a feed that does. The candidates here are guesses, which
the caller runs through both models. A *slot* says which values an input of the model may hold.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ... import ops
from ...promise import Values
from ...signature.sizes import Plan, planned_shapes
from ..circuit import Circuit
from ..feeds.attributes import vocabulary
from ..feeds.hard import Slot, fitted, hard_feeds, in_shape
from ..feeds.maker import Feed, FeedMaker
from ..feeds.pullback import landmarks, pull_back, thresholds
from ..judges.compare import is_float
from .inquiry import Doubt
from .slots import UNKNOWN_TABLE_ROWS, input_slots
from .trial import Parting

_MAX_THRESHOLDS = 12  # the last ones in the graph, which decide what it returns; each takes about ten runs
_MAX_CATEGORIES = 4096  # their one-hot rows then take 64 MiB
_MAX_BASES = 4  # feeds whose dims are filled with hard values; they share what is left of the budget
_HEAVY_ID_FEEDS = 8  # the most that a table may take; over a real vocabulary, each costs as much as ten other feeds
_GAINS = (1, 4, 32, 1 / 32)  # working back through a layer keeps the direction, more or less, but not the size
_GENTLE = 10.0  # the largest scale where nothing is in doubt; louder values would mostly test overflow
_OVERSHOOT = 0.8  # of a threshold's magnitude: well past it, yet short of zero
_ROOMY_PLANS = (Plan(16, (24, 16, 8, 4)), Plan(1, (128, 32, 8, 4)))  # many rows, and one long one


def candidate_feeds(
    leads: list[Doubt], circuit: Circuit, maker: FeedMaker, samples: list[Values], budget: int, gently: bool
) -> Iterator[Feed]:
    """For the old `circuit`, the likeliest first. The `samples` are ordinary feeds.

    Of a `budget` of runs, a third goes to the leads and a sixth to the graph's gates. The rest is a blind search.
    `gently` keeps to moderate values, for differences that later nodes seem to undo.
    """
    loudest = min((lead.loudest for lead in leads), default=math.inf)
    search = _Search(circuit, maker, min(loudest, _GENTLE) if gently else loudest)
    if not gently:
        yield from itertools.islice(search.from_leads(leads), budget // 3)
    at_gates = itertools.chain(search.every_category(samples[0]), search.past_thresholds(samples[0]))
    yield from itertools.islice(at_gates, budget // 6)

    roomy = [feed.values for plan in _ROOMY_PLANS for feed in maker.at(planned_shapes(maker.inputs, plan), "")]
    bases = []
    if leads and leads[0].partings:
        bases.append(leads[0].partings[0].sample.old)
    if maker.is_light:
        bases += roomy
    bases += reversed(samples)
    blind = [search.blindly(base) for base in bases[:_MAX_BASES]]
    by_id = search.every_id(roomy[0] if roomy else samples[0], math.inf if maker.is_light else _HEAVY_ID_FEEDS)
    yield from _in_turn([by_id, *blind])


def _in_turn(sources: list[Iterator[Feed]]) -> Iterator[Feed]:
    for turn in itertools.zip_longest(*sources):
        yield from (feed for feed in turn if feed is not None)


def _model_slots(circuit: Circuit, maker: FeedMaker) -> dict[str, Slot]:
    """Each with the numbers or words at which the graph changes its answer."""
    numbers = landmarks(circuit, circuit.nodes, circuit.inputs)
    words = vocabulary(circuit, circuit.nodes)
    sizing = circuit.sizing(circuit.nodes) - circuit.data
    slots = dict.fromkeys(circuit.defaults, Slot()) | input_slots(maker.inputs)
    for name, slot in slots.items():
        is_text = circuit.dtype_name(name) == "string"
        own = [value for value in (*numbers.get(name, ()), *words) if isinstance(value, str) == is_text]
        slots[name] = replace(slot, landmarks=own, sets_a_size=name in sizing)
    return slots


class _Search:
    """Each way to search starts from a `base` feed, and changes some of its values."""

    def __init__(self, circuit: Circuit, maker: FeedMaker, loudest: float) -> None:
        self._circuit = circuit
        self._loudest = loudest  # the largest scale of made-up values
        self._random = np.random.default_rng(0)
        self._slots = _model_slots(circuit, maker)

    def from_leads(self, leads: list[Doubt]) -> Iterator[Feed]:
        """Work the made-up values on which a lead parted back to the model's inputs."""
        for lead in leads:
            for parting in lead.partings:
                if not parting.is_real:
                    yield from self._from_parting(lead, parting)

    def _from_parting(self, lead: Doubt, parting: Parting) -> Iterator[Feed]:
        wanted: Values = {}
        for side in lead.region.sides:
            for name, number in side.inputs.items():
                values = parting.inputs.get(number)
                is_made_up = isinstance(values, np.ndarray) and values is not parting.real[number]
                if is_made_up and (side is lead.region.old or name in self._slots):
                    wanted |= _at_inputs(side.circuit, name, np.asarray(values))
        about = f"{parting.about} at {lead.region.names()[0]}"
        place = parting.deviation.place
        return self._feeds_with(parting.sample.old, wanted, about, first_row=place[0] if place else 0)

    def every_category(self, base: Values) -> Iterator[Feed]:
        """Of each OneHot at once, since each category is the only way to some weights."""
        for node in self._circuit.nodes:
            if node.op != "OneHot":
                continue
            depth = self._circuit.constant(node.inputs[1], max_values=1)
            if depth is not None and depth.item() <= _MAX_CATEGORIES:
                wanted = _at_inputs(self._circuit, node.inputs[0], np.arange(depth.item()))
                yield from self._feeds_with(base, wanted, f"every category of {node}")

    def past_thresholds(self, base: Values) -> Iterator[Feed]:
        """Noise may never pass a detector's threshold, so work back from either side of it."""
        circuit = self._circuit
        on_data = [
            (node, subject, threshold)
            for node, subject, threshold in thresholds(circuit, circuit.nodes)
            if subject in circuit.data and threshold.dtype.kind == "f"
        ]
        for node, subject, threshold in reversed(on_data[-_MAX_THRESHOLDS:]):
            step = _OVERSHOOT * np.where(threshold == 0, 1, np.abs(threshold))
            for values in (threshold + step, threshold - step):
                wanted = _at_inputs(circuit, subject, values)
                yield from self._feeds_with(base, wanted, f"values that pass the threshold of {node}")

    def blindly(self, base: Values) -> Iterator[Feed]:
        """Hard values at the inputs; and at the first layer, where the graph scales its inputs itself."""
        scaled = self._scaled_input()
        for about, feed in hard_feeds(self._slots, self._circuit.defaults | base, self._random, loudest=self._loudest):
            yield Feed(feed, about)
            if scaled is not None:
                input_name, layer_input = scaled
                wanted = _at_inputs(self._circuit, layer_input, feed[input_name], exact=True)
                yield from itertools.islice(self._feeds_with(feed, wanted, f"{about} once scaled"), 1)

    def _scaled_input(self) -> tuple[str, str] | None:
        """An input of the model, and what it has become by the first layer; unless that layer reads it as it is."""
        for node in self._circuit.nodes:
            if node.full_op not in ops.LAYERS:
                continue
            layer_input = node.inputs[0]
            for input_name in _at_inputs(self._circuit, layer_input, np.zeros(()), exact=True):
                return None if input_name == layer_input else (input_name, layer_input)
        return None

    def every_id(self, base: Values, max_feeds: float) -> Iterator[Feed]:
        """Of the largest table, in turn, since a rare id may be the only way to some weights.

        A table that would take more than `max_feeds` gets one.
        """
        rows_by_input = {
            name: int(slot.high) + 1 for name, slot in self._slots.items() if 1 < slot.high < UNKNOWN_TABLE_ROWS - 1
        }
        if not rows_by_input:
            return
        name = max(rows_by_input, key=lambda name: rows_by_input[name])
        rows = rows_by_input[name]
        real = base[name]
        starts = range(0, rows, max(1, real.size))
        for start in starts if len(starts) <= max_feeds else starts[:1]:
            ids = (start + np.arange(real.size)) % rows
            yield Feed(base | {name: ids.reshape(real.shape).astype(real.dtype)}, f"the ids from {start} on")

    def _feeds_with(self, base: Values, wanted: Values, about: str, first_row: int = 0) -> Iterator[Feed]:
        """`base` with the wanted values: in their own dims, and then in its dims, beginning at `first_row`."""
        base = self._circuit.defaults | base
        wanted = {
            name: values
            for name, values in wanted.items()
            if isinstance(base.get(name), np.ndarray) and name in self._slots and np.size(values)
        }
        if not wanted:
            return
        if any(values.shape != base[name].shape and values.ndim == base[name].ndim for name, values in wanted.items()):
            as_they_are = {name: fitted(values, base[name].dtype, self._slots[name]) for name, values in wanted.items()}
            yield Feed(base | as_they_are, about)
        has_floats = any(is_float(base[name].dtype) for name in wanted)
        for gain in _GAINS if has_floats else [1]:
            resized = {
                name: self._resized(values, name, base[name], gain, first_row) for name, values in wanted.items()
            }
            yield Feed(base | resized, about)

    def _resized(self, values: np.ndarray, name: str, real: np.ndarray, gain: float, first_row: int) -> np.ndarray:
        """In the dims and the type of the `real` values of that input."""
        if values.size > real.size:  # what does not fit is cut off, so the row that matters goes first
            values = np.roll(values, -first_row, axis=0)
        values = in_shape(values, real.shape)
        if is_float(real.dtype):
            values = values * gain
        return fitted(values, real.dtype, self._slots[name])


def _at_inputs(circuit: Circuit, name: str, wanted: np.ndarray, exact: bool = False) -> Values:
    """The input of the model that an inner value comes from, with what it should hold. Empty if there is none."""
    reached = pull_back(circuit, name, wanted, circuit.inputs, exact)
    if reached is None:
        return {}
    input_name, values = reached
    return {input_name: values}
