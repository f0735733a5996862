"""Reads what an attention block does to its scores between the first MatMul and the Softmax."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
import onnx_ir as ir

from ...graph.dims import Dim
from ...graph.polynomial import terms
from ...graph.shape_rules import slice_bounds
from ...graph.values import constant, is_op, producer, scalar
from ...rewriting.formulas import Formulas
from ..rewrite import Workspace

MASKING_FILL = -9e3  # at or below it, a score's share of the softmax is exactly zero
_MAX_STEPS = 8
_ON_THE_WAY = ("Add", "Sub", "Mul", "Div", "Where", "Cast", "Tanh", "Max", "Clip", "Reshape")


class NearMiss(Exception):
    """Attention, or close to it, that the op cannot express."""


@dataclass(frozen=True)
class Step:
    """`add`: scores + number * value. `scale`: scores * number. `keep`, `drop`: the fill `number` where `value` is
    false, or true. `causal`: the fill in the future, read from the triangular table `value`."""

    kind: Literal["add", "scale", "keep", "drop", "causal"]
    number: float
    value: ir.Value | None = None


def path_to_product(value: ir.Value | None, depth: int = _MAX_STEPS) -> list[ir.Node] | None:
    """The nodes from the nearest MatMul to `value`."""
    paths = [[node]] if (node := producer(value, "MatMul", *_ON_THE_WAY)) else []
    for path in paths:
        if is_op(path[0], "MatMul"):
            return path
        sources = path[0].inputs[1:] if is_op(path[0], "Where") else path[0].inputs
        if len(path) < depth:
            paths += [[node, *path] for each in sources if (node := producer(each, "MatMul", *_ON_THE_WAY))]
    return None


def read_steps(path: list[ir.Node], space: Workspace) -> list[Step]:
    dims = space.shapes.dims(path[0].outputs[0])
    assert dims is not None
    steps: list[Step] = []
    links = pairwise(path)
    for previous, node in links:
        scores = previous.outputs[0]
        position = node.inputs.index(scores)
        other = node.inputs[3 - position if is_op(node, "Where") else 1 - position] if len(node.inputs) > 1 else None
        number = scalar(other)
        if is_op(node, "Add") or (is_op(node, "Sub") and position == 0):
            steps.append(Step("add", 1 if is_op(node, "Add") else -1, other))
        elif number and (is_op(node, "Mul") or (is_op(node, "Div") and position == 0)):
            steps.append(Step("scale", number if is_op(node, "Mul") else 1 / number))
        elif is_op(node, "Where") and position:
            if number is None or not number <= MASKING_FILL:
                raise NearMiss(f"its Where fills in {'a tensor' if number is None else number}, which does not mask")
            table = _causal_table(node.inputs[0], dims[-2], dims[-1], space) if position == 1 else None
            steps.append(
                Step("causal" if table else "keep" if position == 1 else "drop", number, table or node.inputs[0])
            )
        elif is_op(node, "Mul") and other and (table := _causal_table(other, dims[-2], dims[-1], space)):
            steps.append(Step("causal", _arithmetic_fill(scores, other, next(links, (node, node))[1], space), table))
        else:
            raise NearMiss(f"its scores go through a {node.op_type} that is neither a scale nor a mask")
    return steps


def _arithmetic_fill(scores: ir.Value, keep: ir.Value, last: ir.Node, space: Workspace) -> float:
    """The first GPT-2 exports mask with `scores * keep - 1e4 * (1 - keep)`."""
    formulas = Formulas(scores, space)
    s, k = formulas.name(scores), formulas.name(keep)
    found = formulas.of.get(last.outputs[0], 0)
    fill = terms(found).get((), 0)
    if not (fill <= MASKING_FILL and formulas.matches(found, s * k + fill * (1 - k))):
        raise NearMiss("its scores are multiplied by a mask, which does not mask them")
    return float(fill)


def _causal_table(value: ir.Value | None, queries: Dim, keys: Dim, space: Workspace) -> ir.Value | None:
    """The lower-triangular constant of which `value` is `table[..., keys - queries : keys, :keys]`."""
    bounds: dict[int, tuple[Dim, Dim, Dim]] = {}
    while node := producer(value, "Slice", "Cast"):
        found = slice_bounds(space.shapes, node) if is_op(node, "Slice") else {}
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
