"""Folds the groups of heads into the rows of a product whose other operand is repeated for them.

The operand with a row for each query, be it the queries or the probabilities, is called the rows. The other, the keys
or the values, is called shared. The result has a row for each query too.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from .... import ops
from ....graph.dims import Dim
from ....graph.values import constant_tensor, is_op, producer
from ....rewriting.site import Replacement, Site
from ..attention.products import axis_labels
from ..attention.repeats import first_unrepeated
from ..heads import Heads
from ..layouts import HEADS_FIRST, TOKENS_LAST, Layout

_RANK = len(HEADS_FIRST)
_BETWEEN_REPEAT_AND_PRODUCT = ops.RESHAPES | {"Transpose", "Mul", "Div"}


class _Product(NamedTuple):
    rows: Heads
    shared: Heads
    shared_layout: Layout  # in which a MatMul takes it
    result: Heads


def may_read_repeats(product: ir.Node) -> bool:
    """A quick look, so that the dims of other models are not analysed."""
    for value in product.inputs if is_op(product, "Einsum") else product.inputs[1:]:
        while node := producer(value, *_BETWEEN_REPEAT_AND_PRODUCT):
            value = next((given for given in node.inputs if constant_tensor(given) is None), None)
        gather = producer(value, "Gather")
        indices = constant_tensor(gather.inputs[1]) if gather else None
        if producer(value, *ops.REPEATS) or (indices is not None and len(indices.shape) == 1):
            return True
    return False


def fold_groups(site: Site) -> Replacement:
    for product in _readings(site):
        if few := _before_repeating(site, product):
            site.change = "product of grouped heads folded into rows"
            return _build(site, product, few)
    return None


def _readings(site: Site) -> list[_Product]:
    """The ways to take the node as a product of heads: by keys or by values, and in an Einsum with either first."""
    tensors = [*site.inputs, site.node.outputs[0]]
    labels = axis_labels(site.node, _RANK)
    if len(tensors) != 3 or any(site.shapes.rank(tensor) != _RANK for tensor in tensors):
        return []
    readings = []
    for rows, shared in [(0, 1), (1, 0)] if is_op(site.node, "Einsum") else [(0, 1)]:
        for shared_layout in (HEADS_FIRST, TOKENS_LAST):
            layouts = _layouts(labels[rows], labels[shared], labels[2], shared_layout)
            views = [Heads.of(site.shapes, tensors[at], layout) for at, layout in zip((rows, shared, 2), layouts)]
            if views:
                readings.append(_Product(views[0], views[1], shared_layout, views[2]))
    return readings


def _layouts(rows: str, shared: str, result: str, shared_layout: Layout) -> list[Layout]:
    """Those of the three tensors, from the labels of their axes. Empty unless it is a product of matrices."""
    leading = [label for label in result if label in rows and label in shared]
    by_row = [label for label in rows if label not in shared]
    summed = [label for label in rows if label not in result]
    by_column = [label for label in shared if label not in rows]
    if len(leading) != 2 or not len(by_row) == len(summed) == len(by_column) == 1:
        return []
    layouts = []
    for labels, in_matmul, letters in (
        (rows, leading + by_row + summed, HEADS_FIRST),
        (shared, leading + summed + by_column, shared_layout),
        (result, leading + by_row + by_column, HEADS_FIRST),
    ):
        if sorted(labels) != sorted(set(in_matmul)):
            return []
        layouts.append(tuple(letters[in_matmul.index(label)] for label in labels))
    return layouts


def _before_repeating(site: Site, product: _Product) -> Heads | None:
    """The nearest view of the shared operand that has each head once, and that is simple to multiply by."""
    heads = product.rows.sizes["h"]
    dtype = site.shapes[product.rows.value].dtype
    if dtype is None or not dtype.is_floating_point() or heads != product.shared.sizes["h"]:
        return None
    few = first_unrepeated(product.shared.behind(through_scales=True), product.rows.sizes["b"])
    if few is None or few.sizes["h"] == heads:
        return None
    for view in few.behind():
        is_packed = "bh" in view.layout  # to part it takes opset 15
        if not is_packed and view.cost(product.shared_layout) < math.inf:
            return view
    return None


def _build(site: Site, product: _Product, few: Heads) -> ir.Value:
    op = site.op
    rows = product.rows
    shared = few.build(op, product.shared_layout)
    if few.scale == 1:
        left = rows.build(op, HEADS_FIRST)
    elif isinstance(rows.sizes["d"], int):  # the rows are no wider than a head, so scaling them spares the cache
        rows = _unscaled(rows)
        left = op.Mul(rows.build(op, HEADS_FIRST), site.like(rows.scale * few.scale, rows.value))
    else:
        left = rows.build(op, HEADS_FIRST)
        shared = op.Mul(shared, site.like(few.scale, few.value))

    folded_shape, unfolded_shape = _targets(site, rows, few.sizes["h"])
    folded = op.MatMul(op.Reshape(left, folded_shape), shared)
    return product.result.restore(op, op.Reshape(folded, unfolded_shape), HEADS_FIRST)


def _unscaled(view: Heads) -> Heads:
    """The view before its own scale, if it has one, so that one Mul does for both."""
    earlier = list(view.behind(through_scales=True))[:2]
    return earlier[-1] if earlier[-1].scale != 1 else view


def _targets(site: Site, rows: Heads, few_heads: Dim) -> list[ir.Value]:
    """Of the Reshapes that fold and unfold. They name the number of rows, since a -1 fails on an empty tensor."""
    heads = rows.sizes["h"]
    tokens = rows.sizes["t"]
    assert isinstance(heads, int) and isinstance(few_heads, int)
    group = heads // few_heads
    if isinstance(tokens, int):
        return [site.const([0, few_heads, group * tokens, 0]), site.const([0, heads, tokens, 0])]

    def compute() -> list[ir.Value]:
        op = site.op
        count = site.size(rows.value, rows.layout.index("t"))
        folded = op.Concat([0, few_heads], op.Mul(count, [group]), [0], axis=0)
        return [folded, op.Concat([0, heads], count, [0], axis=0)]

    return site.once(("grouped rows", heads, few_heads, tokens), compute)
