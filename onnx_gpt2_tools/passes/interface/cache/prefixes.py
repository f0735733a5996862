"""Shows that what is done to a token does not change as the text grows.

Keys and values in a cache were worked out when the text was shorter. Besides weights, tokens meet tensors that are
made from sizes, positions or the mask. Each of those is traced for a short text and a longer one, and the short one's
must be the start of the long one's.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ....graph.values import describe
from ....ops.masking import MASKING
from ..flow.comparing import equal_but_for_rounding
from ..flow.operands import operands, stated_sizes
from ..flow.places import Place, followed_axis_first
from .causality import NotCausal
from .marks import UNMARKED, Marks
from .tokens import Tokens

_ROUNDING_STEPS = 4  # by which two biases may differ, in steps of their type at their largest entry


class Application(NamedTuple):
    """Where a tensor that holds no tokens is applied to them."""

    node: ir.Node
    marks: Marks  # its axes that have an entry for each token


def met_by_tokens(tokens: Tokens) -> dict[ir.Value, Application]:
    """The tensors that are made from sizes, positions or the mask, and then applied to the tokens."""
    met = {}
    for node, plan in tokens.plans.items():
        for index, value in operands(node).items():
            if value not in tokens.varying or value in tokens.marks:
                continue
            is_bound_or_diagonal = index > 0 and node.op_type in ("Slice", "Trilu")
            is_rewritten_for_a_piece = value is stated_sizes(node) or is_bound_or_diagonal or plan.is_indexed
            if not is_rewritten_for_a_piece:
                marks = plan.inputs.get(index, UNMARKED).unless_broadcast(tokens.trace.dims(value))
                met[value] = Application(node, marks)
    return met


def check_prefixes(tokens: Tokens) -> None:
    shorter = tokens.measures.shorter
    if shorter is None:
        return
    met = met_by_tokens(tokens)
    for_long_text = tokens.trace.contents(list(met))
    for_short_text = shorter.contents(list(met))
    for (node, marks), long, short in zip(met.values(), for_long_text, for_short_text):
        for place in marks.places().values():
            short_length = short.shape[place.axis] // (place.outer * place.inner)
            long = _first_tokens(long, place, tokens.measures.length, short_length)
        if long.shape != short.shape or equal_but_for_rounding(long, short):
            continue
        if not _only_shifts_scores(long, short, marks.whole):
            raise NotCausal(f"what {describe(node)} does to a token depends on the length of the whole text")


def _first_tokens(array: np.ndarray, place: Place, length: int, count: int) -> np.ndarray:
    """The entries for the first `count` of `length` tokens, laid out as before."""
    first = followed_axis_first(array, place, length)[:count]
    unmerged = np.moveaxis(first, 0, place.axis + 1)
    return unmerged.reshape(*array.shape[: place.axis], -1, *array.shape[place.axis + 1 :])


def _only_shifts_scores(long: np.ndarray, short: np.ndarray, keys: Place | None) -> bool:
    """Whether two biases differ by one number for all keys of a query, which a softmax hides.

    That is so for ALiBi if it counts from the end of the text.
    """
    if keys is None or long.dtype.kind != "f":
        return False
    is_seen = np.abs(short) < MASKING
    if not np.array_equal(is_seen, np.abs(long) < MASKING):
        return False
    long_bias = np.where(is_seen, long, 0).astype(np.float64)
    short_bias = np.where(is_seen, short, 0).astype(np.float64)
    seen_count = np.maximum(is_seen.sum(keys.axis, keepdims=True), 1)
    mean_shift = (long_bias - short_bias).sum(keys.axis, keepdims=True) / seen_count
    unshifted = np.where(is_seen, long_bias - mean_shift, 0)
    rounding = _ROUNDING_STEPS * np.finfo(long.dtype).eps * np.abs(short_bias).max()
    return np.allclose(unshifted, short_bias, rtol=0, atol=rounding)
