"""RMS norms, and attention as today's models have it."""

import pytest
from builders import assert_same_outputs, floats, nodes, ops
from modern_blocks import OTHER_ORDERS, PADDING, REPEATS, SCORES, built, grouped, grouped_feed
from onnx import helper

from onnx_gpt2_tools import transform


def settings(node):
    return {given.name: helper.get_attribute_value(given) for given in node.attribute}


def reasons(result):
    return " ".join(result.report.steps[-1].declined)


ROOT = "q = Pow(x, two) m = ReduceMean(q, last) e = Add(m, eps) s = Sqrt(e)"
SINGLE, HALF = "(float[B, S, 8] x) => (float[B, S, 8] y)", "(float16[B, S, 8] h) => (float16[B, S, 8] y)"


@pytest.mark.parametrize(
    ("signature", "body", "casts"),
    [
        (SINGLE, f"{ROOT} r = Reciprocal(s) n = Mul(x, r) y = Mul(g, n)", 0),
        (SINGLE, f"{ROOT} y = Div(x, s)", 0),
        (SINGLE, f"{ROOT} n = Div(x, s) k = Add(one, g) y = Mul(n, k)", 0),
        (SINGLE, "q = Mul(x, x) t = ReduceSum(q, v2) m = Div(t, eight) e = Add(eps, m) r = Pow(e, root) k = Mul(r, g) y = Mul(x, k)", 0),
        (HALF, f"x = Cast<to=1>(h) {ROOT} n = Div(x, s) d = Cast<to=10>(n) y = Mul(g16, d)", 0),
        (HALF, f"x = Cast<to=1>(h) {ROOT} n = Div(x, s) d = Cast<to=10>(n) k = Add(g16, one16) y = Mul(k, d)", 0),
        (HALF, f"x = Cast<to=1>(h) {ROOT} n = Div(x, s) p = Mul(n, g) y = Cast<to=10>(p)", 2),
    ],
    ids=["llama", "bare", "gemma", "sum", "float16", "float16 and 1 + weight", "float16 with a float32 scale"],
)  # fmt: skip
def test_rms_norm_however_it_is_arranged(signature, body, casts):
    fused = transform(built(signature, body), "fuse").model
    [norm] = nodes(fused, "RMSNormalization")
    assert settings(norm) == {"axis": -1, "epsilon": pytest.approx(1e-6)}
    assert ops(fused)["Cast"] == casts and ops(fused).keys() <= {"RMSNormalization", "Cast", "Add"}


@pytest.mark.parametrize(
    ("body", "says"),
    [
        ("q = Pow(x, two) m = ReduceMean(q, last) s = Sqrt(m) e = Add(s, eps) y = Div(x, e)", "mean square + epsilon"),
        (f"{ROOT.replace('last', 'v1')} y = Div(x, s)", "not over the last axes"),
        (f"{ROOT} n = Div(x, s) y = Add(n, m)", "its ReduceMean gives is also used elsewhere"),
    ],
)
def test_a_norm_that_nearly_fits_is_left_with_its_reason(body, says):
    result = transform(built(SINGLE, body), "fuse")
    assert says in reasons(result) and "RMSNormalization" not in ops(result.model)


def test_a_norm_is_fused_only_up_to_a_step_that_is_shared():
    fused = transform(built(SINGLE, f"{ROOT} n = Div(x, s) k = Mul(n, g) y = Max(k, n)"), "fuse").model
    assert ops(fused) == {"RMSNormalization": 1, "Mul": 1, "Max": 1}


def test_norms_of_one_tensor_each_take_their_scale():
    body = f"{ROOT} n = Div(x, s) k = Mul(n, g) other = Neg(g) j = Mul(n, other) y = Max(k, j)"
    assert ops(transform(built(SINGLE, body), "fuse").model) == {"RMSNormalization": 2, "Max": 1}


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(("repeat", "scores"), [*zip(REPEATS, SCORES), ("expand", "floored")])
def test_grouped_heads_are_not_repeated(repeat, scores, cache):
    original = grouped(REPEATS[repeat], SCORES[scores], cache)
    fused = transform(original, "fuse").model
    [node] = nodes(fused, "Attention")
    assert settings(node) == {"q_num_heads": 4, "kv_num_heads": 2, "scale": 1} | (
        {"softcap": 3} if scores == "capped" else {}
    )
    assert len(node.output) == 1 + 2 * cache and not {"Transpose", "Reshape", "Tile"} & ops(fused).keys()
    assert_same_outputs(original, fused, *(grouped_feed(seed, cache) for seed in range(12)))


