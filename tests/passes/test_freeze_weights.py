import numpy as np
import pytest
from builders import assert_same_outputs, floats, model, ops, run

from onnx_gpt2_tools import InputError, RefusedError, inspect_model, transform

FEED = {"x": floats(3, 8)}


def listed(ir_version=7):
    inputs = "float[N, 8] x, float[8, 8] w, float[8] scale, float gain"
    body = "p = MatMul(x, w) s = Mul(p, scale) r = Relu(s) y = Mul(r, gain)"
    weights = {"w": floats(8, 8), "scale": floats(8), "gain": np.float32(2)}
    return model(f"({inputs}) => (float[N, 8] y) {{ {body} }}", 8, ir_version, **weights)


def inputs(proto):
    return [info.name for info in proto.graph.input]


@pytest.mark.parametrize("ir_version", [3, 7])
def test_frozen_weights_fold(ir_version):
    result = transform(listed(ir_version), "freeze-weights,optimize").model
    assert inputs(result) == ["x"] and ops(result).total() == 3
    assert_same_outputs(listed(), result, FEED)


def test_an_option_can_be_kept():
    result = transform(listed(), "freeze-weights:keep=gain").model
    assert inputs(result) == ["x", "gain"]
    np.testing.assert_array_equal(run(result, FEED | {"gain": np.array(0, "f")})[0], np.zeros((3, 8)))
    with pytest.raises(InputError, match="Did you mean 'gain'"):
        transform(listed(), "freeze-weights:keep=gian")


def test_a_weight_that_the_user_feeds_is_not_frozen():
    with pytest.raises(RefusedError, match="feeds 'gain'"):
        transform(listed(), "freeze-weights", inputs=[FEED | {"gain": np.array(3, "f")}])


def test_other_passes_and_inspect_name_it():
    assert "freeze-weights" in " ".join(transform(listed(), "optimize").report.steps[0].notes)
    assert inspect_model(listed())["command"].endswith("--passes freeze-weights,optimize")


def test_a_lone_option_is_no_listed_weight():
    proto = listed()
    del proto.graph.input[1:3]
    assert not transform(proto, "cleanup").report.steps[0].notes
    assert "freeze-weights" not in inspect_model(proto)["command"]


def test_a_model_that_lists_none_is_left():
    plain = model("(float[2] x) => (float[2] y) { y = Neg(x) }")
    assert transform(plain, "freeze-weights").report.steps[0].verdict == "unchanged"
