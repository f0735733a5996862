"""Turns a product whose groups of heads are folded into its rows back into one that repeats its shared operand."""

from __future__ import annotations

import onnx_ir as ir

from ....graph.values import constant_tensor
from ....rewriting.site import Replacement, Site
from ..attention.folded import folded_product, reshapes_around
from ..attention.repeats import repeat_heads
from ..layouts import HEADS_FIRST


def may_be_folded(product: ir.Node) -> bool:
    """A quick look, so that the dims of other models are not analysed."""
    return reshapes_around(product) is not None and constant_tensor(product.inputs[1]) is None


def unfold_groups(site: Site) -> Replacement:
    folded = folded_product(site.node, site.shapes)
    if folded is None:
        return None
    op = site.op
    shared = site.input(1)
    site.move_to(folded.result.value)
    repeated = repeat_heads(op, shared, folded.few_heads, folded.heads)
    product = op.MatMul(folded.rows.build(op, HEADS_FIRST), repeated)
    return folded.result.restore(op, product, HEADS_FIRST)
