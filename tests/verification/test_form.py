"""What the verifier tells from two graphs without comparing their outputs."""

import numpy as np
import onnx_ir as ir
import pytest
from builders import Edit, floats, model

from onnx_gpt2_tools import MismatchError, transform
from onnx_gpt2_tools.closeness import RoundedWeights
from onnx_gpt2_tools.promise import WithoutDropout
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


@pytest.mark.parametrize(("name", "values"), [("rows", np.array([[1, 0]])), ("bias", np.float32([1, 2.001]))])
def test_only_matrices_of_floats_may_be_rounded(name, values):
    def edit(editable):
        editable.graph.initializers[name].const_value = ir.tensor(values)
        return RoundedWeights(0.02)

    text = "(float[2] x) => (float[1, 2] y) { a = Gather(x, rows) y = Add(a, bias) }"
    with pytest.raises(MismatchError, match=f"'{name}' is off"):
        transform(model(text, rows=[[0, 1]], bias=np.float32([1, 2])), Edit(edit))


def test_a_pass_that_promises_no_dropout_must_leave_none():
    def edit(editable):
        editable.graph[0].name = "kept"
        return WithoutDropout()

    text = "(float[N, 8] x) => (float[N, 8] y) { y = Dropout(x, ratio, training) }"
    with pytest.raises(MismatchError, match="the random ops changed: gained"):
        transform(model(text, ratio=np.float32(0.1), training=True), Edit(edit))
