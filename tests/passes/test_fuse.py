import numpy as np
import pytest
from builders import assert_same_outputs, floats, gpt2_feed, inference_gpt2, legacy_gpt2, model, nodes, ops, run

from onnx_gpt2_tools import transform
from onnx_gpt2_tools.passes.opset.runtime import has_kernel

NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "eps": 1e-5, "cubic": 0.044715, "root": 0.7978845608, "zero": 0}
NUMBERS |= {"sqrt2": 2**0.5, "inverse_sqrt2": 0.5**0.5, "minus_half": -0.5, "odd": 0.3, "big": 1e4, "fill": -1e4}
NUMBERS |= {"lowest": np.finfo("f").min}
WEIGHTS = {name: np.float32(number) for name, number in NUMBERS.items()} | {"g": floats(8), "b": floats(8, seed=1)}
LISTS = {
    "last": [-1],
    "v0": [0],
    "v1": [1],
    "v2": [2],
    "v3": [3],
    "heads": [0, 0, 2, 4],
    "merge": [0, 0, 8],
    "middle": [1, 2],
}
WEIGHTS |= {name: np.array(numbers) for name, numbers in LISTS.items()} | {"table": np.tri(64, dtype="f")[None, None]}
X = "(float[B, S, 8] x) => (float[B, S, 8] y)"
MEAN = "m = ReduceMean(x, last) d = Sub(x, m)"


def fused(body, signature=X, opset=23):
    return transform(model(f"{signature} {{ {body} }}", opset, **WEIGHTS), "fuse")


def reasons(result):
    return " ".join(result.report.steps[-1].declined)


@pytest.mark.parametrize(
    "body",
    [
        "e = Div(x, sqrt2) f = Erf(e) s = Add(f, one) p = Mul(x, s) y = Mul(p, half)",
        "e = Mul(inverse_sqrt2, x) f = Erf(e) h = Mul(f, half) s = Add(half, h) y = Mul(s, x)",
        "c = Pow(x, three) k = Mul(c, cubic) a = Add(x, k) u = Mul(a, root) t = Tanh(u) s = Add(t, one) h = Mul(x, half) y = Mul(h, s)",
        "q = Mul(x, x) k = Mul(q, cubic) a = Add(one, k) r = Mul(x, root) u = Mul(r, a) t = Tanh(u) s = Add(one, t) p = Mul(s, x) y = Div(p, two)",
    ],
)
def test_gelu_however_it_is_arranged(body):
    assert ops(fused(body).model) == {"Gelu": 1}


@pytest.mark.parametrize(
    "body",
    [
        f"{MEAN} q = Pow(d, two) v = ReduceMean(q, last) e = Add(v, eps) s = Sqrt(e) n = Div(d, s) k = Mul(n, g) y = Add(k, b)",
        f"{MEAN} q = Mul(d, d) v = ReduceMean(q, v2) e = Add(eps, v) s = Sqrt(e) r = Reciprocal(s) k = Mul(r, g) p = Mul(x, k) o = Mul(m, k) c = Sub(b, o) y = Add(p, c)",
        f"{MEAN} q = Mul(x, x) w = ReduceMean(q, last) mm = Mul(m, m) v = Sub(w, mm) e = Add(v, eps) r = Pow(e, minus_half) n = Mul(d, r) y = Mul(n, g)",
        f"{MEAN} wide = Cast<to=11>(d) q = Mul(wide, wide) v = ReduceMean(q, last) s = Sqrt(v) n = Div(wide, s) y = Cast<to=1>(n)",
    ],
    ids=["pytorch", "keras", "flax", "bare and widened"],
)
def test_layer_norm_however_it_is_arranged(body):
    assert ops(fused(body).model) == {"LayerNormalization": 1}


SPLIT = """xq = Mul(x, g) xk = Add(x, b) q4 = Reshape(xq, heads) k4 = Reshape(xk, heads) v4 = Reshape(x, heads)
    q = Transpose<perm=[0, 2, 1, 3]>(q4) kn = Transpose<perm=[0, 2, 1, 3]>(k4) vn = Transpose<perm=[0, 2, 1, 3]>(v4)"""
