import numpy as np
import pytest
from builders import inference_gpt2, legacy_gpt2, model, nodes, ops
from onnx import helper

from onnx_gpt2_tools import InputError, RefusedError, protos, transform
from onnx_gpt2_tools.passes import opset

GELU = "a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) gelu = Mul(d, half)"
ATTENTION = "kt = Transpose<perm=[0, 1, 3, 2]>(x) s = MatMul(x, kt) p = Softmax<axis=3>(s) mixed = MatMul(p, x)"
NUMBERS = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}


def block(body, version=14):
    return model(f"(float[B, 2, T, 4] x) => (float[B, 2, T, 4] y) {{ {body} }}", version, **NUMBERS)


@pytest.mark.parametrize(
    ("passes", "version", "fused"),
    [
        ("optimize", 17, [5, 0, 0]),
        ("optimize:opset=23", 23, [5, 2, 2]),
        ("optimize:opset=22", 20, [5, 2, 0]),
        ("optimize:opset=16", 12, [0, 0, 0]),
    ],
)
def test_the_opset_rises_only_as_far_as_a_fusion_gains(passes, version, fused):
    original = inference_gpt2()
    result = transform(original, passes).model
    assert protos.opset(result) == version
    assert [ops(result)[op_type] for op_type in ("LayerNormalization", "Gelu", "Attention")] == fused
    assert (result.graph.input, result.graph.output) == (original.graph.input, original.graph.output)


def test_it_says_what_a_newer_opset_would_gain():
    [step] = transform(inference_gpt2(), "optimize").report.steps
    assert step.notes[0].startswith("optimize:opset=23 would also fuse 2 x Gelu, 2 x Attention") and not step.declined


@pytest.mark.parametrize(("version", "fused"), [(18, []), (21, ["Gelu"]), (23, ["Gelu", "Attention"])])
def test_a_models_own_opset_is_used_but_not_passed(version, fused):
    result = transform(block(f"{ATTENTION} {GELU} y = Add(mixed, gelu)", version), "optimize").model
    assert protos.opset(result) == version
    assert [op_type for op_type in ("Gelu", "Attention") if ops(result)[op_type]] == fused


def test_nothing_to_fuse_keeps_the_opset_and_a_second_run_changes_nothing():
    result = transform(block("same = Identity(x) y = Relu(same)", 11), "optimize").model
    assert (protos.opset(result), ops(result)) == (11, {"Relu": 1})
    for once in (result, transform(inference_gpt2(), "optimize").model):
        assert transform(once, "optimize").report.steps[0].verdict == "unchanged"


def test_a_training_graph_is_repaired_and_still_trains():
    result = transform(legacy_gpt2(), "optimize:opset=23")
    assert (protos.opset(result.model), ops(result.model)["TrainableDropout"]) == (20, 0)
    assert [len(node.input) for node in nodes(result.model, "Dropout")] == [3] * 7
    assert "put strip-dropout first" in " ".join(result.report.steps[0].declined)


def test_it_stops_below_an_opset_that_the_runtime_cannot_run():
    body = f"{ATTENTION} {GELU} noise = RandomNormalLike<seed=1.0>(x) y = Sum(mixed, gelu, noise)"
    assert "optimize:opset=20 would also fuse 1 x Gelu," in " ".join(
        transform(block(body), "optimize").report.steps[0].notes
    )
    result = transform(block(body), "optimize:opset=23")
    assert (protos.opset(result.model), ops(result.model)["Gelu"]) == (20, 1)
    assert "RandomNormalLike" in " ".join(result.report.steps[0].notes)


def test_a_conversion_that_refuses_halfway_is_undone(monkeypatch):
    convert = opset.convert

    def refuse_23(editable, target, log):
        convert(editable, target, log)
        if target == 23:
            raise RefusedError("no such form")

    monkeypatch.setattr(opset, "convert", refuse_23)
    result = transform(block(f"{ATTENTION} {GELU} y = Add(mixed, gelu)"), "optimize:opset=23")
    assert (protos.opset(result.model), ops(result.model)["Gelu"]) == (20, 1)
    assert "no such form" in " ".join(result.report.steps[0].notes)


def test_a_cap_lowers_a_newer_model():
    result = transform(block("y = Gelu(x)", 20), "optimize:opset=17").model
    assert (protos.opset(result), ops(result)["Erf"]) == (17, 1)


def test_a_fusion_inside_a_function_is_found():
    proto = block("y = local.Block(x)")
    body = block(f"{ATTENTION} y = Neg(mixed)").graph.node
    proto.functions.append(helper.make_function("local", "Block", ["x"], ["y"], body, proto.opset_import))
    proto.opset_import.add(domain="local", version=1)
    proto.ir_version = 8
    assert ops(transform(proto, "optimize:opset=23").model) == {"Attention": 1, "Neg": 1}


@pytest.mark.parametrize("passes", ["optimize:opset=0", "optimize:skip=fuse-nothing"])
def test_a_bad_option_is_refused(passes):
    with pytest.raises(InputError):
        transform(block("y = Relu(x)"), passes)
