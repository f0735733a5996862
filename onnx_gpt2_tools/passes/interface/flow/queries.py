"""How a selection of tokens passes attention: on the side of the queries, while the keys and values stay whole.

Each query's result follows from that query and its row of the mask, so the queries are a lane: an axis along which
attention works slice by slice. A fused op has that lane here, and not with its others, since whoever follows a text's
tokens must follow them into the keys too. Attention that is spelt out has it through the lanes of its small ops.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from .... import ops
from ....graph.values import constant_tensor, full_op_type, is_op, is_used, only_reader, producer
from ....rewriting.attention import AttentionNodes, GraphAccess, find_attention
from .lanes import Lane
from .traced_node import TracedNode


class _FusedAttention(NamedTuple):
    mask: int  # the index of the input that has the queries on its last axis but one
    input_count: int  # those behind these say where the queries stand among the keys
    causal_attribute: str
    plain_attributes: set[str]  # those that treat all queries alike


_FUSED = {
    "Attention": _FusedAttention(
        mask=3,
        input_count=6,
        causal_attribute="is_causal",
        plain_attributes={
            "kv_num_heads",
            "q_num_heads",
            "qk_matmul_output_mode",
            "scale",
            "softcap",
            "softmax_precision",
        },
    ),
    "com.microsoft.MultiHeadAttention": _FusedAttention(
        mask=5,
        input_count=8,
        causal_attribute="unidirectional",
        plain_attributes={"mask_filter_value", "num_heads", "scale"},
    ),
}
_PADDING_MASK = 4  # of MultiHeadAttention
_SCORES = 3  # the output behind the two caches

# Fused


def query_lane(traced: TracedNode, is_last_query: bool) -> Lane | None:
    """It leads to the first output only. The caches that the op gives do not depend on the queries.

    A causal op hides keys by a query's place, which a selection changes. The last query sees every key, though, so it
    can be had from an op that is causal no longer: see `see_every_key`.
    """
    node = traced.node
    fused = _FUSED.get(full_op_type(node))
    if fused is None or not _has_plain_form(traced, fused):
        return None
    tokens = traced.rank() - 2
    has_a_key_for_each_query = traced.rank(1) == traced.rank() and traced.dims(1)[tokens] == traced.dims()[tokens]
    if traced.attribute(fused.causal_attribute) and not (is_last_query and has_a_key_for_each_query):
        return None
    return Lane({0: tokens, fused.mask: traced.rank(fused.mask) - 2}, [tokens])


def _has_plain_form(traced: TracedNode, fused: _FusedAttention) -> bool:
    node = traced.node
    if any(node.inputs[fused.input_count :]) or any(map(is_used, node.outputs[_SCORES:])):
        return False
    if not set(node.attributes) <= {fused.causal_attribute, *fused.plain_attributes}:
        return False
    if is_op(node, "Attention"):
        return True
    is_packed = traced.rank() != 3 or traced.rank(1) not in (3, 4)  # queries with keys, or keys with values
    return not is_packed and traced.rank(_PADDING_MASK) <= 2


def see_every_key(attention: ir.Node) -> None:
    attention.attributes.pop(_FUSED[full_op_type(attention)].causal_attribute, None)


# Spelt out


class SpeltOut(NamedTuple):
    """A block of attention. To keep it fit for `fuse`, a selection passes all of its nodes or none."""

    nodes: set[ir.Node]  # from the product of queries and keys to where the heads are joined
    has_causal_table: bool  # `fuse` knows such a mask only while it has all its rows


def spelt_out_attention(graph: ir.Graph) -> Iterator[SpeltOut]:
    access = GraphAccess[ir.Node](
        inputs=lambda node: node.inputs,
        producer=lambda value: value and value.producer(),
        is_weight=lambda value: not value or value.is_initializer(),
    )
    for found in find_attention(graph, access, ("MatMul", "Einsum")):
        nodes = {found.product, *found.before, found.softmax, *found.after, found.mix, *_joining_of_heads(found)}
        masking = (node for node in found.before if is_op(node, "Mul", "Where"))
        yield SpeltOut(nodes, any(_is_slice_of_table(value) for node in masking for value in node.inputs))


def _joining_of_heads(found: AttentionNodes[ir.Node]) -> Iterator[ir.Node]:
    node = only_reader(found.mix.outputs[0])
    while node is not None and is_op(node, "Transpose", *ops.RESHAPES):
        yield node
        node = only_reader(node.outputs[0])


def _is_slice_of_table(value: ir.Value | None) -> bool:
    is_sliced = False
    while node := producer(value, "Slice", "Cast", "Identity"):
        is_sliced = is_sliced or is_op(node, "Slice")
        value = node.inputs[0]
    return is_sliced and constant_tensor(value) is not None