@pytest.mark.parametrize("cache", [False, True])
def test_heads_stay_repeated_beside_a_bias_for_each(cache):
    original = grouped(REPEATS["expand"], "b = Add(s, bias) z = Where(keep, b, lowest)", cache)
    fused = transform(original, "fuse").model
    assert ops(fused)["Attention"] == 1 and settings(nodes(fused, "Attention")[0]).get("kv_num_heads") != 2
    assert_same_outputs(original, fused, *(grouped_feed(seed, cache) for seed in range(4)))


@pytest.mark.parametrize("name", OTHER_ORDERS)
def test_heads_that_are_repeated_in_another_order_stay_repeated(name):
    original = grouped(OTHER_ORDERS[name], SCORES["masked"], cache=False)
    fused = transform(original, "fuse", verify=False).model
    assert ops(fused)["Attention"] == 1
    assert_same_outputs(original, fused, *(grouped_feed(seed, False) for seed in range(4)))


FLATTEN = """{0}4 = Reshape(x{0}, four) {0}t = Transpose<perm=[0, 2, 1, 3]>({0}4) {0}s = Shape<start=2>({0}t)
    {0}d = Concat<axis=0>(minus, {0}s) {0} = Reshape({0}t, {0}d)"""
TO_FOUR = "{1}s = Shape<start=1>({0}) {1}d = Concat<axis=0>(minus, n4, {1}s) {1} = Reshape({0}, {1}d)"


def test_scores_that_are_flattened_and_restored_for_their_mask():
    inputs = "float[B, S, 8] xq, float[B, T, 8] xk, float[B, T, 8] xv, int64[B, T] attention_mask"
    body = f"""{" ".join(map(FLATTEN.format, "qkv"))} {PADDING} kT = Transpose<perm=[0, 2, 1]>(k) s = MatMul(q, kT)
        {TO_FOUR.format("s", "s4")} m = Add(s4, padding) md = Shape<start=2>(m) zd = Concat<axis=0>(minus, md)
        z = Reshape(m, zd) p = Softmax(z) o = MatMul(p, v) {TO_FOUR.format("o", "o4")}
        ot = Transpose<perm=[0, 2, 1, 3]>(o4) y = Reshape(ot, joined)"""
    fused = transform(built(f"({inputs}) => (float[B, S, 8] y)", body), "fuse").model
    assert settings(nodes(fused, "Attention")[0])["q_num_heads"] == 4
    assert not {"Transpose", "Reshape", "MatMul"} & ops(fused).keys()


@pytest.mark.parametrize(
    ("product", "mix", "is_fused"),
    [
        ("bqhd,bkhd->bhqk", "bhqk,bkhd->bqhd", True),
        ("...id, ...jd -> ...ij", "...ij,...jd->...id", True),
        ("bqhd,bkhd->bhqk", "bhqk,bqhd->bkhd", False),
        ("bqhd,bkhe->bhqk", "bhqk,bkhd->bqhd", False),
    ],
)
def test_attention_by_einsum(product, mix, is_fused):
    body = f"""q = Reshape(x, four) n = Neg(x) k = Reshape(n, four) s = Einsum<equation="{product}">(q, k)
        p = Softmax(s) o = Einsum<equation="{mix}">(p, q) y = Reshape(o, joined)"""
    fused = transform(built(SINGLE, body), "fuse").model
    assert ops(fused)["Einsum"] == (0 if is_fused else 2)


