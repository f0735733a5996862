"""`int8` with convolutions and LSTMs in integer kernels, and its choice by speed."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from builders import floats, model, nodes, ops
from onnx import numpy_helper
from precision.lowering import assert_valid_with_same_interface, lowered, mlp, noise, weight

from onnx_gpt2_tools import RefusedError, protos, transform
from onnx_gpt2_tools.passes.precision import integers
from onnx_gpt2_tools.passes.precision.search import Search
from onnx_gpt2_tools.passes.precision.shrinking import Saving, shrunk
from onnx_gpt2_tools.storage.snapshot import Snapshot
from onnx_gpt2_tools.verification.quality import timing
from onnx_gpt2_tools.verification.quality.timing import fastest_runs

IMAGES = [{"x": floats(2, 16, 12, 12, seed=seed)} for seed in range(8)]
UNSEEN = {"x": floats(3, 16, 12, 12, seed=50)}
SAME = "pads = [1, 1, 1, 1]"


def net(body, **weights):
    """From x to y, with the weights w1, w2 and w3 as far as it reads them."""
    usual = {f"w{index}": weight(16, 16, 3, 3, seed=index) for index in (1, 2, 3) if f"w{index}" in body}
    return model(f"(float[N, 16, H, W] x) => (float[N, C, A, B] y) {{ {body} }}", **usual | weights)


def residual(**weights):
    return net(
        f"""[stem] a = Conv<{SAME}>(x, w1, bias)   b = Relu(a)   [inner] c = Conv<{SAME}>(b, w2)
        d = Add(c, b)   e = Relu(d)   f = MaxPool<kernel_shape = [2, 2]>(e)   [head] y = Conv(f, w3)""",
        **{"bias": floats(16)} | weights,
    )


def static(original, options=""):
    return lowered(original, f"int8:mode=static{options}", IMAGES, verify=False).model


def kernels(proto, folder):
    """The ops that ONNX Runtime runs."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return Counter(node.op_type for node in onnx.load(folder / "optimised.onnx").graph.node)


def codes(proto):
    return [numpy_helper.to_array(tensor) for name, tensor in protos.constants(proto).items() if name.endswith("codes")]


def test_a_residual_block_runs_on_bytes_from_end_to_end(tmp_path):
    result = lowered(residual(), "int8:mode=static", IMAGES).model
    assert_valid_with_same_interface(residual(), result)
    expected = {"QuantizeLinear": 1, "QLinearConv": 3, "QLinearAdd": 1, "MaxPool": 1, "DequantizeLinear": 1}
    assert kernels(result, tmp_path) == expected
    assert [node.name for node in nodes(result, "Conv")] == ["stem", "inner", "head"]
    assert 0 < noise(residual(), result, UNSEEN) < 0.002
    # Without VNNI, two products with a byte are added in 16 bits.
    assert [2 * 255 * int(np.abs(array).max()) < 2**15 for array in codes(result)] == [True] * 3


@pytest.mark.parametrize(
    ("between", "constants"),
    [
        ("b = Clip(a, zero, top)", {"zero": np.float32(0), "top": np.float32(0.5)}),
        ("b = HardSwish(a)", {}),
        ("g = HardSigmoid<alpha = 2.0>(a)   b = Relu(g)", {}),
        ("g = HardSigmoid<alpha = 0.5>(a)   p = GlobalAveragePool(g)   b = Mul(a, p)", {}),
        ("s = Sigmoid(a)   m = Mul(a, s)   b = LeakyRelu(m)", {}),
        ("p = MaxPool<kernel_shape = [2, 2]>(a)   r = Relu(p)   b = Mul(r, k)", {"k": np.float32(-3)}),
        ("p, q = Split<axis = 1>(a)   r = Relu(q)   b = Concat<axis = 1>(r, p)", {}),
        ("n = BatchNormalization(a, v, m, m, v)   b = Relu(n)", {"m": floats(16), "v": np.exp(floats(16))}),
    ],
)
def test_the_nodes_between_convolutions_stay_in_integers(between, constants, tmp_path):
    original = net(f"a = Conv(x, w1)   {between}   y = Conv(b, w2)", **constants)
    result = static(original)
    found = kernels(result, tmp_path)
    assert (found["QLinearConv"], found["QuantizeLinear"], found["DequantizeLinear"]) == (2, 1, 1)
    assert noise(original, result, UNSEEN) < 0.003