NO_CACHE = "k = Identity(kn) v = Identity(vn)"
CACHE = "k = Concat<axis=2>(past_key, kn) v = Concat<axis=-2>(past_value, vn)"
PRODUCT = """kt = Transpose<perm=[0, 1, 3, 2]>(k) s = MatMul(q, kt)
    nq = Shape<start=2, end=3>(s) nk = Shape<start=3>(s) from = Sub(nk, nq) rows = Slice(table, from, nk, v2)
    window = Slice(rows, v0, nk, v3) causal = Cast<to=9>(window)
    mask4 = Unsqueeze(attention_mask, middle) keep = Cast<to=9>(mask4) real = Cast<to=1>(mask4)
    padded = Sub(one, real) padding = Mul(padded, fill)"""
SCORES = {
    "plain": "z = Div(s, two)",
    "another scale": "z = Mul(odd, s)",
    "padding": "t = Div(s, two) z = Add(padding, t)",
    "scaled after the mask": "t = Add(s, padding) z = Mul(t, odd)",
    "masked fill": "gone = Not(keep) z = Where(gone, fill, s)",
    "causal": "z = Where(causal, s, fill)",
    "causal by arithmetic": "kept = Mul(s, window) future = Sub(one, window) cost = Mul(future, big) z = Sub(kept, cost)",
    "minus infinity": "low = Log(zero) gone = Not(keep) t = Where(gone, low, s) z = Where(causal, t, low)",
    "causal and padding": "t = Where(causal, s, lowest) z = Add(t, padding)",
}
WEIGHED_FILLS = {
    "padding after the fill": "t = Where(causal, s, fill) z = Add(t, padding)",
    "padding before the fill": "t = Add(s, padding) z = Where(causal, t, fill)",
    "two fills": "deep = Mul(fill, two) t = Where(causal, s, fill) z = Where(keep, t, deep)",
    "a scaled fill": "small = Div(one, big) t = Where(causal, s, fill) z = Mul(t, small)",
}
LEFT_PADDED = {
    "x": floats(3, 4, 8),
    "attention_mask": np.array([[0, 0, 1, 1], [1, 1, 1, 0], [0, 0, 0, 0]]),
    "input_ids": np.ones((3, 4), np.int64),
}


def attention(scores, cache=False, softmax="p = Softmax(z)", outputs=""):
    inputs = "float[B, S, 8] x, int64[B, T] attention_mask, int64[B, S] input_ids"
    if cache:
        inputs += ", float[B, 2, P, 4] past_key, float[B, 2, P, 4] past_value"
        outputs += ", float[B, 2, T, 4] k, float[B, 2, T, 4] v"
    tail = "o = MatMul(p, v) ot = Transpose<perm=[0, 2, 1, 3]>(o) y = Reshape(ot, merge)"
    body = f"{SPLIT} {CACHE if cache else NO_CACHE} {PRODUCT} {scores} {softmax} {tail}"
    return body, f"({inputs if cache else inputs.replace('T]', 'S]')}) => (float[B, S, 8] y {outputs})"


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("name", SCORES)
def test_attention(name, cache):
    result = fused(*attention(SCORES[name], cache)).model
    [node] = nodes(result, "Attention")
    assert not {"Softmax", "MatMul", "Transpose", "Reshape"} & ops(result).keys()
    assert len(node.output) == (3 if cache else 1)
    assert any(attribute.name == "is_causal" for attribute in node.attribute) == (
        name in ("causal", "causal by arithmetic")
    )


def test_a_triangle_that_is_not_causal_is_kept_as_a_mask(monkeypatch):
    monkeypatch.setitem(WEIGHTS, "table", WEIGHTS["table"] - np.tri(64, k=-3, dtype="f"))
    [node] = nodes(fused(*attention(SCORES["causal"])).model, "Attention")
    assert node.input[3] and not any(attribute.name == "is_causal" for attribute in node.attribute)


