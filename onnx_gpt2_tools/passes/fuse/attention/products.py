"""Finds which axes hold the batch, the heads and the tokens at attention's two products, MatMuls or Einsums.

The first makes scores of queries and keys. The second mixes the values by the probabilities into the result. Scores and
probabilities are [batch, heads, queries, keys], or have three axes with the heads packed into the batch.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from ....graph.polynomial import divide_exactly
from ....graph.shapes import Shapes
from ....graph.values import attribute, is_op, producer
from ....rewriting.attention import AttentionNodes
from ..heads import Heads
from ..layouts import HEADS_FIRST, Layout
from .folded import folded_product
from .scores import near_miss

_MATMUL_EQUATIONS = {3: "bij,bjk->bik", 4: "bhij,bhjk->bhik"}  # by rank
_FOR_ELLIPSIS = {3: "<", 4: "<>"}  # labels that no equation has
_LEADING_LETTERS = {3: ("bh",), 4: ("b", "h")}


class ProductViews(NamedTuple):
    query: Heads
    key: Heads
    result: Heads
    value: Heads


def count_packed_heads(found: AttentionNodes[ir.Node], shapes: Shapes) -> int:
    """How many heads lie with the batch on the first axis of three. One is always right, but says least."""
    if not is_op(found.product, "MatMul") or not is_op(found.mix, "MatMul"):
        return 1
    if shapes.rank(found.product.outputs[0]) != 3 and shapes.rank(found.mix.outputs[0]) != 3:
        return 1
    operands = (*found.product.inputs, found.mix.inputs[1])
    first_dims = [(shapes.dims(value) or (None,))[0] for value in operands]
    # The heads may have an axis of their own where the scores are masked, or before the queries were packed.
    witnesses: list[ir.Value | None] = [node.outputs[0] for node in (found.product, *found.before, *found.after)]
    if packing := producer(found.product.inputs[0], "Reshape"):
        witnesses.append(packing.inputs[0])
    for value in witnesses:
        dims = shapes.dims(value) or ()
        if len(dims) != 4 or not isinstance(dims[1], int):
            continue
        if all(dim and divide_exactly(dim, dims[1]) for dim in first_dims):
            return dims[1]
    return 1


def without_folds(found: AttentionNodes[ir.Node], views: ProductViews) -> tuple[AttentionNodes[ir.Node], ProductViews]:
    """The block without the Reshapes that fold groups of heads into rows. Its keys or values then have fewer heads."""
    shapes = views.query.shapes
    scoring = folded_product(found.product, shapes)
    if scoring and scoring.result.is_laid_out(HEADS_FIRST):
        found = replace(found, product=found.before[0], before=found.before[1:])
        views = views._replace(query=scoring.rows)
    mixing = folded_product(found.mix, shapes)
    if mixing and mixing.rows.is_laid_out(HEADS_FIRST):
        found = replace(found, after=found.after[:-1])
        views = views._replace(result=mixing.result)
    return found, views


def views_at_products(found: AttentionNodes[ir.Node], shapes: Shapes, packed_heads: int) -> ProductViews:
    tensors = [*found.product.inputs, found.mix.outputs[0], found.mix.inputs[1]]
    layouts = []
    rank = shapes.rank(found.product.outputs[0])
    if rank in _MATMUL_EQUATIONS and shapes.rank(found.mix.inputs[0]) == rank:
        query, key, scores = axis_labels(found.product, rank)
        probabilities, value, result = axis_labels(found.mix, rank)
        layouts = [*_layouts(scores, query, key), *_layouts(probabilities, result, value)]
    if [len(layout) for layout in layouts] != [shapes.rank(tensor) for tensor in tensors]:
        near_miss("its tensors are not known to be [batch, heads, tokens, size], or to have three such dims")
    return ProductViews(*(Heads.of(shapes, tensor, layout, packed_heads) for tensor, layout in zip(tensors, layouts)))


def axis_labels(product: ir.Node, rank: int) -> list[str]:
    """Those of its two inputs and of its output, as in an Einsum's equation."""
    equation = attribute(product, "equation", _MATMUL_EQUATIONS[rank])
    equation = equation.replace(" ", "").replace("...", _FOR_ELLIPSIS[rank])
    labels = re.split(",|->", equation)
    return labels if len(labels) == 3 else ["", "", ""]


def _layouts(scores: str, by_query: str, by_key: str) -> list[Layout]:
    """Of a product's two other tensors, which have a place for each query and for each key. Empty if they do not."""
    head_size = set(by_query) - set(scores)
    if len(scores) < 3 or len(head_size) != 1:
        return []
    letter_of = dict(zip(scores, _LEADING_LETTERS[min(len(scores), 4)]))
    letter_of[head_size.pop()] = "d"
    every_letter = sorted([*letter_of.values(), "t"])
    layouts = []
    for labels, tokens in ((by_query, scores[-2]), (by_key, scores[-1])):
        layout = tuple("t" if label == tokens else letter_of.get(label, "") for label in labels)
        if sorted(layout) != every_letter:
            return []
        layouts.append(layout)
    return layouts
