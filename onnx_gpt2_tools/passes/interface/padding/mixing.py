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
from ....graph.values import is_op
from ..flow.lanes import Lane, lanes
from ..flow.traced_node import TracedNode
from .entries import Entries, hidden, multiply

Given = Mapping[int, Entries]  # a node's operands, by index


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
            wrong = wrong | _moved(any_along(entries.wrong, mixed), moves, rank)
        results.append(Entries.of(wrong))
    return Outcome(results, spreads)


def any_along(flags: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """It leaves a dim of 1 on those axes."""
    return np.asarray(flags.any(axis=axes, keepdims=True))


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
        return concatenated(parts, [traced.dims(index)[traced.axis()] for index in given], traced.axis())

    wrong = join([entries.wrong for entries in given.values()])
    zero = join([entries.zero for entries in given.values()])
    offset = join([entries.offset for entries in given.values()])
    return Outcome([Entries(wrong, zero, offset)])


def concatenated(parts: list[np.ndarray], lengths: list[int], axis: int) -> np.ndarray:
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
    wrong, spreads = any_of(scores.wrong, is_hidden, axes)
    weights = Entries(wrong, is_hidden, Entries.right(traced.rank()).offset)
    is_guarded = any(is_op(reader, "IsNaN") for reader in traced.node.outputs[0].consumers())
    return Outcome([weights], spreads, None if is_guarded else rows_of_nan(scores.offset, axes))


def extreme(traced: TracedNode, given: Given) -> Outcome:
    """A ReduceMax, a ReduceMin, an ArgMax or an ArgMin."""
    values = given[0]
    axes = _mixed_axes(traced)
    sign = 1 if traced.node.op_type.endswith("Max") else -1
    wrong, spreads = any_of(values.wrong, hidden(sign * values.offset, axes), axes)
    result = Entries.of(wrong)
    if is_op(traced.node, *ops.REDUCTIONS):
        result = Entries(wrong, result.zero, sign * (sign * values.offset).max(axis=axes, keepdims=True))
    moves = _moves(lanes(traced) or [], 0)
    return Outcome([result.arranged(partial(_moved, moves=moves, rank=traced.result_rank))], spreads)


def _mixed_axes(traced: TracedNode) -> tuple[int, ...]:
    moves = _moves(lanes(traced) or [], 0)
    return tuple(axis for axis in range(traced.rank()) if axis not in moves)


def any_of(wrong: np.ndarray, passed_over: np.ndarray, axes: tuple[int, ...]) -> tuple[np.ndarray, bool]:
    """Where any entry that counts along these axes is wrong, and whether it is ever only some of them."""
    some = any_along(wrong & ~passed_over, axes)
    every = (wrong | passed_over).all(axis=axes, keepdims=True)
    return some, bool((some & ~every).any())


def rows_of_nan(offset: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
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
    wrong = np.asarray(multiply(*factors).wrong.any(axis=-1))
    left, right = ((factor.wrong | factor.zero).all(axis=-1) for factor in factors)
    return Outcome([Entries.of(wrong)], spreads=bool((wrong & ~left & ~right).any()))