def test_attention_of_three_dims_with_a_mask_for_each_row():
    signature = "(float[N, S, 4] q, float[N, T, 4] k, float[N, 1, T] added) => (float[N, S, 4] y)"
    original = built(
        signature,
        "kt = Transpose<perm=[0, 2, 1]>(k) s = MatMul(q, kt) z = Add(s, added) p = Softmax(z) y = MatMul(p, k)",
    )
    fused = transform(original, "fuse").model
    assert ops(fused)["Attention"] == 1
    for rows in ((3, 3, 3), (1, 3, 3), (3, 1, 1), (1, 1, 3)):
        feed = {"q": floats(rows[0], 5, 4), "k": floats(rows[1], 6, 4), "added": floats(rows[2], 1, 6)}
        assert_same_outputs(original, fused, feed)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [("z = Cast<to=1>(s)", {"softmax_precision": 1}), ("w = Cast<to=1>(s) z = Add(w, bias)", {})],
    ids=["for the softmax", "for a mask too"],
)
def test_float16_scores_that_are_cast_up(scores, expected):
    body = f"kt = Transpose<perm=[0, 1, 3, 2]>(x) s = MatMul(x, kt) {scores} p = Softmax(z) h = Cast<to=10>(p) y = MatMul(h, x)"
    fused = transform(built("(float16[B, 4, S, 2] x) => (float16[B, 4, S, 2] y)", body), "fuse").model
    assert settings(nodes(fused, "Attention")[0]) == {"scale": 1} | expected
    assert bool(ops(fused)["Cast"]) != bool(expected)


def test_the_cache_of_cross_attention_is_not_copied():
    inputs = "float[B, 4, S, 2] x, float[B, 4, P, 2] past, float[B, 4, T, 2] k, float[B, 4, T, 2] v"
    body = "present = Concat<axis=2>(past, x) kt = Transpose<perm=[0, 1, 3, 2]>(k) s = MatMul(x, kt) p = Softmax(s) y = MatMul(p, v)"
    fused = transform(built(f"({inputs}) => (float[B, 4, S, 2] y, float[B, 4, ?, 2] present)", body), "fuse").model
    assert ops(fused) == {"Concat": 1, "Attention": 1}


@pytest.mark.parametrize("passes", ["fuse", "fuse-attention"])
def test_values_whose_width_onnx_cannot_infer(passes):
    body = """z = Concat<axis=1>(x, x) n = Shape<end=2>(z) t = Concat<axis=0>(n, minus) u = Transpose<perm=[1, 0, 2]>(z)
        w = Reshape(u, t) h = Reshape(w, four) q = Transpose<perm=[0, 2, 1, 3]>(h) k = Transpose<perm=[0, 2, 3, 1]>(h)
        s = MatMul(q, k) p = Softmax(s) o = MatMul(p, q) ot = Transpose<perm=[0, 2, 1, 3]>(o) j = Reshape(ot, joined)
        y = MatMul(j, g)"""
    fused = transform(built("(float[B, S, 8] x) => (float[B, T] y)", body), passes).model
    assert settings(nodes(fused, "Attention")[0])["q_num_heads"] == 4


def test_scores_that_are_also_an_output_are_not_computed_twice():
    body = "kt = Transpose<perm=[0, 1, 3, 2]>(x) s = MatMul(x, kt) p = Softmax(s) y = MatMul(p, x)"
    result = transform(built("(float[B, 4, S, 2] x) => (float[B, 4, S, 2] y, float[B, 4, S, S] s)", body), "fuse")
    assert "its scores are also used elsewhere" in reasons(result) and ops(result.model)["MatMul"] == 2


@pytest.mark.interop
@pytest.mark.parametrize(
    ("family", "dynamo", "options"),
    [
        ("qwen3", True, {"num_key_value_heads": 2, "head_dim": 16}),
        ("phi3", False, {"num_key_value_heads": 2}),
        ("gptj", False, {"rotary_dim": 4}),
        ("falcon", True, {}),
        ("bloom", False, {}),
    ],
)
def test_real_decoders(tmp_path, family, dynamo, options):
    import torch
    import transformers
    from exports import export_decoder

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    tokens = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes, **tokens, **options, initializer_range=0.2)
    path = export_decoder(transformers.AutoModelForCausalLM.from_config(config), tmp_path / "model.onnx", dynamo)
    fused = transform(path, "optimize:opset=23").model
    assert [len(node.output) for node in nodes(fused, "Attention")] == [3, 3]
    assert (ops(fused)["RotaryEmbedding"], ops(fused)["ReduceMean"]) == (4 * (family != "bloom"), 0)
