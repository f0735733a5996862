"""A decoder of one layer, with four heads over two of keys and values, put together from ways of writing each part."""

import numpy as np
from builders import floats, model

_ROTATED = """ at = Cast<to=1>(rows) angles = Mul(at, rates) cos = Cos(angles) sin = Sin(angles) """ + " ".join(
    f"""{x}1, {x}2 = Split<axis=-1, num_outputs=2>({x}0) {x}3 = Neg({x}2) {x}4 = Concat<axis=-1>({x}3, {x}1)
    {x}5 = Mul({x}0, cos) {x}6 = Mul({x}4, sin) {x} = Add({x}5, {x}6)"""
    for x in "qk"
)
_PLAIN = "q = Identity(q0) k = Identity(k0)"
POSITIONS = {  # before the projections, and after them
    "range": ("p = Gather(places, counted) x = Add(e, p)", _PLAIN),
    "input": ("p = Gather(places, position_ids) x = Add(e, p)", _PLAIN),
    "sliced": ("p = Slice(places, zero, length) x = Add(e, p)", _PLAIN),
    "counted from the mask": ("n = CumSum(attention_mask, unit) p = Gather(places, n) x = Add(e, p)", _PLAIN),
    "rotary": ("x = Identity(e)", _ROTATED),
    "assigned": (
        """p = Gather(places, counted) t = Transpose<perm=[1, 0, 2]>(e) p2 = Unsqueeze(p, one) s = Add(t, p2)
        dims = Shape(t) blank = Expand(nought, dims) filled = ScatterND(blank, rows, s) x = Transpose<perm=[1, 0, 2]>(filled)""",
        _PLAIN,
    ),
}
_SEEN = "seen = LessOrEqual(counted, rows)"
MASKS = {
    "compared": f"{_SEEN} bias = Where(seen, nought, low)",
    "triangle": "square = Concat<axis=0>(length, length) full = Expand(low, square) bias = Trilu(full, unit)",
    "table": "top = Slice(triangle, zero, length, zero) bias = Slice(top, zero, length, one)",
    "window": f"""{_SEEN} gap = Sub(rows, counted) near = Less(gap, three) both = And(seen, near)
        bias = Where(both, nought, low)""",
    "alibi": f"{_SEEN} far_off = Cast<to=1>(counted) lean = Mul(far_off, slopes) bias = Where(seen, lean, low)",
    "alibi from the end": f"""{_SEEN} back = Sub(counted, length) far_off = Cast<to=1>(back) lean = Mul(far_off, slopes)
        bias = Where(seen, lean, low)""",
    "padded": f"""{_SEEN} real = Cast<to=9>(attention_mask) keys = Unsqueeze(real, middle) both = And(seen, keys)
        bias = Where(both, nought, low)""",
    "packed": f"""{_SEEN} starts = Equal(position_ids, zero) ones = Cast<to=7>(starts) texts = CumSum(ones, unit)
        theirs = Unsqueeze(texts, middle) ours = Transpose<perm=[0, 1, 3, 2]>(theirs) same = Equal(ours, theirs)
        both = And(seen, same) bias = Where(both, nought, low)""",
}
_REPEATED = " ".join(
    f"{x}u = Unsqueeze({x}, two) {x}e = Expand({x}u, twice) {x}r = Reshape({x}e, repeated)" for x in "kv"
)
_SCORED = f"{_REPEATED} kt = Transpose<perm=[0, 1, 3, 2]>(kr) raw = MatMul(q, kt) scores = Add(raw, bias)"
ATTENTIONS = {
    "spelt out": f"{_SCORED} weights = Softmax(scores) mixed = MatMul(weights, vr)",
    "softmax spelt out": f"""{_SCORED} peak = ReduceMax(scores, last) below = Sub(scores, peak) grown = Exp(below)
        total = ReduceSum(grown, last) weights = Div(grown, total) mixed = MatMul(weights, vr)""",
    "einsum": f"""{_REPEATED} raw = Einsum<equation="bhkd,bhqd->bhqk">(kr, q) scores = Add(raw, bias)
        weights = Softmax(scores) mixed = Einsum<equation="bhqk,bhkd->bhqd">(weights, vr)""",
    "fused": "mixed = Attention(q, k, v, bias)",
    "fused and causal": "mixed = Attention<is_causal=1>(q, k, v)",
    "fused after repeating": f"{_REPEATED} mixed = Attention(q, kr, vr, bias)",
}


def decoder(
    positions="range", mask="compared", attention="spelt out", after="out = Identity(h)", vocabulary=20, rates=""
):
    """Each part is a name from above, or nodes of its own. `rates` makes other rotary rates, named `chosen`."""
    before, rotation = POSITIONS[positions]
    if rates:
        rotation = rates + rotation.replace("rates", "chosen")
    heads = " ".join(
        f"{x}p = MatMul(x, w{x[0]}) {x}h = Reshape({x}p, heads) {x} = Transpose<perm=[0, 2, 1, 3]>({x}h)"
        for x in ("q0", "k0", "v")
    )
    body = f"""length = Shape<start=1>(input_ids) count = Squeeze(length, zero) counted = Range(none, count, unit)
        rows = Unsqueeze(counted, one) e = Gather(words, input_ids) {before} {heads} {rotation}
        {MASKS.get(mask, mask)} {ATTENTIONS.get(attention, attention)}
        turned = Transpose<perm=[0, 2, 1, 3]>(mixed) joined = Reshape(turned, merged) h = Add(x, joined)
        {after} logits = MatMul(out, head)"""
    names = ["input_ids", *(name for name in ("attention_mask", "position_ids") if name in body)]
    inputs = ", ".join(f"int64[batch, sequence] {name}" for name in names)
    shapes = {"words": (vocabulary, 16), "places": (40, 16), "wq": (16, 16), "wk": (16, 8), "wv": (16, 8)}
    shapes |= {"head": (16, vocabulary), "slopes": (1, 4, 1, 1)}
    numbers = {"nought": 0, "low": -1e9, "huge": 1e9, "rates": [1, 0.1, 1, 0.1], "triangle": -1e9 * (1 - np.tri(40))}
    integers = {"none": 0, "unit": 1, "three": 3, "twenty": 20, "zero": [0], "one": [1], "two": [2], "last": [-1]}
    integers |= {"far": [32], "end": [2**63 - 1], "middle": [1, 2], "heads": [0, 0, -1, 4], "merged": [0, 0, 16]}
    integers |= {"twice": [1, 1, 2, 1, 1], "repeated": [0, 4, -1, 4]}
    constants = {name: floats(*shape, seed=seed) / 2 for seed, (name, shape) in enumerate(shapes.items())}
    constants |= {name: np.array(value, "f") for name, value in numbers.items()} | integers
    return model(f"({inputs}) => (float[batch, ?, {vocabulary}] logits) {{ {body} }}", 23, **constants)
