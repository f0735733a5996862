"""Follows an attention block's queries, keys and values back to where they were split into heads."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ...graph.dims import Dims
from ...graph.editor import Builder
from ...graph.shapes import Shapes
from ...graph.values import attribute, producer, scalar

STRAIGHT, SWAPPED, TOKENS_FIRST = (0, 1, 2, 3), (0, 1, 3, 2), (0, 2, 1, 3)


@dataclass(frozen=True)
class Heads:
    """A tensor [batch, heads, tokens, size], which is `scale * Transpose(value, perm)`."""

    value: ir.Value
    perm: tuple[int, ...]
    scale: float = 1.0

    def dims(self, shapes: Shapes) -> Dims:
        dims = shapes.dims(self.value)
        assert dims is not None
        return tuple(dims[axis] for axis in self.perm)

    def build(self, op: Builder) -> ir.Value:
        return self.value if self.perm == STRAIGHT else op.Transpose(self.value, perm=list(self.perm))

    def unsplit(self, shapes: Shapes) -> ir.Value | None:
        """The [batch, tokens, heads * size] tensor that was reshaped into heads."""
        reshape = producer(self.value, "Reshape") if self.perm == TOKENS_FIRST else None
        batch, heads, tokens, size = self.dims(shapes)
        return (
            reshape.inputs[0] if reshape and shapes.dims(reshape.inputs[0]) == (batch, tokens, heads * size) else None
        )

    def cached(self, shapes: Shapes) -> tuple[Heads, Heads] | None:
        """The past and the new part, if this is a cache with tokens appended."""
        concat = producer(self.value, "Concat")
        if concat is None or len(concat.inputs) != 2 or attribute(concat, "axis") % 4 != self.perm[2]:
            return None
        if any(shapes.rank(part) != 4 for part in concat.inputs):
            return None
        past, new = (heads_behind(part, self.perm, shapes, scales=False) for part in concat.inputs)
        return past, new


def heads_behind(value: ir.Value | None, perm: tuple[int, ...], shapes: Shapes, scales: bool = True) -> Heads:
    """Look through Transposes and, with `scales`, through multiplication by a number."""
    scale = 1.0
    while node := producer(value, "Transpose", *(("Mul", "Div") if scales else ())):
        source, number = node.inputs[0], scalar(node.inputs[-1])
        if node.op_type == "Mul" and number is None:
            source, number = node.inputs[1], scalar(node.inputs[0])
        if shapes.rank(source) != 4:
            break
        if node.op_type == "Transpose":
            inner = shapes.permutation(node) or []
            perm = tuple(inner[axis] for axis in perm)
        elif number:
            scale *= number if node.op_type == "Mul" else 1 / number
        else:
            break
        value = source
    assert value is not None
    return Heads(value, perm, scale)
