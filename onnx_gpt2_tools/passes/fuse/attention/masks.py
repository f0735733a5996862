"""Builds the one additive mask that Attention takes, once for all the layers that mask alike.

The mask is what the block's steps make of scores that are all zero. That is exact for a step that adds. A step that
fills replaces a score by a large negative number, whereas a mask only adds the number to it. The difference shows where
a query sees nothing but filled scores, as at left padding. If it can, each key gets a twin: a key of zeros with the
same value. The twin's score is the mask alone, so it stands for the fill.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ....graph.dims import Dim
from ....graph.editor import Builder
from ....ops.masking import ABSORBING, MASKING
from ....rewriting.site import Site
from ..layouts import with_leading_dims
from .scores import ScoreStep

# A key whose mask is this far above every fill leaves the fills no weight. The other half is room for the scores.
_CLEAR_OF_FILLS = MASKING / 2


@dataclass(frozen=True)
class Mask:
    value: ir.Value
    # With twins: the key that stands at each place, and whether it is there as itself.
    sources: ir.Value | None = None
    is_own: ir.Value | None = None
    # [..., queries, 1], if the model gives zeros for a query that sees no key: 0 for such a one, and 1 for the others.
    query_weights: ir.Value | None = None

    def lengthen(self, site: Site, key: ir.Value, value: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The keys and values, with their twins if there are any."""
        if self.sources is None:
            return key, value
        # By Gather, since ONNX's inference loses the other dims at a Pad or a Slice, and then misreads Attention.
        keys = site.op.Gather(key, self.sources, axis=-2)
        values = site.op.Gather(value, self.sources, axis=-2)
        return site.op.Where(self.is_own, keys, site.like(0, key)), values

    def weigh(self, site: Site, result: ir.Value, is_joined: bool) -> ir.Value:
        """The op's result, with zeros for the queries that see no key if the model gave those."""
        weights = self.query_weights
        if weights is None:
            return result
        if is_joined and site.rank(weights) == 4:
            [weights] = site.once(("without heads", weights), lambda: [site.op.Squeeze(self.query_weights, [1])])
        return site.op.Mul(result, weights)


def needs_twins(steps: list[ScoreStep], dtype: ir.DataType | None) -> bool:
    if _are_all_causal(steps):  # each query sees itself
        return False
    fills = [step.number for step in steps if step.is_fill]
    if all(fill == -math.inf for fill in fills):  # adding it is the same as filling it in
        return False
    if dtype != ir.DataType.FLOAT:  # no float16 is large enough to absorb a score
        return True
    return not (_has_one_fill(steps) or all(fill < -ABSORBING for fill in fills))


def _are_all_causal(steps: list[ScoreStep]) -> bool:
    return all(step.kind == "causal" for step in steps)


def _has_one_fill(steps: list[ScoreStep]) -> bool:
    return all(step.is_fill and step.number == steps[0].number for step in steps)


def shared_mask(
    site: Site, steps: list[ScoreStep], query: ir.Value, key: ir.Value, past: ir.Value | None, guarded: bool = False
) -> Mask:
    """`query`, `key` and `past` are the Attention's inputs, each with its tokens on the last axis but one.

    `guarded` says that the model turns NaN probabilities into zeros.
    """
    queries = _tokens(site, query)
    keys = _tokens(site, key)
    # Layers that share a padding mask have caches of one length, though no op of the graph says so.
    other_keys = None if keys == queries else keys
    kind = (site.node.graph, tuple(steps), guarded, past is None, other_keys)
    built = site.space.shared.setdefault(kind, [])
    for length, mask in built:
        if site.shapes.symbols.covers([queries], [length]):
            return mask
    mask = _build(site, steps, query, key, past, guarded)
    built.append((queries, mask))
    return mask


def _tokens(site: Site, value: ir.Value | None) -> Dim:
    """As the analysis knows them."""
    return 0 if value is None else (site.dims(value) or ())[-2]


def token_count(op: Builder, value: ir.Value) -> ir.Value:
    """As the model counts them when it runs: a vector of one."""
    return op.Shape(value, start=-2, end=-1)


def _build(
    site: Site, steps: list[ScoreStep], query: ir.Value, key: ir.Value, past: ir.Value | None, guarded: bool
) -> Mask:
    op = site.op
    dtype = site.shapes[query].dtype or ir.DataType.FLOAT
    lowest = np.finfo(dtype.numpy()).min
    queries = token_count(op, query)
    keys = token_count(op, key)
    if past is not None:
        keys = op.Add(token_count(op, past), keys)

    has_twins = needs_twins(steps, dtype)
    if _has_one_fill(steps) and not has_twins:  # any fill serves, and under the lowest a row masked whole stays uniform
        steps = [replace(step, number=min(step.number, float(lowest))) for step in steps]
    mask, filled = _apply_to_zeros(site, steps, queries, keys, dtype)
    if dtype == ir.DataType.FLOAT:
        # ONNX Runtime reads the lowest float as minus infinity, and zeroes a row that holds nothing higher. The next
        # float up masks as well, and leaves padded positions as the original computed them.
        mask = op.Where(op.Equal(mask, lowest), np.nextafter(lowest, np.float32(0)), mask)

    full_size = (_tokens(site, query), _tokens(site, key) + _tokens(site, past))
    is_full = any(step.kind == "causal" for step in steps) or (site.dims(mask) or ())[-2:] == full_size
    if not is_full:
        mask = op.Expand(mask, op.Concat(queries, keys, axis=0))  # ONNX Runtime does not broadcast these two
    built = _with_twins(op, mask, filled, keys, dtype.numpy()) if has_twins else Mask(mask)
    return _mend_hidden_rows(op, built, steps, dtype, guarded)


