"""What the verifier tells from two graphs without comparing their outputs."""

import pytest
from builders import floats, model

from onnx_gpt2_tools.runtime.session import Runtime
from onnx_gpt2_tools.storage.snapshot import Snapshot
from onnx_gpt2_tools.verification import interface
from onnx_gpt2_tools.verification.reweighted import OtherGraph, changed_weights
from onnx_gpt2_tools.verification.unknown_ops import UnknownOps
from onnx_gpt2_tools.verification.validity import new_errors


@pytest.mark.parametrize("with_dims", [False, True])
def test_outputs_must_keep_their_order(with_dims):
    old, new = (model(f"(float x) => (float {a}, float {b}) {{ y = Neg(x) z = Abs(x) }}") for a, b in ("yz", "zy"))
    assert interface.difference(old, new, with_dims) == "the outputs changed order, to z, y"


def test_an_old_error_does_not_hide_a_new_one():
    text = "(float[2] x) => (float[2] y) { a = Neg<old = 1>(x) y = %s(a) }"
    old, new = (Snapshot(model(text % op)) for op in ("Abs", "Abs<new = 1>"))
    assert new_errors(old, old.copy()) == []
    [error] = new_errors(old, new)
    assert "Abs node 'y'" in error


def test_all_that_an_unknown_op_reads_is_compared():
    text = "(float[2] x) => (float[2] y) { a = Neg(x) b = Abs(x) y = mine.Frobnicate(a, b) }"
    original = Snapshot(model(text, domains=', "mine" : 1'))
    graph = UnknownOps.of(original, known=set()).without(original).proto.graph
    copied = {node.output[0]: node.input[0] for node in graph.node}
    assert [copied[info.name] for info in graph.output[1:]] == ["a", "b"]


def test_a_changed_attribute_is_no_changed_weight():
    text = "(float[2, 2] x) => (float[2, 2] y) { y = Gemm<alpha = %s>(x, w) }"
    old, new = (Snapshot(model(text % alpha, w=floats(2, 2))) for alpha in ("1.0", "2.0"))
    with Runtime() as runtime, pytest.raises(OtherGraph, match="the alpha of Gemm"):
        list(changed_weights(old, new, runtime))
