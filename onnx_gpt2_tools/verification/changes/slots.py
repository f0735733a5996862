"""Which inputs of a region may be given other values, and which values its own nodes suggest."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ...protos.roles import Input, Role, token_input
from ..circuit import Node
from ..feeds.attributes import is_tree, leaf_rows, vocabulary
from ..feeds.hard import Slot
from ..feeds.pullback import landmarks, pull_back
from ..feeds.tables import suspect_rows
from ..judges.compare import is_float
from .regions import Region, Side

_MAX_SWEPT_VALUES = 1 << 23
_MAX_DIRECTIONS = 8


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
    region: Region, real: Mapping[int, np.ndarray], fed: Mapping[str, Slot], random: np.random.Generator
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
    _learn_missing(region.old, _by_name(region.old, slots))
    for number, values in _aimed(region, real, random):
        if number in slots:
            slots[number].aimed.append(values)
    for number, slot in list(slots.items()):
        dtype = real[number].dtype
        is_computed_index = not (is_float(dtype) or dtype.itemsize == 1 or slot.aimed)
        if number not in own and (slot.sets_a_size or is_computed_index):
            del slots[number]  # made-up values would not fit the other inputs' dims
        slot.landmarks = [
            value for value in dict.fromkeys(slot.landmarks) if isinstance(value, str) == (dtype.kind == "O")
        ]
    return slots


def _by_name(side: Side, slots: dict[int, Slot]) -> dict[str, Slot]:
    return {name: slots[number] for name, number in side.inputs.items() if number in slots}


def _learn(side: Side, slots: dict[str, Slot]) -> None:
    circuit = side.circuit
    found, words = landmarks(circuit, side.nodes, slots), vocabulary(circuit, side.changed)
    sizing = circuit.sizing(side.nodes, side.inputs)
    for name, slot in slots.items():
        slot.landmarks += [*found.get(name, ()), *words]
        slot.sets_a_size |= name in sizing


def _learn_missing(side: Side, slots: dict[str, Slot]) -> None:
    circuit = side.circuit
    for node in side.nodes:
        if (missing := _looks_for(node)) and (
            reached := pull_back(circuit, node.inputs[0], np.zeros(()), slots, exact=True)
        ):
            slots[reached[0]].missing += missing


def _looks_for(node: Node) -> list[float]:
    """Only an original that expects NaN or infinities gets them: ops differ on them in ways that nobody relies on."""
    if node.op == "IsInf":
        return [math.inf, -math.inf]
    if node.op == "Imputer":
        return [node.attributes.get("replaced_value_float", 0.0)]
    tracks_missing = is_tree(node) and any(node.attributes.get("nodes_missing_value_tracks_true", ()))
    return (
        [math.nan]
        if node.op == "IsNaN" or tracks_missing or (node.op == "Equal" and len(set(node.inputs)) == 1)
        else []
    )


def _aimed(
    region: Region, real: Mapping[int, np.ndarray], random: np.random.Generator
) -> Iterator[tuple[int, np.ndarray]]:
    for side, other in (region.sides, region.sides[::-1]):
        for node in side.changed:
            for target, values in _aimed_at(node, side, other, real, random):
                if reached := pull_back(side.circuit, target, values, side.inputs, exact=True):
                    yield side.inputs[reached[0]], reached[1]


def _aimed_at(
    node: Node, side: Side, other: Side, real: Mapping[int, np.ndarray], random: np.random.Generator
) -> Iterator[tuple[str, np.ndarray]]:
    """Values for an input of the node that read every leaf or row, or that lie along the weights which differ."""
    is_lookup = node.op == "Gather" and node.inputs[0] in side.constants
    subject = node.inputs[is_lookup] if node.inputs else ""
    reached = pull_back(side.circuit, subject, np.zeros(()), side.inputs, exact=True)
    if not reached or not isinstance(sample := real.get(side.inputs[reached[0]]), np.ndarray):
        return
    if is_tree(node) and sample.ndim == 2 and sample.size:
        width = max(sample.shape[1], 1)
        yield subject, leaf_rows(node, width, random)
    elif is_lookup and (pair := _changed_weight(side, other, node.inputs[0])):
        table, twin = (np.moveaxis(array, node.attributes.get("axis", 0) % array.ndim, 0) for array in pair)
        rows = suspect_rows(table[: len(twin)], twin[: len(table)]) if table.shape[1:] == twin.shape[1:] else []
        yield from (
            (subject, np.resize(rows[start:], sample.shape)) for start in range(0, len(rows), max(1, sample.size))
        )
        if table.size <= _MAX_SWEPT_VALUES and sample.ndim:
            yield subject, np.arange(len(table)).reshape(*[1] * (sample.ndim - 1), -1)
    elif node.op in ("MatMul", "Gemm") and (pair := _changed_weight(side, other, node.inputs[1])):
        yield from (
            (subject, np.resize(4 * line / np.abs(line).max(), sample.shape)) for line in _changed_lines(*pair, sample)
        )


def _changed_weight(side: Side, other: Side, name: str) -> tuple[np.ndarray, np.ndarray] | None:
    """A weight that the other side lacks, and the one that is most like it among those that only the other side has."""
    if side.constants.get(name) in (None, *other.constants.values()) or not (ours := side.circuit.constants[name]).dims:
        return None
    theirs = [
        other.circuit.constants[own] for own, number in other.constants.items() if number not in side.constants.values()
    ]
    twin = next((tensor for tensor in theirs if tensor.dims == ours.dims), None)
    twin = twin or next(
        (tensor for tensor in theirs if len(tensor.dims) == len(ours.dims) and tensor.dims[1:] == ours.dims[1:]), None
    )
    array = side.circuit.snapshot.array(ours)
    return None if array.dtype.kind == "O" else (array, array if twin is None else other.circuit.snapshot.array(twin))


def _changed_lines(weight: np.ndarray, twin: np.ndarray, sample: np.ndarray) -> list[np.ndarray]:
    """If few outputs have other weights, an input along those weights makes each the largest."""
    if weight.ndim != 2 or weight.shape != twin.shape or not sample.ndim or weight.size > _MAX_SWEPT_VALUES:
        return []
    weight, twin = (array.T if len(array) == sample.shape[-1] else array for array in (weight, twin))
    changed = np.flatnonzero((weight != twin).any(axis=1) & weight.any(axis=1))
    return list(weight[changed].astype(np.float32)) if len(changed) <= _MAX_DIRECTIONS else []
