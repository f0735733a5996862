"""A result asks no more of a runtime than it must, and says so if it asks more than its input did."""

import numpy as np
import pytest
from builders import Edit, model
from onnx import helper

from onnx_gpt2_tools import protos, transform

RELU = "(float[2] x) => (float[2] y) { y = Relu(x) }"


def notes(proto, passes, **options):
    return [note for step in transform(proto, passes, **options).report.steps for note in step.notes]


@pytest.mark.parametrize("verify", [False, True])
def test_one_line_says_what_more_is_needed(verify):
    [note] = notes(model(RELU, 13), "opset15,opset19,cleanup", verify=verify)
    assert note.endswith("than its input did: opset 19 (was 13), IR version 9 (was 7).")
    assert notes(model(RELU, 13), "opset19,opset13", verify=verify) == []


def test_another_domain_is_a_need():
    def use_the_runtimes_gelu(editable):
        editable.graph[0].domain = "com.microsoft"
        editable.opset_imports["com.microsoft"] = 1

    [note] = notes(model(RELU.replace("Relu", "Gelu"), 20), Edit(use_the_runtimes_gelu))
    assert note.endswith(": the ops of com.microsoft.")


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize(
    ("passes", "opset", "ir_version"),
    [
        ("opset15", 15, 8),
        ("opset17", 17, 8),
        ("optimize:opset=17", 15, 8),
        ("optimize:opset=19", 15, 9),
        ("optimize", 15, 10),
    ],
)
def test_the_ir_version_falls_to_that_of_the_opset_named(passes, opset, ir_version, verify):
    result = transform(model(RELU, 15, ir_version=10), passes, verify=verify).model
    assert (protos.opset(result), result.ir_version) == (opset, ir_version)


def test_a_type_that_the_older_ir_version_lacks_keeps_it_up():
    nibbles = np.zeros(2, helper.tensor_dtype_to_np_dtype(22))
    result = transform(model(RELU, 15, ir_version=11, spare=nibbles), "opset15")
    assert result.model.ir_version == 10 and "type int4" in result.report.steps[0].notes[0]
