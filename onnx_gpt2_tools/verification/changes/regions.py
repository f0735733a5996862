"""Cuts out the regions in which two graphs differ, so that each can be run alone.

The graphs have been lined up: values that are the same in both have one number. Some of those are *pairs*, which are
only taken on trust to be the same. A *region* ends in one pair. It reaches back, in each graph, to the model's inputs
and to *cuts*: values that both graphs have, and that may be replaced by made-up ones. If its two *sides* agree on all
values of these inputs, the trust was right.
"""

from __future__ import annotations

import math
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from ... import ops
from ..circuit import Circuit, Node
from .integers import Meeting, meetings
from .matching import Match, Numbered

_MAX_DISTANCE = 8  # in nodes, at which one input of a region is still seen to follow from another
_MIN_WEIGHT_VALUES = 32  # a smaller constant may be a bound, a shape or a factor, whose values decide what is done


@dataclass(frozen=True)
class Side:
    """One graph's part of a region."""

    numbered: Numbered
    output: str
    nodes: list[Node]
    changed: list[Node]  # those of its nodes that the other graph lacks
    inputs: dict[str, int]  # their numbers, by name
    read: set[int]  # the inputs whose contents count, and not only their shapes

    @property
    def circuit(self) -> Circuit:
        return self.numbered.circuit

    @cached_property
    def constants(self) -> dict[str, int]:
        """Their numbers, by name."""
        names = (name for node in self.nodes for name in node.reads if name in self.circuit.constants)
        return {name: self.numbered.values[name] for name in names}

    @cached_property
    def meetings(self) -> list[Meeting]:
        """Each integer that a node holds, with a value that it may limit."""
        return list(meetings(self.circuit, self.nodes))


@dataclass(frozen=True, eq=False)
class Region:
    old: Side
    new: Side

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.old, self.new

    @cached_property
    def inputs(self) -> list[int]:
        """Their numbers."""
        return list(dict.fromkeys([*self.old.inputs.values(), *self.new.inputs.values()]))

    @cached_property
    def template(self) -> Hashable:
        """Equal for regions that differ only in which inputs, and which unchanged weights, they read.

        A pass makes the same change in each layer, and one of those regions can then stand for all.
        """
        unchanged = set(self.old.constants.values()) & set(self.new.constants.values())
        labels = {number: ("input", index) for index, number in enumerate(self.inputs)}
        return tuple(_without_names(side, labels, unchanged) for side in self.sides)

    @cached_property
    def attends(self) -> bool:
        """Whether it may be part of an attention layer."""
        return any(node.op.endswith(("Softmax", "Attention")) for side in self.sides for node in side.nodes)

    @cached_property
    def changed_on_contents(self) -> list[tuple[Side, Node]]:
        """The changed nodes that work on the inputs' contents, and not only on their shapes."""
        return [(side, node) for side in self.sides for node in side.changed if node.outputs[0] in side.circuit.varying]

    def changes_any(self, op_names: Container[str]) -> bool:
        """Whether a changed node, on either side, is of one of these ops."""
        return any(node.full_op in op_names for side in self.sides for node in side.changed)

    def names(self) -> list[str]:
        """Of the nodes that differ, for a message."""
        nodes = self.new.changed or self.old.changed
        if not nodes:
            return [repr(self.new.output)]
        return [str(node) for node in nodes]


def _without_names(side: Side, labels: dict[int, tuple[str, int]], unchanged: set[int]) -> Hashable:
    """The side's nodes, with a label for each name. Both sides share `labels`, which gains the weights' labels."""
    circuit = side.circuit
    label_of: dict[str, Hashable] = {}
    for name, number in side.inputs.items():
        label_of[name] = (labels[number], circuit.outline(name))
    for name, number in side.constants.items():
        dims = circuit.constants[name].dims
        if number in unchanged and math.prod(dims) >= _MIN_WEIGHT_VALUES:
            labels.setdefault(number, ("weight", len(labels)))
            label_of[name] = (labels[number], *dims)
        else:
            label_of[name] = number  # which stands for its very values
    lines = []
    for node in side.nodes:
        attributes = tuple(attribute.SerializeToString() for attribute in node.proto.attribute)
        operands = tuple(label_of.get(name, name) for name in (*node.inputs, *node.reads))
        lines.append((node.full_op, attributes, operands))
        for index, name in enumerate(node.outputs):
            label_of[name] = ("made", len(lines), index)
    return tuple(lines), label_of.get(side.output, side.output)