def _apply_to_zeros(
    site: Site, steps: list[ScoreStep], queries: ir.Value, keys: ir.Value, dtype: ir.DataType
) -> tuple[Any, Any]:
    """What the steps make of scores that are all zero, and where they fill."""
    op = site.op
    zero = np.zeros((), dtype.numpy())
    mask: Any = zero
    filled: Any = np.array(False)
    for step in steps:
        number = np.array(step.number, dtype.numpy())
        operand: Any = step.value
        if step.packed_heads:
            operand = with_leading_dims(op, operand, [-1, step.packed_heads])
        match step.kind:
            case "scale":
                mask = op.Mul(mask, number)
            case "floor":
                mask = op.Max(mask, number)
            case "add":
                term = site.cast(operand if step.number == 1 else op.Neg(operand), dtype)
                mask = term if mask is zero else op.Add(mask, term)
            case "drop":
                mask = op.Where(operand, number, mask)
                filled = op.Or(filled, operand)
            case "keep" | "causal":
                kept = _causal_window(op, operand, queries, keys) if step.kind == "causal" else operand
                mask = op.Where(kept, mask, number)
                filled = op.Or(filled, op.Not(kept))
    return mask, filled


def _causal_window(op: Builder, table: ir.Value, queries: ir.Value, keys: ir.Value) -> ir.Value:
    """table[..., keys - queries : keys, :keys], as booleans."""
    rows = op.Slice(table, op.Sub(keys, queries), keys, [-2])
    window = op.Slice(rows, [0], keys, [-1])
    return op.Cast(window, to=int(ir.DataType.BOOL))


def _with_twins(op: Builder, mask: ir.Value, filled: ir.Value, keys: ir.Value, dtype: np.dtype) -> Mask:
    """The twins are there only on a feed where some query weighs a fill, so that other feeds are not slowed."""
    hidden = np.array(-np.inf, dtype)
    of_keys = op.Where(filled, hidden, mask)
    of_twins = op.Where(filled, mask, hidden)

    clear_above = op.Add(op.ReduceMax(of_twins, [-1]), np.array(_CLEAR_OF_FILLS, dtype))
    is_row_clear = op.Greater(op.ReduceMax(of_keys, [-1]), clear_above)
    all_clear = op.ReduceMin(op.Cast(is_row_clear, to=int(ir.DataType.INT64)), keepdims=0)  # 1 or 0
    twin_count = op.Sub(keys, op.Mul(keys, all_clear))

    places = op.Range(0, op.Squeeze(op.Add(keys, twin_count)), 1)
    of_both = op.Gather(op.Concat(of_keys, of_twins, axis=-1), places, axis=-1)
    return Mask(of_both, sources=op.Mod(places, keys), is_own=op.Unsqueeze(op.Less(places, keys), [1]))


def _mend_hidden_rows(op: Builder, mask: Mask, steps: list[ScoreStep], dtype: ir.DataType, guarded: bool) -> Mask:
    """Give a row that is masked whole what Softmax gave it. The kernel makes NaN of it before 1.28, and zeros since."""
    needs_shift = dtype == ir.DataType.FLOAT16 and not _are_all_causal(steps)
    may_hold_infinity = any(step.kind == "add" or step.number == -math.inf for step in steps)
    if not (needs_shift or may_hold_infinity):
        return mask
    zero = np.zeros((), dtype.numpy())
    value = mask.value
    highest = op.ReduceMax(value, [-1])
    if needs_shift:
        # The kernel adds in float16, where a score is lost beside -10000. Softmax ignores a shift of the whole row.
        # A row of minus infinity becomes NaN by it, as it did in Softmax.
        value = op.Sub(value, highest)
    elif not guarded:
        # Zero times the maximum of such a row is NaN too.
        value = op.Add(value, op.Mul(highest, zero))
    if not guarded:
        return replace(mask, value=value)
    # The kernel gets a row that hides nothing, and what it makes of that row is multiplied by zero.
    sees_a_key = op.Greater(highest, np.array(-np.inf, dtype.numpy()))
    return replace(mask, value=op.Where(sees_a_key, value, zero), query_weights=op.Cast(sees_a_key, to=int(dtype)))
