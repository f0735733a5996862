"""`inspect` on real models."""

import json
import shlex

import pytest
from published import published

pytestmark = pytest.mark.interop


@pytest.mark.parametrize(
    ("name", "architecture", "fused"),
    [
        ("minilm", "BERT", {"Attention": 6, "Gelu": 6, "LayerNormalization": 13}),
        ("minilm-int8", "BERT", {"Attention": 6, "Gelu": 6, "LayerNormalization": 13}),
        ("piper", "hybrid", {"Gelu": 24, "LayerNormalization": 36}),
        ("kokoro", "hybrid", {"Attention": 12, "Gelu": 12}),
        ("silero", None, {}),
        ("ocr-detector", None, {}),
        ("ocr-reader", "hybrid", {"LayerNormalization": 5}),
        ("ocr-classifier", None, {}),
    ],
)
def test_the_advice_works_when_pasted(tmp_path, command, name, architecture, fused):
    found = json.loads(command("inspect", published(name), "--json").stdout)
    assert (found["architecture"] or {}).get("name") == architecture
    assert found["command"].endswith("--passes optimize")
    newer = [offer["command"] for offer in found["offers"] if offer["kind"] == "newer-opset"]
    result = command(*shlex.split(newer[0] if newer else found["command"])[1:], "-o", tmp_path / "out.onnx")
    assert result.exit_code == 0, result.stderr
    mended = json.loads(command("inspect", tmp_path / "out.onnx", "--json").stdout)
    assert {op_type: mended["ops"].get(op_type) for op_type in fused} == fused
    assert mended["command"] is None
