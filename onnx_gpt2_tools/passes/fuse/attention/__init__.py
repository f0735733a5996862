"""Scaled dot-product attention.

`matching` decides whether a block is what the op computes. For that, `products` finds the axes of its two MatMuls,
`scores` reads the steps between the first and the Softmax, and `operands` chooses the tensors that the op is given.
`repeats` and `folded` know the two spellings of grouped heads. `building` then writes the node, with a mask
from `masks`.

The result may meet another ONNX Runtime than the one that verified it, so only forms are written that every release
from 1.23.1 gets right. docs/installing.md lists the others.
"""

from __future__ import annotations

from functools import partial

import onnx_ir as ir

from ....rewriting.attention import GraphAccess, find_attention
from ....rewriting.driver import Rewrite, apply_and_log
from ....rewriting.site import Declined, Site
from ....rewriting.workspace import Workspace
from ...cleanup.attention_widths import declare_attention_widths
from .building import build
from .matching import match


class FuseAttention(Rewrite):
    """Replace attention by the op (opset 23), with its scale, cap, masks, heads and key/value cache.

    MatMul(Softmax(Where(causal, MatMul(q, kT) / 8, -inf) + padding), v)  ->  Attention(q, k, v, mask)
    """

    def rewrite(self, space: Workspace) -> None:
        order = {node: index for index, node in enumerate(space.nodes())}
        fused = []
        for found in find_attention(order, _ACCESS, ("MatMul", "Einsum")):
            try:
                block = match(found, Site(space.trusting, found.softmax), order)
            except Declined as reason:
                space.log.declined(found.softmax, str(reason))
            else:
                apply_and_log(partial(build, block), space.trusting, found.mix)
                fused.append(block)
        declare_attention_widths.rewrite(space.trusting if fused else space)
        if any(block.operands.caches for block in fused):
            space.model.graph.sort()  # whatever read a cache now comes after the Attention that extends it


def _standard_producer(value: ir.Value | None) -> ir.Node | None:
    node = None if value is None else value.producer()
    return None if node is None or node.domain else node


_ACCESS = GraphAccess[ir.Node](
    inputs=lambda node: node.inputs,
    producer=_standard_producer,
    is_weight=lambda value: not value or value.is_initializer(),
)
