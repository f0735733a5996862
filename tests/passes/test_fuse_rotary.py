import numpy as np
import pytest
from builders import assert_same_outputs, floats, model, nodes, ops
from onnx import helper

from onnx_gpt2_tools import transform

LISTS = {f"v{number}": [number] for number in (0, 1, 2, 3, 4, 6, 8)} | {"last": [-1], "end": [2**62]}
LISTS |= {"heads": [0, 0, 2, 8], "pairs": [0, 0, 0, 4, 2], "whole": [0, 0, 0, 8], "twice": [0, 0, 1, 1, 2, 2, 3, 3]}
LISTS |= {"swap": [4, 5, 6, 7, 0, 1, 2, 3], "zero": 0, "one": 1, "both": [1, 3]}
ANGLES = np.outer(np.arange(4096), 0.1 ** np.arange(4)).astype("f")
WEIGHTS = {name: np.array(numbers) for name, numbers in LISTS.items()} | {"rates": ANGLES[1], "few": ANGLES[1, :2]}
WEIGHTS |= {"cosines": np.cos(np.tile(ANGLES, 2)), "sines": np.sin(np.tile(ANGLES, 2)), "by_head": floats(2, 1, 4)}

SPLIT = "split = Reshape(hidden, heads) x = Transpose<perm=[0, 2, 1, 3]>(split)"
PLACES = "real = Cast<to=1>(position_ids) places = Unsqueeze(real, both)"
HALF = f"{PLACES} angle = Mul(places, rates) c = Cos(angle) s = Sin(angle)"
FULL = f"{PLACES} half = Mul(places, rates) angle = Concat<axis=-1>(half, half) c = Cos(angle) s = Sin(angle)"
HALVES = "a = Slice(x, v0, v4, last) b = Slice(x, v4, end, last)"
NEIGHBOURS = "a = Slice(x, v0, end, last, v2) b = Slice(x, v1, end, last, v2)"
MIX = "xc = Mul(x, c) rs = Mul(r, s) y = Add(xc, rs)"
ROTATE_HALF = f"{HALVES} n = Neg(b) r = Concat<axis=-1>(n, a) {MIX}"
TWO_SUMS = "ac = Mul(a, c) bs = Mul(s, b) bc = Mul(c, b) as = Mul(a, s) low = Sub(ac, bs) high = Add(as, bc)"
STACK = "lu = Unsqueeze(low, last) hu = Unsqueeze(high, last) st = Concat<axis=-1>(lu, hu)"
SPELLINGS = {
    "rotate half": (f"{FULL} {ROTATE_HALF}", {}),
    "two sums": (f"{HALF} a, b = Split<axis=3, num_outputs=2>(x) {TWO_SUMS} y = Concat<axis=3>(low, high)", {}),
    "turned back": (f"{FULL} {HALVES} n = Neg(a) r = Concat<axis=-1>(b, n) {MIX}", {}),
    "signed sines": (
        f"{PLACES} angle = Mul(places, rates) hc = Cos(angle) hs = Sin(angle) ns = Neg(hs) "
        f"c = Concat<axis=-1>(hc, hc) s = Concat<axis=-1>(ns, hs) r = Gather<axis=-1>(x, swap) {MIX}",
        {},
    ),
    "stored tables": (
        "cr = Gather(cosines, position_ids) sr = Gather(sines, position_ids) c = Unsqueeze(cr, v1) "
        f"s = Unsqueeze(sr, v1) {ROTATE_HALF}",
        {},
    ),
    "neighbours": (
        f"{PLACES} half = Mul(places, rates) angle = Gather<axis=-1>(half, twice) c = Cos(angle) s = Sin(angle) "
        f"{NEIGHBOURS} low = Neg(b) high = Identity(a) {STACK} r = Reshape(st, whole) {MIX}",
        {"interleaved": 1},
    ),
    "complex numbers": (
        f"{HALF} z = Reshape(x, pairs) a = Gather<axis=-1>(z, zero) b = Gather<axis=-1>(z, one) {TWO_SUMS} {STACK} "
        "y = Reshape(st, whole)",
        {"interleaved": 1},
    ),
    "part of each head": (
        f"{HALF.replace('rates', 'few')} a = Slice(x, v0, v2, last) b = Slice(x, v2, v4, last) "
        f"rest = Slice(x, v4, end, last) {TWO_SUMS} y = Concat<axis=-1>(low, high, rest)",
        {"rotary_embedding_dim": 4},
    ),
}


def rotation(body, inputs="", outputs=""):
    signature = f"(float[B, S, 16] hidden, int64[B, S] position_ids {inputs}) => (float[B, 2, S, 8] y {outputs})"
    return model(f"{signature} {{ {SPLIT} {body} }}", 23, **WEIGHTS)


