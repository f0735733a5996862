"""Grouped heads that are folded into the rows of the queries, where Attention is not fused."""

import numpy as np
import pytest
from builders import assert_same_outputs, floats, model, nodes, ops, run
from decoders import decoder
from modern_blocks import OTHER_ORDERS, REPEATS, SCORES, grouped, grouped_feed

from onnx_gpt2_tools import transform

BY_HEAD = "b = Add(s, bias) z = Where(keep, b, lowest)"
COPIES = {"Expand", "Tile", "Gather"}


def unverified(original, passes):
    return transform(original, passes, verify=False).model


def repeats(proto):
    """The nodes that copy something other than sizes or a weight."""
    others = {node.output[0] for node in nodes(proto, "Shape")} | {tensor.name for tensor in proto.graph.initializer}
    return [node for node in proto.graph.node if node.op_type in COPIES and node.input[0] not in others]


def attention(body, opset=13, tokens="T", few=2, dtype="float"):
    inputs = f"{dtype}[B, 4, {tokens}, 3] q, {dtype}[B, {few}, S, 3] k, {dtype}[B, {few}, S, 3] v"
    constants = {"picks": np.arange(few).repeat(4 // few), "all": [1, 4, 1, 1], "joined": [0, 0, 12]}
    constants["c"] = np.array(0.6, "e" if dtype == "float16" else "f")
    return model(f"({inputs}) => ({dtype}[B, ?, ?, ?] y) {{ {body} }}", opset, 7, **constants)


def feed(batch=2, tokens=3, keys=5, few=2):
    return {"q": floats(batch, 4, tokens, 3)} | {x: floats(batch, few, keys, 3, seed=ord(x)) for x in "kv"}


GATHERED = "kr = Gather<axis=1>(k, picks) vr = Gather<axis=1>(v, picks)"
SCALED = """kt = Transpose<perm=[0, 1, 3, 2]>(kr) ks = Mul(kt, c) qs = Mul(q, c) s = MatMul(qs, ks)
    p = Softmax<axis=3>(s) y = MatMul(p, vr)"""


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(("repeat", "scores"), [*zip(REPEATS, SCORES.values()), ("expand", BY_HEAD)])
def test_heads_are_not_repeated_and_attention_still_fuses(repeat, scores, cache):
    original = grouped(REPEATS[repeat], scores, cache)
    folded = unverified(original, "optimize:opset=17")
    fused = unverified(folded, "optimize:opset=23")
    assert not repeats(folded)
    assert ops(fused)["Attention"] == 1
    if scores != BY_HEAD:
        assert ops(fused) == ops(unverified(original, "optimize"))
    for result in (folded, fused):
        assert_same_outputs(original, result, *(grouped_feed(seed, cache) for seed in range(3)))


@pytest.mark.parametrize("opset", [7, 13])
def test_the_scale_goes_on_the_queries_and_any_dim_may_be_empty(opset):
    original = attention(f"{GATHERED} {SCALED}", opset)
    folded = transform(original, "fuse").model
    assert [node.input[0] for node in nodes(folded, "Transpose")] == ["k"]
    assert [node.input[0] for node in nodes(folded, "Mul")].count("q") == 1
    assert_same_outputs(original, folded, feed(), feed(tokens=1), feed(tokens=0), feed(batch=0))


def test_a_single_head_that_is_tiled():
    original = attention(f"kr = Tile(k, all) vr = Expand(v, all) {SCALED}", few=1)
    folded = unverified(original, "optimize")
    assert not repeats(folded)
    assert_same_outputs(original, folded, feed(few=1))


def test_an_expand_that_may_also_stretch_the_tokens_stays():
    body = f"""size = Shape(like) wanted = Concat<axis=0>(heads, size, width) kr = Expand(k, wanted)
        vr = Expand(v, wanted) {SCALED}"""
    inputs = "float[B, 4, T, 3] q, float[B, 1, S, 3] k, float[B, 1, S, 3] v, float[S] like"
    original = model(f"({inputs}) => (float[B, 4, T, 3] y) {{ {body} }}", heads=[4], width=[3], c=np.float32(0.6))
    result = transform(original, "optimize").model
    assert len(repeats(result)) == 2
    assert_same_outputs(original, result, feed(few=1, keys=1) | {"like": floats(5)})


def test_heads_are_folded_before_a_lower_opset_hides_their_reshape():
    body = "n = Shape<end=1>(q) m = Shape<start=2>(k) wanted = Concat<axis=0>(n, heads, m)"
    for x in "kv":
        body += f" {x}u = Unsqueeze({x}, two) {x}e = Expand({x}u, twice) {x}r = Reshape<allowzero=1>({x}e, wanted)"
    text = f"(float[2, 4, T, 3] q, float[2, 2, S, 3] k, float[2, 2, S, 3] v) => (float[2, 4, T, 3] y) {{ {body} {SCALED} }}"
    original = model(text, heads=[4], two=[2], twice=[1, 1, 2, 1, 1], c=np.float32(0.6))
    result = unverified(original, "optimize:opset=13")
    assert not repeats(result)
    assert_same_outputs(original, result, feed())


def test_einsums_in_any_order_of_axes():
    products = (
        's = Einsum<equation="bhkd,bhqd->bhqk">(kr, q) p = Softmax(s) y = Einsum<equation="bhqk,bhkd->bqhd">(p, vr)'
    )
    original = attention(f"{GATHERED} {products}")
    folded = unverified(original, "optimize")
    assert not repeats(folded)
    assert_same_outputs(original, folded, feed())


def test_float16():
    folded = transform(attention(f"{GATHERED} {SCALED}", dtype="float16"), "optimize").model
    assert not repeats(folded)


def test_attention_fuses_if_only_its_keys_are_folded():
    original = attention(f"{GATHERED.replace('vr', 'vg')} vr = Neg(vg) {SCALED}")
    folded = unverified(original, "optimize")
    fused = unverified(folded, "optimize:opset=23")
    assert len(repeats(folded)) == ops(fused)["Attention"] == 1
    assert "MatMul" not in ops(fused)
    assert_same_outputs(original, fused, feed())


@pytest.mark.parametrize("name", OTHER_ORDERS)
def test_heads_that_are_repeated_in_another_order_stay_repeated(name):
    result = unverified(grouped(OTHER_ORDERS[name], SCORES["masked"], cache=False), "optimize:opset=17")
    assert len(repeats(result)) == 2


def test_it_can_be_skipped_and_is_done_once():
    original = attention(f"{GATHERED} {SCALED}")
    assert len(repeats(unverified(original, "optimize:skip=fuse-grouped-heads"))) == 2
    assert not transform(unverified(original, "optimize"), "optimize", verify=False).report.steps[0].changes


def test_one_fixed_token_fuses_although_its_reshapes_were_merged():
    pinned = "static-shapes:B=2:S=1:P=3:T=4"
    original = unverified(grouped(REPEATS["expand"], SCORES["masked"], cache=True), pinned)
    folded = unverified(original, "optimize:opset=17")
    assert not repeats(folded)
    assert ops(transform(folded, "optimize:opset=23").model)["Attention"] == 1


def test_add_cache_keeps_the_few_heads_and_the_fold():
    cached = transform(unverified(decoder(), "optimize:opset=17"), "add-cache").model
    [past_key] = (value for value in cached.graph.input if value.name.endswith("0.key"))
    assert past_key.type.tensor_type.shape.dim[1].dim_value == 2
    assert not [node for node in repeats(cached) if node.op_type == "Gather" and node.attribute[0].i == 1]


@pytest.mark.parametrize(("before", "after"), [("static-shapes:batch=1", "dynamic-batch"), ("cleanup", "last-token")])
def test_interface_passes_take_folded_heads(before, after):
    original = decoder()
    folded = unverified(original, f"{before},optimize:opset=17")
    assert "Expand" not in ops(folded)
    tokens = {"input_ids": np.arange(12).reshape(3, 4)}
    [logits] = run(transform(folded, after).model, tokens)
    np.testing.assert_allclose(logits[:, -1], run(original, tokens)[0][:, -1], atol=1e-4)
