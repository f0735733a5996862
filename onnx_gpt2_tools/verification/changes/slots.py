"""Which inputs of a region may be given made-up values, and which values its own nodes suggest.

A region is a place where two graphs differ, and its inputs go by number. A `Slot` says of one input what it may hold,
and what is worth trying there: *landmarks*, the numbers or words at which a node changes its answer; *missing* values,
such as NaN, if a node looks for them; and *aims*, whole arrays that are made for one purpose.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ... import ops
from ...signature.roles import Input, Role, token_input
from ..circuit import Node
from ..feeds.attributes import tracks_missing, vocabulary
from ..feeds.hard import Aim, Slot
from ..feeds.pullback import landmarks, pull_back
from ..judges.compare import is_float
from .aims import aims, with_top
from .parts import RegionInputs
from .regions import Region, Side

UNKNOWN_TABLE_ROWS = 2**20  # taken for ids or positions whose table was not found
_MAX_LANDMARKS = 8  # each takes three runs
_PICKING_EACH_ONCE = ("NonMaxSuppression", "NonZero", "TopK", "Unique")


def input_slots(inputs: list[Input]) -> dict[str, Slot]:
    """For a model's own inputs."""
    has_text = token_input(inputs) is not None
    return {port.name: _input_slot(port, has_text) for port in inputs}


def _input_slot(port: Input, has_text: bool) -> Slot:
    if port.role is Role.MASK and not has_text and is_float(port.dtype):
        return Slot(Role.OTHER, low=0, high=1)  # such a mask may well be soft
    if port.limit or port.role in (Role.TOKENS, Role.POSITIONS):
        rows = port.limit or UNKNOWN_TABLE_ROWS
        return Slot(port.role, low=0, high=rows - 1)
    return Slot(port.role)


def region_slots(
    region: Region, real: RegionInputs, fed: Mapping[str, Slot], random: np.random.Generator, loudest: float
) -> dict[int, Slot]:
    """`real` is what a feed gives the region, and `fed` has the slots of the old model's own inputs.

    `loudest` is the largest scale that made-up values may have.
    """
    model_inputs = {
        number: fed.get(name, Slot())
        for side in (region.new, region.old)  # the old name has the last word
        for name, number in side.inputs.items()
        if name in side.circuit.inputs
    }
    slots = {}
    for number in region.old.read | region.new.read:
        if isinstance(real.get(number), np.ndarray):
            slots[number] = replace(model_inputs.get(number, Slot()), landmarks=[], missing=[], aimed=[])

    for side in region.sides:
        by_name = {name: slots[number] for name, number in side.inputs.items() if number in slots}
        _add_landmarks(side, by_name)
        _add_missing_values(side, by_name, region.attends)
    for number, aim in aims(region, real, random, loudest):
        if number in slots and slots[number].role is not Role.MASK:  # which holds only zeros and ones
            slots[number].aimed.append(aim)
    for number, slot in slots.items():
        is_text = real[number].dtype.kind == "O"
        slot.landmarks = [value for value in dict.fromkeys(slot.landmarks) if isinstance(value, str) == is_text]

    for number in [number for number in slots if number not in model_inputs]:
        slot = slots[number]
        if slot.sets_a_size:
            del slots[number]  # made-up values would not fit the other inputs' dims
        elif _may_be_indices(real[number].dtype):
            slot.only_aimed = True  # random ones would be out of range, and so spoil the other inputs' turns
            slot.aimed += _hard_indices(real[number], slot.landmarks, _are_distinct(region, number))
    return slots


def _add_landmarks(side: Side, slots: dict[str, Slot]) -> None:
    """Also marks the inputs that decide the size of a result."""
    numbers = landmarks(side.circuit, side.nodes, slots)
    words = vocabulary(side.circuit, side.changed)
    sizing = side.circuit.sizing(side.nodes, side.inputs)
    for name, slot in slots.items():
        slot.landmarks += [*numbers.get(name, ()), *words]
        if name in sizing:
            slot.sets_a_size = True


def _add_missing_values(side: Side, slots: dict[str, Slot], attends: bool) -> None:
    """NaN and infinities are fed only if a side expects them: ops differ on them in ways that nobody relies on."""
    for node in side.nodes:
        missing = _looks_for(node)
        if not missing:
            continue
        # NaN gets through any layer. But a test for it in an attention layer is for rows that are masked whole.
        through_layers = all(map(math.isnan, missing)) and node in side.changed and not attends
        reached = pull_back(side.circuit, node.inputs[0], np.zeros(()), slots, exact=not through_layers)
        if reached is not None:
            name, _ = reached
            slots[name].missing += missing


def _looks_for(node: Node) -> list[float]:
    if node.op == "IsInf":
        return [math.inf, -math.inf]
    if node.op == "Imputer":
        return [node.attributes.get("replaced_value_float", 0.0)]
    compares_with_itself = node.op == "Equal" and len(set(node.inputs)) == 1
    if node.op == "IsNaN" or compares_with_itself or tracks_missing(node):
        return [math.nan]
    return []


def _may_be_indices(dtype: np.dtype) -> bool:
    """Integers of one byte are pixels or quantised data."""
    return dtype.kind in "iu" and dtype.itemsize > 1


def _hard_indices(real: np.ndarray, landmarks: list[float], are_distinct: bool) -> Iterator[Aim]:
    """For integers that the graph works out, such as labels. They are made from the real ones."""
    for landmark in landmarks[:_MAX_LANDMARKS]:
        for value in (landmark - 1, landmark, landmark + 1):
            if value >= real.min(initial=0):
                yield Aim("integers beside the graph's constants", with_top(real, np.array(value)))
    if not are_distinct:
        each_twice = np.repeat(real.ravel(), 2)
        yield Aim("repeated integers", each_twice[: real.size].reshape(real.shape))
        yield Aim("one value everywhere", np.full_like(real, real.max(initial=0)))
        yield Aim("zeros", np.zeros_like(real))


def _are_distinct(region: Region, number: int) -> bool:
    """A rewrite may rely on it that no index is picked twice."""
    for side in region.sides:
        for name, own_number in side.inputs.items():
            if own_number == number and _op_before_moves(side, name) in _PICKING_EACH_ONCE:
                return True
    return False


def _op_before_moves(side: Side, name: str) -> str:
    """The op that computed these values, however they have been moved since. Empty for an input or a weight."""
    maker = side.circuit.maker.get(name)
    while maker is not None and maker.op in ops.MOVES:
        maker = side.circuit.maker.get(maker.inputs[0])
    return "" if maker is None else maker.op
