"""Reads what an attention block does to its scores between the first MatMul and the Softmax.

Each node becomes a step. To fill is to replace some scores by a number so low that the Softmax gives them no weight.
"""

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
from ....ops.masking import MASKING
from ....rewriting.formulas import Formulas
from ....rewriting.site import decline
from ..heads import Heads
from ..layouts import HEADS_FIRST, PACKED, Layout
from ..target import FUSED_TYPES

_SCORE_LAYOUTS: dict[int | None, Layout] = {3: PACKED, 4: HEADS_FIRST}  # by rank; the keys are where a head's size is


def near_miss(reason: str) -> NoReturn:
    decline(f"nearly Attention, but {reason}")


@dataclass(frozen=True)
class ScoreStep:
    """What each kind makes of the scores s:

    add     s + number * value, where the number is 1 or -1
    scale   s * number
    tanh    Tanh(s)
    floor   Max(s, number)
    keep    s where `value` is true, and else the fill `number`
    drop    the fill `number` where `value` is true, and else s
    causal  as keep, by the part of the triangular table `value` that hides later tokens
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
        if is_op(node, "Cast", "Reshape"):
            check_only_moves(node, shapes, packed_heads)
            continue
        scores = previous.outputs[0]
        if shapes.rank(node.outputs[0]) != shapes.rank(scores):
            near_miss(f"its scores are not known to keep their rank at a {node.op_type}")
        position = node.inputs.index(scores)
        other = node.inputs[1 - position] if len(node.inputs) == 2 else None
        table = _causal_table(other, queries, keys, shapes) if is_op(node, "Mul") else None
        if is_op(node, "Where") and position > 0:
            step = _fill(node, position, _causal_table(node.inputs[0], queries, keys, shapes))
        elif other and table:
            _, last = next(links, (node, node))  # this step takes the next node too
            step = ScoreStep("causal", _arithmetic_fill(scores, other, last, shapes), table)
        else:
            step = _arithmetic(node, position, other, shapes[scores].dtype)
        if shapes.rank(scores) == 3 and step.kind != "causal":
            step = replace(step, packed_heads=_heads_packed_in(step.value, shapes, packed_heads))
        steps.append(replace(step, dtype=shapes[scores].dtype))
    return steps


def check_only_moves(node: ir.Node, shapes: Shapes, packed_heads: int) -> None:
    """A Cast may go between float16 and float32, and a Reshape may join or part the batch and the heads."""
    source = node.inputs[0]
    [output] = node.outputs
    if is_op(node, "Cast"):
        if shapes[source].dtype not in FUSED_TYPES or shapes[output].dtype not in FUSED_TYPES:
            near_miss("its scores are cast to or from a type other than float16 and float32")
        return
    before = _SCORE_LAYOUTS.get(shapes.rank(source))
    after = _SCORE_LAYOUTS.get(shapes.rank(output))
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
    """`position` is that of the scores among the node's inputs."""
    number = scalar(other)
    if is_op(node, "Add"):
        return ScoreStep("add", 1, other)
    if is_op(node, "Sub") and position == 0:
        return ScoreStep("add", -1, other)
    if is_op(node, "Mul") and number:
        return ScoreStep("scale", number)
    if is_op(node, "Div") and number and position == 0:
        return ScoreStep("scale", 1 / number)
    if is_op(node, "Tanh"):
        return ScoreStep("tanh")
    lowest = dtype.min if dtype and dtype.is_floating_point() else None
    if is_op(node, "Max", "Clip") and number and number == lowest:
        return ScoreStep("floor", number)  # only a sum of masks can fall below it
    near_miss(f"its scores go through a {node.op_type} that is neither a scale nor a mask")


def _fill(where: ir.Node, position: int, causal_table: ir.Value | None) -> ScoreStep:
    condition, if_true, if_false = where.inputs
    keeps_where_true = position == 1
    number = scalar(if_false if keeps_where_true else if_true)
    if number is None or not _masks(number):
        near_miss(f"its Where fills in {'a tensor' if number is None else number}, which does not mask")
    if not keeps_where_true:
        return ScoreStep("drop", number, condition)
    if causal_table:
        return ScoreStep("causal", number, causal_table)
    return ScoreStep("keep", number, condition)


def _masks(fill: float) -> bool:
    """Whether a score that is replaced by it gets no share at all of the Softmax."""
    return fill <= -MASKING


def _arithmetic_fill(scores: ir.Value, keep: ir.Value, last: ir.Node, shapes: Shapes) -> float:
    """The first GPT-2 exports mask with `scores * keep - 1e4 * (1 - keep)`."""
    formulas = Formulas(scores, shapes)
    s = formulas.name(scores)
    k = formulas.name(keep)
    found = formulas.of.get(last.outputs[0], 0)
    fill = terms(found).get((), 0)
    if not (_masks(fill) and formulas.matches(found, s * k + fill * (1 - k))):
        near_miss("its scores are multiplied by a mask, which does not mask them")
    return float(fill)


def _causal_table(value: ir.Value | None, queries: Dim, keys: Dim, shapes: Shapes) -> ir.Value | None:
    """The lower-triangular constant of which `value` is `table[..., keys - queries : keys, :keys]`."""
    bounds: dict[int, tuple[Dim, Dim, Dim]] = {}
    while node := producer(value, "Slice", "Cast"):
        found = shapes.view(node).slice_bounds() if is_op(node, "Slice") else {}
        if found is None or bounds.keys() & found.keys():  # unknown, or an axis that is cut twice
            return None
        bounds |= found
        value = node.inputs[0]
    table = constant(value)
    if table is None or table.ndim < 2:
        return None
    rows, columns = table.shape[-2:]
    window = {table.ndim - 2: (keys - queries, keys, 1), table.ndim - 1: (0, keys, 1)}
    if table.size != rows * columns or bounds != window:
        return None
    return value if (table == np.tri(rows, columns, dtype=np.bool_)).all() else None
