"""Attention, and the cache update that goes with it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from ....graph.dims import Dim
from ....rewriting.site import Replacement, Site


def attention_24(s: Site) -> None:
    """A mask with one column was broadcast over the keys, and is now padded."""
    if (mask := s.input(3)) is not None and s.dim(mask, -1) == 1:
        s.set_inputs(*s.first_inputs(3), s.op.Expand(mask, _key_count(s)), s.input(4), s.input(5))


def attention_before_24(s: Site) -> Replacement:
    if s.space.opset < 23 or s.input(6) is not None:
        return expand(s)
    if (mask := s.input(3)) is not None:
        s.set_inputs(*s.first_inputs(3), _padded(s, mask), s.input(4), s.input(5))
    return None


def attention_25(s: Site) -> None:
    """Before 25, ONNX Runtime reads the lowest float in a mask as -inf, so that a row of them gives zeros."""
    inputs = s.first_inputs(7)
    if s.has_type(mask := inputs[3], T.FLOAT, T.FLOAT16, T.DOUBLE):
        lowest, hidden = s.like(s.dtype(mask).min, mask), s.like(-math.inf, mask)
        [inputs[3]] = s.once(("hard", mask), lambda: [s.op.Where(s.op.Equal(mask, lowest), hidden, mask)])
        s.set_inputs(*inputs)
    if len(s.dims() or ()) == 4:  # ignored until now, and since an error
        s.set(q_num_heads=None, kv_num_heads=None)


def attention_before_25(s: Site) -> Replacement:
    """ONNX Runtime reads a mask differently before 25, and does not broadcast it."""
    if s.space.opset < 23 or s.input(3) is not None or max(_windows(s)) >= 0:
        return expand(s)
    return None


def _windows(s: Site) -> tuple[int, int]:
    return s.attribute("left_window_size", -1), s.attribute("right_window_size", -1)


def _key_lengths(s: Site) -> tuple[Dim | None, Dim | None]:
    """Of the new keys, and of the cache."""
    return s.dim(s.input(1), -2), s.dim(s.input(4), -2) if s.input(4) else 0


def _key_count(s: Site) -> ir.Value:
    new, past = s.size(s.input(1), -2), s.input(4)
    return new if past is None else s.op.Add(new, s.size(past, -2))


def _padded(s: Site, mask: ir.Value) -> ir.Value:
    """Since 24, keys beyond the end of the mask are hidden."""
    columns, (new, past) = s.dim(mask, -1), _key_lengths(s)
    total = new + past if isinstance(new, int) and isinstance(past, int) else new if past == 0 else None
    if s.source < 24 or (columns is not None and columns == total):
        return mask
    shape = s.op.Concat(s.op.Slice(s.op.Shape(mask), [0], [-1]), s.op.Sub(_key_count(s), s.size(mask, -1)), axis=0)
    return s.op.Concat(
        mask, s.op.Expand(s.like(False if s.has_type(mask, T.BOOL) else -math.inf, mask), shape), axis=-1
    )


def expand(s: Site) -> Replacement:
    s.opset = 22
    q, k, v, _, past_k, past_v = s.first_inputs(6)
    flat = s.attribute("q_num_heads") and s.rank(next((operand for operand in (q, k, v) if s.dims(operand)), q)) == 3
    if flat:
        q, k, v = (_split_heads(s, x, s.attribute(f"{kind}_num_heads")) for x, kind in ((q, "q"), (k, "kv"), (v, "kv")))
    if past_k is not None:
        k, v = s.op.Concat(past_k, k, axis=2), s.op.Concat(past_v, v, axis=2)
    keys, values = _for_each_query_head(s, q, k, v)

    stages = [s.op.MatMul(s.op.Mul(q, _scale(s, q)), s.op.Transpose(keys, perm=[0, 1, 3, 2]))]  # [B, H, T, S]
    cap = s.attribute("softcap")
    stages.append(s.op.Mul(s.op.Tanh(s.op.Div(stages[0], s.like(cap))), s.like(cap)) if cap > 0 else stages[0])
    bias, sees_a_key = _shared_bias(s, q, k)
    stages.append(stages[1] if bias is None else s.op.Add(stages[1], bias))
    weights = s.op.Softmax(s.cast(stages[2], T(s.attribute("softmax_precision") or s.dtype())), axis=-1)
    weights = s.cast(weights, s.dtype())
    y = s.op.MatMul(s.cast(weights, s.dtype(v)) if s.type(v) else weights, values)
    y = s.cast(y, s.dtype())
    if sees_a_key is not None:  # a query that sees none gives zeros
        y, weights = (s.op.Where(sees_a_key, result, s.like(0)) for result in (y, weights))
    if flat:
        size = s.dim(v, 3)
        width = s.attribute("q_num_heads") * size if isinstance(size, int) else -1
        y = s.op.Reshape(s.op.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, width])
    extras = (k, v, [*stages, weights][s.attribute("qk_matmul_output_mode")])
    return (y, *(value if s.uses(index) else None for index, value in enumerate(extras, 1)))


def _split_heads(s: Site, x: ir.Value, heads: int) -> ir.Value:
    width = s.dim(x, 2)
    return s.op.Transpose(
        s.op.Reshape(x, [0, 0, heads, width // heads if isinstance(width, int) else -1]), perm=[0, 2, 1, 3]
    )


def _for_each_query_head(s: Site, q: ir.Value, k: ir.Value, v: ir.Value) -> tuple[ir.Value, ir.Value]:
    heads, groups = s.dim(q, 1), s.dim(k, 1)
    if groups == 1 or (heads is not None and heads == groups):
        return k, v
    if isinstance(heads, int) and isinstance(groups, int):
        picks = s.const(np.arange(heads) // (heads // groups))
    else:
        count = s.op.Gather(s.op.Shape(q), 1)
        picks = s.op.Div(s.op.Range(0, count, 1), s.op.Div(count, s.size(k, 1)))
    return s.op.Gather(k, picks, axis=1), s.op.Gather(v, picks, axis=1)


def _scale(s: Site, q: ir.Value) -> ir.Value:
    if (scale := s.attribute("scale")) is not None:
        return s.like(scale)
    if isinstance(size := s.dim(q, 3), int):
        return s.like(size**-0.5)
    return s.cast(s.op.Reciprocal(s.op.Sqrt(s.cast(s.size(q, 3), T.FLOAT))), s.dtype())


def _shared_bias(s: Site, q: ir.Value, k: ir.Value) -> Sequence[ir.Value | None]:
    mask, valid, lengths = s.input(3), s.input(6), (s.dim(s.x, -2), *_key_lengths(s))
    if s.source < 24 and not s.attribute("is_causal"):
        lengths = (0, 0, 0)  # they play no part
    if None in lengths or s.uses(3):
        return _bias(s, q, k)
    key = ("bias", mask, valid, lengths, s.attribute("is_causal"), _windows(s), s.dtype(), s.source)
    return s.once(key, lambda: _bias(s, q, k))


def _bias(s: Site, q: ir.Value, k: ir.Value) -> tuple[ir.Value | None, ir.Value | None]:
    """What is added to the scores, and which queries see a key. None where there is nothing to add, or all do."""
    mask, bias = s.input(3), None
    lowest = s.like(s.dtype().min if s.source < 25 else -math.inf)  # see attention_25
    hidden = lowest if s.uses(3) else s.like(-math.inf)
    if mask is not None:
        mask = _padded(s, mask)
        bias = s.op.Where(mask, s.like(0), hidden) if s.dtype(mask) == T.BOOL else s.cast(mask, s.dtype())
    may_be_nan = mask is not None and s.dtype(mask) != T.BOOL
    if may_be_nan and s.source >= 25:
        return _bias_as_defined(s, bias, _out_of_sight(s, q, k))
    for condition in _out_of_sight(s, q, k):
        bias = s.op.Where(condition, hidden, bias or s.like(0))
    if mask is None and s.input(6) is None and _windows(s)[0] < 0:  # the first key is never hidden
        return bias, None
    # In ONNX Runtime's kernel a NaN hides no key, and reaches the result.
    ordered = s.op.Where(s.op.IsNaN(bias), s.like(0), bias) if may_be_nan else bias
    return bias, s.op.Greater(s.op.ReduceMax(ordered, [-1]), lowest)


def _bias_as_defined(
    s: Site, mask: ir.Value | None, conditions: Iterable[ir.Value]
) -> tuple[ir.Value | None, ir.Value]:
    """From 25 there is no kernel. The definition adds its masks, so a NaN counts even at a key that is out of sight."""
    hidden = s.like(-math.inf)
    for condition in conditions:
        mask = s.op.Add(mask, s.op.Where(condition, hidden, s.like(0)))
    sees_none = s.op.Equal(s.op.ReduceMax(mask, [-1]), hidden)
    return mask, s.op.Not(sees_none)


def _out_of_sight(s: Site, q: ir.Value, k: ir.Value) -> Iterator[ir.Value]:
    """Conditions under which a key lies past the valid ones, or outside a query's window."""
    past, valid, (left, right) = s.input(4), s.input(6), _windows(s)
    right = 0 if s.attribute("is_causal") else right
    if right < 0 and left < 0 and valid is None:
        return
    queries, keys = s.op.Gather(s.op.Shape(q), 2), s.op.Range(0, s.op.Gather(s.op.Shape(k), 2), 1)
    at = s.op.Unsqueeze(s.op.Range(0, queries, 1), [1])  # each query's position among the keys
    if valid is not None:
        valid = s.op.Reshape(valid, [-1, 1, 1, 1])
        yield s.op.GreaterOrEqual(keys, valid)
    if past is not None or valid is not None:
        at = s.op.Add(at, s.op.Sub(valid, queries) if past is None else s.size(past, 2))
    if right >= 0:
        yield s.op.Greater(keys, s.op.Add(at, right) if right else at)
    if left >= 0:
        yield s.op.Less(keys, s.op.Sub(at, left))


def tensor_scatter(s: Site) -> Replacement:
    cache, update, starts = s.first_inputs(3)
    rank, shape = s.rank(cache if s.dims() else update), s.op.Shape(update)
    axis = s.attribute("axis") % rank
    places = s.op.Reshape(s.op.Range(0, s.op.Gather(shape, axis), 1), [-1] + [1] * (rank - axis - 1))
    if starts is not None:
        places = s.op.Add(places, s.op.Reshape(starts, [-1] + [1] * (rank - 1)))
    if s.attribute("mode") == "circular":
        places = s.op.Mod(places, s.size(cache, axis))
    return s.op.ScatterElements(cache, s.op.Expand(places, shape), update, axis=axis)
