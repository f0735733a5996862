"""Conversions that are right by the standard, and need a further step for ONNX Runtime."""

import numpy as np
import pytest
from builders import floats, model, ops, run, session

from onnx_gpt2_tools import transform
from onnx_gpt2_tools.passes.opset.runtime import has_kernel


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(("kernel", "stride"), [(1, 2), (1, 4), (2, 3), (2, 5), (3, 2)])
def test_a_same_pool_runs_on_every_length(kernel, stride, mode, fixed):
    pool = f'AveragePool<auto_pad="{mode}", kernel_shape=[{kernel}], strides=[{stride}]>'
    for length in range(4, 10):
        original = model(f"(float[1, 1, {length if fixed else 'N'}] x) => (float[1, 1, ?] y) {{ y = {pool}(x) }}", 21)
        feed = {"x": floats(1, 1, length)}
        [y] = run(transform(original, "opset11", verify=False).model, feed)
        np.testing.assert_allclose(y, run(original, feed)[0], atol=1e-6, strict=True)
        assert y.shape[-1] == -(-length // stride)


@pytest.mark.parametrize("zero", [0, -5])
@pytest.mark.parametrize(
    "tail",
    [
        "y = Transpose(d)",
        "y = Reshape(d, shape)",
        "nought = Constant<value_float=0.0>() a = Add(d, nought) y = Transpose(a)",
        "i = Identity(d) t = Transpose(i) r = Reshape(t, shape) y = Add(r, r)",
        "y = MaxPool<kernel_shape=[2]>(d)",
    ],
)
def test_int8_pairs_load_in_a_default_session(tail, zero):
    text = f"(float[B, 3, 4] x) => (float[?, ?, ?] y) {{ q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) {tail} }}"
    original, feed = model(text, 13, s=np.float32(0.01), z=np.int8(zero), shape=[4, 3, -1]), {"x": floats(2, 3, 4)}
    [y] = session(transform(original, "opset21").model, optimised=True).run(None, feed)
    np.testing.assert_array_equal(y, run(original, feed)[0], strict=True)


def test_int8_without_a_zero_point_keeps_its_sign_in_an_older_opset():
    text = "(int8[1, 2] q) => (float[2] y) { d = DequantizeLinear(q, s) y = Reshape(d, shape) }"
    result = transform(model(text, 21, s=np.float32(0.5), shape=[2]), "opset19", verify=False).model
    assert session(result, optimised=True).run(None, {"q": np.int8([[-4, 6]])})[0].tolist() == [-2, 3]


def test_an_upgrade_says_when_it_costs_a_kernel():
    original = model("(float[1, 2, S, 4] q) => (float[1, 2, S, 4] y) { y = Attention(q, q, q) }", 23)
    assert "kernel" not in " ".join(transform(original, "opset24", verify=False).report.steps[0].notes)
    result = transform(original, "opset25", verify=False)
    assert ops(result.model) == {"Attention": 1}
    assert ("Opset 24 keeps the kernel" in " ".join(result.report.steps[0].notes)) != has_kernel("Attention", 25)
