"""Lines two graphs up. A value of the new one is identical to an old one, or paired with one on trial, or neither."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..circuit import Circuit, Node
from ..judges.rounding import MOVES
from ..randomness import STAND_IN
from .numbering import Numbering, is_copy

# Their results have a structure that a rewrite may rely on, and that made-up values would lack.
_STRUCTURED = {"Cast", "CastLike", "DequantizeLinear", "Ceil", "Floor", "Round", "Sign"}
_STRUCTURED |= {"Expand", "Pad", "Softmax", "Tile"}
_KEEPING_TWINS = {"Cast", "Cos", "Sin", "Neg", "Mul", "Div"}  # beside a number, if they take two inputs
_MAX_TABLE_WIDTH = 1024
_VIEWS = ("Reshape", "Transpose", "Expand", "Slice")  # two of these can give one result from quite different inputs


@dataclass(frozen=True)
class Sides:
    """Two graphs, with the inputs that are fed alike and the outputs that must agree, each by its new name."""

    old: Circuit
    new: Circuit
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


@dataclass(frozen=True)
class Numbered:
    circuit: Circuit
    values: dict[str, int]
    nodes: dict[Node, int]

    def unlike(self, other: Numbered) -> set[Node]:
        theirs = set(other.nodes.values())
        return {node for node, number in self.nodes.items() if number not in theirs and not is_copy(node.proto)}


@dataclass(frozen=True)
class Match:
    old: Numbered
    new: Numbered
    pairs: dict[str, str]  # by the new name: what must be shown to agree for the numbers to be right
    cuts: dict[int, str]  # by number: the new name of each shared value at which a region may start


class Matcher:
    def __init__(self, sides: Sides) -> None:
        self.sides, self._numbering = sides, Numbering()
        self.old = self._number(sides.old, {name: name for name in sides.inputs.values()}, {}, {})
        self._old_values = set(self.old.values.values())

    @cached_property
    def first_try(self) -> tuple[dict[str, str], Match]:
        """The guesses that need no run, and the match by them."""
        guesses = self.guess_pairs()
        return guesses, self.match(guesses)

    def match(self, guesses: Mapping[str, str]) -> Match:
        """Take each guess to be right, if its value is not identical to an old one anyway."""
        pairs: dict[str, str] = {}
        new = self._number(self.sides.new, self.sides.inputs, guesses, pairs)
        pairs |= {
            name: old for name, old in self.sides.outputs.items() if new.values.get(name) != self.old.values.get(old)
        }
        indices = {
            node.inputs[1]
            for node in new.unlike(self.old)
            if node.op == "Gather" and node.inputs[0] in new.circuit.constants
        }
        free = self.free | (indices & new.circuit.varying) if pairs else set()
        cuts = {
            number: name for name, number in reversed(new.values.items()) if name in free and number in self._old_values
        }
        return Match(self.old, new, pairs, cuts)

    def _number(
        self, circuit: Circuit, inputs: Mapping[str, str], guesses: Mapping[str, str], pairs: dict[str, str]
    ) -> Numbered:
        numbering, nodes = self._numbering, {}
        values = {name: numbering.constant(circuit.snapshot, tensor) for name, tensor in circuit.stored.items()}
        for name in circuit.inputs:
            if name in inputs or name not in values:  # else nothing overrides its default
                values[name] = numbering.of("input", inputs.get(name, (id(circuit), name)), values.get(name))
        for sparse in circuit.snapshot.proto.graph.sparse_initializer:
            values[sparse.values.name] = numbering.of(sparse.SerializeToString())
        for node in circuit.cone(circuit.outputs):
            nodes[node] = numbering.node(circuit, node.proto, values)
            values |= numbering.results(node.proto, nodes[node], values)
            for name in node.outputs:
                is_open = name in guesses and guesses[name] in self.old.values and values[name] not in self._old_values
                if is_open and name in self.pairable:
                    pairs[name], values[name] = guesses[name], self.old.values[guesses[name]]
        return Numbered(circuit, values, nodes)

    @cached_property
    def free(self) -> set[str]:
        """The new graph's tensors that could hold any values, for all that the ops which make them tell."""
        new, structured = self.sides.new, set[str]()
        for node in new.nodes:
            if node.op in _STRUCTURED or (node.op in MOVES and node.inputs and node.inputs[0] in structured):
                structured.update(node.outputs)
        return (new.data & self.pairable) - structured - _with_twin_channels(new)

    @cached_property
    def pairable(self) -> set[str]:
        """The new graph's tensors that hold more than shapes do. A shape is compared by what is done with it."""
        kinds = {name: type_.WhichOneof("value") for name, type_ in self.sides.new.types.items()}
        return {name for name in self.sides.new.varying if kinds.get(name) in (None, "tensor_type")}

    def guess_pairs(self) -> dict[str, str]:
        """By name, by what reads them, and by their place among the layers. A wrong guess only costs time."""
        old, new = self.sides.old, self.sides.new
        shared = [name for name in new.maker if name in old.maker and not name.startswith(STAND_IN)]
        kept = sum(old.maker[name].op == new.maker[name].op or self._look_alike(name) for name in shared)
        guesses = {name: name for name in shared if 2 * kept >= len(shared)} | dict(self.sides.outputs)
        self._guess_backwards(guesses)
        ours, theirs = _layer_inputs(new), _layer_inputs(old)
        for layer, names in ours.items():
            if len(names) == len(theirs[layer]):
                guesses = dict(zip(names, theirs[layer])) | guesses
        self._guess_backwards(guesses)
        return guesses

    def _look_alike(self, name: str) -> bool:
        outline = self.sides.new.outline(name)
        return any(outline[1]) and outline == self.sides.old.outline(name)

    def _guess_backwards(self, guesses: dict[str, str]) -> None:
        """If one kind of node makes both values of a pair, its inputs are likely pairs too."""
        old, new = self.sides.old, self.sides.new
        pending = list(guesses.items())
        for name, old_name in pending:
            ours, theirs = new.maker.get(new.source(name)), old.maker.get(old.source(old_name))
            found = [(new.source(name), old_name)]
            if (
                ours
                and theirs
                and (ours.op, len(ours.inputs)) == (theirs.op, len(theirs.inputs))
                and (ours.op not in _VIEWS or _op_before(new, ours) == _op_before(old, theirs))
            ):
                found += zip(_in_order(new, ours), _in_order(old, theirs))
            for pair in found:
                if pair[0] in new.maker and pair[0] not in guesses:
                    guesses[pair[0]] = pair[1]
                    pending.append(pair)


