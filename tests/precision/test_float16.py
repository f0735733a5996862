"""ONNX Runtime's CPU hides overflow by computing in float32, so these are judged by onnx's NumPy evaluator too."""

import numpy as np
import onnx
import pytest
from builders import floats, model
from onnx.reference import ReferenceEvaluator
from precision.lowering import answer, assert_valid_with_same_interface, decoder, kl, mlp, rows, size, text_feed, weight

from onnx_gpt2_tools import transform
from onnx_gpt2_tools.protos.inference import declared_types

HALF = onnx.TensorProto.FLOAT16


def assert_right_in_true_float16(original, *feeds, **options):
    result = transform(original, "float16", **{"inputs": feeds} | options)
    assert_valid_with_same_interface(original, result.model)
    for feed in feeds:
        expected = answer(original, feed)
        for actual in (answer(result.model, feed), ReferenceEvaluator(result.model).run(None, feed)[0]):
            np.testing.assert_allclose(actual, expected, atol=0.01 * np.abs(expected).max(), equal_nan=False)
    return result


def halved(proto):
    types = declared_types(onnx.shape_inference.infer_shapes(proto).graph)
    return {
        node.name
        for node in proto.graph.node
        if node.op_type != "Cast" and types[node.output[0]].tensor_type.elem_type == HALF
    }


def test_a_plain_model_computes_in_float16_behind_its_old_interface():
    result = assert_right_in_true_float16(mlp(), {"x": floats(9, 128)}).model
    assert size(result) == size(mlp()) / 2
    assert halved(result) >= {"first", "second", "third"}
    assert [node.op_type for node in result.graph.node].count("Cast") == 2


@pytest.mark.parametrize("verify", [True, False])
def test_layers_that_would_overflow_stay_in_float32(verify):
    text = """(float[N, 64] x) => (float[N, 64] y) {
        [calm] a = MatMul(x, w1)   [up] b = MatMul(a, big)   c = Relu(b)   [again] d = MatMul(c, big)
        square = Mul(d, d)   mean = ReduceMean<axes = [-1]>(square)   root = Sqrt(mean)   e = Div(d, root)
        [last] y = MatMul(e, w2)
    }"""
    original = model(text, w1=weight(64, 64), w2=weight(64, 64, seed=1), big=weight(64, 64, seed=2) * 15_000)
    result = assert_right_in_true_float16(original, {"x": floats(9, 64) * 3}, verify=verify)
    assert halved(result.model) == {"calm", "last"}
    assert size(result.model) == size(original) / 2
    assert (
        "MatMul node 'up'"
        in result.report.steps[0].declined["in float32, since its values are near or past float16's range"]
    )


@pytest.mark.parametrize(("largest", "is_halved"), [(8_000, True), (8_400, False)])
def test_there_is_eightfold_room_above_the_largest_value_that_was_seen(largest, is_halved):
    text = "(float[N, 64] x) => (float[N, 64] y) { [up] a = MatMul(x, w) b = Mul(a, small) y = MatMul(b, v) }"
    feeds, w = rows(64), weight(64, 64)
    feeds = [{"x": feed["x"] * (largest / np.abs(feed["x"] @ w).max())} for feed in feeds]
    original = model(text, w=w, small=np.float32(1e-3), v=weight(64, 64, seed=1))
    result = transform(original, "float16", inputs=feeds, only_inputs=True).model
    assert ("up" in halved(result)) == is_halved
    louder = {"x": feeds[0]["x"] * 8}
    expected = answer(original, louder)
    np.testing.assert_allclose(ReferenceEvaluator(result).run(None, louder)[0], expected, atol=0.01 * expected.max())


def test_the_users_own_feeds_show_an_overflow_that_noise_would_not():
    original = model(
        "(float[N, 64] x) => (float[N, 64] y) { a = MatMul(x, w) b = Mul(a, tiny) y = MatMul(b, w) }",
        w=weight(64, 64),
        tiny=np.float32(1e-3),
    )
    feeds = [{"x": floats(9, 64, seed=seed) * 40_000} for seed in range(3)]
    assert_right_in_true_float16(original, feeds[2], inputs=feeds[:2], verify=False)


@pytest.mark.parametrize(
    "summing",
    [
        "GlobalAveragePool(a)",
        "AveragePool<kernel_shape = [32, 32]>(a)",
        "GlobalLpPool(a)",
        "LpPool<kernel_shape = [32, 32]>(a)",
        "ReduceMean<axes = [2, 3]>(a)",
        "Mean(a, a, a)",
    ],
)
def test_no_sum_over_many_values_is_taken_in_float16(summing):
    """Each value fits, and so does the mean. The sum, which some runtimes take in float16, does not."""
    text = f"(float[N, 16, 32, 32] x) => (float[N, 16, H, W] y) {{ [first] a = Conv(x, w) [sum] b = {summing} [last] y = Conv(b, v) }}"
    original = model(text, w=np.abs(weight(16, 16, 1, 1)), v=weight(16, 16, 1, 1) / 1000)
    feeds = [{"x": floats(1, 16, 32, 32, seed=seed) + 30} for seed in range(2)]
    result = transform(original, "float16:budget=1", inputs=feeds, only_inputs=True, verify=False).model
    assert halved(result) == {"first", "last"}


