"""How attention, and ONNX Runtime's own ops for whole layers, act on symbolic dims.

onnx has no schema for the latter, so their rules must allow for missing inputs and attributes.
"""

from __future__ import annotations

import onnx_ir as ir

from .. import ops
from .dims import Dim
from .inferred import CannotRun, Inferred, NodeView, axis_of
from .shape_rules import RULES, shape_rule

__all__ = ["RULES"]

_NOTHING = Inferred()


def _with_width(data: Inferred, width: Dim | None, dtype: ir.DataType | None) -> Inferred:
    return Inferred(dtype, (*data.dims[:-1], width) if data.dims and width is not None else None)


@shape_rule("Attention")
def _attention(
    view: NodeView, query: Inferred, key: Inferred, value: Inferred, *rest: Inferred
) -> list[Inferred] | None:
    if query.dims is None or key.dims is None or value.dims is None:
        return None
    if not len(query.dims) == len(key.dims) == len(value.dims) >= 3:
        raise CannotRun
    width = value.dims[-1]
    if len(query.dims) == 3:
        width = view.symbols.quotient([width, view.attribute("q_num_heads", 1)], [view.attribute("kv_num_heads", 1)])
    pasts = rest[1:3]  # they follow the mask
    presents = [_extended(past, query.dims[0], key.dims[-2]) for past in pasts]
    return [_with_width(query, width, query.dtype), *presents]


def _extended(past: Inferred, batch: Dim, new_tokens: Dim) -> Inferred:
    if not past.dims or len(past.dims) != 4:
        return _NOTHING
    _, heads, tokens, head_size = past.dims
    return Inferred(past.dtype, (batch, heads, tokens + new_tokens, head_size))


@shape_rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", ops.RUNTIME_DOMAIN)
def _skip_norm(view: NodeView, data: Inferred, *_: Inferred) -> list[Inferred]:
    """The last output is the sum before the norm."""
    same = Inferred(data.dtype, data.dims)
    return [same, _NOTHING, _NOTHING, same]


@shape_rule("EmbedLayerNormalization", ops.RUNTIME_DOMAIN)
def _embed(
    view: NodeView, ids: Inferred, _: Inferred = _NOTHING, table: Inferred = _NOTHING, *__: Inferred
) -> Inferred:
    return Inferred(table.dtype, (*ids.dims, table.dims[-1]) if ids.dims and table.dims else None)


@shape_rule("QuantizeLinear", ops.RUNTIME_DOMAIN)
def _quantize(view: NodeView, data: Inferred, _: Inferred = _NOTHING, zero: Inferred = _NOTHING) -> Inferred:
    return Inferred(zero.dtype, data.dims)


@shape_rule("DequantizeLinear", ops.RUNTIME_DOMAIN)
def _dequantize(view: NodeView, data: Inferred, scale: Inferred = _NOTHING, *_: Inferred) -> Inferred:
    return Inferred(scale.dtype, data.dims)


@shape_rule("QLinearAdd QLinearMul", ops.RUNTIME_DOMAIN)
def _quantized_elementwise(view: NodeView, left: Inferred, *rest: Inferred) -> Inferred:
    return Inferred(left.dtype, view.symbols.broadcast_shapes(left.dims, rest[2].dims) if len(rest) > 2 else None)


@shape_rule(ops.PACKED_PRODUCTS)
def _packed_matmul(view: NodeView, data: Inferred, *_: Inferred) -> Inferred:
    return _with_width(data, view.attribute("N") if view.attribute("transB", 1) else view.attribute("K"), data.dtype)


@shape_rule("DynamicQuantizeMatMul MatMulIntegerToFloat", ops.RUNTIME_DOMAIN)
def _quantized_matmul(
    view: NodeView, data: Inferred, weight: Inferred = _NOTHING, scale: Inferred = _NOTHING, *_: Inferred
) -> Inferred:
    return _with_width(data, weight.dims[1] if weight.dims and len(weight.dims) == 2 else None, scale.dtype)


@shape_rule("FusedMatMul", ops.RUNTIME_DOMAIN)
def _fused_matmul(view: NodeView, left: Inferred, right: Inferred = _NOTHING, *_: Inferred) -> Inferred:
    moves_batch = view.attribute("transBatchA") or view.attribute("transBatchB")
    if moves_batch or not left.dims or not right.dims or min(len(left.dims), len(right.dims)) < 2:
        return Inferred(left.dtype)
    batch = view.symbols.broadcast_shapes(left.dims[:-2], right.dims[:-2]) or ()
    rows = left.dims[-1 if view.attribute("transA") else -2]
    columns = right.dims[-2 if view.attribute("transB") else -1]
    return Inferred(left.dtype, (*batch, rows, columns))


@shape_rule("GatherBlockQuantized", ops.RUNTIME_DOMAIN)
def _packed_gather(
    view: NodeView, table: Inferred, indices: Inferred = _NOTHING, scales: Inferred = _NOTHING, *_: Inferred
) -> Inferred:
    bits = view.attribute("bits", 4)
    if not table.dims or table.dtype is None or indices.dims is None or bits not in (2, 4, 8):
        return Inferred(scales.dtype)
    dims = (*table.dims[:-1], table.dims[-1] * (8 // bits if table.dtype == ir.DataType.UINT8 else 1))
    axis = axis_of(view.attribute("gather_axis", 0), len(dims))
    return Inferred(scales.dtype, dims[:axis] + indices.dims + dims[axis + 1 :])


@shape_rule("Attention", ops.RUNTIME_DOMAIN)
def _projecting_attention(view: NodeView, data: Inferred, weights: Inferred = _NOTHING, *_: Inferred) -> Inferred:
    if widths := view.attribute("qkv_hidden_sizes"):
        return _with_width(data, widths[-1], data.dtype)
    return _with_width(data, view.symbols.quotient(weights.dims[-1:], [3]) if weights.dims else None, data.dtype)


@shape_rule("MultiHeadAttention", ops.RUNTIME_DOMAIN)
def _multi_head_attention(
    view: NodeView, query: Inferred, _: Inferred = _NOTHING, value: Inferred = _NOTHING, *__: Inferred
) -> Inferred:
    if not (query.dims and value.dims and len(query.dims) == 3 and len(value.dims) in (3, 4)):  # they are packed
        return Inferred(query.dtype)
    return _with_width(query, value.dims[-1] * (value.dims[1] if len(value.dims) == 4 else 1), query.dtype)


@shape_rule("GroupQueryAttention", ops.RUNTIME_DOMAIN)
def _group_query_attention(view: NodeView, query: Inferred, *_: Inferred) -> Inferred:
    heads = view.attribute("num_heads")
    groups = view.attribute("kv_num_heads")
    if not (query.dims and heads and groups):
        return Inferred(query.dtype)
    has_own_keys = any(view.node.inputs[1:2])  # else the keys and values are packed behind the queries
    packed = heads if has_own_keys else heads + 2 * groups
    return _with_width(query, view.symbols.quotient([query.dims[-1], heads], [packed]), query.dtype)
