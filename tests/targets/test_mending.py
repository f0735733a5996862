"""`--for`, against a runtime whose faults are known."""

import json
import shlex
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from builders import floats, model, saved
from precision.test_kernels import IMAGES, STEPS, lstm, residual

from onnx_gpt2_tools import (
    InputError,
    MismatchError,
    RefusedError,
    assert_equivalent,
    bench,
    inspect_model,
    protos,
    transform,
)
from onnx_gpt2_tools.runtime.deployment import Deployment


def layers(middle, opset=18, inputs="float[N, 8] x"):
    text = f"({inputs}) => (float[N, 8] y) {{ a = MatMul(x, w) b = Tanh(a) {middle} d = MatMul(c, w) y = Sin(d) }}"
    return model(text, opset, w=floats(8, 8))


def ops(proto):
    return {node.op_type for node in protos.nodes(proto)}


def assert_same(old, new, x):
    results = [ort.InferenceSession(proto.SerializeToString()).run(None, {"x": x})[0] for proto in (old, new)]
    np.testing.assert_allclose(*results, atol=1e-5)


def test_a_model_that_is_right_is_loaded_once_and_left_alone(monkeypatch):
    loads = []
    usual = Deployment._load
    monkeypatch.setattr(Deployment, "_load", lambda *arguments: loads.append(usual(*arguments)))
    report = transform(layers("c = Mish(b)"), "cleanup", targets="quirky").report
    [run] = report.targets
    assert (len(loads), report.steps[-1].name, report.steps[-1].verdict) == (1, "for quirky", "unchanged")
    assert run.runtime == "Quirky 1.0" and run.feeds > 1 and run.largest_error < 1e-5


@pytest.mark.parametrize("quirk", ["lacks", "crashes", "negates"])
def test_a_node_that_is_refused_crashed_on_or_got_wrong_is_respelt(quirk):
    original = layers("c = Mish(b)")
    result = transform(original, "cleanup", targets=[f"quirky:{quirk}=Mish"])
    assert ops(result.model) == {"MatMul", "Tanh", "Sin", "Softplus", "Mul"}
    assert result.report.steps[-1].verdict == "verified"
    assert_same(original, result.model, floats(3, 8))


def test_a_definition_that_holds_another_lacking_op_is_respelt_in_turn():
    original = layers("c = HardSwish(b)")
    result = transform(original, "cleanup", targets="quirky:lacks=HardSwish+HardSigmoid").model
    assert ops(result).isdisjoint({"HardSwish", "HardSigmoid"})
    assert_same(original, result, floats(3, 8))


def test_an_older_opset_is_the_newest_that_helps():
    result = transform(layers("c = Relu(b)", opset=21), "cleanup", targets="quirky:opset=18").model
    assert result.opset_import[0].version == 17


@pytest.mark.parametrize("name", ["", "?"])
def test_unnamed_dims_get_names_and_stay_free(name):
    original = layers("c = Relu(b)")
    original.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    result = transform(original, "cleanup", targets="quirky:needs=names").model
    assert result.graph.input[0].type.tensor_type.shape.dim[0].dim_param.isidentifier()
    assert_same(original, result, floats(11, 8))


def test_one_result_suits_all_targets():
    """The second's remedy brings in the op that the first lacks."""
    targets = ["quirky:lacks=HardSigmoid", "quirky:lacks=HardSwish", "reference"]
    result = transform(layers("c = HardSwish(b)"), "cleanup", targets=targets)
    assert ops(result.model).isdisjoint({"HardSwish", "HardSigmoid"})
    assert [run.target for run in result.report.targets] == targets


def test_what_cannot_be_mended_is_refused_by_its_node(command, tmp_path):
    path = saved(layers("[odd_one] c = Cos(b)"), tmp_path / "model.onnx")
    done = command("transform", path, "--passes", "cleanup", "--for", "quirky:negates=Cos", "-o", tmp_path / "out.onnx")
    assert done.exit_code == 3 and "At Cos node 'odd_one', output 'c' differs" in done.stderr
    assert "static-shapes" not in done.stderr and not (tmp_path / "out.onnx").exists()


