"""A region is what lies between the values that two graphs share and one pair that is on trial."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from ..circuit import Circuit, Node
from .matching import Match, Numbered

_MAX_DISTANCE = 8  # between two inputs of a region, at which one is still seen to follow from the other
_MIN_WEIGHT_VALUES = 32
LAYERS = {"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "MatMulInteger", "LSTM", "GRU", "RNN", "Attention"}


@dataclass(frozen=True)
class Side:
    """One graph's part of a region."""

    numbered: Numbered
    output: str
    nodes: list[Node]
    changed: list[Node]
    inputs: dict[str, int]  # with their numbers
    read: set[int]  # the inputs whose contents count, and not only their shapes

    @property
    def circuit(self) -> Circuit:
        return self.numbered.circuit

    @cached_property
    def constants(self) -> dict[str, int]:
        names = (name for node in self.nodes for name in node.reads if name in self.circuit.constants)
        return {name: self.numbered.values[name] for name in names}


@dataclass(frozen=True, eq=False)
class Region:
    old: Side
    new: Side

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.old, self.new

    @cached_property
    def inputs(self) -> list[int]:
        return list(dict.fromkeys([*self.old.inputs.values(), *self.new.inputs.values()]))

    @cached_property
    def template(self) -> Hashable:
        """Equal for regions that differ only in which inputs, and which shared weights, they read."""
        shared = set(self.old.constants.values()) & set(self.new.constants.values())
        places = {number: ("input", index) for index, number in enumerate(self.inputs)}
        return tuple(_outline(side, places, shared) for side in self.sides)

    @cached_property
    def attends(self) -> bool:
        ops = (node.op for side in self.sides for node in side.nodes)
        return any(op.endswith(("Softmax", "Attention")) for op in ops)

    def names(self) -> list[str]:
        """Of the nodes that differ."""
        return [str(node) for node in self.new.changed or self.old.changed] or [repr(self.new.output)]


def _outline(side: Side, places: dict[int, tuple[str, int]], shared: set[int]) -> Hashable:
    circuit = side.circuit
    local: dict[str, Hashable] = {name: (places[number], circuit.outline(name)) for name, number in side.inputs.items()}
    for name, number in side.constants.items():
        tensor = circuit.constants[name]
        is_weight = number in shared and math.prod(tensor.dims) >= _MIN_WEIGHT_VALUES
        local[name] = (places.setdefault(number, ("weight", len(places))), *tensor.dims) if is_weight else number
    lines = []
    for node in side.nodes:
        attributes = tuple(attribute.SerializeToString() for attribute in node.proto.attribute)
        lines.append((node.op, attributes, tuple(local.get(name, name) for name in (*node.inputs, *node.reads))))
        local |= {name: ("made", len(lines), index) for index, name in enumerate(node.outputs)}
    return tuple(lines), local.get(side.output, side.output)


def isolate(match: Match) -> Iterator[Region]:
    return itertools.starmap(_Isolator(match).region, match.pairs.items())


@dataclass(frozen=True)
class _Stops:
    """The names in one graph whose numbers are among some, and not among a few that are opened."""

    graph: Numbered
    numbers: Container[int]
    opened: Container[int | None]

    def __contains__(self, name: object) -> bool:
        number = self.graph.values.get(name)  # type: ignore[call-overload]
        return number in self.numbers and number not in self.opened


class _Isolator:
    def __init__(self, match: Match) -> None:
        self._match, self._graphs = match, (match.old, match.new)
        self._changed = match.old.unlike(match.new) | match.new.unlike(match.old)
        self._shared = set(match.old.values.values()) & set(match.new.values.values())
        self._ancestors = cache(self._find_ancestors)

    def region(self, new_name: str, old_name: str) -> Region:
        ends = list(zip(self._graphs, (old_name, new_name)))
        opened = {graph.values.get(name) for graph, name in ends}
        # What lies behind a shared value has been accounted for by another region.
        own = (graph.circuit.cone([name], _Stops(graph, self._shared, opened)) for graph, name in ends)
        changed = self._changed.intersection(itertools.chain.from_iterable(own))
        while True:
            region = Region(
                *(_side(graph, name, _Stops(graph, self._match.cuts, opened), changed) for graph, name in ends)
            )
            if (dependent := self._dependent_input(region, opened)) is None:
                return region
            opened.add(dependent)

    def _dependent_input(self, region: Region, opened: set[int | None]) -> int | None:
        """An input that cannot be given values of its own, since a rewrite may rely on how it follows from another."""
        read, one_sided = region.old.read | region.new.read, region.old.read ^ region.new.read
        if len(read) < 2:
            return None
        cuts, maker = self._match.cuts, self._match.new.circuit.maker
        inner = [number for number in read - opened if cuts.get(number) in maker]
        far = {number: self._ancestors(number, past_layers=True) if one_sided else set() for number in inner}
        for number in sorted(inner, key=lambda number: -maker[cuts[number]].index):
            if far[number] & one_sided or self._ancestors(number, past_layers=number in one_sided) & read:
                return number
            rivals = (region.new.read if number in region.old.read else region.old.read) & one_sided
            if number in one_sided and any(far[number] & far.get(rival, set()) for rival in rivals):
                return number
        return None

    def _find_ancestors(self, number: int, past_layers: bool) -> set[int]:
        new = self._match.new
        level, found = {self._match.cuts[number]}, set()
        for _ in range(_MAX_DISTANCE):
            makers = [new.circuit.maker[name] for name in level if name in new.circuit.maker]
            level = {name for node in makers if past_layers or node.op not in LAYERS for name in node.value_reads}
            level &= new.circuit.varying
            found |= {new.values[name] for name in level}
        return found - {number}


def _side(numbered: Numbered, output: str, cuts: _Stops, changed: set[Node]) -> Side:
    circuit = numbered.circuit
    nodes = circuit.cone([output], cuts)
    names = [name for node in nodes for name in node.reads] or [output]
    inputs = {name: numbered.values[name] for name in names if name in cuts or name in circuit.inputs}
    read = {inputs[name] for name in circuit.value_sources([output], inputs) & inputs.keys()}
    return Side(numbered, output, nodes, [node for node in nodes if node in changed], inputs, read)
