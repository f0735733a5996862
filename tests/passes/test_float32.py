import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from builders import Edit, floats, model, ops, run, swap_op

from onnx_gpt2_tools import InputError, Log, MismatchError, RefusedError, transform
from onnx_gpt2_tools.passes.float32 import Float32

X = floats(16, 64)
W = floats(64, 64, seed=1) / 8


def layer(dtype):
    name = {np.float16: "float16", np.float64: "double"}[dtype]
    return model(f"({name}[N, 64] x) => ({name}[N, 64] y) {{ t = MatMul(x, w) y = Tanh(t) }}", w=dtype(W))


def assert_all_float32(proto):
    onnx.checker.check_model(proto, full_check=True)
    assert not re.search(r"(_type|\bi): (10|11|16)\b", str(proto))


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_without_data_no_loss_is_claimed(dtype):
    result = transform(layer(dtype), "float32")
    assert_all_float32(result.model)
    assert (result.report.verdict, result.report.quality) == ("verified", None)
    np.testing.assert_allclose(run(result.model, {"x": X})[0], np.tanh(X @ np.float32(dtype(W))), atol=1e-5)
    assert transform(result.model, "float32").report.steps[0].verdict == "unchanged"


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_feeds_of_the_original_serve_later_passes(dtype):
    result = transform(layer(dtype), "float32,optimize,int8", inputs={"x": dtype(X)})
    assert [step.quality is not None for step in result.report.steps] == [dtype is np.float64, False, True]
    np.testing.assert_allclose(run(result.model, {"x": X})[0], np.tanh(X @ W), atol=0.1)


def test_subgraphs_functions_attributes_and_casts():
    text = """(float16[N] x, bool c) => (float16[N] y, seq(float16[N]) all) {
        wide = Cast<to=1>(x)  soft = Softmax(wide)  narrow = local.Narrow<kind=10>(soft)  again = local.Narrow(narrow)
        size = Shape(x)  twos = ConstantOfShape<value=float16[1] {16384}>(size)
        y = If(c) <then_branch = a () => (float16[N] t) { t = Mul(again, twos) },
                   else_branch = b () => (float16[N] e) <float16[1] one = {15360}> { e = Add(again, one) }>
        none = SequenceEmpty<dtype=10>()  all = SequenceInsert(none, y) }
        <domain: "local", opset_import: ["local": 1]> Narrow <kind: int = 10> (a) => (b) { b = local.To<t: int = @kind>(a) }
        <domain: "local", opset_import: ["": 18]> To <t> (a) => (b) { b = Cast<to: int = @t>(a) }"""
    result = transform(model(text, 18, ir_version=9, domains=', "local": 1'), "float32", verify=False).model
    assert_all_float32(result)
    assert ops(result)["Cast"] == 1  # the function's
    soft = np.exp(X[0]) / np.exp(X[0]).sum()
    for c, wanted in ((True, 2 * soft), (False, soft + 1)):
        np.testing.assert_allclose(run(result, {"x": X[0], "c": np.array(c)})[1][0], wanted, rtol=1e-6)


def test_weights_that_are_stored_in_bfloat16():
    stored = W.astype(ml_dtypes.bfloat16)
    original = model("(float[N, 64] x) => (float[N, 64] y) { wide = Cast<to=1>(w) y = MatMul(x, wide) }", w=stored)
    result = transform(original, "float32")
    assert ops(result.model) == {"MatMul": 1}
    assert "within float32's rounding" in result.report.steps[0].notes[-1]
    np.testing.assert_allclose(run(result.model, {"x": X})[0], X @ np.float32(stored), atol=1e-5)


@pytest.mark.parametrize(("name", "dtype"), [("double", np.float64), ("bfloat16", ml_dtypes.bfloat16)])
def test_a_model_that_onnx_runtime_cannot_load(name, dtype):
    weight = floats(4, 4, 1).astype(dtype)
    text = f"({name}[N, 4, 16] x) => ({name}[N, 4, 16] y) {{ t = Conv(x, w) y = Atan(t) }}"
    original = model(text, 22, w=weight)
    x = X.reshape(16, 4, 16)
    result = transform(original, "float32,cleanup", inputs={"x": x})
    assert "reference evaluator ran it" in result.report.steps[0].notes[0]
    np.testing.assert_allclose(run(result.model, {"x": x})[0], np.arctan(np.float32(weight[..., 0]) @ x), atol=1e-5)
    with pytest.raises(RefusedError, match="does not load"):
        transform(original, "cleanup")


def test_a_long_bfloat16_sum():
    text = "(bfloat16[N, 900] x) => (bfloat16[N, 1] y) { t = Abs(x) y = ReduceMean<axes=[1]>(t) }"
    assert run(transform(model(text), "float32").model, {"x": np.ones((1, 900), np.float32)})[0].tolist() == [[1]]


def test_what_overflowed_float16_is_no_difference():
    original = model("(float16[N] x) => (float16[N] y) { y = Exp(x) }")
    result = transform(original, "float32", inputs={"x": np.float16([1, 20])}).model
    np.testing.assert_allclose(run(result, {"x": np.float32([20])})[0], np.exp([20]), rtol=1e-6)


def test_constants_beyond_the_range_keep_their_purpose():
    text = """(double[B, S] x, int64[B, S] mask) => (double[B, S] y) { keep = Cast<to=11>(mask) gone = Sub(one, keep)
        bias = Mul(gone, low) scores = Add(x, bias) y = Softmax(scores) }"""
    result = transform(model(text, one=np.float64(1), low=np.finfo(np.float64).min), "float32").model
    assert run(result, {"x": np.float32([[1, 2]]), "mask": np.array([[1, 0]])})[0].tolist() == [[1, 0]]


def test_lost_digits_are_caught():
    text = "(double[N, 64] x) => (double[N, 64] y) { t = Sub(x, start) y = Sin(t) }"
    times = model(text, start=np.float64(1.7e9))
    with pytest.raises(RefusedError, match="more than float32's rounding"):
        transform(times, "float32")
    with pytest.raises(MismatchError, match="over the budget"):
        transform(times, "float32", inputs={"x": 1.7e9 + np.float64(X)})


def test_a_budget_needs_data():
    with pytest.raises(RefusedError, match="real data"):
        transform(layer(np.float64), "float32:budget=0.01")
    with pytest.raises(InputError, match="above 0"):
        transform(layer(np.float64), "float32:budget=0")


def test_a_wrong_conversion_is_not_verified():
    def faulty(model):
        promise = Float32().apply(model, Log())
        swap_op("Tanh", "Atan").function(model)
        return promise

    with pytest.raises(RefusedError, match="more than float16's rounding"):
        transform(layer(np.float16), Edit(faulty))