def test_grouped_dilated_and_shared_weights_keep_their_meaning():
    original = net(
        f"""a = Conv<group = 16, auto_pad = "SAME_UPPER">(x, depthwise)   b = Conv<group = 4, dilations = [2, 1]>(a, grouped)
        c = Conv<{SAME}>(b, w1, bias)   y = Conv<strides = [2, 2]>(c, w1)""",
        depthwise=weight(32, 1, 3, 3),
        grouped=weight(16, 8, 3, 3),
        bias=floats(16),
    )
    result = static(original)
    assert len(codes(result)) == 3
    assert ops(result)["QuantizeLinear"] == 5
    assert noise(original, result, UNSEEN) < 0.002


def test_quiet_channels_are_balanced_and_a_dead_one_keeps_its_bias():
    sizes = np.float32([30, *[1] * 15]).reshape(16, 1, 1, 1)
    last = weight(16, 16, 3, 3, seed=2) / sizes.reshape(1, 16, 1, 1)
    last[3] *= 1e-12
    original = net(
        "a = Conv(x, w1)   b = Relu(a)   y = Conv(b, w2, bias)",
        w1=weight(16, 16, 3, 3) * sizes,
        w2=last,
        bias=np.ones(16, np.float32),
    )
    assert noise(original, static(original, ":budget=1"), UNSEEN) < 3e-4


def test_a_stretch_that_breaks_the_budget_stays_in_float_even_between_bytes(tmp_path):
    half = weight(16, 16, 1, 1, seed=4)
    original = net(
        """a = Conv(x, w1)   s = Shape(a)   [twice] b = Conv(a, doubling)   [cancelling] c = Conv(b, difference)
        t = Shape(c)   y = Conv(c, w2)""",
        doubling=np.concatenate([half, half * np.float32(1.002)]),
        difference=np.concatenate([half, -half], axis=1) * 500,
    )
    result = lowered(original, "int8:mode=static", IMAGES)
    assert noise(original, result.model, UNSEEN) < 0.005
    found = kernels(result.model, tmp_path)
    assert (found["QLinearConv"], found["Conv"]) == (2, 2)


def test_onnx_runtime_is_kept_from_rounding_a_float_layer_between_bytes(tmp_path):
    original = net("a = Conv(x, w1)   b = ConvTranspose(a, w2)   y = Conv(b, w3)")
    result = static(original)
    assert ops(result)["Max"] == 1
    assert kernels(result, tmp_path)["QuantizeLinear"] == 2
    assert noise(original, result, UNSEEN) < 0.002


def test_a_convolution_that_nothing_reads_is_passed_over():
    original = net("unread = Conv(x, w1)   y = Conv(x, w2)")
    result = static(original)
    assert ops(result)["QuantizeLinear"] == 2
    assert noise(original, result, UNSEEN) < 0.001


def test_light_convolutions_stay_in_float_if_that_is_faster(monkeypatch):
    def times(models, feed, libraries):
        return [{0: 1.0, 2: 0.5}.get(ops(each.proto)["QuantizeLinear"], 0.9) for each in models]

    monkeypatch.setattr(timing, "fastest_runs", times)
    original = net(
        "[light] a = Conv<group = 16>(x, depthwise)   s = Tanh(a)   b = Add(a, s)   y = Conv(b, wide)",
        depthwise=weight(16, 1, 5, 5),
        wide=weight(256, 16, 5, 5),
    )
    declined = lowered(original, "int8", IMAGES, verify=False).report.steps[0].declined
    assert declined == {"at int8, since integers do not make it faster": ["Conv node 'light'"]}


def test_static_mode_says_what_it_lacks():
    with pytest.raises(RefusedError, match="real data"):
        transform(residual(), "int8:mode=static")
    with pytest.raises(RefusedError, match="no convolution or LSTM"):
        lowered(mlp(), "int8:mode=static")


STEPS = [{"x": floats(10, 2, 24, seed=seed)} for seed in range(8)]


def lstm():
    text = """(float[T, N, 24] x) => (float[2, N, 32] y) {
        "", y = LSTM<hidden_size = 32, direction = "bidirectional">(x, w, r, b)
    }"""
    return model(text, w=floats(2, 128, 24) / 5, r=floats(2, 128, 32, seed=1) / 6, b=floats(2, 256) / 5)


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_an_lstm_runs_in_integers(mode):
    result = lowered(lstm(), f"int8:mode={mode}", STEPS).model
    assert ops(result) == {"DynamicQuantizeLSTM": 1}
    assert 0 < noise(lstm(), result, {"x": floats(15, 3, 24, seed=50)}) < 0.001
    assert [np.abs(array).max() <= 64 for array in codes(result)] == [True, True]


