"""The members of `fuse` for convolutional and dense layers."""

import numpy as np
import pytest
from builders import assert_same_outputs, floats, model, ops

from onnx_gpt2_tools import transform

BN = "gain, offset, mean, variance"
WEIGHTS = {"w": floats(4, 4, 3, 3), "halves": floats(4, 2, 3, 3, seed=1), "m": floats(4, 4, seed=2), "b": floats(4)}
WEIGHTS |= {name: floats(4, seed=seed) for seed, name in enumerate(["gain", "offset", "mean"], 3)}
WEIGHTS |= {"variance": 0.5 + floats(4, seed=6) ** 2, "c": 2 + floats(4, 1, 1, seed=7), "zeros": np.zeros(4, "f")}
WEIGHTS |= {
    name: np.float32(number)
    for name, number in {"k0": 0, "k3": 3, "k5": 5, "k6": 6, "big": 1e4, "sixth": 1 / 6}.items()
}
WEIGHTS |= {"q": np.arange(144).astype(np.int8).reshape(4, 4, 3, 3), "deep": floats(1, 1, 1, 1, 1), "column": [4, 1, 4]}
IMAGE, ROWS, TEXT = (2, 4, 6, 6), (3, 4), (2, 4, 4)


def fused(shape, body, opset=17, inputs="", verify=True, batch="N"):
    dims = ", ".join([batch, *map(str, shape[1:])])
    proto = model(f"(float[{dims}] x {inputs}) => (float[] y) {{ {body} }}", opset, **WEIGHTS)
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    result = transform(proto, "fuse", verify=verify)
    assert_same_outputs(proto, result.model, {"x": 2 * floats(*shape, seed=9)}, atol=1e-4 if "big" not in body else 1)
    return result.model, " ".join(result.report.steps[0].declined)


@pytest.mark.parametrize(
    ("shape", "body", "left"),
    [
        (IMAGE, f"a = Conv<pads=[1, 1, 1, 1]>(x, w) y = BatchNormalization<epsilon=0.1>(a, {BN})", "Conv"),
        (IMAGE, "a = Conv<group=2>(x, halves, b) d = Div(a, c) s = Sub(k3, d) t = Mul(k5, s) y = Sub(t, c)", "Conv"),
        (
            IMAGE,
            f"a = ConvTranspose<group=2, strides=[2, 2]>(x, halves, b) y = BatchNormalization(a, {BN})",
            "ConvTranspose",
        ),
        (IMAGE, f"r = Relu(x) a = BatchNormalization(r, {BN}) s = Mul(a, c) y = Add(s, c)", "Relu BatchNormalization"),
        (IMAGE, f"a = BatchNormalization(x, {BN}) y = Conv<group=2>(a, halves)", "Conv"),
        (IMAGE, "a = Mul(x, c) y = ConvTranspose<group=2>(a, halves)", "ConvTranspose"),
        (IMAGE, "s = Add(x, c) a = Mul(s, c) y = Conv<pads=[1, 1, 1, 1]>(a, w)", "Add Conv"),
        (ROWS, f"a = Gemm<alpha=0.5, beta=2.0, transB=1>(x, m, b) y = BatchNormalization(a, {BN})", "Gemm"),
        (ROWS, f"a = BatchNormalization(x, {BN}) y = Gemm<alpha=0.5, beta=2.0>(a, m, b)", "Gemm"),
        (ROWS, f"a = MatMul(x, m) y = BatchNormalization(a, {BN})", "Gemm"),
        (ROWS, "a = MatMul(x, m) y = Add(b, a)", "Gemm"),
        (TEXT, "a = MatMul(x, m) s = Add(a, b) y = Mul(s, gain)", "MatMul Add"),
        (TEXT, "a = MatMul(x, m) y = Add(a, zeros)", "MatMul"),
        (IMAGE, "a = Conv(x, w) s = Add(a, c) n = Neg(x) t = Conv(n, w) y = Mul(s, t)", "Conv Neg Conv Mul"),
        (
            IMAGE,
            "a = Conv(x, w) s = Mul(a, c) n = Neg(x) t = Conv(n, w) u = Mul(t, c) y = Add(s, u)",
            "Conv Neg Conv Add",
        ),
        (IMAGE, "a = Add(x, k3) g = Clip(a, k0, k6) p = Mul(x, g) y = Div(p, k6)", "HardSwish"),
        (IMAGE, "a = Add(k3, x) r = Relu(a) g = Min(r, k6) p = Mul(x, sixth) y = Mul(g, p)", "HardSwish"),
        (IMAGE, "g = HardSigmoid<alpha=0.1666667>(x) y = Mul(g, x)", "HardSwish"),
        (IMAGE, "a = Add(x, k3) g = Clip(a, k0, k5) p = Mul(x, g) y = Div(p, k5)", "HardSigmoid Mul"),
        (IMAGE, "a = Add(x, k3) g = Clip(a, k0, k6) y = Div(g, k6)", "HardSigmoid"),
        (IMAGE, "g = HardSigmoid(x) y = Mul(g, x)", "HardSigmoid Mul"),
        (IMAGE, "g = Clip(x, k0, k6) y = Mul(g, x)", "Clip Mul"),
    ],
)
def test_what_is_left(shape, body, left):
    result, _ = fused(shape, body)
    assert [node.op_type for node in result.graph.node] == left.split()
    assert sum(len(tensor.dims) == 4 for tensor in result.graph.initializer) <= 1  # no kernel is stored twice


