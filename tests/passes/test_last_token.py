"""last-token finds the axis that the tokens are on, and cuts it as early as it can."""

import numpy as np
import onnx
import pytest
from builders import dims_read_by, floats, model, nodes, run
from precision.lowering import decoder, text_feed

from onnx_gpt2_tools import InputError, RefusedError, transform

WEIGHTS = {"table": floats(20, 8), "head": floats(8, 20), "shift": floats(1, 20), "w": floats(1, 24, 8) / 2}
WEIGHTS |= {"r": floats(1, 24, 8, seed=1) / 2, "one": [1], "zero": 0, "unit": 1}
MIXING = {
    "recurrent": "all = GRU<hidden_size=8>(x, w, r) h = Squeeze(all, one)",
    "down": "h = CumSum(x, zero)",
    "across": "h = CumSum(x, unit)",
    "none": "h = Tanh(x)",
}


def language_model(dims, mixing):
    body = f"x = Gather(table, input_ids) {MIXING[mixing]} z = MatMul(h, head) logits = Add(z, shift)"
    return model(f"(int64[{dims}] input_ids) => (float[{dims}, 20] logits) {{ {body} }}", **WEIGHTS)


@pytest.mark.parametrize(
    ("dims", "mixing", "options", "axis"),
    [
        ("sequence, batch", "recurrent", "", 0),
        ("batch, sequence", "recurrent", "", 0),  # mislabelled
        ("4, 4", "down", "", 0),
        ("4, 4", "across", "", 1),
        ("u, 1", "down", "", 0),
        ("u, 1", "across", "", 1),
        ("time, n", "none", "", 0),
        ("u, v", "none", "", 1),
        ("u, v", "none", ":axis=0", 0),
    ],
)
def test_each_row_keeps_its_last_token(dims, mixing, options, axis):
    old = language_model(dims, mixing)
    new = transform(old, f"last-token{options}").model
    sizes = [int(dim) if dim.isdigit() else free for dim, free in zip(dims.split(", "), (5, 3))]
    feed = {"input_ids": np.random.default_rng(0).integers(0, 20, sizes)}
    np.testing.assert_allclose(run(new, feed)[0], run(old, feed)[0].take([-1], axis), atol=1e-5, strict=True)


def test_there_is_no_third_axis_for_tokens():
    with pytest.raises(InputError, match="axis 0 or 1"):
        transform(language_model("u, v", "none"), "last-token:axis=2")


def cut_to_last(old, feed, options=":axis=1"):
    """The result, once it is seen to give the last token of the old output."""
    result = transform(old, f"last-token{options}")
    np.testing.assert_allclose(run(result.model, feed)[0], run(old, feed)[0][:, -1:], atol=2e-3, strict=True)
    return result


@pytest.mark.parametrize(
    ("lowering", "product"),
    [("int8", "com.microsoft.MatMulIntegerToFloat"), ("int4", "com.microsoft.MatMulNBits"), ("float16", "MatMul")],
)
def test_a_lowered_head_gets_only_the_last_token(lowering, product):
    text = """(float[B, S, 128] x) => (float[B, S, 256] logits) {
        h = CumSum(x, unit) a = LeakyRelu(h) z = MatMul(a, head) logits = Add(z, bias) }"""
    old = model(text, unit=1, head=floats(128, 256) / 40, bias=floats(256))
    feeds = [{"x": floats(2, 9, 128, seed=seed)} for seed in range(4)]
    lowered = transform(old, f"{lowering}:budget=0.1", inputs=feeds).model
    assert dims_read_by(lowered, {product}, feeds[0]) == [[2, 9, 128]]
    new = cut_to_last(lowered, feeds[0], options="").model
    assert dims_read_by(new, {product, "LeakyRelu"}, feeds[0]) == [[2, 1, 128], [2, 1, 128]]