def test_the_command_that_a_refusal_offers_works(command, tmp_path):
    path = saved(layers("c = Relu(b)"), tmp_path / "my model.onnx")
    refused = command("transform", path, "--passes", "cleanup", "--for", "quirky:needs=sizes")
    assert refused.exit_code == 3 and "static-shapes:N=" in refused.stderr
    done = command(*shlex.split(refused.stderr.splitlines()[-1])[1:])
    assert done.exit_code == 0 and "In Quirky 1.0, it agrees" in done.stdout


@pytest.mark.parametrize("seed", range(4))
def test_the_first_wrong_node_of_any_graph_is_the_one_that_is_named(seed):
    random = np.random.default_rng(seed)
    names, lines = ["x"], []
    wrong = random.integers(25)
    for index in range(25):
        op = "Sub" if index == wrong else random.choice(["Add", "Max"])
        lines.append(
            f"[n{index}] s{index} = {op}({names[-1]}, c{index}) v{index} = Add(s{index}, {random.choice(names)})"
        )
        names.append(f"v{index}")
    constants = {f"c{index}": floats(4) for index in range(25)}
    proto = model(f"(float[N, 4] x) => (float[N, 4] v24) {{ {' '.join(lines)} }}", **constants)
    [tried] = inspect_model(proto, targets="quirky:negates=Sub")["targets"]
    assert (tried["is_right"], tried["node"]) == (False, f"Sub node 'n{wrong}'")


def test_a_fault_inside_a_branch_is_mended():
    text = """(float[N, 8] x, bool c) => (float[N, 8] y) {
        y = If(c) <then_branch = t () => (float[N, 8] a) { a = Mish(x) }, else_branch = e () => (float[N, 8] b) { b = Neg(x) }>
    }"""
    result = transform(model(text, 18), "cleanup", targets="quirky:lacks=Mish").model
    assert ops(result) == {"If", "Softplus", "Tanh", "Mul", "Neg"}


def test_a_random_model_is_compared_without_its_noise_and_keeps_it():
    original = layers("n = RandomNormalLike<scale=2.0>(b) m = Mish(n) c = Add(b, m)")
    result = transform(original, "cleanup", targets="quirky:negates=Mish")
    [draw] = [node for node in result.model.graph.node if node.op_type == "RandomNormalLike"]
    assert "Mish" not in ops(result.model) and draw.attribute[0].f == 2
    assert "each draw fixed" in result.report.targets[0].notes[0]


def test_a_picture_smaller_than_a_pool_is_not_held_against_a_target(monkeypatch):
    sizes = []
    usual = Deployment.run
    monkeypatch.setattr(
        Deployment, "run", lambda self, model, feed: sizes.append(feed["x"].shape) or usual(self, model, feed)
    )
    text = "(float[N, 2, H, W] x) => (float[N, 2, A, B] y) { y = MaxPool<kernel_shape=[4, 4], strides=[4, 4]>(x) }"
    transform(model(text), "cleanup", targets="quirky")
    assert min(min(shape[2:]) for shape in sizes) >= 4
    assert len(set(sizes)) > 2 and {shape[0] for shape in sizes} == {1, 2}


def test_an_error_on_short_feeds_is_refused_unless_the_users_own_stand_for_all():
    proto = model("(float[N, T] x) => (float[N, T] y) { y = Sin(x) }")
    with pytest.raises(RefusedError, match=r"(?s)it is too short.*--only-inputs"):
        transform(proto, "cleanup", targets="quirky:shortest=2")
    result = transform(proto, "cleanup", targets="quirky:shortest=2", inputs=[{"x": floats(2, 9)}], only_inputs=True)
    assert result.report.targets[0].feeds == 1


