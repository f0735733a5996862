"""Which entries of a node's results are wrong, for the ops that do more than work entry by entry.

An entry is wrong if skipping tokens may change it. Along a lane it stays in its slice, and along any other axis it
spoils all. The exceptions are what makes padding harmless: a softmax or a maximum passes over the entries that a mask
hides, a product over those that meet a zero, and a cut over those that it drops.

An outcome also says whether the node spreads: whether it hands wrong entries on to places that had none of their own.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from .... import ops
from ....graph.values import full_op_type, is_op
from ..flow.lanes import Lane, lanes
from ..flow.traced_node import TracedNode
from .entries import Entries, compact, hidden, multiply

Given = Mapping[int, Entries]  # a node's operands, by index
FLOAT_PRODUCTS = ("MatMul", "Einsum", "com.microsoft.FusedMatMul")
_QUERIES, _KEYS, _VALUES, MASK_OF_ATTENTION, _PAST_KEYS, _PAST_VALUES = range(6)


class Outcome(NamedTuple):
    results: list[Entries]
    spreads: bool = False
    nan_rows: np.ndarray | None = None  # where a softmax is masked whole with minus infinity


def along_lanes(traced: TracedNode, given: Given) -> Outcome:
    """For any op. One that is unknown has no lanes."""
    found = lanes(traced) or []
    results = []
    spreads = False
    for number, value in enumerate(traced.node.outputs):
        rank = len(traced.trace.dims(value))
        wrong = Entries.right(rank).wrong
        for index, entries in given.items():
            moves = _moves(found, index, number)
            mixed = tuple(axis for axis in range(entries.wrong.ndim) if axis not in moves)
            spreads |= any(entries.wrong.shape[axis] > 1 for axis in mixed)
            wrong = wrong | _moved(entries.wrong.any(axis=mixed, keepdims=True), moves, rank)
        results.append(Entries.of(wrong))
    return Outcome(results, spreads)


def _moves(found: Sequence[Lane], index: int, output: int = 0) -> dict[int, int]:
    """For each axis of an input that lies on a lane, that of an output."""
    moves: dict[int, int] = {}
    for lane in found:
        if lane.inputs.get(index, -1) >= 0 and output < len(lane.outputs):
            moves.setdefault(lane.inputs[index], lane.outputs[output])
    return moves


def _moved(array: np.ndarray, moves: Mapping[int, int], rank: int) -> np.ndarray:
    """The array with its axes in new places. Those that `moves` does not name must have a dim of 1."""
    shape = [1] * rank
    for source, target in moves.items():
        shape[target] = array.shape[source]
    order = sorted(range(array.ndim), key=lambda axis: moves.get(axis, rank))
    return array.transpose(order).reshape(shape)


def _in_full(array: np.ndarray, traced: TracedNode, index: int = 0) -> np.ndarray:
    return np.broadcast_to(array, traced.dims(index))


# Moving entries


def reshaped(traced: TracedNode, given: Given) -> Outcome:
    def reshape(array: np.ndarray) -> np.ndarray:
        if array.size == 1:
            return array.reshape([1] * traced.result_rank)
        return _in_full(array, traced).reshape(traced.result_dims)

    return Outcome([given[0].arranged(reshape)])


def transposed(traced: TracedNode, given: Given) -> Outcome:
    return Outcome([given[0].arranged(lambda array: array.transpose(traced.permutation()))])


def joined(traced: TracedNode, given: Given) -> Outcome:
    """By a Concat."""

    def join(parts: list[np.ndarray]) -> np.ndarray:
        return _concatenated(parts, [traced.dims(index)[traced.axis()] for index in given], traced.axis())

    wrong = join([entries.wrong for entries in given.values()])
    zero = join([entries.zero for entries in given.values()])
    offset = join([entries.offset for entries in given.values()])
    return Outcome([Entries(wrong, zero, offset)])


def _concatenated(parts: list[np.ndarray], lengths: list[int], axis: int) -> np.ndarray:
    shape = list(np.broadcast_shapes(*((*part.shape[:axis], 1, *part.shape[axis + 1 :]) for part in parts)))
    widened = [
        np.broadcast_to(part, [*shape[:axis], length, *shape[axis + 1 :]]) for part, length in zip(parts, lengths)
    ]
    return np.concatenate(widened, axis)


def picked(traced: TracedNode, given: Given) -> Outcome:
    """By a Gather, a Slice or the like, whose other operands are known. It is run on ones for the wrong entries."""
    dtype = traced.trace.dtype(traced.input())
    marks = _in_full(given[0].wrong, traced).astype(dtype.numpy() if dtype else np.float32)
    settings = {
        traced.input(index): np.ascontiguousarray(_in_full(entries.content, traced, index)).reshape(traced.dims(index))
        for index, entries in given.items()
        if entries.content is not None
    }
    results = traced.trace.contents_if(traced.node.outputs, settings | {traced.input(): marks})
    return Outcome([Entries.of(result != 0) for result in results], spreads=True)


# Passing entries over


def softmax(traced: TracedNode, given: Given) -> Outcome:
    scores = given[0]
    axes = _mixed_axes(traced)
    is_hidden = hidden(scores.offset, axes)
    wrong, spreads = _any_of(scores.wrong, is_hidden, axes)
    weights = Entries(wrong, is_hidden, Entries.right(traced.rank()).offset)
    is_guarded = any(is_op(reader, "IsNaN") for reader in traced.node.outputs[0].consumers())
    return Outcome([weights], spreads, None if is_guarded else _nan_rows(scores.offset, axes))


def extreme(traced: TracedNode, given: Given) -> Outcome:
    """A ReduceMax, a ReduceMin, an ArgMax or an ArgMin."""
    values = given[0]
    axes = _mixed_axes(traced)
    sign = 1 if traced.node.op_type.endswith("Max") else -1
    wrong, spreads = _any_of(values.wrong, hidden(sign * values.offset, axes), axes)
    result = Entries.of(wrong)
    if is_op(traced.node, *ops.REDUCTIONS):
        result = Entries(wrong, result.zero, sign * (sign * values.offset).max(axis=axes, keepdims=True))
    moves = _moves(lanes(traced) or [], 0)
    return Outcome([result.arranged(partial(_moved, moves=moves, rank=traced.result_rank))], spreads)


def _mixed_axes(traced: TracedNode) -> tuple[int, ...]:
    moves = _moves(lanes(traced) or [], 0)
    return tuple(axis for axis in range(traced.rank()) if axis not in moves)


def _any_of(wrong: np.ndarray, passed_over: np.ndarray, axes: tuple[int, ...]) -> tuple[np.ndarray, bool]:
    """Where any entry that counts along these axes is wrong, and whether it is ever only some of them."""
    some = (wrong & ~passed_over).any(axis=axes, keepdims=True)
    every = (wrong | passed_over).all(axis=axes, keepdims=True)
    return some, bool((some & ~every).any())


def _nan_rows(offset: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    return ~np.isfinite(offset.max(axis=axes, keepdims=True))


def product(traced: TracedNode, given: Given) -> Outcome:
    """Both factors are laid out as [the result's axes, the summed axis], and multiplied entry by entry."""
    rank = traced.result_rank
    factors = []
    for index, entries in given.items():
        moves = _moves(lanes(traced) or [], index)
        summed = [axis for axis in range(traced.rank(index)) if axis not in moves]
        if len(summed) != 1 or len(given) != 2:
            return along_lanes(traced, given)
        factors.append(entries.arranged(partial(_moved, moves=moves | {summed[0]: rank}, rank=rank + 1)))
    wrong = multiply(*factors).wrong.any(axis=-1)
    left, right = ((factor.wrong | factor.zero).all(axis=-1) for factor in factors)
    return Outcome([Entries.of(wrong)], spreads=bool((wrong & ~left & ~right).any()))


def attention(traced: TracedNode, given: Given) -> Outcome:
    """The standard op. All is laid out as [batch, heads, queries, keys], and a token is wrong in every head or none."""
    past_length = traced.dims(_PAST_KEYS)[2] if traced.has_input(_PAST_KEYS) else 0
    lengths = [past_length, traced.dims(_KEYS)[-2]]
    offset = _offset_of_mask(traced, given.get(MASK_OF_ATTENTION), past_length)
    if offset is None or traced.has_input(_PAST_VALUES + 1):
        return along_lanes(traced, given)

    def wrong_tokens(*indices: int) -> np.ndarray:
        """As [batch, 1, tokens, 1]."""
        wrong = Entries.right(4).wrong
        for index in filter(traced.has_input, indices):
            by_head = given[index].wrong if traced.rank(index) == 4 else given[index].wrong[:, None]
            wrong = wrong | by_head.any(axis=(1, 3), keepdims=True)
        return wrong

    queries = wrong_tokens(_QUERIES)
    cache = _concatenated([wrong_tokens(_PAST_KEYS, _PAST_VALUES), wrong_tokens(_KEYS, _VALUES)], lengths, axis=2)
    scores = queries | cache.swapaxes(2, 3)
    by_head, spreads = _any_of(scores, hidden(offset, [3]), (3,))
    result = by_head if traced.result_rank == 4 else by_head.any(axis=1)
    results = [Entries.of(wrong) for wrong in (result, cache, cache, scores | by_head)]
    return Outcome(results[: len(traced.node.outputs)], spreads, _nan_rows(offset, (3,)))


def _offset_of_mask(traced: TracedNode, mask: Entries | None, past_length: int) -> np.ndarray | None:
    """What Attention adds to its scores. None if its mask is wrong in places, or does not cover all keys."""
    queries = traced.dims(_QUERIES)[-2]
    keys = past_length + traced.dims(_KEYS)[-2]
    offset = Entries.right(4).offset
    if mask is not None:
        if mask.wrong.any() or traced.dims(MASK_OF_ATTENTION)[-1] != keys:
            return None
        mask = mask.with_rank(4)
        is_boolean = mask.content is not None and mask.content.dtype == bool
        offset = np.where(mask.zero, -np.inf, 0) if is_boolean else mask.offset
    if traced.attribute("is_causal"):
        offset = offset + np.where(np.tri(queries, keys, past_length, dtype=bool), 0, -np.inf)
    return compact(offset)


def outcome(traced: TracedNode, given: Given) -> Outcome:
    node = traced.node
    op_type = full_op_type(node)
    if op_type in _RULES and not any(entries.wrong.any() for entries in _settings(traced, given)):
        return _RULES[op_type](traced, given)
    found = along_lanes(traced, given)
    has_known_settings = all(entries.content is not None for index, entries in given.items() if index)
    if found.spreads and op_type in PICKS and has_known_settings:
        return picked(traced, given)
    return found


def _settings(traced: TracedNode, given: Given) -> list[Entries]:
    """The operands that say where a node works, such as its axes."""
    has_settings = is_op(traced.node, *ops.RESHAPES, *ops.REDUCTIONS)
    return [entries for index, entries in given.items() if index and has_settings]


PICKS = ops.GATHERS | ops.CUTS | {"Pad", "Tile"}
_RULES = {
    **dict.fromkeys(ops.RESHAPES, reshaped),
    **dict.fromkeys(FLOAT_PRODUCTS, product),
    **dict.fromkeys(("ReduceMax", "ReduceMin", *ops.ARG_REDUCTIONS), extreme),
    "Transpose": transposed,
    "Concat": joined,
    "Softmax": softmax,
    "Attention": attention,
}
