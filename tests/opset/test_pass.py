import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from opset.support import converted, model, ops, refusal, same

from onnx_gpt2_tools import protos, transform
from onnx_gpt2_tools.errors import InputError
from onnx_gpt2_tools.passes.opset import Opset, newest_opset, runtime
from onnx_gpt2_tools.rewriting.base import Log

RELU = "(float[2] x) => (float[2] y) { y = Relu(x) }"
QUANTIZED = """(float[N,3] x) => (float[N,3] y) <float s={0.01}, uint8 z={9}>
    { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"""
LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"


def test_spelling():
    assert (str(Opset(17)), str(Opset())) == ("opset17", "opset-latest")


@pytest.mark.parametrize("version", [0, -3, 1.5, "13", True])
def test_a_nonsensical_number_is_bad_input(version):
    with pytest.raises(InputError, match="no opset"):
        Opset(version)


def test_a_function_that_calls_itself_is_bad_input():
    text = "(float[2] x) => (float[2] y) { y = local.F(x) } FUNCTION F(a) => (b) { b = local.F(a) }"
    with pytest.raises(InputError, match="F"):
        converted(model(17, text), 13)


def test_latest():
    assert protos.opset(converted(model(9, RELU), None)) == newest_opset()


@pytest.mark.parametrize(
    ("opset", "text", "target", "cause"),
    [
        (13, RELU, 99, "too new"),
        (9, "(float[2] x) => (float[1] y, int64[1] i) { y, i = TopK(x) }", 13, "TopK node 'y'"),
        (13, "(float[2,2] x) => (float[2,2] y) { y = Softmax<axis=-7>(x) }", 11, "Softmax node 'y'"),
        (13, RELU, 10, "stop at opset 11"),
        (6, "(float[2] x) => (float[2] y) { y = Add(x, x) }", 13, "had changed: Add"),
        (10, "(float[2] x) => (float[2] y) { y = Frobnicate(x) }", 12, "Frobnicate node 'y'"),
        (13, "(float[2] x) => (float[2] y) { y = Gelu(x) }", 20, "Gelu node 'y'"),
    ],
)
def test_what_is_out_of_range_or_malformed_is_refused(opset, text, target, cause):
    assert cause in refusal(model(opset, text), target)


def test_a_model_newer_than_the_table_is_refused():
    assert "rules end" in refusal(model(runtime.NEWEST_IN_TABLE + 1, RELU, ir_version=10), 13)


def test_an_older_model_whose_operators_had_not_changed_is_taken():
    onnx.checker.check_model(converted(model(6, RELU), 13), full_check=True)


def test_the_same_opset_changes_nothing():
    assert onnx.printer.to_text(converted(model(13, RELU), 13)) == onnx.printer.to_text(model(13, RELU))


def test_gaps_in_the_runtime(monkeypatch):
    monkeypatch.setattr(runtime, "has_kernel", lambda op_type, opset: opset < (28 if "Linear" in op_type else 22))
    log = Log()
    latest = converted(model(13, QUANTIZED), None, log)
    assert (protos.opset(latest), ops(latest)) == (27, ["QuantizeLinear", "DequantizeLinear"])
    assert "Stopped at opset 27" in log.notes[0]
    assert "QuantizeLinear" not in ops(same(model(13, QUANTIZED), 28))
    message = refusal(model(13, "(float[2] x) => (float[2] y) { y = RandomNormalLike(x) }"), 23)
    assert "does not run RandomNormalLike" in message
    assert message.endswith("is 21.")


def test_an_ordinary_conversion_does_not_import_the_runtime():
    code = """
import sys, onnx, onnx_ir
from onnx_gpt2_tools.rewriting.base import Log
from onnx_gpt2_tools.passes.opset import Opset
Opset(21).apply(onnx_ir.from_onnx_text(sys.argv[1]), Log())
print("onnxruntime" in sys.modules)"""
    text = onnx.printer.to_text(model(9, RELU))
    assert subprocess.check_output([sys.executable, "-c", code, text], text=True).strip() == "False"


def test_an_opset_9_network_upgrades_verified():
    result = transform(LIGHT / "light_squeezenet.onnx", "opset21")
    assert protos.opset(result.model) == 21
    onnx.checker.check_model(result.model, full_check=True)
