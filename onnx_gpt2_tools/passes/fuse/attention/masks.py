"""Builds the one additive mask that Attention takes, once for all the layers that mask alike."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ....graph.dims import Dim
from ....graph.editor import Builder
from ....rewriting.site import Site
from ..heads import with_leading_dims
from .scores import MASKING_FILL, ScoreStep

_ABSORBING = -1e30  # a float32 score vanishes beside it


@dataclass(frozen=True)
class Mask:
    value: ir.Value
    # With twins (see `needs_twins`): the key that stands at each place, and whether it is there as itself.
    sources: ir.Value | None = None
    is_own: ir.Value | None = None
    # [..., queries, 1], if the model gives zeros for a query that sees no key: 0 for such a one, and 1 for the others.
    query_weights: ir.Value | None = None

    def lengthen(self, site: Site, key: ir.Value, value: ir.Value) -> tuple[ir.Value, ir.Value]:
        """By Gather, since ONNX's inference loses the other dims at a Pad or a Slice, and then misreads Attention."""
        if self.sources is None:
            return key, value
        keys, values = (site.op.Gather(tensor, self.sources, axis=-2) for tensor in (key, value))
        return site.op.Where(self.is_own, keys, site.like(0, key)), values

    def weigh(self, site: Site, result: ir.Value, is_joined: bool) -> ir.Value:
        weights = self.query_weights
        if weights is None:
            return result
        if is_joined and site.rank(weights) == 4:
            [weights] = site.once(("without heads", weights), lambda: [site.op.Squeeze(self.query_weights, [1])])
        return site.op.Mul(result, weights)


def needs_twins(steps: list[ScoreStep], dtype: ir.DataType | None) -> bool:
    """A Where replaces a score, and a mask only adds to it. That shows where a query sees nothing but masked keys.

    Each key then gets a twin of zeros, with the same value. Its score is the mask alone, so it stands for the fill.
    """
    fills = [step for step in steps if step.is_fill]
    if all(step.kind == "causal" for step in steps) or all(step.number == -math.inf for step in fills):
        return False
    return dtype != ir.DataType.FLOAT or not (_has_one_fill(steps) or all(step.number < _ABSORBING for step in fills))


def _has_one_fill(steps: list[ScoreStep]) -> bool:
    return all(step.is_fill and step.number == steps[0].number for step in steps)


def shared_mask(
    site: Site, steps: list[ScoreStep], query: ir.Value, key: ir.Value, past: ir.Value | None, guarded: bool = False
) -> Mask:
    """`query`, `key` and `past` are the Attention's inputs, each with its tokens on the last axis but one.

    `guarded` says that the model turns NaN probabilities into zeros.
    """
    queries, keys = _tokens(site, query), _tokens(site, key)
    # Layers that share a padding mask have caches of one length, though no op of the graph says so.
    kind = site.node.graph, tuple(steps), guarded, past is None, None if keys == queries else keys
    for length, mask in (built := site.space.shared.setdefault(kind, [])):
        if site.shapes.symbols.covers([queries], [length]):
            return mask
    built.append((queries, _build(site, steps, query, key, past, guarded)))
    return built[-1][1]


def _tokens(site: Site, value: ir.Value | None) -> Dim:
    return 0 if value is None else (site.dims(value) or ())[-2]


def _build(
    site: Site, steps: list[ScoreStep], query: ir.Value, key: ir.Value, past: ir.Value | None, guarded: bool
) -> Mask:
    op, dtype = site.op, site.shapes[query].dtype or ir.DataType.FLOAT
    queries, keys = op.Shape(query, start=-2, end=-1), op.Shape(key, start=-2, end=-1)
    keys = keys if past is None else op.Add(op.Shape(past, start=-2, end=-1), keys)
    twins, lowest = needs_twins(steps, dtype), np.finfo(dtype.numpy()).min
    if not twins and _has_one_fill(steps):  # any fill serves, and under the lowest a row masked whole stays uniform
        steps = [replace(step, number=min(step.number, float(lowest))) for step in steps]
    mask, filled = _apply(site, steps, queries, keys, dtype)
    if dtype == ir.DataType.FLOAT:
        # ONNX Runtime reads the lowest float as minus infinity, and zeroes a row that holds nothing higher. The next
        # float up masks as well, and leaves padded positions as the original computed them.
        mask = op.Where(op.Equal(mask, lowest), np.nextafter(lowest, np.float32(0)), mask)
    wanted = (_tokens(site, query), _tokens(site, key) + _tokens(site, past))
    if all(step.kind != "causal" for step in steps) and (site.dims(mask) or ())[-2:] != wanted:
        mask = op.Expand(mask, op.Concat(queries, keys, axis=0))  # ONNX Runtime does not broadcast these two
    built = _with_twins(site, mask, filled, keys, dtype.numpy()) if twins else Mask(mask)
    return _by_rows(op, built, steps, dtype, guarded)