def test_bench_asks_for_no_feed_where_the_target_may_be_at_fault():
    with pytest.raises(RefusedError, match=r"it is too short.*inspect MODEL --for quirky:shortest=99`\.$"):
        bench(layers("c = Relu(b)"), targets="quirky:shortest=99", seconds=0.01)


def test_an_input_that_was_tried_only_at_its_default_is_named():
    proto = model("(float[N, 4] x, float[4] w) => (float[N, 4] y) { y = Mul(x, w) }", w=floats(4))
    assert "'w'" in transform(proto, "cleanup", targets="quirky").report.targets[0].notes[0]
    feed = {"x": floats(2, 4), "w": floats(4, seed=1)}
    assert not transform(proto, "cleanup", targets="quirky", inputs=[feed]).report.targets[0].notes


ATTENTION = """(float[B, 2, T, 4] x) => (float[B, 2, T, 4] y) {
    kt = Transpose<perm=[0, 1, 3, 2]>(x) s = MatMul(x, kt) p = Softmax<axis=3>(s) y = MatMul(p, x)
}"""


@pytest.mark.parametrize(
    ("target", "opset"),
    [("onnxruntime", 23), ("quirky:lacks=Attention", 17), ("quirky:negates=Attention", 17), ("quirky:opset=19", 17)],
)
def test_optimize_fuses_what_the_target_has(target, opset):
    result = transform(model(ATTENTION, 17), "optimize", targets=target)
    assert (result.model.opset_import[0].version, "Attention" in ops(result.model)) == (opset, opset == 23)
    assert result.report.steps[-1].verdict == "unchanged"


def wide():
    text = "(float[N, 128] x) => (float[N, 128] y) { a = MatMul(x, w) b = Mish(a) y = MatMul(b, v) }"
    return model(text, 18, w=floats(128, 128) / 11, v=floats(128, 128) / 11), [{"x": floats(16, 128)} for _ in range(8)]


@pytest.mark.parametrize(
    ("quirk", "product"),
    [
        ("lacks=Mish", "MatMulIntegerToFloat"),
        ("negates=MatMulIntegerToFloat", "MatMulInteger"),
        ("lacks=MatMulIntegerToFloat+MatMulInteger", "MatMul"),
    ],
)
def test_int8_takes_a_form_that_the_target_runs_and_is_measured_there(quirk, product, monkeypatch):
    monkeypatch.setattr(Deployment, "time_runs", lambda *_: [1.0])
    original, feeds = wide()
    result = transform(original, "int8", inputs=feeds, targets=f"quirky:{quirk}")
    assert {op for op in ops(result.model) if "MatMul" in op} == {product}
    assert 0 < result.report.targets[0].loss <= 0.005 and result.model.ByteSize() < original.ByteSize() / 3


def test_a_form_that_is_slower_than_float_is_not_used(monkeypatch):
    monkeypatch.setattr(
        Deployment, "time_runs", lambda self, model, *_: [10.0 if "MatMulNBits" in ops(model.proto) else 1.0]
    )
    original, feeds = wide()
    result = transform(original, "int8:mode=weights", inputs=feeds, targets="quirky")
    assert "MatMulNBits" not in ops(result.model) and "slower than float32" in result.report.steps[0].notes[0]


def test_a_lossy_result_that_is_wrong_in_the_target_is_refused():
    original, feeds = wide()
    with pytest.raises(RefusedError, match=r"cannot be made right in Quirky 1\.0\. At M"):
        transform(original, "float16", inputs=feeds, targets="quirky:negates=Mish+Softplus+Log")


def test_verify_holds_the_second_model_to_the_target(tmp_path):
    proto = layers("[bent] c = Mish(b)")
    report = assert_equivalent(proto, proto, targets="quirky")
    report.save(tmp_path / "report.html")
    assert (
        report.to_dict()["targets"][0]["runtime"] == "Quirky 1.0"
        and "Quirky 1.0" in (tmp_path / "report.html").read_text()
    )
    with pytest.raises(MismatchError, match=r"not in Quirky 1\.0\. At Mish node 'bent', it does not load: no kernel"):
        assert_equivalent(proto, proto, targets="quirky:lacks=Mish")
    original, feeds = wide()
    assert (
        assert_equivalent(original, original, approximate=True, inputs=feeds, targets="quirky").targets[0].loss < 1e-9
    )
    with pytest.raises(MismatchError, match="At Mish node"):
        assert_equivalent(original, original, approximate=True, inputs=feeds, targets="quirky:negates=Mish")