@pytest.mark.parametrize(("activation", "casts"), [("Mish", 2), ("Selu", 2), ("Softplus", 4)])
def test_an_activation_is_halved_with_its_layers_unless_it_could_overflow_inside(activation, casts):
    text = f"(float[N, 64] x) => (float[N, 64] y) {{ a = MatMul(x, w) b = {activation}(a) y = MatMul(b, v) }}"
    original = model(text, opset=18, w=weight(64, 64) * 6, v=weight(64, 64, seed=1) / 6)
    with np.errstate(over="ignore"):
        result = assert_right_in_true_float16(original, {"x": floats(9, 64)}).model
    assert [node.op_type for node in result.graph.node].count("Cast") == casts


def test_weights_beyond_its_range_stay():
    original = mlp(w1=weight(128, 128) * 1e-9, w2=weight(128, 128) * 1e9)
    result = assert_right_in_true_float16(original, {"x": floats(9, 128)})
    assert result.report.steps[0].declined["its weights are out of float16's range"] == [
        "MatMul node 'first'",
        "MatMul node 'second'",
    ]


@pytest.mark.parametrize("guard", ["Add", "Max"])
def test_a_tiny_epsilon_survives(guard):
    text = f"""(float[N, 64] x) => (float[N, 64] y) {{
        a = MatMul(x, w)   magnitude = Abs(a)   safe = {guard}(magnitude, epsilon)   b = Div(a, safe)   y = Mul(b, a)
    }}"""
    silent = {"x": floats(3, 64) * np.float32([[1], [0], [1]])}
    assert_right_in_true_float16(model(text, w=weight(64, 64), epsilon=np.float32(1e-12)), silent, inputs=rows(64))


@pytest.mark.parametrize("low", [np.finfo(np.float32).min, -1e9, -65504.0])
@pytest.mark.parametrize(
    "masking",
    [
        "gone = Sub(one, row) bias = Mul(gone, low) scores = Add(raw, bias)",
        "seen = Cast<to = 9>(row) scores = Where(seen, raw, low)",
    ],
)
def test_a_masking_constant_survives_a_row_that_is_masked_whole(masking, low):
    text = f"""(float[B, S, 32] x, int64[B, S] attention_mask) => (float[B, S, 32] y) {{
        q = MatMul(x, w)   k = Transpose<perm = [0, 2, 1]>(q)   raw = MatMul(q, k)
        keep = Cast<to = 1>(attention_mask)   row = Unsqueeze(keep, middle)   {masking}
        p = Softmax<axis = -1>(scores)   y = MatMul(p, q)
    }}"""
    original = model(text, w=weight(32, 32) / 2, middle=[1], one=np.float32(1), low=np.float32(low))
    assert_right_in_true_float16(
        original,
        {"x": floats(2, 4, 32), "attention_mask": np.array([[1, 1, 0, 0], [0] * 4])},
        inputs={"x": floats(8, 4, 32), "attention_mask": np.ones((8, 4))},
    )


@pytest.mark.parametrize("between", ["Div(t, two)", "Mul(two, t)"])
def test_a_transpose_of_the_batch_before_a_layer_does_not_crash_the_optimiser(between):
    text = f"""(float[S, B, 32] x) => (float[B, S, 32] y) {{
        [first] a = MatMul(x, w)   r = Reshape(a, dims)   t = Transpose<perm = [1, 0, 2]>(r)
        u = {between}   [second] y = MatMul(u, w)
    }}"""
    original = model(text, w=weight(32, 32), dims=[0, 0, -1], two=np.float32(2))
    result = assert_right_in_true_float16(original, {"x": floats(5, 3, 32)})
    assert halved(result.model) >= {"first", "second"}


def test_positions_stay_exact_past_any_length_that_was_tried():
    text = """(float[1, S, 32] x, int64[1, S] position_ids) => (float[1, S, 32] y) {
        counts = Cast<to = 1>(position_ids)   column = Unsqueeze(counts, last)   angles = MatMul(column, rates)
        waves = Cos(angles)   a = MatMul(x, w)   y = Mul(a, waves)
    }"""
    original = model(text, w=weight(32, 32), last=[2], rates=np.geomspace(1, 1e-3, 32, dtype="f")[None])
    assert_right_in_true_float16(
        original,
        {"x": floats(1, 4, 32), "position_ids": np.array([[4097, 5001, 30_001, 70_001]])},
        inputs={"x": floats(1, 9, 32), "position_ids": np.arange(9)[None]},
    )


def test_large_logits_leave_the_head_unrounded(tmp_path):
    original = onnx.load(decoder(tmp_path, loud=60))
    result = transform(original, "float16")
    assert kl(original, result.model, text_feed()) < 1e-4
    assert size(result.model) < 0.52 * size(original)
    assert any("too coarse" in reason for reason in result.report.steps[0].declined)


def test_an_overflow_at_one_special_token_is_found():
    """As in T5, whose values are a hundred times larger at a full stop and at the end of the text."""
    table = floats(30_000, 16)
    table[5] *= 1000
    text = "(int64[B, S] input_ids) => (float[B, S, 16] y) { e = Gather(table, input_ids) a = MatMul(e, up) b = Tanh(a) c = Mul(a, b) d = Mul(c, small) y = MatMul(d, w) }"
    original = model(text, table=table, up=weight(16, 16) * 100, w=weight(16, 16, seed=1), small=np.float32(1e-3))
    sentences = [{"input_ids": np.array([[word, 40, 5]])} for word in range(100, 104)]
    assert_right_in_true_float16(original, {"input_ids": np.array([[700, 5, 9000]])}, inputs=sentences, verify=False)
