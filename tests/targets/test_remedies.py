"""The feeds that show a target's rarer faults, and the remedies that take more than one spelling."""

import numpy as np
import onnx
import pytest
from builders import assert_same_outputs, floats, model, nodes, ops, value

from onnx_gpt2_tools import RefusedError, protos, transform
from onnx_gpt2_tools.runtime.deployment import Deployment


def fitted(original, target="quirky"):
    return transform(original, "cleanup", targets=target).model


def distort_outputs(monkeypatch, change):
    usual = Deployment.run
    monkeypatch.setattr(Deployment, "run", lambda *given: {name: change(y) for name, y in usual(*given).items()})


def test_a_spelling_clears_the_way_for_an_older_opset():
    original = model("(float[3] x) => (float[3] y) { y = CumProd(x, axis) }", 26, axis=0)
    result = fitted(original, "quirky:opset=21")
    assert protos.opset(result) == 21
    assert_same_outputs(original, result, {"x": floats(3)})


def test_an_old_model_is_taken_to_a_newer_opset():
    text = "(float[1, 1, 2, 2] x) => (float[1, 1, 4, 4] y) { y = Upsample(x, scales) }"
    original = model(text, 9, scales=np.float32([1, 1, 2, 2]))
    result = fitted(original, "quirky:lacks=Upsample")
    assert (protos.opset(result), list(ops(result))) == (13, ["Resize"])


def test_a_model_without_standard_ops_gets_an_opset_for_them():
    original = model("(float[N, 3] x) => (float[N, 3] y) { y = ai.onnx.ml.Binarizer(x) }", domains=', "ai.onnx.ml" : 1')
    del original.opset_import[0]
    result = fitted(original, "quirky:lacks=Binarizer")
    assert "Binarizer" not in ops(result)
    assert_same_outputs(original, result, {"x": floats(2, 3)})


def test_a_float16_op_is_written_out_in_float32():
    original = model("(float16[N, 3] x) => (float16[N, 3] y) { y = LogSoftmax(x) }")
    result = onnx.shape_inference.infer_shapes(fitted(original, "quirky:lacks=LogSoftmax"))
    types = {info.name: info.type.tensor_type.elem_type for info in result.graph.value_info}
    assert types[nodes(result, "Sub")[0].output[0]] == onnx.TensorProto.FLOAT


def test_negative_pads_go_although_no_run_shows_a_fault():
    original = model("(float[4] x) => (float[5] y) { y = Pad(x, pads) }", pads=[-1, 2])
    result = fitted(original)
    assert value(result, nodes(result, "Pad")[0].input[1]).min() == 0
    assert_same_outputs(original, result, {"x": floats(4)})


def test_a_clamped_infinity_counts_only_where_infinities_are_ordinary(monkeypatch):
    distort_outputs(monkeypatch, np.nan_to_num)
    with pytest.raises(RefusedError, match="a feed with an infinity"):
        fitted(model("(float[N, 3] x) => (double[N, 3] y) { y = Cast <to = 11> (x) }"))
    assert list(ops(fitted(model("(float[N, 3] x) => (float[N, 3] y) { y = Add(x, x) }")))) == ["Add"]


def test_a_recurrence_may_be_off_by_the_last_bits_of_one(monkeypatch):
    text = "(float[2, N, 2] x) => (float[1, N, 3] h) { y, h = RNN <hidden_size = 3> (x, w, r) }"
    original = model(text, w=1e-5 * floats(1, 3, 2), r=floats(1, 3, 3))
    distort_outputs(monkeypatch, lambda h: h + np.float32(1e-7))
    assert list(ops(fitted(original))) == ["RNN"]
    distort_outputs(monkeypatch, lambda h: h + np.float32(1e-5))
    with pytest.raises(RefusedError, match="RNN"):
        fitted(original)


@pytest.mark.parametrize("threshold", [0.5, 1 / 7])
def test_a_target_that_drops_a_box_at_the_threshold_is_mended(threshold, monkeypatch):
    def load_with_lower_threshold(deployment, key, snapshot, *rest):
        snapshot = snapshot.copy()
        [node] = nodes(snapshot.proto, "NonMaxSuppression")
        lower = np.nextafter(value(snapshot.proto, node.input[3]), np.float32(0))
        protos.constants(snapshot.proto)[node.input[3]].raw_data = lower.tobytes()
        usual(deployment, key, snapshot, *rest)

    text = "(float[1, 4, 4] b, float[1, 1, 4] s) => (int64[N, 3] y) { y = NonMaxSuppression(b, s, most, iou) }"
    original = model(text, most=[3], iou=np.float32([threshold]))
    assert value(fitted(original), "iou") == np.float32(threshold)
    usual = Deployment._load
    monkeypatch.setattr(Deployment, "_load", load_with_lower_threshold)
    result = fitted(original)
    assert value(result, result.graph.node[-1].input[3]) == np.nextafter(np.float32(threshold), np.float32(1))
