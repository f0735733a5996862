"""Guesses, without a run, which value of an old graph each value of a new one equals.

Every guess is tested later, so a wrong one only costs time. Good ones keep the parts that must be compared small.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping

from ..circuit import Circuit, Node
from ..stand_ins import STAND_IN

Guesses = dict[str, str]  # old names by new ones
_VIEWS = ("Reshape", "Transpose", "Expand", "Slice")  # two of these can give one result from quite different inputs


def guess_pairs(old: Circuit, new: Circuit, outputs: Mapping[str, str]) -> Guesses:
    """By name, by what reads the values, and by their place among the layers. The `outputs` are known pairs."""
    guesses = _by_name(old, new) | dict(outputs)
    _extend_backwards(old, new, guesses)
    guesses = _by_layer(old, new) | guesses
    _extend_backwards(old, new, guesses)
    return guesses


def _by_name(old: Circuit, new: Circuit) -> Guesses:
    """Names are trusted if at least half of them kept their meaning. Two exports may merely both count their nodes."""
    shared = [name for name in new.maker if name in old.maker and not name.startswith(STAND_IN)]
    kept = [name for name in shared if _seems_to_mean_the_same(old, new, name)]
    if 2 * len(kept) < len(shared):
        return {}
    return {name: name for name in shared}


def _seems_to_mean_the_same(old: Circuit, new: Circuit, name: str) -> bool:
    if old.maker[name].op == new.maker[name].op:
        return True
    outline = new.outline(name)
    return any(outline.dims) and outline == old.outline(name)


def _by_layer(old: Circuit, new: Circuit) -> Guesses:
    """Where both graphs have as many layers of a kind, the inputs of these go together in order."""
    old_inputs = _layer_inputs(old)
    guesses: Guesses = {}
    for kind, names in _layer_inputs(new).items():
        if len(names) == len(old_inputs[kind]):
            guesses = dict(zip(names, old_inputs[kind])) | guesses
    return guesses


def _layer_inputs(circuit: Circuit) -> dict[Hashable, list[str]]:
    """The first input of each node whose second is a stored matrix or kernel, by the op and that weight's dims."""
    found: dict[Hashable, list[str]] = defaultdict(list)
    for node in circuit.nodes:
        weight = circuit.constants.get(node.inputs[1]) if len(node.inputs) > 1 else None
        if weight is not None and len(weight.dims) > 1:
            found[node.op, tuple(weight.dims)].append(node.inputs[0])
    return found


def _extend_backwards(old: Circuit, new: Circuit, guesses: Guesses) -> None:
    pending = list(guesses.items())
    for name, old_name in pending:  # it grows as it is gone through
        if not _has_unpaired_inputs(new, name, guesses):  # few have any, where the names are kept
            continue
        for earlier, old_earlier in _pairs_behind(old, new, old_name, name):
            if earlier in new.maker and earlier not in guesses:
                guesses[earlier] = old_earlier
                pending.append((earlier, old_earlier))


def _has_unpaired_inputs(new: Circuit, name: str, guesses: Guesses) -> bool:
    node = new.maker.get(name)
    if node is None:
        return False
    return node.op == "Identity" or any(read in new.maker and read not in guesses for read in node.inputs)


def _pairs_behind(old: Circuit, new: Circuit, old_name: str, name: str) -> list[tuple[str, str]]:
    """What a new value is a copy of equals the old one too. If like nodes make the two, so may their inputs."""
    source = new.source(name)
    pairs = [(source, old_name)]
    node = new.maker.get(source)
    old_node = old.maker.get(old.source(old_name))
    if node is None or old_node is None:
        return pairs
    if node.op != old_node.op or len(node.inputs) != len(old_node.inputs):
        return pairs
    if node.op in _VIEWS and _op_that_makes(new, node.inputs[0]) != _op_that_makes(old, old_node.inputs[0]):
        return pairs
    if node.op == "Transpose" and node.proto.attribute != old_node.proto.attribute:
        return pairs  # its input is then in another layout
    return [*pairs, *zip(_ordered_inputs(new, node), _ordered_inputs(old, old_node))]


def _ordered_inputs(circuit: Circuit, node: Node) -> list[str]:
    """Those of a sum or a product come in an order that does not depend on how it was written."""
    if node.op not in ("Add", "Mul"):
        return node.inputs
    return sorted(node.inputs, key=lambda name: _op_that_makes(circuit, name))


def _op_that_makes(circuit: Circuit, name: str) -> str:
    """Empty for an input or a weight."""
    return circuit.maker[name].op if name in circuit.maker else ""
