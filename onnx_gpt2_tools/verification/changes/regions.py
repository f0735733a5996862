"""A region is what lies between the values that two graphs share and one pair that is on trial."""

from __future__ import annotations

import math
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property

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
    changed = match.old.unlike(match.new) | match.new.unlike(match.old)
    shared = set(match.old.values.values()) & set(match.new.values.values())
    for new_name, old_name in match.pairs.items():
        own = {match.old.values.get(old_name), match.new.values.get(new_name)}
        ends = [(match.old, old_name), (match.new, new_name)]
        differing = changed.intersection(node for end in ends for node in _cone(*end, shared, own))
        opened = set(own)
        while True:
            region = Region(*(_side(*end, match, opened, differing) for end in ends))
            if (dependent := _dependent_input(region, match, opened)) is None:
                break
            opened.add(dependent)
        yield region


def _cone(numbered: Numbered, output: str, stops: Container[int | None], opened: set[int | None]) -> list[Node]:
    values = numbered.values
    return numbered.circuit.cone([output], lambda name: values.get(name) in stops and values[name] not in opened)


def _side(numbered: Numbered, output: str, match: Match, opened: set[int | None], changed: set[Node]) -> Side:
    circuit, values, nodes = numbered.circuit, numbered.values, _cone(numbered, output, match.cuts, opened)
    names = [name for node in nodes for name in node.reads] or [output]
    inputs = {
        name: values[name]
        for name in names
        if name in circuit.inputs or (values.get(name) in match.cuts and values[name] not in opened)
    }
    read = {inputs[name] for name in circuit.value_sources([output], inputs) & inputs.keys()}
    return Side(numbered, output, nodes, [node for node in nodes if node in changed], inputs, read)


def _dependent_input(region: Region, match: Match, opened: set[int | None]) -> int | None:
    """An input that cannot be given values of its own, since a rewrite may rely on how it follows from another."""
    read, one_sided = region.old.read | region.new.read, region.old.read ^ region.new.read
    if len(read) < 2:
        return None
    inner = [number for number in read - opened if match.cuts.get(number) in match.new.circuit.maker]
    far = {number: _ancestors(match, number, past_layers=True) if one_sided else set() for number in inner}
    for number in sorted(inner, key=lambda number: -match.new.circuit.maker[match.cuts[number]].index):
        if far[number] & one_sided or _ancestors(match, number, past_layers=number in one_sided) & read:
            return number
        rivals = (region.new.read if number in region.old.read else region.old.read) & one_sided
        if number in one_sided and any(far[number] & far.get(rival, set()) for rival in rivals):
            return number
    return None


def _ancestors(match: Match, number: int, past_layers: bool) -> set[int]:
    circuit, level, found = match.new.circuit, {match.cuts[number]}, set()
    for _ in range(_MAX_DISTANCE):
        makers = [circuit.maker[name] for name in level if name in circuit.maker]
        level = {name for node in makers if past_layers or node.op not in LAYERS for name in node.value_reads}
        level &= circuit.varying
        found |= {match.new.values[name] for name in level}
    return found - {number}