def _with_twin_channels(circuit: Circuit) -> set[str]:
    """Tensors that hold each value twice, as the cosines of a rotary embedding do."""
    found: set[str] = set()
    for node in circuit.nodes:
        if node.op in MOVES:
            repeats = node.op == "Concat" and len(set(node.inputs)) < len(node.inputs)
            picks = node.op in ("Gather", "GatherND", "Slice") and _repeats_columns(circuit, node.inputs[0])
            has_twins = repeats or picks or not found.isdisjoint(node.inputs[:1])
        else:
            has_twins = node.op in _KEEPING_TWINS and not found.isdisjoint(node.inputs)
            has_twins = has_twins and all(
                name in found or circuit.constant(name, 1) is not None for name in node.inputs
            )
        found.update(node.outputs if has_twins else ())
    return found


def _repeats_columns(circuit: Circuit, name: str) -> bool:
    dims = list(circuit.constants[name].dims) if name in circuit.constants else []
    if len(dims) < 2 or 0 in dims or dims[-1] > _MAX_TABLE_WIDTH or not circuit.dtype_name(name).startswith("float"):
        return False
    last_row = circuit.snapshot.array(circuit.constants[name]).reshape(-1, dims[-1])[-1]
    return 2 * len(np.unique(last_row)) <= len(last_row)


def _op_before(circuit: Circuit, node: Node) -> str:
    return circuit.maker[node.inputs[0]].op if node.inputs[0] in circuit.maker else ""


def _in_order(circuit: Circuit, node: Node) -> list[str]:
    """The inputs, and those of a sum or a product in an order that does not depend on how it was written."""
    if node.op not in ("Add", "Mul"):
        return node.inputs
    return sorted(node.inputs, key=lambda name: circuit.maker[name].op if name in circuit.maker else "")


def _layer_inputs(circuit: Circuit) -> dict[Hashable, list[str]]:
    """The data input of each node that has a weight, in order, by the op and the weight's dims."""
    found: dict[Hashable, list[str]] = defaultdict(list)
    for node in circuit.nodes:
        if len(node.inputs) > 1 and len(dims := getattr(circuit.constants.get(node.inputs[1]), "dims", ())) > 1:
            found[node.op, tuple(dims)].append(node.inputs[0])
    return found