def take_times(monkeypatch, op_type, seconds):
    """Models with this op take so long, and all others a second."""

    def times(models, feed, libraries):
        return [seconds if op_type in ops(each.proto) else 1.0 for each in models]

    monkeypatch.setattr(timing, "fastest_runs", times)


def test_a_portable_lstm_stays_in_float(monkeypatch):
    take_times(monkeypatch, "DynamicQuantizeLSTM", 0.3)
    assert ops(lowered(lstm(), "int8", STEPS, verify=False).model)["DynamicQuantizeLSTM"] == 1
    assert ops(lowered(lstm(), "int8:portable=true", STEPS, verify=False).model)["LSTM"] == 1


@pytest.mark.parametrize(
    ("passes", "seconds", "is_in_integers", "note"),
    [
        ("int8", 0.5, True, "the result runs at 2.00 times"),
        ("int8", 0.95, False, "in integers the model runs at 1.05 times"),
        ("int8:mode=static", 2, True, "slower than its input: it runs at 0.50 times"),
    ],
)
def test_convolutions_go_into_integers_for_a_clear_gain(passes, seconds, is_in_integers, note, monkeypatch):
    take_times(monkeypatch, "QuantizeLinear", seconds)
    result = lowered(residual(), passes, IMAGES, verify=False)
    assert ("QuantizeLinear" in ops(result.model)) == is_in_integers
    assert note in " ".join(result.report.steps[0].notes)


def test_one_picture_fixes_no_ranges(monkeypatch):
    take_times(monkeypatch, "QuantizeLinear", 0.5)
    dim = {"x": IMAGES[0]["x"][:1] * np.float32(0.4)}
    result = lowered(residual(), "int8", dim)
    assert noise(residual(), result.model, UNSEEN) < 0.005
    with pytest.raises(RefusedError, match="one feed cannot both fix the ranges"):
        lowered(residual(), "int8:mode=static", dim)


def test_kernels_are_not_prepared_where_the_weights_alone_are_far_over_the_budget(monkeypatch):
    monkeypatch.setattr(integers, "kernel_scheme", lambda *_: pytest.fail("they were prepared"))
    result = lowered(residual(), "int8:budget=0.000002", IMAGES)
    assert "their weights alone are far over the budget" in " ".join(result.report.steps[0].notes)
    assert noise(residual(), result.model, UNSEEN) < 2e-6


def test_savings_are_taken_unless_they_do_not_fit_or_are_slight():
    savings = [Saving(size, index, rung=1) for index, size in enumerate([1, 80, 90, 70, 60])]
    assert shrunk([2] * 5, [savings], 301, fits=lambda plan: plan[1] == 2) == [1, 2, 1, 1, 1]
    assert shrunk([2] * 5, [savings], 9000, fits=lambda plan: True) == [2] * 5


def test_slow_products_go_back_to_float_but_not_in_a_transformer(monkeypatch):
    take_times(monkeypatch, "MatMulIntegerToFloat", 2)
    assert ops(lowered(mlp(), "int8", verify=False).model)["MatMul"] == 3
    text = """(float[N, 128] x) => (float[N, 128] y) {
        q = MatMul(x, w)   k = Transpose(x)   s = MatMul(q, k)   p = Softmax(s)   y = MatMul(p, x)
    }"""
    result = lowered(model(text, w=weight(128, 128) / 10), "int8", verify=False)
    assert ops(result.model)["MatMulIntegerToFloat"] == 1
    assert "slower than its input" in " ".join(result.report.steps[0].notes)


def test_the_real_timer_gives_a_time_for_each_model():
    times = fastest_runs([Snapshot(residual()), Snapshot(residual())], UNSEEN, [])
    assert len(times) == 2
    assert np.isfinite(times).all()


@pytest.mark.parametrize(("is_erratic", "expected"), [(False, [1, 0]), (True, [1, 1])])
def test_an_erratic_search_does_not_trust_errors_that_cancel(is_erratic, expected):
    losses = {(0, 0): 4.0, (0, 1): 5.0, (1, 0): 3.0}
    trials = []

    def loss(plan):
        trials.append(plan)
        is_lucky = plan == [1, 0] and trials.count(plan) > 1
        return 0.5 if is_lucky else losses[tuple(plan)]

    search = Search([[1, 2], [1, 2]], lambda layer, rung: [0.2, 0.1][layer], loss, 4, is_erratic)
    assert search.find([0, 0], 2.0) == expected