@pytest.mark.parametrize(
    ("body", "length"),
    [
        ("t = Transpose<perm=[1, 0, 2]>(h) u = Softmax(t) logits = Transpose<perm=[1, 0, 2]>(u)", 1),
        ("a, b = Split<axis=2>(h) s = Sigmoid(a) g = Mul(s, b) logits = Concat<axis=2>(g, g)", 1),
        ("m = ReduceMean<axes=[2]>(h) logits = Sub(h, m)", 1),
        ("m = ReduceMean<axes=[1]>(h) logits = Sub(h, m)", 5),  # the mean needs every token
        ("t = Transpose<perm=[0, 2, 1]>(h) s = MatMul(h, t) logits = MatMul(s, h)", 5),
        ("logits = Slice(h, start, end, tokens)", 5),  # it keeps the whole of a short text only
        ("s = Shape(h) logits = Expand(h, s)", 5),
        ("s = SequenceConstruct(x) e = SequenceAt(s, zero) logits = Add(h, e)", 1),
    ],
)
def test_the_cut_passes_only_what_keeps_the_tokens_apart(body, length):
    text = f"(float[B, S, 4] x) => (float[B, T, 4] logits) {{ h = MatMul(x, first) {body} }}"
    old = model(text, first=floats(4, 4), start=[0], end=[4], tokens=[1], zero=0)
    feed = {"x": floats(2, 5, 4)}
    assert dims_read_by(cut_to_last(old, feed).model, {"MatMul"}, feed)[0] == [2, length, 4]


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        ("f = Flatten<axis=2>(x) z = Gemm(f, head) logits = Reshape(z, target)", 2),
        ("f = Reshape(x, in_rows) z = Gemm(f, head) logits = Reshape(z, target)", 2),
        ("f = Reshape(x, in_rows) z = Gemm(f, head) logits = Reshape(z, open_target)", 2),
        ("f = Flatten<axis=2>(x) m = Softmax<axis=0>(f) z = Gemm(m, head) logits = Reshape(z, target)", 10),
        # The first axis of x is as long as the tokens in the trace, and on no other feed.
        ("t = Transpose<perm=[1, 0, 2]>(x) f = Flatten<axis=2>(t) z = Gemm(f, head) logits = Reshape(z, target)", 10),
    ],
)
def test_a_head_that_works_on_flattened_rows_gets_one_for_each_text(body, rows):
    targets = """both = Shape<end=2>(x) target = Concat<axis=0>(both, width)
        length = Shape<start=1, end=2>(x) open_target = Concat<axis=0>(rest, length, width)"""
    text = f"(float[B, S, 4] x) => (float[B, S, 6] logits) {{ {targets} {body} }}"
    old = model(text, head=floats(4, 6), width=[6], rest=[-1], in_rows=[-1, 4])
    feed = {"x": floats(2, 5, 4)}
    assert dims_read_by(cut_to_last(old, feed).model, {"Gemm"}, feed) == [[rows, 4]]


def test_the_head_of_our_own_gpt2_gets_only_the_last_token(tmp_path):
    feed = text_feed(length=5, rows=2)
    new = cut_to_last(onnx.load(decoder(tmp_path)), feed, options="").model
    assert dims_read_by(new, {"Gemm", "MatMul"}, feed)[-1] in ([2, 64], [2, 1, 64])


def test_local_functions_and_inputs_of_no_declared_rank_are_taken():
    old = model(
        """(float[] x) => (float[B, S, 4] logits) { h = local.Twice(x) n = NonZero(h) logits = MatMul(h, head) }
        <domain: "local", opset_import: ["" : 17]> Twice (a) => (b) { b = Add(a, a) }""",
        domains=', "local" : 1',
        head=floats(4, 4),
    )
    cut_to_last(old, {"x": floats(2, 5, 4)})
    old.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["B", "S", 4]))
    feed = {"x": floats(2, 5, 4)}
    assert dims_read_by(cut_to_last(old, feed).model, {"MatMul"}, feed) == [[2, 1, 4]]


def test_a_model_that_cannot_be_traced_is_cut_all_the_same():
    text = """(float[B, S, 4] x) => (float[B, T, 8] logits) { pairs = Reshape(x, in_pairs) logits = Tanh(pairs) }"""
    result = cut_to_last(model(text, in_pairs=[0, -1, 8]), {"x": floats(2, 6, 4)})
    assert nodes(result.model, "Slice")[0].input[0] == "pairs"


def test_a_note_says_if_only_the_output_is_cut():
    old = model("(float[B, S, 4] x) => (float[B, S, 4] logits) { logits = Softmax<axis=1>(x) }")
    result = cut_to_last(old, {"x": floats(2, 6, 4)})
    assert "only the output is cut" in result.report.steps[0].notes[0]


def test_an_output_of_another_rank_is_refused():
    with pytest.raises(RefusedError, match="no output 'logits' of rank 3"):
        transform(model("(float[B, 4] x) => (float[B, 4] logits) { logits = Tanh(x) }"), "last-token")


def test_an_axis_that_nothing_shows_is_asked_for():
    text = "(float[u, v, 4] x) => (float[u, v, 4] logits) { all = ReduceSum(x) logits = Add(x, all) }"
    with pytest.raises(RefusedError, match="Say last-token:axis=1"):
        transform(model(text), "last-token")
    x = floats(3, 2, 4)
    [last] = run(transform(model(text), "last-token:axis=0").model, {"x": x})
    np.testing.assert_allclose(last, x[-1:] + x.sum(), atol=1e-5)
