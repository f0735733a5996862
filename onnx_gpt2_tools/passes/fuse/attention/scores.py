"""Reads what an attention block does to its scores between the first MatMul and the Softmax."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, NoReturn

import numpy as np
import onnx_ir as ir

from ....graph.dims import Dim
from ....graph.polynomial import divide_exactly, terms
from ....graph.shapes import Shapes
from ....graph.values import constant, is_op, producer, scalar
from ....rewriting.formulas import Formulas
from ....rewriting.site import decline
from ..heads import HEADS_FIRST, PACKED, Heads

MASKING_FILL = -9e3  # at or below it, a score's share of the softmax is exactly zero


def near_miss(reason: str) -> NoReturn:
    decline(f"nearly Attention, but {reason}")


@dataclass(frozen=True)
class ScoreStep:
    """`add`: scores + number * value. `scale`: scores * number. `floor`: Max(scores, number). `keep`, `drop`: the fill
    `number` where `value` is false, or true. `causal`: the fill in the future, read from the triangular table `value`.
    """

    kind: Literal["add", "scale", "tanh", "floor", "keep", "drop", "causal"]
    number: float = 0
    value: ir.Value | None = None
    dtype: ir.DataType | None = None  # of the scores
    packed_heads: int = 0  # how many heads lie with the batch on the first axis of `value`, if any do

    @property
    def is_fill(self) -> bool:
        return self.kind in ("keep", "drop", "causal")

    @property
    def factor(self) -> float:
        return self.number if self.kind == "scale" else 1


def read_steps(path: list[ir.Node], shapes: Shapes, packed_heads: int) -> list[ScoreStep]:
    """`path` starts at the MatMul of queries and keys."""
    queries, keys = (shapes.dims(path[0].outputs[0]) or ())[-2:]
    steps: list[ScoreStep] = []
    links = pairwise(path)
    for previous, node in links:
        scores = previous.outputs[0]
        position = node.inputs.index(scores)
        other = node.inputs[1 - position] if len(node.inputs) == 2 else None
        if is_op(node, "Cast", "Reshape"):
            check_only_moves(node, shapes, packed_heads)
            continue
        if shapes.rank(node.outputs[0]) != shapes.rank(scores):
            near_miss(f"its scores are not known to keep their rank at a {node.op_type}")
        if is_op(node, "Where") and position:
            step = _fill(node, position, _causal_table(node.inputs[0], queries, keys, shapes))
        elif is_op(node, "Mul") and other and (table := _causal_table(other, queries, keys, shapes)):
            step = ScoreStep("causal", _arithmetic_fill(scores, other, next(links, (node, node))[1], shapes), table)
        else:
            step = _arithmetic(node, position, other, shapes[scores].dtype)
        is_packed = shapes.rank(scores) == 3 and step.kind != "causal"
        packed = _heads_packed_in(step.value, shapes, packed_heads) if is_packed else 0
        steps.append(replace(step, dtype=shapes[scores].dtype, packed_heads=packed))
    return steps


def check_only_moves(node: ir.Node, shapes: Shapes, packed_heads: int) -> None:
    """A Cast may go between float16 and float32, and a Reshape may join or part the batch and the heads."""
    source, [output] = node.inputs[0], node.outputs
    if is_op(node, "Cast"):
        if not {shapes[source].dtype, shapes[output].dtype} <= {ir.DataType.FLOAT16, ir.DataType.FLOAT}:
            near_miss("its scores are cast to or from a type other than float16 and float32")
        return
    before, after = ({3: PACKED, 4: HEADS_FIRST}.get(shapes.rank(value) or 0) for value in (source, output))
    view = Heads.of(shapes, source, before, packed_heads).reshaped_as(output) if before else None
    if not (view and after and view.is_laid_out(after)):
        near_miss("its scores go through a Reshape that is not known to join or part only the batch and the heads")


def _heads_packed_in(mask: ir.Value | None, shapes: Shapes, packed_heads: int) -> int:
    dims = shapes.dims(mask) or ()
    if len(dims) < 3 or dims[0] == 1:
        return 0
    if divide_exactly(dims[0], packed_heads) is None:
        near_miss("its mask is not known to have a row for each head")
    return packed_heads


def _arithmetic(node: ir.Node, position: int, other: ir.Value | None, dtype: ir.DataType | None) -> ScoreStep:
    number = scalar(other)
    if is_op(node, "Add") or (is_op(node, "Sub") and position == 0):
        return ScoreStep("add", 1 if is_op(node, "Add") else -1, other)
    if number and (is_op(node, "Mul") or (is_op(node, "Div") and position == 0)):
        return ScoreStep("scale", number if is_op(node, "Mul") else 1 / number)
    if is_op(node, "Tanh"):
        return ScoreStep("tanh")
    if number and is_op(node, "Max", "Clip") and dtype and dtype.is_floating_point() and number == dtype.min:
        return ScoreStep("floor", number)  # only a sum of masks can fall below it
    near_miss(f"its scores go through a {node.op_type} that is neither a scale nor a mask")


def _fill(where: ir.Node, position: int, causal_table: ir.Value | None) -> ScoreStep:
    number = scalar(where.inputs[3 - position])
    if number is None or not number <= MASKING_FILL:
        near_miss(f"its Where fills in {'a tensor' if number is None else number}, which does not mask")
    if position == 1 and causal_table:
        return ScoreStep("causal", number, causal_table)
    return ScoreStep("keep" if position == 1 else "drop", number, where.inputs[0])


def _arithmetic_fill(scores: ir.Value, keep: ir.Value, last: ir.Node, shapes: Shapes) -> float:
    """The first GPT-2 exports mask with `scores * keep - 1e4 * (1 - keep)`."""
    formulas = Formulas(scores, shapes)
    s, k = formulas.name(scores), formulas.name(keep)
    found = formulas.of.get(last.outputs[0], 0)
    fill = terms(found).get((), 0)
    if not (fill <= MASKING_FILL and formulas.matches(found, s * k + fill * (1 - k))):
        near_miss("its scores are multiplied by a mask, which does not mask them")
    return float(fill)


def _causal_table(value: ir.Value | None, queries: Dim, keys: Dim, shapes: Shapes) -> ir.Value | None:
    """The lower-triangular constant of which `value` is `table[..., keys - queries : keys, :keys]`."""
    bounds: dict[int, tuple[Dim, Dim, Dim]] = {}
    while node := producer(value, "Slice", "Cast"):
        found = shapes.view(node).slice_bounds() if is_op(node, "Slice") else {}
        if found is None or bounds.keys() & found.keys():
            return None
        bounds |= found
        value = node.inputs[0]
    table = constant(value)
    if table is None or table.ndim < 2 or table.size != table.shape[-1] * table.shape[-2]:
        return None
    if bounds != {table.ndim - 2: (keys - queries, keys, 1), table.ndim - 1: (0, keys, 1)}:
        return None
    return value if (table == np.tri(table.shape[-2], table.shape[-1], dtype=np.bool_)).all() else None
