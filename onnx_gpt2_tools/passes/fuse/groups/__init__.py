"""Grouped-query attention without repeating the keys and values, in any opset.

Exporters copy each head of the keys and values for every head of queries in its group, which with a cache is most of
attention's work. The groups can instead be folded into the rows of the other operand, which takes only Reshapes:
[batch, heads, tokens, size] has its entries in the same order as [batch, few heads, group * tokens, size].

`folding` does that for each of the two products by itself, so what lies between them plays no part. `unfolding` undoes
it for a pass that must see the tokens on an axis of their own. `fuse-attention` reads either form.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from ....rewriting.base import Log
from ....rewriting.driver import Rewrite, apply_and_log, apply_at
from ....rewriting.site import Site
from ....rewriting.workspace import Workspace
from .folding import fold_groups, may_read_repeats
from .unfolding import may_be_folded, unfold_groups


class FuseGroupedHeads(Rewrite):
    """Multiply by keys and values as they are, and not by a copy for each head of their group.

    It works in any opset, where Attention is not fused. The groups are folded into the rows of the queries, and a scale
    of the keys moves to the queries, so the cache is neither repeated nor scaled, whatever the mask. `fuse-attention`
    and `add-cache` take the result as they take the original. An Expand stays if it may also stretch keys that have no
    cache, as when torch.export reads their length off the mask.

        MatMul(q[b, 8, t, d], repeat(kT[b, 2, d, s]))
            ->  Reshape(MatMul(Reshape(q, [b, 2, 4 * t, d]), kT), [b, 8, t, s])
    """

    def rewrite(self, space: Workspace) -> None:
        products = [node for node in space.nodes("MatMul", "Einsum") if may_read_repeats(node)]
        for product in products:
            apply_and_log(fold_groups, space.trusting, product)
        if products:
            space.model.graph.sort()  # products share their Reshapes' targets


@contextmanager
def groups_unfolded(model: ir.Model) -> Iterator[None]:
    """Inside it, heads are repeated. Afterwards they are folded again, if any were."""
    space = Workspace(model, Log())
    products = [node for node in space.nodes("MatMul") if may_be_folded(node)]
    unfolded = [apply_at(Site(space.trusting, product), unfold_groups) for product in products]
    yield
    if any(unfolded):
        FuseGroupedHeads().apply(model, Log())
