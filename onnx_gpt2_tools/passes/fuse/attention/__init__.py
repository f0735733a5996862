"""Scaled dot-product attention.

`matching` decides whether a block is what the op computes. For that, `products` finds the axes of its two MatMuls,
`scores` reads the steps between the first and the Softmax, and `operands` chooses the tensors that the op is given.
`repeats` and `folded` know the two spellings of grouped heads. `building` then writes the node, with a mask
from `masks`.

The result may meet another ONNX Runtime than the one that verified it, so only forms are written that every release
from 1.23.1 gets right. The pass's help lists the others.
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

    It matches self- and cross-attention by MatMul or Einsum, with heads on an axis of their own or flattened into the
    batch: any positive scale, a soft cap or any masks and biases, grouped heads, a cache, and float16 with scores cast
    up. ONNX Runtime 1.32 has a kernel at opsets 23 and 24 only, so put one of those first, or use optimize:opset=23.

    The op reads and gives [batch, tokens, width] where that saves Reshapes and Transposes, takes grouped heads without
    repeating them, and appends to the cache itself. Layers that mask alike share one mask, and a causal mask alone
    becomes is_causal. A batch of 1 or a single position is still broadcast where the original did so. Padded tokens
    keep their outputs, NaN included. A fill such as -10000 still has weight for a query that sees only padding, so on
    such a feed the keys and values are doubled to carry it. Attention is left as it is if:

    - its scores or probabilities are read elsewhere, or pass through dropout;
    - its heads lie on two axes, or are not known to agree;
    - its batch or tokens may run out although no input is empty, as behind Compress or x[:, 1:];
    - it has both a cache and a fill that needs doubled keys, which would copy the cache at every step.

    The result may meet another release of ONNX Runtime than the one that verified it, so it avoids what any since
    1.23.1 gets wrong:

    - grouped float16 heads get four dims: with three and no cache, the numbers are wrong up to 1.24;
    - grouped heads stay repeated beside a mask for each head, on which the kernel fails up to 1.24;
    - attention with both a soft cap and a mask is left, since up to 1.26 the cap is applied after the mask;
    - a query that sees no key is unmasked and its result multiplied by 0, where the model's IsNaN guard gave 0: up to
      1.27 the kernel gives NaN.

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