@pytest.mark.parametrize("name", [*WEIGHED_FILLS, "causal and padding", "minus infinity"])
def test_padded_tokens_keep_their_outputs(name):
    body, signature = attention((SCORES | WEIGHED_FILLS)[name])
    result, original = fused(body, signature), model(f"{signature} {{ {body} }}", 23, **WEIGHTS)
    assert ops(result.model)["Attention"] == 1 and not result.report.steps[0].notes
    assert_same_outputs(original, result.model, LEFT_PADDED, LEFT_PADDED | {"attention_mask": np.ones((3, 4), int)})


def test_attention_among_tokens_that_may_run_out_is_left():
    signature = "(float[1, 2, S, 4] x, bool[S] chosen) => (float[1, 2, ?, 4] y)"
    body = "kt = Transpose<perm=[0, 1, 3, 2]>(k) s = MatMul(x, kt) p = Softmax(s) y = MatMul(p, k)"
    for keys in ("k = Compress<axis=2>(x, chosen)", "k = Slice(x, v1, v3, v2)"):
        result = fused(f"{keys} {body}", signature)
        assert "may be empty" in reasons(result)
        [y] = run(result.model, {"x": floats(1, 2, 1, 4), "chosen": np.array([False])})
        np.testing.assert_array_equal(y, np.zeros((1, 2, 1, 4), "f"), strict=True)
    assert ops(fused(f"k = Slice(x, v0, v3, v2) {body}", signature).model)["Attention"] == 1


def test_attention_is_fused_only_where_the_runtime_has_a_kernel():
    result = fused(*attention(SCORES["plain"]), opset=25)
    assert ops(result.model)["Attention"] == has_kernel("Attention", 25)
    assert has_kernel("Attention", 25) or "put opset24 before fuse" in reasons(result)


@pytest.mark.parametrize(
    ("case", "says"),
    [
        (("e = Mul(x, odd) f = Erf(e) s = Add(f, one) p = Mul(x, s) y = Mul(p, half)",), "0.3 instead of 0.7071068"),
        (
            (f"{MEAN} q = Pow(d, two) v = ReduceMean(q, last) s = Sqrt(v) e = Add(s, eps) y = Div(d, e)",),
            "variance + epsilon",
        ),
        (
            (
                "m = ReduceMean(x, v1) d = Sub(x, m) q = Mul(d, d) v = ReduceMean(q, v1) e = Add(v, eps) s = Sqrt(e) y = Div(d, s)",
            ),
            "last axes",
        ),
        (attention(WEIGHED_FILLS["padding after the fill"], cache=True), "copying the cache"),
        (attention("t = Add(s, padding) z = Tanh(t)"), "Tanh after a mask"),
        (attention("z = Where(causal, s, zero)"), "does not mask"),
        (attention("z = Identity(s)", softmax="p = Softmax<axis=2>(z)"), "not over the keys"),
        (attention("z = Identity(s)", outputs=", float[B, 2, S, S] p"), "used elsewhere"),
    ],
)
def test_a_near_miss_is_left_with_its_reason(case, says):
    result = fused(*case)
    assert says in reasons(result)
    assert not {"Gelu", "LayerNormalization", "Attention"} & ops(result.model).keys()


def test_each_fusion_names_the_opset_it_needs():
    result = transform(inference_gpt2(opset=17), "fuse")
    assert [ops(result.model)[op] for op in ("LayerNormalization", "Gelu", "Attention")] == [5, 0, 0]
    assert "Gelu needs opset 20" in reasons(result) and "Attention needs opset 23" in reasons(result)


def test_a_training_graph_keeps_its_dropout():
    result = transform(legacy_gpt2(), "dropout,opset23,fuse")
    assert "put strip-dropout first" in reasons(result) and ops(result.model)["Dropout"] == 7


def test_gpt2_shares_one_mask_and_matches_even_at_left_padding():
    result = transform(inference_gpt2(layers=3), "opset23,cleanup,fuse").model
    assert [ops(result)[op] for op in ("LayerNormalization", "Gelu", "Attention")] == [7, 3, 3]
    assert len({node.input[3] for node in nodes(result, "Attention")}) == 1
    assert_same_outputs(inference_gpt2(layers=3), result, gpt2_feed(3, 9))


