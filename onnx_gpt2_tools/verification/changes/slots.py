"""Which inputs of a region may be given other values, and which values its own nodes suggest."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ...signature.roles import Input, Role, token_input
from ..circuit import Node
from ..feeds.attributes import tracks_missing, vocabulary
from ..feeds.hard import Aim, Slot
from ..feeds.pullback import landmarks, pull_back
from ..judges.compare import is_float
from ..judges.rounding import MOVES
from .aims import aims, with_top
from .regions import Region, Side

_MAX_LANDMARKS = 8  # each takes three runs
_PICKING_EACH_ONCE = ("NonMaxSuppression", "NonZero", "TopK", "Unique")


def input_slots(inputs: list[Input]) -> dict[str, Slot]:
    """For a model's own inputs. A float mask beside no text may well be soft."""
    has_text, slots = token_input(inputs) is not None, {}
    for port in inputs:
        is_soft = port.role is Role.MASK and not has_text and is_float(port.dtype)
        is_index = port.limit or port.role in (Role.TOKENS, Role.POSITIONS)
        low, high = (0, 1) if is_soft else (0, (port.limit or 2**20) - 1) if is_index else (-math.inf, math.inf)
        slots[port.name] = Slot(Role.OTHER if is_soft else port.role, low, high)
    return slots


def region_slots(
    region: Region, real: Mapping[int, np.ndarray], fed: Mapping[str, Slot], random: np.random.Generator, loudest: float
) -> dict[int, Slot]:
    """`fed` describes the old graph's own inputs."""
    own = {
        number: fed.get(name, Slot())
        for side in (region.new, region.old)
        for name, number in side.inputs.items()
        if name in side.circuit.inputs
    }
    slots = {
        number: replace(own.get(number, Slot()), landmarks=[], missing=[], aimed=[])
        for number in region.old.read | region.new.read
        if isinstance(real.get(number), np.ndarray)
    }
    for side in region.sides:
        _learn(side, _by_name(side, slots))
        # NaN gets through any layer. But a guard beside a Softmax is for rows that are masked whole.
        _learn_missing(side, _by_name(side, slots), through_layers=not region.attends)
    for number, aim in aims(region, real, random, loudest):
        if number in slots and slots[number].role is not Role.MASK:  # it holds only zeros and ones
            slots[number].aimed.append(aim)
    for number, slot in list(slots.items()):
        dtype = real[number].dtype
        slot.landmarks = [
            value for value in dict.fromkeys(slot.landmarks) if isinstance(value, str) == (dtype.kind == "O")
        ]
        if number in own:
            continue
        if slot.sets_a_size:
            del slots[number]  # made-up values would not fit the other inputs' dims
        elif dtype.kind in "iu" and dtype.itemsize > 1:
            slot.only_aimed = True  # random ones would be out of range, and so spoil the other inputs' turns
            slot.aimed += _like_computed(real[number], slot.landmarks, _are_distinct(region, number))
    return slots


def _like_computed(real: np.ndarray, landmarks: list[float], are_distinct: bool) -> Iterator[Aim]:
    """Hard values for integers that the graph works out, such as labels, made from the real ones."""
    for landmark in landmarks[:_MAX_LANDMARKS]:
        for value in (landmark - 1, landmark, landmark + 1):
            if value >= real.min(initial=0):
                yield Aim("integers beside the graph's constants", with_top(real, np.array(value)))
    if not are_distinct:
        yield Aim("repeated integers", np.repeat(real.ravel(), 2)[: real.size].reshape(real.shape))
        yield Aim("one value everywhere", np.full_like(real, real.max(initial=0)))
        yield Aim("zeros", np.zeros_like(real))


def _are_distinct(region: Region, number: int) -> bool:
    """A rewrite may rely on it that no index is picked twice."""
    for side in region.sides:
        for name in (name for name, own in side.inputs.items() if own == number):
            while (maker := side.circuit.maker.get(name)) and maker.op in MOVES:
                name = maker.inputs[0]
            if maker and maker.op in _PICKING_EACH_ONCE:
                return True
    return False


def _by_name(side: Side, slots: dict[int, Slot]) -> dict[str, Slot]:
    return {name: slots[number] for name, number in side.inputs.items() if number in slots}


def _learn(side: Side, slots: dict[str, Slot]) -> None:
    circuit = side.circuit
    found = landmarks(circuit, side.nodes, slots)
    words = vocabulary(circuit, side.changed)
    sizing = circuit.sizing(side.nodes, side.inputs)
    for name, slot in slots.items():
        slot.landmarks += [*found.get(name, ()), *words]
        slot.sets_a_size |= name in sizing


def _learn_missing(side: Side, slots: dict[str, Slot], through_layers: bool) -> None:
    for node in side.nodes:
        missing = _looks_for(node)
        if not missing:
            continue
        is_nan = all(map(math.isnan, missing))
        exact = not (through_layers and is_nan and node in side.changed)
        if reached := pull_back(side.circuit, node.inputs[0], np.zeros(()), slots, exact):
            slots[reached[0]].missing += missing


def _looks_for(node: Node) -> list[float]:
    """NaN and infinities are fed only if a side expects them: ops differ on them in ways that nobody relies on."""
    if node.op == "IsInf":
        return [math.inf, -math.inf]
    if node.op == "Imputer":
        return [node.attributes.get("replaced_value_float", 0.0)]
    is_self_test = node.op == "Equal" and len(set(node.inputs)) == 1
    return [math.nan] if node.op == "IsNaN" or is_self_test or tracks_missing(node) else []
