"""Lines an old graph and a new one up, by giving their values numbers.

Values that are computed in the same way from the same inputs get one number, and are *identical*. One changed node
would make all that follows it differ, so a new value that is guessed to equal an old one is given that one's number on
trust. The two are then a *pair*, and the numbers are right only if every pair is later shown to agree.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from ..circuit import Circuit, Node
from .cuts import free_values, table_indices
from .guesses import guess_pairs
from .numbering import Numbering, is_copy


@dataclass(frozen=True)
class Sides:
    """Two graphs, with the inputs that are fed alike and the outputs that must agree: old names by new ones."""

    old: Circuit
    new: Circuit
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


@dataclass(frozen=True)
class Numbered:
    """One graph, with the number of each value and of each node that an output needs."""

    circuit: Circuit
    values: dict[str, int]
    nodes: dict[Node, int]

    def unlike(self, other: Numbered) -> set[Node]:
        """The nodes that compute what no node of the other graph does."""
        others = set(other.nodes.values())
        return {node for node, number in self.nodes.items() if number not in others and not is_copy(node.proto)}


@dataclass(frozen=True)
class Match:
    old: Numbered
    new: Numbered
    pairs: dict[str, str]  # old names by new ones, the outputs that are not identical among them
    cuts: dict[int, str]  # new names by number, of the values in both graphs that may be replaced by made-up ones


class Matcher:
    """The old graph is numbered once, and the new one anew for each set of guesses."""

    def __init__(self, sides: Sides) -> None:
        self.sides = sides
        self._numbering = Numbering()
        own_names = {name: name for name in sides.inputs.values()}
        self._old, _ = self._number(sides.old, own_names, guesses={})
        self._old_numbers = set(self._old.values.values())

    @cached_property
    def first_try(self) -> tuple[dict[str, str], Match]:
        """The guesses that need no run, and the match by them."""
        guesses = guess_pairs(self.sides.old, self.sides.new, self.sides.outputs)
        return guesses, self.match(guesses)

    def match(self, guesses: Mapping[str, str]) -> Match:
        """Take each guess, an old name by a new one, to be right."""
        new, pairs = self._number(self.sides.new, self.sides.inputs, guesses)
        for name, old_name in self.sides.outputs.items():
            if new.values.get(name) != self._old.values.get(old_name):
                pairs[name] = old_name
        cuts = self._cuts(new) if pairs else {}
        return Match(self._old, new, pairs, cuts)

    @cached_property
    def pairable(self) -> set[str]:
        """The new graph's tensors that hold more than shapes do. A shape is compared by what is done with it."""
        new = self.sides.new
        kinds = {name: type_.WhichOneof("value") for name, type_ in new.types.items()}
        return {name for name in new.varying if kinds.get(name) in (None, "tensor_type")}

    @cached_property
    def _free(self) -> set[str]:
        return free_values(self.sides.new) & self.pairable

    def _cuts(self, new: Numbered) -> dict[int, str]:
        names = self._free | table_indices(new.circuit, new.unlike(self._old))
        # In reverse, so that of several copies of one value the first is named.
        return {
            number: name
            for name, number in reversed(new.values.items())
            if name in names and number in self._old_numbers
        }

    def _number(
        self, circuit: Circuit, old_inputs: Mapping[str, str], guesses: Mapping[str, str]
    ) -> tuple[Numbered, dict[str, str]]:
        """Also returns the guesses that it relied on."""
        values = self._number_inputs_and_weights(circuit, old_inputs)
        nodes = {}
        pairs = {}
        for node in circuit.cone(circuit.outputs):
            nodes[node] = self._numbering.node(circuit, node.proto, values)
            values.update(self._numbering.results(node.proto, nodes[node], values))
            for name in node.outputs:
                if name not in guesses or guesses[name] not in self._old.values:
                    continue
                is_identical = values[name] in self._old_numbers
                if not is_identical and name in self.pairable and self._may_be_equal(name, guesses[name]):
                    pairs[name] = guesses[name]
                    values[name] = self._old.values[guesses[name]]
        return Numbered(circuit, values, nodes), pairs

    def _may_be_equal(self, name: str, old_name: str) -> bool:
        """Not if their fixed dims differ, as they do once a cut has moved up past them."""
        new_dims = self.sides.new.outline(name).dims
        old_dims = self.sides.old.outline(old_name).dims
        if len(new_dims) != len(old_dims):  # a rank may be unknown
            return True
        return all(new == old or None in (new, old) for new, old in zip(new_dims, old_dims))

    def _number_inputs_and_weights(self, circuit: Circuit, old_inputs: Mapping[str, str]) -> dict[str, int]:
        """`old_inputs` has the old graph's name for each input that both graphs are fed."""
        numbering = self._numbering
        values = {name: numbering.constant(circuit.snapshot, tensor) for name, tensor in circuit.stored.items()}
        for name in circuit.inputs:
            default = values.get(name)
            if name in old_inputs:
                values[name] = numbering.of("input", old_inputs[name], default)
            elif default is None:  # with a default, which nothing then overrides, it counts as that weight
                values[name] = numbering.of("input of one graph", id(circuit), name)
        for sparse in circuit.snapshot.proto.graph.sparse_initializer:
            values[sparse.values.name] = numbering.of(sparse.SerializeToString())
        return values
