"""Recognises a product whose groups of heads are folded into its rows, as `fuse-grouped-heads` leaves it.

    Reshape(MatMul(Reshape(rows, [batch, few heads, group * tokens, size]), shared), [batch, heads, tokens, other size])

`cleanup` may have merged one of the two Reshapes with a neighbour, so that only the other shows the number of heads.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from .... import ops
from ....graph.dims import Dim
from ....graph.shapes import Shapes
from ....graph.values import is_op, producer
from ..heads import Heads
from ..layouts import HEADS_FIRST


class FoldedProduct(NamedTuple):
    rows: Heads  # the queries or the probabilities, before they are folded
    result: Heads  # after it is unfolded
    heads: int
    few_heads: int


def reshapes_around(product: ir.Node) -> tuple[ir.Node, ir.Node] | None:
    """The one that makes a MatMul's first operand, and the one that alone reads the entries of its result."""
    result = product.outputs[0]
    before = producer(product.inputs[0], *ops.RESHAPES)
    after = [reader for reader in result.consumers() if not is_op(reader, "Shape")]
    if not is_op(product, "MatMul") or before is None or len(after) != 1 or result.is_graph_output():
        return None
    return (before, after[0]) if is_op(after[0], *ops.RESHAPES) else None


def folded_product(product: ir.Node, shapes: Shapes) -> FoldedProduct | None:
    reshapes = reshapes_around(product)
    if reshapes is None:
        return None
    folding, unfolding = reshapes
    left, right = (shapes.dims(value) or () for value in product.inputs)
    if len(left) != 4 or len(right) != 4:
        return None
    few_heads = left[1]
    if not isinstance(few_heads, int) or few_heads == 0 or right[1] != few_heads:
        return None

    for witness in (unfolding.outputs[0], folding.inputs[0]):
        dims = shapes.dims(witness) or ()
        if len(dims) != 4:
            continue
        _, heads, tokens, _ = dims
        if not isinstance(heads, int) or heads <= few_heads or heads % few_heads:
            continue
        if left[2] != heads // few_heads * tokens:
            continue
        rows = _unfolded(shapes, product.inputs[0], heads, tokens, folding.inputs[0])
        result = _unfolded(shapes, product.outputs[0], heads, tokens, unfolding.outputs[0])
        if rows and result:
            return FoldedProduct(rows, result, heads, few_heads)
    return None


def _unfolded(shapes: Shapes, folded: ir.Value | None, heads: int, tokens: Dim, other: ir.Value | None) -> Heads | None:
    """The view of `other`, which has the entries of `folded` in the same order."""
    view = Heads.of(shapes, folded, HEADS_FIRST).resized(h=heads, t=tokens).reshaped_as(other)
    return view if view and view.cost(HEADS_FIRST) < math.inf else None
