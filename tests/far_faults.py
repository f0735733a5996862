"""Pairs of models that ordinary feeds do not tell apart: they part only past a limit, or on a rare value.

Each maker takes the size at which they part, and gives the two models and a feed that shows it.
"""

from typing import NamedTuple

import numpy as np
import onnx
from builders import floats, model
from onnx import helper

F = np.float32
_TEXT = """(int64[B, S] input_ids) => (float[B, S, 4] y) {
    x = Gather(words, input_ids)   shape = Shape(input_ids)   n = Gather(shape, one)   count = Unsqueeze(n, first)
    position = Range(zero, n, one)   q = Unsqueeze(position, second)   k = Unsqueeze(position, first)
    %s
}"""
_ATTEND = """ t = Transpose<perm = [0, 2, 1]>(x)   s = MatMul(x, t)   m = Where(keep, s, hidden)   p = Softmax(m)
    y = MatMul(p, x)"""
_SINES = " a = Mul(f, rates)   e = Sin(a)   y = Add(x, e)"
_CLIP = "(float[1, 3, T] x) => (float[1, 3, ?] y) { %s }"
_LABELS = "(float[T, 16] x) => (int64[?] y) { s = MatMul(x, w)   label = ArgMax<axis = 1, keepdims = 0>(s)   %s }"
_PRICE = "(float[N, 4] x) => (float[N, 1] y) { %s }"
_PADDED = """(int64[B, S] input_ids, int64[B, S] attention_mask) => (float[B, 4] y) {
    x = Gather(words, input_ids)   real = Unsqueeze(attention_mask, third)   %s
    kept = Mul(x, share)   y = ReduceSum<keepdims = 0>(kept, second)
}"""
_CONSTANTS = {"zero": 0, "one": 1, "first": [0], "second": [1], "third": [2], "words": floats(30, 4)}
_CONSTANTS |= {"hidden": F(-np.inf), "rates": F([1, 0.3, 0.1, 0.01]), "nought": F(0)}


class Pair(NamedTuple):
    original: onnx.ModelProto
    faulty: onnx.ModelProto
    witness: dict


def pair(text, old, new, witness, domains="", **constants):
    return Pair(*(model(text % body, 18, None, domains, **_CONSTANTS | constants) for body in (old, new)), witness)


def _ids(length):
    return {"input_ids": np.random.default_rng(0).integers(0, 30, (1, length))}


def _rising(length):
    return {"x": np.tile(np.arange(length, dtype=F), (1, 3, 1))}


