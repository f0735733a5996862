"""Opens the subgraphs of two nodes, so that what differs inside them is compared like anything else.

A *holder* is an If, a Loop or a Scan, and a *body* is one of its subgraphs. An opened body is a graph of its own: all
that comes before the holder, then the body run once. So it can be run whether or not a feed would get into it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..circuit import Node
from ..subgraphs import first_turn
from .matching import Sides
from .regions import Region

# The attributes that hold each op's bodies.
_BODIES = {"If": ("then_branch", "else_branch"), "Loop": ("body",), "Scan": ("body",)}
_TAKEN_IF = {"then_branch": True, "else_branch": False}


class OpenedBody(NamedTuple):
    holder: Node  # the new one
    taken_if: bool | None  # for a branch, the condition under which it runs
    sides: Sides  # the old and the new graph that end in it


def paired_holders(region: Region) -> list[tuple[Node, Node]]:
    """The old and the new node of each changed holder in the region, where both graphs have as many of its op."""
    pairs: list[tuple[Node, Node]] = []
    for op in _BODIES:
        old = [node for node in region.old.changed if node.op == op]
        new = [node for node in region.new.changed if node.op == op]
        if len(old) == len(new):
            pairs.extend(zip(old, new))
    return pairs


def open_bodies(old: Node, new: Node, sides: Sides) -> Iterator[OpenedBody]:
    """Those bodies of two holders whose inputs and outputs can be lined up by their order."""
    for name in _BODIES[new.op]:
        old_body = old.attributes.get(name)
        new_body = new.attributes.get(name)
        if old_body is None or new_body is None:
            continue
        if len(old_body.input) != len(new_body.input) or len(old_body.output) != len(new_body.output):
            continue
        old_graph = first_turn(sides.old, old, name)
        new_graph = first_turn(sides.new, new, name)
        outputs = dict(zip(new_graph.outputs, old_graph.outputs))
        yield OpenedBody(new, _TAKEN_IF.get(name), Sides(old_graph, new_graph, sides.inputs, outputs))
