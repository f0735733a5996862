"""Opens a subgraph, so that what differs inside it is compared like anything else."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..circuit import Node
from ..subgraphs import first_turn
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
