"""Builds the Attention node for a block that matched."""

from __future__ import annotations

import math

import onnx_ir as ir

from ....rewriting.site import Replacement, Site
from ..heads import HEADS_FIRST, JOINED
from .masks import shared_mask
from .matching import Block


def build(block: Block, site: Site) -> Replacement:
    op, operands = site.op, block.operands
    query, key, result = operands.query, operands.key, operands.result
    site.change = "Attention fused"
    site.move_to(result.value)
    q, k, v = (site.cast(view.build(op, operands.layout), block.dtype) for view in (query, key, operands.value))
    pasts = [past.build(op, HEADS_FIRST) for past in operands.pasts]
    has_every_key = key.cached() or site.shapes.symbols.covers([key.sizes["t"]], [operands.value.sizes["t"]])
    if block.steps and not pasts and not has_every_key:  # a mask would broadcast a single one
        k = op.Expand(k, op.Concat(op.Shape(v, start=-2, end=-1), [1], axis=0))

    causal = [step.kind for step in block.steps] == ["causal"] and query.sizes["t"] == key.sizes["t"]
    shared = None
    mask = None
    if block.steps and not causal:
        shared = shared_mask(site, block.steps, q, k, next(iter(pasts), None), block.guarded)
        mask = shared.value
        k, v = shared.lengthen(site, k, v)
    size, is_joined = query.sizes["d"], operands.layout == JOINED
    usual_scale = isinstance(size, int) and math.isclose(block.scale, size**-0.5, rel_tol=2e-7)
    widens = block.dtype == ir.DataType.FLOAT16 != block.softmax_dtype
    fused, *presents = op.Attention(
        *_broadcast(site, block, [q, k, v], mask),
        mask,
        *pasts,
        outputs=1 + len(pasts),
        is_causal=1 if causal else None,
        scale=None if usual_scale else block.scale,
        softcap=block.softcap,
        softmax_precision=int(ir.DataType.FLOAT) if widens else None,
        q_num_heads=query.sizes["h"] if is_joined else None,
        kv_num_heads=key.sizes["h"] if is_joined else None,
    )
    if shared:
        fused = shared.weigh(site, fused, is_joined)
    for cache, present in zip(operands.caches, presents):
        site.space.editor.redirect(cache.value, cache.restore(op, present, HEADS_FIRST))
        site.space.editor.remove_if_unused(cache.value)
    return result.restore(op, site.cast(fused, site.dtype(result.value)), operands.layout)


def _broadcast(site: Site, block: Block, operands: list[ir.Value], mask: ir.Value | None) -> list[ir.Value]:
    """MatMul and Add broadcast a batch of 1, and a single query, but Attention does not."""
    op, covers, sizes = site.op, site.shapes.symbols.covers, block.operands.result.sizes
    query, *rest = operands

    def with_rows_of(source: ir.Value, value: ir.Value) -> ir.Value:
        own, other = ((site.dims(tensor) or ())[:1] for tensor in (value, source))
        if covers(own, [sizes["b"]]) or covers(own, other):
            return value
        ones = [1] * (len(block.operands.layout) - 1)
        return op.Expand(value, op.Concat(op.Shape(source, start=0, end=1), ones, axis=0))

    if mask is not None and not covers((site.dims(query) or ())[-2:-1], [sizes["t"]]):
        query = op.Expand(query, op.Concat(op.Shape(mask, start=-2, end=-1), [1], axis=0))
    has_cache = bool(block.operands.caches)  # which fixes the batch of the keys and values
    for source in rest + ([mask] if mask is not None and site.shapes.rank(mask) == 4 and not has_cache else []):
        query = with_rows_of(source, query)
    return [query, *(value if has_cache else with_rows_of(query, value) for value in rest)]
