"""Where in a tensor the followed axis lies."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from ....graph.values import attribute, is_op, subgraphs, walk
from ....protos.random_ops import VALUE_INPUTS

Sizes = tuple[int, ...]
EXTRA_AXIS = -1


@dataclass(frozen=True)
class Place:
    """The tensor's `axis` is `outer` x the followed axis x `inner`, at the traced sizes.

    A negative axis is one that the tensor lacks, that many places in front of its first.
    """

    axis: int
    outer: int = 1
    inner: int = 1

    @property
    def is_alone(self) -> bool:
        return self.outer == self.inner == 1

    def on(self, axis: int) -> Place:
        return Place(axis, self.outer, self.inner)

    def count_before(self, dims: Sizes) -> int:
        """How many times the followed axis is gone through in memory. A reshape keeps this number."""
        return math.prod(dims[: max(self.axis, 0)]) * self.outer

    def factors(self) -> tuple[int, int]:
        """`outer` and `inner` as a Reshape takes them, with -1 for one that may differ at other sizes."""
        return (-1, 1) if self.inner == 1 else (self.outer, -1)


def places_after_reshape(place: Place, size: int, source: Sizes, target: Sizes) -> list[Place]:
    """None if the reshape cuts through an axis of this `size`. Several only if that is 1, which fits in many places."""
    before, found = place.count_before(source), []
    for axis, dim in enumerate(target if all(target) else ()):
        outer, remainder = divmod(before, math.prod(target[:axis]))
        if outer and not remainder and dim % (outer * size) == 0:
            found.append(Place(axis, outer, dim // (outer * size)))
    return found


def flattened_axis(flatten: ir.Node, place: Place, rank: int) -> int:
    cut = attribute(flatten, "axis", 1)
    return int(place.axis >= (cut + rank if cut < 0 else cut))


def operands(node: ir.Node) -> dict[int, ir.Value]:
    """By index, what the node reads more of than the shape or type. What its subgraphs read is counted in."""
    values = list(node.inputs)
    if is_op(node, "Shape", "Size", "CastLike"):
        values = values[: VALUE_INPUTS[node.op_type]]
    for body in subgraphs(node):
        values += [*body.outputs, *(value for inner in walk(body) for value in inner.inputs)]
    return {index: value for index, value in enumerate(values) if value is not None}