def isolate(match: Match) -> Iterator[Region]:
    """The region of each pair."""
    isolator = _Isolator(match)
    for new_name, old_name in match.pairs.items():
        yield isolator.region(old_name, new_name)


@dataclass(frozen=True)
class _Stops:
    """The names in one graph at which a walk back stops: those with one of the `numbers`, but for a few `passed`."""

    graph: Numbered
    numbers: Container[int]
    passed: Container[int | None]

    def __contains__(self, name: object) -> bool:
        number = self.graph.values.get(name)  # type: ignore[call-overload]
        return number in self.numbers and number not in self.passed


class _Isolator:
    def __init__(self, match: Match) -> None:
        self._match = match
        self._changed = match.old.unlike(match.new) | match.new.unlike(match.old)
        self._shared = set(match.old.values.values()) & set(match.new.values.values())
        self._ancestors = cache(self._find_ancestors)

    def region(self, old_name: str, new_name: str) -> Region:
        old = self._match.old
        new = self._match.new
        passed = {old.values.get(old_name), new.values.get(new_name)}  # the pair itself is no place to stop
        # A change that lies behind a shared value is accounted for by another region.
        nearest = old.circuit.cone([old_name], _Stops(old, self._shared, passed))
        nearest += new.circuit.cone([new_name], _Stops(new, self._shared, passed))
        changed = self._changed.intersection(nearest)
        while True:
            region = Region(self._side(old, old_name, passed, changed), self._side(new, new_name, passed, changed))
            dependent = self._dependent_input(region, passed)
            if dependent is None:
                return region
            passed.add(dependent)

    def _side(self, graph: Numbered, output: str, passed: set[int | None], changed: set[Node]) -> Side:
        circuit = graph.circuit
        cuts = _Stops(graph, self._match.cuts, passed)
        nodes = circuit.cone([output], cuts)
        names = [name for node in nodes for name in node.reads] or [output]
        inputs = {name: graph.values[name] for name in names if name in cuts or name in circuit.inputs}
        read = {inputs[name] for name in circuit.value_sources([output], stop=inputs) if name in inputs}
        return Side(graph, output, nodes, [node for node in nodes if node in changed], inputs, read)

    def _dependent_input(self, region: Region, passed: set[int | None]) -> int | None:
        """The latest cut that cannot be given values of its own, so that the region must reach back past it."""
        read = region.old.read | region.new.read
        if len(read) < 2:
            return None
        cuts = self._match.cuts
        maker = self._match.new.circuit.maker
        inner = [number for number in read - passed if cuts.get(number) in maker]
        for number in sorted(inner, key=lambda number: -maker[cuts[number]].index):
            if self._is_related_to_another(number, region, inner):
                return number
        return None

    def _is_related_to_another(self, number: int, region: Region, inner: list[int]) -> bool:
        """Whether a rewrite may rely on how this input goes with another, as `x` does with its mean."""
        read = region.old.read | region.new.read
        if self._ancestors(number, past_layers=False) & read:
            return True
        # Where only one side reads an input, the other must get at it in some other way, perhaps through a layer.
        one_sided = region.old.read ^ region.new.read
        if not one_sided:
            return False
        ancestors = self._ancestors(number, past_layers=True)
        if number not in one_sided:
            return bool(ancestors & one_sided)
        if ancestors & read:
            return True
        other_side = region.new if number in region.old.read else region.old
        rivals = other_side.read.intersection(one_sided, inner)
        return any(ancestors & self._ancestors(rival, past_layers=True) for rival in rivals)

    def _find_ancestors(self, number: int, past_layers: bool) -> set[int]:
        """The numbers of the nearby values that a cut is computed from."""
        new = self._match.new
        generation = {self._match.cuts[number]}
        found: set[int] = set()
        for _ in range(_MAX_DISTANCE):
            makers = [new.circuit.maker[name] for name in generation if name in new.circuit.maker]
            if not past_layers:
                makers = [node for node in makers if node.full_op not in ops.LAYERS]
            generation = {name for node in makers for name in node.value_reads} & new.circuit.varying
            found.update(new.values[name] for name in generation)
        return found - {number}
