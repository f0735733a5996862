"""Builds the Attention node for a block that matched."""

from __future__ import annotations

import math

import onnx_ir as ir

from ....rewriting.site import Replacement, Site
from ..heads import Heads
from ..layouts import HEADS_FIRST, JOINED
from .masks import shared_mask, token_count
from .matching import Block
from .repeats import repeat_heads

_SCALE_ROUNDING = 2e-7  # a scale is the product of a few numbers that were each rounded to float32


def build(block: Block, site: Site) -> Replacement:
    op = site.op
    operands = block.operands
    is_joined = operands.layout == JOINED
    site.change = "Attention fused"
    site.move_to(operands.result.value)

    query = site.cast(operands.query.build(op, operands.layout), block.dtype)
    key = site.cast(operands.key.build(op, operands.layout), block.dtype)
    value = site.cast(operands.value.build(op, operands.layout), block.dtype)
    if block.repeats_heads:
        key = _with_every_head(site, key, operands.key, operands.query)
        value = _with_every_head(site, value, operands.value, operands.query)
    pasts = [past.build(op, HEADS_FIRST) for past in operands.pasts]
    if _mask_may_broadcast_a_key(site, block):
        key = _with_tokens_of(site, value, key)

    is_causal = _is_only_causal(block)
    mask = None
    if block.steps and not is_causal:
        past_key = pasts[0] if pasts else None
        mask = shared_mask(site, block.steps, query, key, past_key, block.guarded)
        key, value = mask.lengthen(site, key, value)
    bias = mask.value if mask else None
    query, key, value = _broadcast(site, block, query, key, value, bias)

    has_wider_softmax = block.dtype == ir.DataType.FLOAT16 and block.softmax_dtype != ir.DataType.FLOAT16
    fused, *presents = op.Attention(
        query,
        key,
        value,
        bias,
        *pasts,
        outputs=1 + len(pasts),
        is_causal=1 if is_causal else None,
        scale=None if _has_default_scale(block) else block.scale,
        softcap=block.softcap,
        softmax_precision=int(ir.DataType.FLOAT) if has_wider_softmax else None,
        q_num_heads=operands.query.sizes["h"] if is_joined else None,
        kv_num_heads=operands.key.sizes["h"] if is_joined else None,
    )
    if mask:
        fused = mask.weigh(site, fused, is_joined)
    for cache, present in zip(operands.caches, presents):
        site.space.editor.redirect(cache.value, cache.restore(op, present, HEADS_FIRST))
        site.space.editor.remove_if_unused(cache.value)
    fused = site.cast(fused, site.dtype(operands.result.value))
    return operands.result.restore(op, fused, operands.layout)


def _with_every_head(site: Site, tensor: ir.Value, view: Heads, query: Heads) -> ir.Value:
    few_heads = view.sizes["h"]
    heads = query.sizes["h"]
    assert isinstance(few_heads, int) and isinstance(heads, int)
    return tensor if few_heads == heads else repeat_heads(site.op, tensor, few_heads, heads)


def _is_only_causal(block: Block) -> bool:
    """Whether `is_causal` can stand for the whole mask."""
    kinds = [step.kind for step in block.steps]
    return kinds == ["causal"] and block.operands.query.sizes["t"] == block.operands.key.sizes["t"]


def _has_default_scale(block: Block) -> bool:
    head_size = block.operands.query.sizes["d"]
    return isinstance(head_size, int) and math.isclose(block.scale, head_size**-0.5, rel_tol=_SCALE_ROUNDING)


def _mask_may_broadcast_a_key(site: Site, block: Block) -> bool:
    """A mask would stretch the score of a single key over all the values."""
    key = block.operands.key
    if not block.steps or block.operands.caches or key.cache_parts():
        return False
    return not site.shapes.symbols.covers([key.sizes["t"]], [block.operands.value.sizes["t"]])


def _broadcast(
    site: Site, block: Block, query: ir.Value, key: ir.Value, value: ir.Value, mask: ir.Value | None
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """MatMul and Add broadcast a batch of 1, and a single query, but Attention does not."""
    if mask is not None:
        queries = (site.dims(query) or ())[-2:-1]
        if not site.shapes.symbols.covers(queries, [block.operands.result.sizes["t"]]):
            query = _with_tokens_of(site, mask, query)
    query = _with_rows_of(site, block, key, query)
    query = _with_rows_of(site, block, value, query)
    if block.operands.caches:  # which fix the batch of the keys and values
        return query, key, value
    if mask is not None and site.shapes.rank(mask) == 4:
        query = _with_rows_of(site, block, mask, query)
    key = _with_rows_of(site, block, query, key)
    value = _with_rows_of(site, block, query, value)
    return query, key, value


def _with_tokens_of(site: Site, source: ir.Value, tensor: ir.Value) -> ir.Value:
    return site.op.Expand(tensor, site.op.Concat(token_count(site.op, source), [1], axis=0))


def _with_rows_of(site: Site, block: Block, source: ir.Value, tensor: ir.Value) -> ir.Value:
    """`tensor`, expanded to the batch of `source` unless it is known to have all the rows."""
    covers = site.shapes.symbols.covers
    own_batch = (site.dims(tensor) or ())[:1]
    source_batch = (site.dims(source) or ())[:1]
    if covers(own_batch, [block.operands.result.sizes["b"]]) or covers(own_batch, source_batch):
        return tensor
    ones = [1] * (len(block.operands.layout) - 1)
    return site.op.Expand(tensor, site.op.Concat(site.op.Shape(source, start=0, end=1), ones, axis=0))