def _by_rows(op: Builder, mask: Mask, steps: list[ScoreStep], dtype: ir.DataType, guarded: bool) -> Mask:
    """Give a row that is masked whole what Softmax gave it. The kernel makes NaN of it before 1.28, and zeros since."""
    is_shifted = dtype == ir.DataType.FLOAT16 and any(step.kind != "causal" for step in steps)
    may_hide_all = is_shifted or any(step.kind == "add" or step.number == -math.inf for step in steps)
    if not may_hide_all:
        return mask
    zero = np.zeros((), dtype.numpy())
    highest = op.ReduceMax(mask.value, [-1])
    if is_shifted:
        # The kernel adds in float16, where a score is lost beside -10000. Softmax ignores a shift of the whole row.
        # A row of minus infinity becomes NaN by it, as it did in Softmax.
        mask = replace(mask, value=op.Sub(mask.value, highest))
    elif not guarded:
        # Zero times the maximum of such a row is NaN too.
        mask = replace(mask, value=op.Add(mask.value, op.Mul(highest, zero)))
    if not guarded:
        return mask
    # The kernel gets a row that hides nothing, and what it makes of that row is multiplied by zero.
    sees_a_key = op.Greater(highest, np.array(-np.inf, dtype.numpy()))
    return replace(mask, value=op.Where(sees_a_key, mask.value, zero), query_weights=op.Cast(sees_a_key, to=int(dtype)))


def _apply(
    site: Site, steps: list[ScoreStep], queries: ir.Value, keys: ir.Value, dtype: ir.DataType
) -> tuple[Any, Any]:
    """What the steps make of scores that are all zero, and where they fill."""
    op = site.op
    mask: Any = None
    filled: Any = np.array(False)
    for step in steps:
        number, so_far = np.array(step.number, dtype.numpy()), np.zeros((), dtype.numpy()) if mask is None else mask
        value: Any = step.value
        if step.packed_heads:
            value = with_leading_dims(op, value, [-1, step.packed_heads])
        if step.kind in ("scale", "floor"):
            mask = (op.Mul if step.kind == "scale" else op.Max)(so_far, number)
        elif step.kind == "add":
            term = site.cast(value if step.number == 1 else op.Neg(value), dtype)
            mask = term if mask is None else op.Add(mask, term)
        elif step.kind == "drop":
            mask, filled = op.Where(value, number, so_far), op.Or(filled, value)
        else:
            if step.kind == "causal":
                window = op.Slice(op.Slice(value, op.Sub(keys, queries), keys, [-2]), [0], keys, [-1])
                value = op.Cast(window, to=int(ir.DataType.BOOL))
            mask, filled = op.Where(value, so_far, number), op.Or(filled, op.Not(value))
    return mask, filled


def _with_twins(site: Site, mask: ir.Value, filled: ir.Value, keys: ir.Value, dtype: np.dtype) -> Mask:
    """The twins are there only on a feed where some query weighs a fill, so that other feeds are not slowed."""
    op, hidden = site.op, np.array(-np.inf, dtype)
    own, twins = op.Where(filled, hidden, mask), op.Where(filled, mask, hidden)
    reach = op.Add(op.ReduceMax(twins, [-1]), np.array(-MASKING_FILL / 2, dtype))
    is_clear = op.Cast(op.Greater(op.ReduceMax(own, [-1]), reach), to=int(ir.DataType.INT64))
    count = op.Sub(keys, op.Mul(keys, op.ReduceMin(is_clear, keepdims=0)))
    places = op.Range(0, op.Squeeze(op.Add(keys, count)), 1)
    both = op.Gather(op.Concat(own, twins, axis=-1), places, axis=-1)
    return Mask(both, op.Mod(places, keys), op.Unsqueeze(op.Less(places, keys), [1]))
