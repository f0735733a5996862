"""The feeds that show a target's rarer faults, and the remedies that take more than one spelling."""

import numpy as np
import onnx
import pytest
from builders import assert_same_outputs, floats, model, nodes, ops, value

from onnx_gpt2_tools import RefusedError, protos, transform
from onnx_gpt2_tools.mending import search
from onnx_gpt2_tools.mending.remedies import Remedy
from onnx_gpt2_tools.runtime.deployment import Deployment
from onnx_gpt2_tools.verification.targets.crosscheck import Crosscheck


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


def test_a_remedy_that_is_not_exact_gives_way_to_the_next(monkeypatch):
    def as_softplus(editable, log):
        [node] = editable.graph
        node.op_type = "Softplus"
        log.changed("Mish as Softplus")

    usual = search.remedies
    monkeypatch.setattr(search, "remedies", lambda *given: [Remedy(as_softplus), *usual(*given)])
    original = model("(float[N, 3] x) => (float[N, 3] y) { y = Mish(x) }", 18)
    monkeypatch.setattr(Crosscheck, "_deviations", lambda *_: ())  # so that only the verifier can tell
    assert_same_outputs(original, fitted(original, "quirky:lacks=Mish"), {"x": floats(2, 3)})


def test_affine_grid_by_its_definition_loads_under_the_optimiser():
    text = "(float[2, 2, 3] theta) => (float[2, 5, 6, 2] y) { y = AffineGrid(theta, size) }"
    original = model(text, 20, size=[2, 3, 5, 6])
    result = transform(original, "optimize", targets="quirky:opset=19").model
    assert_same_outputs(original, result, {"theta": floats(2, 2, 3)})


@pytest.fixture
def keeps_32_bits(monkeypatch):
    def narrowed(array):
        return array.astype(np.int32).astype(np.int64) if array.dtype == np.int64 else array

    usual = Deployment.run
    monkeypatch.setattr(
        Deployment, "run", lambda self, model, feed: usual(self, model, {name: narrowed(x) for name, x in feed.items()})
    )


def of_integers(body):
    constants = {"table": floats(50), "k": 50, "hour": 3600, "tiny": np.float32(1e-9)}
    return model(f"(int64[N] x) => (float[M] y) {{ {body} }}", **constants)


@pytest.mark.usefixtures("keeps_32_bits")
@pytest.mark.parametrize(
    "body",
    [
        "bucket = Mod(x, k) y = Gather(table, bucket)",
        "hours = Div(x, hour) y = Cast <to = 1> (hours)",
        "seconds = Cast <to = 1> (x) y = Mul(seconds, tiny)",
    ],
)
def test_an_input_that_the_graph_expects_to_be_large_is_tried_so(body):
    with pytest.raises(RefusedError, match=r"(?s)a feed of large integers.*show that with --inputs"):
        fitted(of_integers(body))
    assert transform(of_integers(body), "cleanup", targets="quirky", inputs=[{"x": np.arange(5)}]).report.targets


@pytest.mark.usefixtures("keeps_32_bits")
@pytest.mark.parametrize("body", ["step = Cast <to = 1> (x) y = Add(step, tiny)", "y = Gather(table, x)"])
def test_steps_and_indices_are_not_tried_large(body):
    assert_same_outputs(of_integers(body), fitted(of_integers(body)), {"x": np.arange(5)})


def test_a_lossy_result_must_be_right_at_other_sizes_than_those_of_its_feeds(monkeypatch):
    distort_outputs(monkeypatch, lambda y: y[::-1])
    original = model("(float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=floats(64, 64))
    feeds = [{"x": floats(1, 64, seed=seed)} for seed in range(16)]
    with pytest.raises(RefusedError, match="cannot be made right"):
        transform(original, "float16", inputs=feeds, targets="quirky")
