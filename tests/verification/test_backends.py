"""The verifier knows no runtime by name: it reaches the same verdicts in onnx's reference evaluator."""

import numpy as np
import pytest
from builders import floats, model

from onnx_gpt2_tools.promise import SameOutputs
from onnx_gpt2_tools.report.record import Step
from onnx_gpt2_tools.runtime import tied_heads
from onnx_gpt2_tools.runtime.deployment import Deployment
from onnx_gpt2_tools.runtime.target import parse_target
from onnx_gpt2_tools.storage.snapshot import Snapshot
from onnx_gpt2_tools.verification.check import Difference
from onnx_gpt2_tools.verification.program import Program
from onnx_gpt2_tools.verification.quality.gauge import Gauge
from onnx_gpt2_tools.verification.settings import Settings
from onnx_gpt2_tools.verification.verifier import Verifier


@pytest.fixture
def evaluator():
    with Deployment(parse_target("reference")) as runtime:
        yield runtime


def layer(tail):
    return Snapshot(model(f"(float[N, 4] x) => (float[N, 4] y) {{ a = MatMul(x, w) {tail} }}", w=floats(4, 4)))


def verify_in(runtime, old, new):
    verifier = Verifier(old, runtime, Settings(), [], Gauge(old, runtime, Settings()))
    step = Step("edit")
    verifier.run(verifier.prepare(verifier.original, new, SameOutputs(), step))
    return step


def test_an_exact_rewrite_is_verified_and_a_fault_is_caught(evaluator):
    original = layer("y = Add(a, a)")
    step = verify_in(evaluator, original, layer("two = Constant<value_float=2.0>() y = Mul(a, two)"))
    assert (step.coverage.identical, step.coverage.exercised, step.largest_error) == (2, 1, 0)
    with pytest.raises(Difference, match="output 'y' differs"):
        verify_in(evaluator, original, layer("y = Mul(a, a)"))


def test_a_tied_head_gets_no_op_of_onnx_runtimes(evaluator, monkeypatch):
    monkeypatch.setattr(tied_heads, "_COSTLY_BYTES", 0)
    table, x = floats(6, 4), floats(2, 4)
    tied = Snapshot(model("(float[N, 4] x) => (float[N, 6] y) { t = Transpose(w) y = MatMul(x, t) }", w=table))
    assert tied_heads.with_transposes_in_matmul(tied).proto.graph.node[0].op_type == "FusedMatMul"
    np.testing.assert_allclose(Program(tied, evaluator).run({"x": x})["y"], x @ table.T, rtol=1e-6)
