"""Opens a subgraph, so that what differs inside it is compared like anything else."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ... import protos
from ..circuit import Circuit, Node
from .matching import Sides
from .regions import Region

_BODIES: dict[str, dict[str, bool | None]] = {
    "If": {"then_branch": True, "else_branch": False},
    "Loop": {"body": None},
    "Scan": {"body": None},
}


class Opened(NamedTuple):
    holder: Node  # the new one
    taken_if: bool | None  # for a branch, the condition under which it runs
    sides: Sides


def paired_holders(region: Region) -> list[tuple[Node, Node]]:
    """The old and the new node of each If, Loop and Scan that differs, where both sides have as many."""
    pairs: list[tuple[Node, Node]] = []
    for op in _BODIES:
        old, new = ([node for node in side.changed if node.op == op] for side in region.sides)
        pairs += zip(old, new) if len(old) == len(new) else ()
    return pairs


def open_bodies(old: Node, new: Node, sides: Sides) -> Iterator[Opened]:
    for name, taken_if in _BODIES[new.op].items():
        bodies = old.attributes.get(name), new.attributes.get(name)
        if None in bodies or len({(len(body.input), len(body.output)) for body in bodies if body}) > 1:
            continue
        ours, theirs = first_turn(sides.old, old, name), first_turn(sides.new, new, name)
        yield Opened(new, taken_if, Sides(ours, theirs, sides.inputs, dict(zip(theirs.outputs, ours.outputs))))


def first_turn(circuit: Circuit, holder: Node, name: str) -> Circuit:
    """The graph up to the holder, then its body run once, whatever the condition says."""
    body = holder.attributes[name]
    weights = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in body.initializer]
    arguments = [node for index, info in enumerate(body.input) for node in _argument(holder, index, info)]
    return Circuit(circuit.extract([info.name for info in body.output], more=[*weights, *arguments, *body.node]))


def _argument(holder: Node, index: int, info: onnx.ValueInfoProto) -> list[onnx.NodeProto]:
    def constant(name: str, value: np.ndarray) -> onnx.NodeProto:
        return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))

    if holder.op == "Loop" and index < 2:
        return [constant(info.name, np.full([1] * len(protos.dims(info.type) or ()), (np.int64(0), True)[index]))]
    source = protos.input_at(holder.proto, index)
    if (scanned := index - len(holder.inputs) + holder.attributes.get("num_scan_inputs", 0)) < 0:
        return [helper.make_node("Identity", [source], [info.name])]
    first, axis = f"{info.name}/first", next(iter(holder.attributes.get("scan_input_axes", ())[scanned:]), 0)
    return [constant(first, np.array(0)), helper.make_node("Gather", [source, first], [info.name], axis=axis)]
