"""Changes that each pass for rounding must not add up to a fault."""

import shlex

import numpy as np
import onnx_ir as ir
import pytest
from builders import Edit, floats, model, run

from onnx_gpt2_tools import MismatchError, NewInterface, transform

FLOORED = "(float[N, 300] x) => (float[N, 300] y) { a = Mul(x, gain) y = Floor(a) }"
# Only hard values get past the bias, so no ordinary feed shows what the gain does.
HIDDEN = "(float[N, 8] x) => (float[N, 8] y) { a = Mul(x, gain) b = Sub(a, bias) y = Relu(b) }"


def built(text):
    return model(text, gain=np.float32(1000), bias=np.float32(2e4))


def nudge(share):
    def edit(proto):
        gain = proto.graph.initializers["gain"]
        gain.const_value = ir.tensor(np.float32(gain.const_value.numpy() * (1 + share)), name="gain")

    return Edit(edit)


def rename(proto):
    output = proto.graph.outputs[0]
    old = output.name
    output.name = f"{old}_"
    return NewInterface(outputs=lambda values: {f"{old}_": values[old]})


@pytest.mark.parametrize("text", [FLOORED, HIDDEN], ids=["floored", "hidden"])
def test_nudges_that_add_up_are_caught_and_replay(text, command):
    assert transform(built(text), nudge(6e-6)).report.verdict == "verified"
    with pytest.raises(MismatchError, match="together with the passes before it") as caught:
        transform(built(text), [nudge(6e-6)] * 40)
    assert command(*shlex.split(caught.value.report.failure.replay)[1:]).exit_code == 1


def test_they_are_caught_across_changes_of_interface():
    with pytest.raises(MismatchError, match="together with the passes before it"):
        transform(built(FLOORED), [nudge(6e-6), Edit(rename)] * 10)


def test_they_are_caught_on_the_users_feeds_alone():
    with pytest.raises(MismatchError, match="together with the passes before it"):
        transform(built(FLOORED), [nudge(6e-6)] * 10, inputs=[{"x": floats(4, 300)}], only_inputs=True)


def test_nudges_that_cancel_are_verified():
    original = built(FLOORED)
    result = transform(original, [nudge(6e-6), nudge(-6e-6)] * 3)
    feed = {"x": floats(4, 300)}
    assert result.report.verdict == "verified"
    assert np.abs(run(result.model, feed)[0] - run(original, feed)[0]).mean() < 1e-2