@pytest.mark.parametrize(
    ("shape", "body", "reason"),
    [
        (IMAGE, f"a = Conv(x, w) n = BatchNormalization(a, {BN}) y = Add(a, n)", "needed elsewhere"),
        (IMAGE, "a = Conv(x, w) s = Mul(a, c) y = Conv<pads=[1, 1, 1, 1]>(s, w)", "weight is shared"),
        (IMAGE, "a = Conv(x, w) y = Mul(a, gain)", "another axis"),
        (IMAGE, "a = Conv(x, w) y = Mul(a, deep)", "add axes"),
        (IMAGE, "a = Conv(x, w) y = Div(a, k0)", "not finite"),
        (TEXT, f"a = MatMul(x, m) y = BatchNormalization(a, {BN})", "another axis"),
        (IMAGE, f"a = Conv(x, w) y, u, v = BatchNormalization<training_mode=1>(a, {BN})", "training mode"),
        (IMAGE, f"d = DequantizeLinear(q, sixth) a = Conv(x, d) y = BatchNormalization(a, {BN})", "quantised"),
        (IMAGE, "a = Add(x, c) y = Conv<pads=[1, 1, 1, 1]>(a, w)", "borders"),
        (IMAGE, "a = Sub(x, big) y = Conv(a, w)", "lose digits"),
        (IMAGE, "a = Add(x, k3) g = Clip(a, k0, k6) p = Mul(x, g) d = Div(p, k6) y = Sub(d, g)", "read elsewhere"),
    ],
)
def test_a_near_miss_is_left_with_its_reason(shape, body, reason):
    result, reasons = fused(shape, body, verify=False)
    assert len(result.graph.node) == body.count(" = ")
    assert reason in reasons


@pytest.mark.parametrize("given", ["float[4] mean", "float[4, 4, 3, 3] w", "float[4] b"])
def test_what_a_caller_may_override_is_not_folded(given):
    result, reasons = fused(IMAGE, f"a = Conv(x, w, b) y = BatchNormalization(a, {BN})", inputs=f", {given}")
    assert ops(result)["BatchNormalization"] and "may override" in reasons


def test_hard_swish_below_its_opset():
    result, _ = fused(IMAGE, "a = Add(x, k3) g = Clip(a, k0, k6) p = Mul(x, g) y = Div(p, k6)", 11)
    assert ops(result) == {"HardSigmoid": 1, "Mul": 1}


def test_a_transpose_of_unit_axes_merges_with_a_reshape():
    result, _ = fused((4, 4), "a = Reshape(x, column) y = Transpose<perm=[1, 0, 2]>(a)", batch="4")
    assert ops(result) == {"Reshape": 1}


@pytest.mark.parametrize(
    ("weight", "scale", "reason"), [(300, 300, "finite"), (1e-3, 1e-3, "too small"), (0.7, 1.3, "")]
)
def test_float16_weights_stay_in_range(weight, scale, reason):
    text = "(float16[N, 1, 4] x) => (float16[N, 1, 4] y) { a = Conv(x, w) y = Mul(a, k) }"
    result = transform(model(text, w=np.full((1, 1, 1), weight, np.float16), k=np.float16(scale)), "fuse")
    assert ops(result.model)["Mul"] == bool(reason)
    assert reason in " ".join(result.report.steps[0].declined)


def test_the_constants_of_a_spelt_out_gelu_stay_for_the_runtime_to_fuse():
    text = """(float[N, 4] x) => (float[N, 4] y) { d = Div(x, root) e = Erf(d) a = Add(e, one) p = Mul(x, a)
        h = Mul(p, half) y = MatMul(h, m) }"""
    proto = model(text, 13, root=np.float32(2**0.5), one=np.float32(1), half=np.float32(0.5), m=floats(4, 4))
    assert ops(transform(proto, "fuse", verify=False).model) == ops(proto)
