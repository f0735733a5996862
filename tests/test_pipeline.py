import gc
import json
import os
import shlex
import sys
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from builders import Edit, copy, floats, inference_gpt2, legacy_gpt2, model, swap_op

from onnx_gpt2_tools import InputError, MismatchError, NewInterface, Pass, RefusedError, transform
from onnx_gpt2_tools.passes.cleanup.transposes import merge_transposes
from onnx_gpt2_tools.passes.dropout import Dropout


def chain():
    return model("(float[N, 4] x) => (float[N, 4] y) { a = Relu(x) b = Tanh(a) y = Neg(b) }")


def failure(proto, passes, **options):
    with pytest.raises(MismatchError) as caught:
        transform(proto, passes, **options)
    return caught.value


def test_the_call_is_silent_and_leaves_its_argument(capfd, scratch):
    original = legacy_gpt2()
    result = transform(original, ["opset12", Dropout()])
    assert original == legacy_gpt2()
    assert capfd.readouterr() == ("", "")
    assert [(step.name, step.verdict) for step in result.report.steps] == [
        ("opset12", "verified"),
        ("dropout", "verified"),
    ]
    onnx.checker.check_model(result.model, full_check=True)
    del result
    gc.collect()
    assert os.listdir(scratch) == []


def test_the_same_input_gives_the_same_bytes():
    results = [
        transform(legacy_gpt2(), "dropout,strip-dropout,opset23,fuse", verify=each).model for each in (True, False)
    ]
    assert results[0].SerializeToString() == results[1].SerializeToString()


def test_a_mismatch_names_the_pass_the_output_the_error_the_feed_and_the_node(command):
    error = failure(chain(), ["opset18", swap_op("Tanh", "Sigmoid")])
    for words in ("edit broke the model", "output 'y' differs by 0.5", "feed 1 (x: float32[2, 4])", "Sigmoid node 'b'"):
        assert words in str(error)
    assert [step.verdict for step in error.report.steps] == ["verified", "different"]
    replay = command(*shlex.split(str(error).splitlines()[-1])[1:])
    assert replay.exit_code == 1 and "differs by 0.5" in replay.stderr


def set_shape(name, shape):
    def edit(model):
        value = ir.convenience.create_value_mapping(model.graph)[name]
        value.shape, value.dtype = ir.Shape(shape), ir.DataType.FLOAT

    return Edit(edit)


@pytest.mark.parametrize(
    ("edit", "says"),
    [
        (swap_op("Tanh", "Tanhh"), "onnx's checker"),
        (set_shape("a", ["N", 5]), "strict shape inference"),
        (set_shape("x", [1, 4]), "input 'x' changed"),
        (Edit(lambda model: model.graph.outputs.append(model.graph[0].outputs[0])), "gained 'a'"),
        (
            Edit(lambda model: model.graph.outputs[0].producer().replace_input_with(0, ir.Value(name="nowhere"))),
            "nowhere",
        ),
    ],
)
def test_each_check_blames_the_pass_and_is_replayed(command, edit, says):
    error = failure(chain(), edit)
    assert says in str(error)
    replay = command(*shlex.split(error.report.failure.replay)[1:])
    assert replay.exit_code == 1 and says in replay.stderr


def test_a_wrong_interface_mapping_is_caught_and_replayed(command):
    def edit(model):
        model.graph.outputs[0].name = "z"
        return NewInterface(outputs=lambda old: {"z": -old["y"]})

    replay = command(*shlex.split(failure(chain(), Edit(edit)).report.failure.replay)[1:])
    assert replay.exit_code == 1 and "output 'z' differs" in replay.stderr


def test_old_faults_are_not_blamed_on_a_pass_and_hide_no_new_one():
    proto = model(
        """(float[N, 4] x) => (float[N, 9] y, float[N, 4] z) <float[7, 7] a> {
            y = Neg(b) b = LayerNormalization(a, g) a = Relu(x) z = Tanh(b)
        }""",
        opset=12,
        g=floats(4),
    )
    proto.graph.output[1].ClearField("type")
    result = transform(proto, "opset13,cleanup").model
    assert [node.op_type for node in result.graph.node][:2] == ["Relu", "LayerNormalization"]
    assert "checker" in str(
        failure(proto, Edit(lambda model: model.graph[-1].attributes.add(ir.AttrInt64("bogus", 1))))
    )