@pytest.mark.interop
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_real_exports(tmp_path, family, implementation, dynamo):
    import torch
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 100}
    config = transformers.AutoConfig.for_model(family, **sizes, use_cache=False, initializer_range=0.2)

    class Hidden(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModel.from_config(config, attn_implementation=implementation)

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids, attention_mask=attention_mask)[0]

    torch.manual_seed(0)
    names, axes = ["input_ids", "attention_mask"], {0: "batch", 1: "sequence"}
    dynamic = (
        {"dynamic_shapes": (axes, axes)}
        if dynamo
        else {"dynamic_axes": dict.fromkeys(names, axes), "opset_version": 14}
    )
    example = torch.randint(100, (2, 5)), torch.tensor([[1, 1, 1, 1, 0], [1] * 5])
    torch.onnx.export(Hidden().eval(), example, tmp_path / "model.onnx", input_names=names, dynamo=dynamo, **dynamic)
    after = transform(tmp_path / "model.onnx", "opset23,cleanup,fuse").report.after
    assert [after.ops[op] for op in ("LayerNormalization", "Gelu", "Attention")] == [5, 2, 2]
    assert after.nodes <= 80


def test_cross_attention_still_broadcasts_a_batch_of_one():
    signature = "(float[B, 2, S, 4] q, float[B, 2, T, 4] k, float[B, 1, S, T] bias) => (float[B, 2, S, 4] y)"
    body = "kt = Transpose<perm=[0, 1, 3, 2]>(k) s = MatMul(q, kt) z = Add(s, bias) p = Softmax(z) y = MatMul(p, k)"
    result = fused(body, signature).model
    assert ops(result)["Attention"] == 1
    for batches in ((1, 3, 1), (3, 1, 1), (1, 1, 3)):
        feed = {"q": floats(batches[0], 2, 5, 4), "k": floats(batches[1], 2, 7, 4), "bias": floats(batches[2], 1, 5, 7)}
        assert_same_outputs(model(f"{signature} {{ {body} }}", 23), result, feed)


def test_a_row_that_is_masked_whole_stays_uniform():
    body, signature = attention(SCORES["masked fill"])
    feed = {
        "x": floats(2, 3, 8),
        "attention_mask": np.array([[0, 0, 0], [1, 1, 0]]),
        "input_ids": np.ones((2, 3), np.int64),
    }
    assert_same_outputs(model(f"{signature} {{ {body} }}", 23, **WEIGHTS), fused(body, signature).model, feed)


@pytest.mark.parametrize("name", ["padding", "masked fill", "padding after the fill", "minus infinity"])
def test_padded_tokens_keep_their_outputs_in_float16(name):
    weights = {
        key: array.astype("e") if array.dtype == "f" else array for key, array in WEIGHTS.items() if key != "lowest"
    }
    body, signature = attention((SCORES | WEIGHED_FILLS)[name])
    original = model(
        f"{signature} {{ {body} }}".replace("float[", "float16[").replace("to=1>", "to=10>"), 23, **weights
    )
    result = transform(original, "fuse").model
    assert ops(result)["Attention"] == 1
    assert_same_outputs(original, result, LEFT_PADDED | {"x": LEFT_PADDED["x"].astype("e")}, atol=4e-3)


@pytest.mark.parametrize("spelling", ["causal", "causal by arithmetic"])
@pytest.mark.parametrize(("fill", "masks"), [(-9, False), (-100, False), (-8999, False), (-9984, True)])
def test_only_a_very_low_fill_is_taken_for_a_mask(spelling, fill, masks):
    """Unverified, so that the pass is tested and not the verifier behind it."""
    body, signature = attention(SCORES[spelling])
    numbers = {"fill": np.float32(fill), "lowest": np.float32(fill), "big": np.float32(-fill)}
    original = model(f"{signature} {{ {body} }}", 23, **WEIGHTS | numbers)
    result = transform(original, "fuse", verify=False)
    assert ("Attention" in ops(result.model)) == masks
    assert masks or "does not mask" in reasons(result)
    assert_same_outputs(original, result.model, LEFT_PADDED)
