import numpy as np
import onnx
import pytest
from builders import floats, gpt2_feed, inference_gpt2, model, nodes, run

from onnx_gpt2_tools import InputError, RefusedError, transform


@pytest.mark.parametrize("before", ["cleanup", "optimize"])
def test_last_token_gives_the_last_row(before):
    original, feed = transform(inference_gpt2(), before, verify=False).model, gpt2_feed(2, 5)
    result = transform(original, "last-token")
    np.testing.assert_allclose(run(result.model, feed)[0], run(original, feed)[0][:, -1:], atol=1e-5, strict=True)
    if before == "optimize":  # the whole last layer after its attention
        assert result.report.steps[0].changes["node applied to the last token only"] > 8


def test_last_token_leaves_what_other_outputs_need():
    text = "(float[B, S, 4] x) => (float[B, S, 4] logits, float[B, S, 4] h) { h = MatMul(x, w) t = Tanh(h) logits = Add(t, places) }"
    original, feed = model(text, w=floats(4, 4), places=floats(3, 4)), {"x": floats(2, 3, 4)}
    (logits, hidden), expected = run(transform(original, "last-token").model, feed), run(original, feed)
    np.testing.assert_allclose(logits, expected[0][:, -1:], strict=True)
    np.testing.assert_array_equal(hidden, expected[1], strict=True)


def test_last_token_stops_where_tokens_mix():
    original = model("(float[B, S, 4] x) => (float[B, S, 4] logits) { logits = Softmax<axis=1>(x) }")
    assert nodes(transform(original, "last-token").model, "Softmax")[0].input == ["x"]
    with pytest.raises(RefusedError, match="no output 'y'"):
        transform(original, "last-token:output=y")


def test_rename_can_swap_and_refuses_a_name_in_use():
    original = model("(float[2] a, float[2] b) => (float[2] y) { d = Sub(a, b) y = Neg(d) }")
    [y] = run(transform(original, "rename:a=b:b=a:y=z").model, {"a": np.float32([5, 5]), "b": np.float32([1, 2])})
    assert y.tolist() == [4, 3]
    for passes, says in (
        ("rename:a=d", "taken"),
        ("rename:a=c:b=c", "taken"),
        ("rename:d=e", "no input"),
        ("rename", "OLD=NEW"),
    ):
        with pytest.raises(InputError, match=says):
            transform(original, passes)


def test_int32_inputs():
    result = transform(inference_gpt2(), "int32-inputs").model
    assert {info.type.tensor_type.elem_type for info in result.graph.input} == {onnx.TensorProto.INT32}
    assert transform(result, "int32-inputs").report.steps[0].verdict == "unchanged"
