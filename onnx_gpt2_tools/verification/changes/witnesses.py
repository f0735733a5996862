"""Whole-model feeds that are likely to show at the outputs what a region showed alone."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ...promise import Values
from ...signature.sizes import Plan, planned_shapes
from ..circuit import Circuit
from ..feeds.attributes import vocabulary
from ..feeds.hard import Slot, fitted, hard_feeds, in_shape
from ..feeds.maker import Feed, FeedMaker
from ..feeds.pullback import landmarks, pull_back, thresholds
from ..judges.compare import is_float
from .examination import Doubt
from .regions import LAYERS
from .slots import input_slots
from .trial import Parting

_MAX_GATES = 12
_MAX_CATEGORIES = 4096  # their one-hot rows then take 64 MiB
_GAINS = (1, 4, 32, 1 / 32)  # working back through a layer keeps the direction, more or less, but not the size
_GENTLE = 10.0


def candidate_feeds(
    leads: list[Doubt], circuit: Circuit, maker: FeedMaker, samples: list[Values], budget: int, gently: bool
) -> Iterator[Feed]:
    """The likeliest first. Each of three ways gets its share of the budget."""
    search = _Search(circuit, maker, min([_GENTLE if gently else math.inf, *(lead.loudest for lead in leads)]))
    partings = [] if gently else [(lead, parting) for lead in leads for parting in lead.partings if not parting.is_real]
    yield from itertools.islice(
        itertools.chain.from_iterable(itertools.starmap(search.from_region, partings)), budget // 3
    )
    yield from itertools.islice(
        itertools.chain(search.categories(samples[0]), search.through_gates(samples[0])), budget // 6
    )
    roomy = [
        feed.values
        for plan in (Plan(16, (24, 16, 8, 4)), Plan(1, (128, 32, 8, 4)))
        for feed in maker.at(planned_shapes(maker.inputs, plan), "")
    ]
    bases = (
        [lead.partings[0].sample.old for lead in leads[:1] if lead.partings] + roomy * maker.is_light + samples[::-1]
    )
    yield from _in_turn([search.vocabulary(roomy + samples), *map(search.blindly, bases[:4])])


def _in_turn(sources: list[Iterator[Feed]]) -> Iterator[Feed]:
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*sources)))


class _Search:
    def __init__(self, circuit: Circuit, maker: FeedMaker, loudest: float) -> None:
        self._circuit, self._loudest, self._random = circuit, loudest, np.random.default_rng(0)
        found, words = landmarks(circuit, circuit.nodes, circuit.inputs), vocabulary(circuit, circuit.nodes)
        sizing = circuit.sizing(circuit.nodes) - circuit.data
        self._slots: dict[str, Slot] = {}
        for name, slot in (dict.fromkeys(circuit.defaults, Slot()) | input_slots(maker.inputs)).items():
            is_text = circuit.dtype_name(name) == "string"
            own = [value for value in (*found.get(name, ()), *words) if isinstance(value, str) == is_text]
            self._slots[name] = replace(slot, landmarks=own, sets_a_size=name in sizing)

    def from_region(self, lead: Doubt, parting: Parting) -> Iterator[Feed]:
        wanted = []
        for side in lead.region.sides:
            for name, number in side.inputs.items():
                is_own = side is lead.region.old or name in self._slots
                if (
                    is_own
                    and isinstance(values := parting.inputs.get(number), np.ndarray)
                    and values is not parting.real[number]
                ):
                    wanted.append(pull_back(side.circuit, name, values, side.circuit.inputs))
        about = f"{parting.about} at {lead.region.names()[0]}"
        yield from self._feeds(
            parting.sample.old, dict(filter(None, wanted)), about, next(iter(parting.deviation.place), 0)
        )

    def categories(self, base: Values) -> Iterator[Feed]:
        """Every category of each OneHot at once, since each is the only way to some weights."""
        circuit = self._circuit
        for node in (node for node in circuit.nodes if node.op == "OneHot"):
            depth = circuit.constant(node.inputs[1], 1)
            if depth is None or depth.item() > _MAX_CATEGORIES:
                continue
            if reached := pull_back(circuit, node.inputs[0], np.arange(depth.item()), circuit.inputs):
                yield from self._feeds(base, dict([reached]), f"every category of {node}")

    def through_gates(self, base: Values) -> Iterator[Feed]:
        """Noise may never pass a detector's threshold, so work back from either side of it."""
        circuit = self._circuit
        gates = [
            gate for gate in thresholds(circuit, circuit.nodes) if gate[1] in circuit.data and gate[2].dtype.kind == "f"
        ]
        for node, subject, limit in gates[::-1][:_MAX_GATES]:
            for side in (1, -1):
                wanted = limit + side * 0.8 * np.where(limit == 0, 1, np.abs(limit))
                if reached := pull_back(circuit, subject, wanted, circuit.inputs):
                    yield from self._feeds(base, dict([reached]), f"values that pass the threshold of {node}")

    def blindly(self, base: Values) -> Iterator[Feed]:
        """Hard values at the inputs; and at the first layer, where the graph scales its inputs itself."""
        circuit = self._circuit
        entries = (
            pull_back(circuit, node.inputs[0], np.zeros(()), circuit.inputs, exact=True) and node.inputs[0]
            for node in circuit.nodes
            if node.op in LAYERS
        )
        entry = next(filter(None, entries), None)
        for about, feed in hard_feeds(self._slots, circuit.defaults | base, self._random, loudest=self._loudest):
            yield Feed(feed, about)
            if (
                isinstance(entry, str)
                and entry not in circuit.inputs
                and (reached := pull_back(circuit, entry, np.zeros(()), circuit.inputs, exact=True))
            ):
                reached = pull_back(circuit, entry, feed[reached[0]], circuit.inputs, exact=True)
                yield from itertools.islice(self._feeds(feed, dict(filter(None, [reached])), f"{about} once scaled"), 1)

    def vocabulary(self, bases: Iterable[Values]) -> Iterator[Feed]:
        """Every id in turn, since a rare one may be the only way to some weights."""
        tables = {name: int(slot.high) + 1 for name, slot in self._slots.items() if 1 < slot.high < 2**20 - 1}
        for base in itertools.islice(bases, 1) if tables else ():
            name = max(tables, key=tables.__getitem__)
            for start in range(0, tables[name], max(1, base[name].size)):
                ids = (start + np.arange(base[name].size)) % tables[name]
                yield Feed(
                    base | {name: ids.reshape(base[name].shape).astype(base[name].dtype)}, f"the ids from {start} on"
                )

    def _feeds(self, base: Values, wanted: Values, about: str, row: int = 0) -> Iterator[Feed]:
        """`base` with the wanted values: in their own dims, and in its dims, beginning at `row`."""
        base = self._circuit.defaults | base
        wanted = {
            name: values
            for name, values in wanted.items()
            if isinstance(base.get(name), np.ndarray) and name in self._slots and np.size(values)
        }
        if any(values.shape != base[name].shape and values.ndim == base[name].ndim for name, values in wanted.items()):
            yield Feed(
                base | {name: fitted(values, base[name].dtype, self._slots[name]) for name, values in wanted.items()},
                about,
            )
        for gain in _GAINS if any(is_float(base[name].dtype) for name in wanted) else _GAINS[: len(wanted) > 0]:
            yield Feed(
                base | {name: self._like(base[name], name, values, gain, row) for name, values in wanted.items()}, about
            )

    def _like(self, real: np.ndarray, name: str, values: np.ndarray, gain: float, row: int) -> np.ndarray:
        if values.size > real.size:
            values = np.roll(values, -row, axis=0)
        values = in_shape(values, real.shape)
        return fitted(values * gain if is_float(real.dtype) else values, real.dtype, self._slots[name])
