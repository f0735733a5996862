"""A wrong guess is found out, but only by runs of the whole model on every feed."""

from builders import model

from onnx_gpt2_tools.storage.snapshot import Snapshot
from onnx_gpt2_tools.verification.changes.guesses import guess_pairs
from onnx_gpt2_tools.verification.circuit import Circuit

OLD = "t = Transpose<perm = [0, 2, 1]>(x) old = Relu(t) y = Transpose<perm = [2, 0, 1]>(old)"


def guesses(new_body):
    old, new = (Circuit(Snapshot(model(f"(float[A, B, C] x) => (y) {{ {body} }}"))) for body in (OLD, new_body))
    return guess_pairs(old, new, {"y": "y"})


def test_like_transposes_pair_their_inputs():
    assert guesses(OLD.replace("old", "new"))["new"] == "old"


def test_an_op_that_moved_past_a_transpose_is_not_paired():
    assert guesses("new = Relu(x) y = Transpose<perm = [1, 0, 2]>(new)") == {"y": "y"}
