"""Which entries of a fused attention's results are wrong, that is, may change when tokens are skipped.

A query's result is wrong if the query is, or a key or a value that its masks let it see. All is laid out as
[batch, heads, queries, keys], and a token counts as wrong in every head or in none.
"""

from __future__ import annotations

import numpy as np

from ....graph.values import full_op_type
from ..cache.fused import FUSED_OPS, KEYS, QUERIES, VALUES, FusedOp
from ..flow.traced_node import TracedNode
from .entries import Entries, hidden
from .mixing import Given, Outcome, along_lanes, any_along, any_of, concatenated, rows_of_nan

_RANK = 4
_KEY_AXIS = (3,)
_USUAL_FILTER_VALUE = -1e4  # what ONNX Runtime's op adds for a key that its mask of [batch, keys] hides


def fused_attention(traced: TracedNode, given: Given) -> Outcome:
    fused = FUSED_OPS[full_op_type(traced.node)]
    past_keys = fused.past_keys
    past_values = past_keys + 1
    has_usual_inputs = given.keys() >= {QUERIES, KEYS, VALUES} and max(given) <= past_values
    if not has_usual_inputs or traced.rank(KEYS) > _RANK:
        return along_lanes(traced, given)
    past_length = traced.dims(past_keys)[2] if past_keys in given else 0
    offset = _offset(traced, given, fused, past_length)
    if offset is None:
        return along_lanes(traced, given)

    parts = [_wrong_tokens(given, past_keys, past_values), _wrong_tokens(given, KEYS, VALUES)]
    cache = concatenated(parts, [past_length, traced.dims(KEYS)[-2]], axis=2)
    scores = _wrong_tokens(given, QUERIES) | cache.swapaxes(2, 3)
    by_head, spreads = any_of(scores, hidden(offset, _KEY_AXIS), _KEY_AXIS)
    result = by_head if traced.result_rank == _RANK else any_along(by_head, (1,))[:, 0]
    results = [Entries.of(wrong) for wrong in (result, cache, cache, scores | by_head)]
    return Outcome(results, spreads, rows_of_nan(offset, _KEY_AXIS))


def _wrong_tokens(given: Given, *indices: int) -> np.ndarray:
    """Those of any of these inputs, as [batch, 1, tokens, 1]."""
    wrong = Entries.right(_RANK).wrong
    for index in given.keys() & indices:
        own = given[index].wrong
        by_head = own if own.ndim == _RANK else own[:, None]
        wrong = wrong | any_along(by_head, (1, 3))
    return wrong


def _offset(traced: TracedNode, given: Given, fused: FusedOp, past_length: int) -> np.ndarray | None:
    """What the op adds to its scores. None if a mask is wrong in places, or lacks an entry for each key."""
    query_count = traced.dims(QUERIES)[-2]
    key_count = past_length + traced.dims(KEYS)[-2]
    offset = Entries.right(_RANK).offset
    for index in given.keys() & fused.masks:
        mask = given[index]
        is_bias = index == fused.masks[-1]
        lists_lengths = not is_bias and traced.rank(index) == 1
        if mask.wrong.any() or lists_lengths or traced.dims(index)[-1:] != (key_count,):
            return None
        offset = offset + (_offset_of_bias(mask) if is_bias else _offset_of_key_mask(traced, mask))
    if traced.attribute(fused.causal_attribute):
        offset = offset + np.where(np.tri(query_count, key_count, past_length, dtype=bool), 0, -np.inf)
    return offset


def _offset_of_bias(mask: Entries) -> np.ndarray:
    mask = mask.with_rank(_RANK)
    is_boolean = mask.content is not None and mask.content.dtype == bool
    return np.where(mask.zero, -np.inf, 0) if is_boolean else mask.offset


def _offset_of_key_mask(traced: TracedNode, mask: Entries) -> np.ndarray:
    """It is [batch, keys] or [batch, queries, keys]."""
    is_hidden = np.expand_dims(mask.zero, (1, 2) if mask.zero.ndim == 2 else 1)
    return np.where(is_hidden, traced.attribute("mask_filter_value", _USUAL_FILTER_VALUE), 0)