def feed(rows=3, tokens=5, position_rows=3, positions=5):
    places = np.arange(position_rows * positions).reshape(position_rows, positions)
    return {"hidden": floats(rows, tokens, 16), "position_ids": places}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_rotation_however_it_is_spelt(name):
    body, expected = SPELLINGS[name]
    fused = transform(rotation(body), "fuse").model
    [node] = nodes(fused, "RotaryEmbedding")
    assert {given.name: helper.get_attribute_value(given) for given in node.attribute} == {"num_heads": 2} | expected
    assert not {"Add", "Sub"} & ops(fused).keys()
    broadcasts = [feed(position_rows=1), feed(positions=1), feed(rows=1), feed(tokens=1)]
    if "rest" in body:  # which the original cannot broadcast
        del broadcasts[2:]
    assert_same_outputs(rotation(body), fused, feed(), feed(tokens=0, positions=0), *broadcasts)


def test_a_head_is_cut_from_a_packed_tensor():
    body = f"{HALF.replace('rates', 'few')} a = Slice(x, v4, v6, last) b = Slice(x, v6, v8, last) {TWO_SUMS}"
    text = f"(float[B, S, 16] hidden, int64[B, S] position_ids) => (float[B, 2, S, 4] y) {{ {SPLIT} {body} y = Concat<axis=3>(low, high) }}"
    fused = transform(model(text, 23, **WEIGHTS), "fuse").model
    assert (ops(fused)["RotaryEmbedding"], ops(fused)["Slice"]) == (1, 1)


def test_pairs_that_never_stand_as_whole_heads():
    body = f"""{HALF.replace("both", "after")} z = Reshape(hidden, split_pairs) a = Gather<axis=-1>(z, zero)
        b = Gather<axis=-1>(z, one) {TWO_SUMS} {STACK} y = Reshape(st, grouped)"""
    text = f"(float[B, S, 16] hidden, int64[B, S] position_ids) => (float[B, S, 2, 1, 8] y) {{ {body} }}"
    lists = {"after": [2, 3], "split_pairs": [0, 0, 2, 4, 2], "grouped": [0, 0, 2, 1, 8]}
    [node] = nodes(transform(model(text, 23, **WEIGHTS, **lists), "fuse").model, "RotaryEmbedding")
    assert {given.name: given.i for given in node.attribute} == {"interleaved": 1, "num_heads": 2}


def test_layers_share_their_tables():
    again = "a2 = Slice(y, v0, v4, last) b2 = Slice(y, v4, end, last) n2 = Neg(b2) r2 = Concat<axis=-1>(n2, a2)"
    body = f"{FULL} {ROTATE_HALF} {again} yc = Mul(y, c) ys = Mul(r2, s) y2 = Add(yc, ys)"
    fused = transform(rotation(body, outputs=", float[B, 2, S, 8] y2"), "fuse").model
    first, second = nodes(fused, "RotaryEmbedding")
    assert first.input[1:] == second.input[1:] and ops(fused)["Cos"] == 1


@pytest.mark.parametrize(
    ("case", "says"),
    [
        ((ROTATE_HALF, ", float[B, 1, S, 8] c, float[B, 1, S, 8] s"), "the same angle"),
        ((f"{HALF.replace('rates', 'by_head')} {HALVES} {TWO_SUMS} y = Concat<axis=3>(low, high)",), "for all heads"),
        ((f"{FULL} {ROTATE_HALF}", "", ", float[B, 2, S, 8] xc"), "its Mul gives is also used elsewhere"),
    ],
)
def test_a_near_miss_is_left_with_its_reason(case, says):
    report = transform(rotation(*case), "fuse").report
    assert says in " ".join(report.steps[0].declined) and "RotaryEmbedding" not in report.after.ops


def test_halves_that_are_swapped_without_a_sign_are_no_rotation():
    original = rotation(f"{FULL} {HALVES} r = Concat<axis=-1>(b, a) {MIX}")
    assert_same_outputs(original, transform(original, "fuse", verify=False).model, feed())


@pytest.mark.parametrize("opset", [17, 23])
def test_what_a_rotation_assumes_of_dims_does_not_reach_other_fusions(opset):
    """If both batches named B were taken to be equal, `cut` would have one head, and its Transpose would only reshape."""
    body = f"""{FULL} {ROTATE_HALF} rows = Shape<end=1>(position_ids) target = Concat<axis=0>(rows, by_heads)
        cut = Reshape(other, target) z = Transpose<perm=[0, 2, 1, 3]>(cut)"""
    signature = "(float[B, S, 16] hidden, int64[B, S] position_ids, float[B, 3, 8] other)"
    outputs = "(float[B, 2, S, 8] y, float[B, H, 3, 8] z)"
    original = model(f"{signature} => {outputs} {{ {SPLIT} {body} }}", opset, **WEIGHTS, by_heads=[3, -1, 8])
    fused = transform(original, "fuse", verify=False).model
    assert ("RotaryEmbedding" in ops(fused)) == (opset == 23)
    assert_same_outputs(original, fused, feed() | {"other": floats(6, 3, 8)})