def test_the_command_that_inspect_gives_mends_it(command, tmp_path):
    path = saved(layers("c = Mish(b)"), tmp_path / "model.onnx")
    shown = command("inspect", path, "--for", "quirky:lacks=Mish", "--for", "quirky").stdout
    assert "It is not right in Quirky 1.0. At Mish" in shown and "In Quirky 1.0, it agrees" in shown
    assert command(*shlex.split(shown.splitlines()[-1])[1:]).exit_code == 0
    found = json.loads(
        command("inspect", tmp_path / "model_transformed.onnx", "--for", "quirky:lacks=Mish", "--json").stdout
    )
    assert found["targets"][0]["is_right"] is True


def test_bench_times_a_model_in_each_target():
    found = bench(layers("c = Relu(b)"), targets=["quirky", "reference"], seconds=0.01)
    assert [entry["runtime"] for entry in found["models"]] == [
        "Quirky 1.0",
        f"onnx's reference evaluator {onnx.__version__}",
    ]
    assert found["onnxruntime"] is None and all(
        result["median_seconds"] > 0 for result in found["workloads"][0]["results"]
    )


@pytest.mark.parametrize(
    ("target", "says"),
    [
        ("trakt", "Did you mean 'tract'"),
        ("quirky:missing=1", "Quirky cannot be imported: No module named 'quirky'. Run: pip install quirky"),
        ("quirky:colour=red", "does not take these options: .*colour"),
        ("onnxruntime:cuda", "KEY=VALUE"),
        ("onnxruntime:provider=Abacus", "no provider 'Abacus', only .*CPUExecutionProvider"),
        ("onnxruntime:python=/no/such/place", "neither a Python"),
        ("onnxruntime:python=true", "it ended as it started"),
    ],
)
def test_a_target_that_cannot_be_had_is_bad_usage(target, says):
    with pytest.raises(InputError, match=says):
        transform(layers("c = Relu(b)"), "cleanup", targets=target)


def test_no_verify_does_not_go_with_a_target():
    with pytest.raises(InputError, match="--no-verify"):
        transform(layers("c = Relu(b)"), "cleanup", targets="quirky", verify=False)


def test_another_python_is_named_by_its_environment():
    [run] = transform(layers("c = Relu(b)"), "cleanup", targets=f"onnxruntime:python={sys.executable}").report.targets
    assert run.runtime == f"ONNX Runtime {ort.__version__}"


@pytest.mark.skipif(
    "AzureExecutionProvider" not in ort.get_available_providers(), reason="it needs a provider with no kernels"
)
def test_a_provider_that_leaves_all_to_the_cpu_is_not_passed_off():
    with pytest.raises(RefusedError, match="AzureExecutionProvider took none of its nodes"):
        transform(layers("c = Relu(b)"), "cleanup", targets="onnxruntime:provider=Azure")


@pytest.mark.parametrize(
    ("original", "feeds", "op_type"), [(residual, IMAGES, "QuantizeLinear"), (lstm, STEPS, "DynamicQuantizeLSTM")]
)
def test_integer_convolutions_and_lstms_are_used_only_where_the_target_runs_them(original, feeds, op_type, monkeypatch):
    monkeypatch.setattr(Deployment, "time_runs", lambda *_: [1.0])
    assert op_type in ops(transform(original(), "int8:mode=static", inputs=feeds, targets="quirky").model)
    with pytest.raises(RefusedError, match="does not run it rightly"):
        transform(original(), "int8:mode=static", inputs=feeds, targets=f"quirky:lacks={op_type}")
