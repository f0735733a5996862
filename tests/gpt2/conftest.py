import pytest
from gpt2 import tiny

from onnx_gpt2_tools.gpt2 import convert


@pytest.fixture(scope="session")
def hf(tmp_path_factory):
    """Shared between tests, so never changed."""
    return tiny.write_hf(tmp_path_factory.mktemp("shared") / "hf")


@pytest.fixture(scope="session")
def graphs(hf):
    """Our ONNX files of the same model."""
    options = {"cached": {}, "plain": {"cache": False}, "old": {"cache": False, "opset": 11}}
    return {name: convert(hf, "onnx", hf.with_name(f"{name}.onnx"), **chosen).path for name, chosen in options.items()}
