"""Chooses which tensor to keep of an attention's keys or values. That tensor is their slot in the cache.

On their way into attention, keys and values are often transposed and scaled, and their heads are repeated for groups of
queries. Any tensor on that way could be kept. The best one has the fewest heads, and is laid out as the cache is:
[batch, heads, tokens, features].
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .... import ops
from ....graph.values import attribute, full_op_type, input_at, is_op, producer
from ..flow.lanes import lanes
from ..flow.operands import operands
from ..flow.places import Place, places_after_reshape
from ..flow.traced_node import TracedNode
from .fused import FUSED_OPS, KEYS, VALUES
from .text import BATCH
from .tokens import Tokens

_CACHE_LAYOUT = (0, 1, 2, 3)
_REARRANGING = ("Transpose", "Identity", "Cast", *ops.REPEATS, *ops.RESHAPES)  # what can as well be done after a cache


@dataclass(frozen=True)
class CacheSlot:
    value: ir.Value  # the tensor to keep
    perm: tuple[int, ...]  # transposes it to [batch, any axes of heads, tokens, features]; empty to leave it as it is
    heads: int
    head_size: int
    chain: tuple[ir.Node, ...]  # the nodes that lead from it to where attention reads it


def best_slot(value: ir.Value, features: int, tokens: Tokens) -> CacheSlot:
    """For keys or values that attention reads as `value`, with a head's entries on the axis `features`."""

    def cost(slot: CacheSlot) -> tuple[int, bool, bool]:
        needs_reshape = len(slot.perm) != len(_CACHE_LAYOUT)
        needs_transpose = slot.perm != _CACHE_LAYOUT
        return slot.heads, needs_reshape, needs_transpose

    earliest_first = reversed(list(_possible_slots(value, features, tokens)))  # so that a tie goes to the unscaled one
    return min(earliest_first, key=cost)


def _possible_slots(value: ir.Value, features: int, tokens: Tokens) -> Iterator[CacheSlot]:
    """Back from `value`, for as long as the tokens and the features each have an axis of their own."""
    chain: tuple[ir.Node, ...] = ()
    while True:
        place = tokens.marks[value].new if value in tokens.marks else None
        if place is None or not place.is_alone:
            return
        yield _slot(value, place.axis, features, chain, tokens)
        node = value.producer()
        if node is None:
            return
        traced = TracedNode(node, tokens.trace)
        source = source_of(node, tokens)
        features_before = _axis_before(traced, source, features) if _only_rearranges(traced, source, tokens) else None
        if features_before is None:
            return
        chain = (node, *chain)
        value = source
        features = features_before


def _slot(value: ir.Value, token_axis: int, features: int, chain: tuple[ir.Node, ...], tokens: Tokens) -> CacheSlot:
    measures = tokens.measures
    dims = tokens.trace.dims(value)

    def unlikeness_to_batch(axis: int) -> tuple[bool, bool]:
        return not measures.grows(value, axis, BATCH), dims[axis] != measures.batch

    others = sorted((axis for axis in range(len(dims)) if axis not in (token_axis, features)), key=unlikeness_to_batch)
    batch_axis = others[:1]  # a model of one row may have none
    head_axes = sorted(others[1:])
    heads = math.prod(dims[axis] for axis in others) // measures.batch
    return CacheSlot(value, (*batch_axis, *head_axes, token_axis, features), heads, dims[features], chain)


def source_of(node: ir.Node, tokens: Tokens) -> ir.Value:
    """The node's first input that holds tokens."""
    return next(value for value in node.inputs if value is not None and value in tokens.marks)


def _only_rearranges(traced: TracedNode, source: ir.Value, tokens: Tokens) -> bool:
    """Whether the node only moves, repeats or scales the entries of `source`, and drops none."""
    node = traced.node
    trace = traced.trace
    others = [value for value in node.inputs if value is not source and value is not None]
    if any(other in tokens.marks for other in others):
        return False
    if math.prod(trace.dims(source)) > math.prod(traced.result_dims):
        return False
    if is_op(node, "Mul", "Div"):
        return all(math.prod(trace.dims(other)) == 1 for other in others)
    if is_op(node, "Gather"):
        return node.inputs[0] is source and not tokens.plans[node].is_indexed
    if is_op(node, "Concat"):
        return not others
    return is_op(node, *_REARRANGING)


def _axis_before(traced: TracedNode, source: ir.Value, result_axis: int) -> int | None:
    """The axis of `source` that becomes this one of the node's result, with nothing merged or repeated."""
    dims = traced.trace.dims(source)
    size = traced.result_dims[result_axis]
    if is_op(traced.node, *ops.RESHAPES):
        places = places_after_reshape(Place(result_axis), size, traced.result_dims, dims)
        return next((place.axis for place in reversed(places) if place.is_alone), None)
    index = traced.node.inputs.index(source)
    for lane in lanes(traced) or ():
        axis = lane.inputs.get(index, -1)
        if lane.result_axis == result_axis and axis >= 0 and dims[axis] == size:
            return axis
    return None


# Fused attention ops, which read [batch, heads, tokens, features] or [batch, tokens, heads * features]


def fused_slots(node: ir.Node, tokens: Tokens) -> tuple[CacheSlot, CacheSlot]:
    """For the keys and the values. If their heads are merely repeated, a standard Attention can do that by itself."""
    keys = _slot_as_given(node, KEYS, tokens)
    values = _slot_as_given(node, VALUES, tokens)
    if not is_op(node, "Attention"):
        return keys, values
    mask_dims = tokens.trace.dims(input_at(node, FUSED_OPS["Attention"].masks[-1]))
    has_mask_for_each_head = len(mask_dims) >= 3 and mask_dims[-3] != 1
    if has_mask_for_each_head:  # ONNX Runtime before 1.25 fails on such a mask beside groups of heads
        return keys, values
    fewer_keys = _before_repeating(keys, tokens)
    fewer_values = _before_repeating(values, tokens)
    if fewer_keys and fewer_values and fewer_keys.heads == fewer_values.heads:
        return fewer_keys, fewer_values
    return keys, values


def _slot_as_given(node: ir.Node, index: int, tokens: Tokens) -> CacheSlot:
    value = operands(node)[index]
    dims = tokens.trace.dims(value)
    if len(dims) == 4:
        return CacheSlot(value, perm=(), heads=dims[1], head_size=dims[-1], chain=())
    heads = attribute(node, FUSED_OPS[full_op_type(node)].heads_attribute)
    return CacheSlot(value, perm=(), heads=heads, head_size=dims[-1] // heads, chain=())


def _before_repeating(given: CacheSlot, tokens: Tokens) -> CacheSlot | None:
    """The slot of fewer heads that `given` repeats, each several times in a row, as the traced contents show."""
    trace = tokens.trace
    in_heads = given.value
    while len(trace.dims(in_heads)) == 3 and (merging := producer(in_heads, "Reshape", "Expand", "Identity")):
        in_heads = operands(merging)[0]
    dims = trace.dims(in_heads)
    if len(dims) != 4 or dims[-1] != given.head_size or in_heads not in tokens.marks:
        return None
    slot = best_slot(in_heads, 3, tokens)
    if slot.heads == given.heads or len(slot.perm) != 4:
        return None
    few, many = trace.contents([slot.value, given.value])
    if many.ndim == 3:
        many = many.reshape(*many.shape[:2], given.heads, -1).swapaxes(1, 2)
    repeated = np.repeat(few.transpose(slot.perm), given.heads // slot.heads, axis=1)
    return slot if few.dtype == many.dtype and np.array_equal(repeated, many) else None