def _cut_table(reading, size):
    table = floats(size + size // 4, 4)
    body = reading + " y = Add(x, e)"
    return pair(_TEXT, body % "table", body % "cut", _ids(size + 1), table=table, cut=table[:size])


def sliced_table_cut(size):
    return _cut_table("e = Slice(%s, first, count)", size)


def gathered_table_cut(size):
    return _cut_table("e = Gather(%s, position)", size)


def transposed_table_cut(size):
    return _cut_table("u = Transpose(%s)   v = Slice(u, first, count, second)   e = Transpose(v)", size)


def table_just_past_the_ordinary_feeds_cut(_):
    text = """(float[1, S, 4] x) => (float[1, S, 4] y) {
        shape = Shape(x)   n = Gather(shape, one)   position = Range(zero, n, one)   q = Unsqueeze(position, second)
        e = GatherND(%s, q)   y = Add(x, e)
    }"""
    table = floats(100, 4)
    return pair(text, "table", "cut", {"x": floats(1, 51, 4)}, table=table, cut=table[:50])


def table_by_counted_tokens_cut(size):
    counted = "g = GreaterOrEqual(input_ids, zero)   c = Cast<to = 7>(g)   place = CumSum(c, one)"
    return _cut_table(counted + " e = Gather(%s, place)", size)


def sines_baked(size):
    table = np.sin(np.arange(size, dtype=F)[:, None] * _CONSTANTS["rates"])
    baked = "e = Gather(table, position)   y = Add(x, e)"
    return pair(_TEXT, "f = Cast<to = 1>(q)" + _SINES, baked, _ids(size + 1), table=table)


def sines_baked_for_fed_positions(size):
    text = "(int64[B, S] input_ids, int64[B, S] position_ids) => (float[B, S, 4] y) { x = Gather(words, input_ids) %s }"
    table = np.sin(np.arange(size, dtype=F)[:, None] * _CONSTANTS["rates"])
    computed = "q = Unsqueeze(position_ids, third)   f = Cast<to = 1>(q)" + _SINES
    witness = _ids(1) | {"position_ids": np.array([[size]])}
    return pair(text, computed, "e = Gather(table, position_ids)   y = Add(x, e)", witness, table=table)


def _positions_through(body, size, **constants):
    return pair(_TEXT, "f = Cast<to = 1>(q)" + _SINES, body + _SINES, _ids(size + 2), **constants)


def positions_wrapped(size):
    return _positions_through("r = Mod(q, end)   f = Cast<to = 1>(r)", size, end=size)


def positions_clamped(size):
    return _positions_through("r = Min(q, end)   f = Cast<to = 1>(r)", size, end=size)


def log_of_positions_capped(size):
    log = "c = Cast<to = 1>(q)   d = Add(c, unit)   g = Log(d)"
    capped = log + " f = Min(g, cap)" + _SINES
    return pair(_TEXT, log + " f = Identity(g)" + _SINES, capped, _ids(2 * size), unit=F(1), cap=F(np.log(size)))


def positions_in_half(_):
    return _positions_through("h = Cast<to = 10>(q)   f = Cast<to = 1>(h)", 2048)


def _mask_dropped(local, size, **constants):
    causal = "keep = LessOrEqual(k, q)"
    both = f"causal = LessOrEqual(k, q)   {local}   keep = And(causal, near)"
    return pair(_TEXT, both + _ATTEND, causal + _ATTEND, _ids(size + 8), **constants)


def chunks_dropped(size):
    return _mask_dropped("a = Div(q, end)   b = Div(k, end)   near = Equal(a, b)", size, end=size)


def chunks_by_a_rate_dropped(size):
    chunks = "f = Cast<to = 1>(position)   g = Mul(f, rate)   b = Floor(g)   a = Unsqueeze(b, second)"
    return _mask_dropped(chunks + " near = Equal(a, b)", size, rate=F(1 / size))


def window_dropped(size):
    return _mask_dropped("start = Sub(q, end)   near = Greater(k, start)", size, end=size)


def window_in_a_table_dropped(size):
    band = np.tri(2 * size, dtype=bool) & ~np.tri(2 * size, k=-size, dtype=bool)
    read = "rows = Slice(band, first, count, first)   keep = Slice(rows, first, count, second)"
    return pair(_TEXT, read + _ATTEND, "keep = LessOrEqual(k, q)" + _ATTEND, _ids(size + 8), band=band)


def pool_of_fixed_length(size):
    fixed = f'y = MaxPool<kernel_shape = [{size}], strides = [{size}], auto_pad = "SAME_UPPER">(x)'
    return pair(_CLIP, "y = GlobalMaxPool(x)", fixed, _rising(size + 1))


def clip_cut_behind_a_stride(size):
    frames = "f = MaxPool<kernel_shape = [1], strides = [40]>(x)"
    cut = " e = Unsqueeze(end, first)   c = Slice(f, first, e, third)   y = GlobalMaxPool(c)"
    return pair(_CLIP, frames + " y = GlobalMaxPool(f)", frames + cut, _rising(40 * size + 1), end=size)


def sum_of_the_largest_only(size):
    top = "n = Shape<start = 2>(x)   e = Min(n, end)   v, i = TopK(x, e)   y = ReduceSum(v, third)"
    return pair(_CLIP, "y = ReduceSum(x, third)", top, {"x": np.ones((1, 3, size + 2), F)}, end=[size])


def image_cropped(size):
    text = "(float[N, 2, H, W] x) => (float[N, 2, 1, 1] y) { c = Conv(x, w)   %s }"
    cropped = "d = Slice(c, first, end, third)   y = GlobalAveragePool(d)"
    witness = {"x": floats(1, 2, size + 8, 5)}
    return pair(text, "y = GlobalAveragePool(c)", cropped, witness, w=floats(2, 2, 3, 3), end=[size])


def table_cut_in_a_branch(size):
    text = """(float[1, S, 4] x, bool on) => (float[1, S, 4] y) { y = If(on) <
        then_branch = a() => (float[1, S, 4] p) { n = Shape<start = 1, end = 2>(x)  e = Slice(%s, first, n)  p = Add(x, e) },
        else_branch = b() => (float[1, S, 4] q) { q = Neg(x) }>
    }"""
    table = floats(2 * size, 4)
    return pair(
        text, "table", "cut", {"x": floats(1, size + 1, 4), "on": np.array(True)}, table=table, cut=table[:size]
    )


def _labels(old, new, classes, shown, **constants):
    w = floats(16, classes)
    w /= np.linalg.norm(w, axis=0)
    return pair(_LABELS, old, new, {"x": w.T[shown].copy()}, w=w, **constants)


def labels_in_a_byte(_):
    return _labels("y = Identity(label)", "b = Cast<to = 2>(label)   y = Cast<to = 7>(b)", 257, [256])


def last_label_clamped(size):
    return _labels("y = Identity(label)", "y = Min(label, end)", size + 2, [size + 1], end=size)


def one_label_dropped(size):
    dropped = "e = Equal(label, end)   y = Where(e, zero, label)"
    return _labels("y = Identity(label)", dropped, 4 * size, [size], end=size)


def repeats_not_merged(size):
    merged = "before = Pad(label, shift)   same = Equal(label, before)   new = Not(same)   y = Compress(label, new)"
    return _labels(merged, "y = Identity(label)", 8 * size, [5, 5], shift=[1, -1])


def _price(tail, x, **constants):
    layer = "z = Gemm(x, w, base)"
    constants |= {"w": F([[3], [-1], [2], [0.5]]), "base": F([2e5])}
    return pair(_PRICE, f"{layer} y = Identity(z)", f"{layer} {tail}", {"x": np.full((1, 4), x, F)}, **constants)


def price_capped(size):
    return _price("y = Min(z, cap)", 1e5 * size, cap=F(1e5 * size))


def price_kept_positive(_):
    return _price("y = Relu(z)", -1e6)


def cap_behind_a_conv(size):
    capped = "z = Conv(x, w)   y = Clip(z, , cap)"
    witness = {"x": np.full((1, 3, 4), 1e3 * size, F)}
    return pair(_CLIP, "y = Conv(x, w)", capped, witness, w=np.abs(floats(3, 3, 1)), cap=F(500 * size))


def missing_values_filled(_):
    return _price("gap = IsNaN(z)   y = Where(gap, nought, z)", np.nan)


def missing_values_sent_the_other_way(size):
    """In a chain of splits, at the last."""
    depth = 2 + size % 9
    ids = list(range(2 * depth + 1))
    leaves = ids[depth:]
    models = []
    for tracks in (0, 1):
        tree = helper.make_node(
            "TreeEnsembleRegressor",
            ["x"],
            ["y"],
            domain="ai.onnx.ml",
            n_targets=1,
            nodes_treeids=[0] * len(ids),
            nodes_nodeids=ids,
            nodes_featureids=[index % depth for index in ids],
            nodes_values=[100.0] * len(ids),
            nodes_modes=["BRANCH_GT"] * depth + ["LEAF"] * len(leaves),
            nodes_truenodeids=[*ids[1 : depth + 1], *[0] * len(leaves)],
            nodes_falsenodeids=[*leaves[1:], *[0] * len(leaves)],
            nodes_missing_value_tracks_true=[tracks if index == depth - 1 else 0 for index in ids],
            target_treeids=[0] * len(leaves),
            target_nodeids=leaves,
            target_ids=[0] * len(leaves),
            target_weights=list(map(float, leaves)),
        )
        models.append(model(f"(float[N, {depth}] x) => (float[N, 1] y) {{ y = Neg(x) }}", domains=', "ai.onnx.ml" : 3'))
        models[-1].graph.node[0].CopyFrom(tree)
    return Pair(*models, {"x": F([[200] * (depth - 1) + [np.nan]])})


def _all_padding(old, new, **constants):
    return pair(_PADDED, old, new, _ids(3) | {"attention_mask": np.zeros((1, 3), np.int64)}, **constants)


def mean_of_no_tokens(_):
    count = "m = Cast<to = 1>(real)   n = ReduceSum(m, second)"
    return _all_padding(count + " c = Max(n, tiny)   share = Div(m, c)", count + " share = Div(m, n)", tiny=F(1e-9))


def attention_to_no_tokens(_):
    pooling = "keep = Cast<to = 9>(real)   m = Where(keep, x, %s)   share = Softmax<axis = 1>(m)"
    return _all_padding(pooling % "low", pooling % "hidden", low=F(-1e9))


def _changed_row(text, rows, row, witness, **constants):
    table = floats(rows, 4)
    changed = table.copy()
    changed[row] *= -1
    return pair(text, "table", "changed", witness, table=table, changed=changed, levels=F([0, 1]), **constants)


def row_behind_a_one_hot(size):
    text = "(int64[N] kind) => (float[N, 4] y) { h = OneHot(kind, depth, levels)   y = MatMul(h, %s) }"
    return _changed_row(text, 5 * size, 4 * size + 7, {"kind": np.array([4 * size + 7])}, depth=5 * size)


def row_behind_an_einsum(size):
    text = """(int64[N] kind) => (float[N, 4] y) {
        h = OneHot(kind, depth, levels)   y = Einsum<equation = "nk,kc->nc">(h, %s)
    }"""
    return _changed_row(text, 5 * size, 4 * size + 7, {"kind": np.array([4 * size + 7])}, depth=5 * size)


def row_behind_joined_one_hots(size):
    text = """(int64[N] shop, int64[N] kind) => (float[N, 4] y) {
        a = OneHot(shop, shops, levels)   b = OneHot(kind, kinds, levels)   h = Concat<axis = 1>(a, b)   y = Gemm(h, %s)
    }"""
    witness = {"shop": np.array([0]), "kind": np.array([3 * size + 7])}
    return _changed_row(text, 5 * size, 4 * size + 7, witness, shops=size, kinds=4 * size)


FAR_FAULTS = {
    "table": [
        sliced_table_cut,
        gathered_table_cut,
        transposed_table_cut,
        table_just_past_the_ordinary_feeds_cut,
        table_by_counted_tokens_cut,
        table_cut_in_a_branch,
        sines_baked,
        sines_baked_for_fed_positions,
    ],
    "window": [chunks_dropped, chunks_by_a_rate_dropped, window_dropped, window_in_a_table_dropped],
    "length": [pool_of_fixed_length, clip_cut_behind_a_stride, sum_of_the_largest_only, image_cropped],
    "position": [positions_wrapped, positions_clamped, log_of_positions_capped, positions_in_half],
    "label": [labels_in_a_byte, last_label_clamped, one_label_dropped, repeats_not_merged],
    "cap": [price_capped, price_kept_positive, cap_behind_a_conv],
    "missing value": [missing_values_filled, missing_values_sent_the_other_way],
    "padding": [mean_of_no_tokens, attention_to_no_tokens],
    "one-hot": [row_behind_a_one_hot, row_behind_an_einsum, row_behind_joined_one_hots],
}