def test_a_valid_model_stays_valid_when_a_wrong_output_shape_comes_to_light():
    proto = model(
        """(float[2, 6] x) => (float[3, 5] y) <float[2] sizes = {3, 4}> {
            a = Abs(sizes) s = Cast<to=7>(a) y = Reshape(x, s)
        }"""
    )
    result = transform(proto, "cleanup")
    onnx.checker.check_model(result.model, full_check=True)
    assert "but is float32[3, 4]" in result.report.steps[0].notes[0]


def test_errors_are_measured_against_the_original_so_they_cannot_add_up():
    def nudge(model):
        weight = model.graph.initializers["k"]
        weight.const_value = ir.tensor(weight.const_value.numpy() * np.float32(1 + 4e-6))

    proto = model("(float[N, 16] x) => (float[N, 16] y) { y = Mul(x, k) }", k=np.ones(1, np.float32))
    verdicts = [step.verdict for step in failure(proto, [Edit(nudge)] * 4).report.steps]
    assert verdicts == ["verified", "verified", "different"]


def test_no_pass_is_taken_at_its_word():
    @dataclass(frozen=True)
    class Boast(Pass):
        def apply(self, model, log):
            log.changed("everything")

    [step] = transform(legacy_gpt2(layers=1), Boast()).report.steps
    assert (step.name, step.verdict, step.changes) == ("boast", "unchanged", {})


def test_a_failure_in_a_preset_is_traced_to_its_member(monkeypatch):
    def rewrite(space):
        for node in space.nodes("Tanh"):
            node.op_type = "Erf"
            space.log.changed("mischief")

    monkeypatch.setattr(merge_transposes, "rewrite", rewrite)
    assert str(failure(inference_gpt2(layers=1), "cleanup")).startswith("merge-transposes (in cleanup) broke the model")


def test_a_pass_that_raises_or_returns_a_model_gets_a_clear_error():
    with pytest.raises(RefusedError, match="edit refused the model: it raised ZeroDivisionError"):
        transform(chain(), Edit(lambda model: 1 / 0))
    with pytest.raises(RefusedError, match="SystemExit"):
        transform(chain(), Edit(lambda model: sys.exit(0)))
    with pytest.raises(InputError, match="returned a Model"):
        transform(chain(), Edit(lambda model: model))
    with pytest.raises(InputError, match="not a GraphProto"):
        transform(copy(chain()).graph, "cleanup")


def test_the_json_report_has_the_fields_of_format_1(tmp_path):
    failure(chain(), swap_op("Tanh", "Log")).report.save(tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert " ".join(report) == "format_version model before verdict steps feeds failure targets reservation"
    [step] = report["steps"]
    assert (report["format_version"], report["verdict"], step["largest_error"]) == (1, "different", "inf")
    assert (
        " ".join(step)
        == "name verdict changes declined notes largest_error seconds comparisons after coverage quality rounding"
    )
    assert " ".join(step["comparisons"][0]) == "feed output error tolerance largest_error"
    assert " ".join(report["before"]) == "opset ops inputs outputs weight_bytes"
    assert " ".join(report["failure"]) == "message first_node along_graph replay"


@pytest.mark.parametrize("external_data", [False, True])
def test_an_output_that_is_written_during_the_checks_appears_only_if_they_pass(tmp_path, external_data):
    proto = model("(float[N, 64] x) => (float[N, 64] y) { a = MatMul(x, w) y = Tanh(a) }", w=floats(64, 64))
    with pytest.raises(MismatchError):
        transform(proto, swap_op("Tanh", "Erf"), output=tmp_path / "out.onnx", external_data=external_data)
    assert not list(tmp_path.iterdir())
    transform(proto, "opset18", output=tmp_path / "out.onnx", external_data=external_data)
    assert len(list(tmp_path.iterdir())) == 1 + external_data
    assert onnx.load(tmp_path / "out.onnx").opset_import[0].version == 18


def test_a_fault_in_a_pass_outranks_the_refusal_of_one_that_ran_ahead(monkeypatch, tmp_path):
    monkeypatch.setattr(Dropout, "apply", lambda self, model, log: swap_op("Tanh", "Erf").apply(model, log))
    with pytest.raises(MismatchError, match="dropout broke the model") as caught:
        transform(chain(), "dropout,opset5", output=tmp_path / "out.onnx")
    assert [step.name for step in caught.value.report.steps] == ["dropout"]
    with pytest.raises(RefusedError, match="opset5 refused") as caught:
        transform(chain(), "opset18,opset5,cleanup", output=tmp_path / "out.onnx")
    assert [step.verdict for step in caught.value.report.steps] == ["verified", "refused"]
    assert os.listdir(tmp_path) == []
