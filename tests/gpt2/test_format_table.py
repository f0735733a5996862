"""The table of formats, and what has to keep in step with it."""

import struct

import pytest
from ai_edge_litert import schema_py_generated as schema

from onnx_gpt2_tools.cli import gpt2 as commands
from onnx_gpt2_tools.gpt2 import convert
from onnx_gpt2_tools.gpt2.formats import sources, tflite_writing
from onnx_gpt2_tools.gpt2.formats.registry import FORMATS


def test_the_command_offers_what_the_table_holds():
    """It keeps its own list, so that --help need not import onnx."""
    options = {flag: option for option in commands.convert.params for flag in (*option.opts, *option.secondary_opts)}
    assert [*options["--to"].type.choices] == [*FORMATS]
    for name, format_ in FORMATS.items():
        assert (name in options["--output"].help) == bool(format_.folder)
        assert all(options[flag].help.startswith(f"{name}:") for flag in format_.flags)


@pytest.mark.parametrize(
    ("name", "head", "wanted"),
    [
        ("config.json", b"{}", "hf"),
        ("hparams.json", b"{}", "openai"),
        ("other.json", b"[]", "tfjs"),
        ("model", b"{}", "tfjs"),
        ("model.json", b"\x93\x01", "disco"),
        ("model.onnx", b"\0\0\0\0TFL3", "tflite"),
        ("MODEL.ONNX", b"{}", "onnx"),
        ("model", b"\x08\x0a", "onnx"),
        ("model.pt", b"PK\x03\x04", "hf"),
    ],
)
def test_the_surest_sign_tells_the_format(tmp_path, name, head, wanted):
    (tmp_path / name).write_bytes(head)
    assert sources.recognise(tmp_path / name).format.name == wanted


def test_the_private_table_of_a_flatbuffer_leads_to_a_buffers_bytes(tmp_path, hf):
    data = convert(hf, "tflite", tmp_path / "model.tflite", length=4).path.read_bytes()
    buffer = schema.Model.GetRootAs(data).Buffers(1)
    field = tflite_writing.data_field(buffer)
    start = field + struct.unpack_from("<I", data, field)[0]
    assert data[start:].startswith(struct.pack("<I", buffer.DataLength()) + buffer.DataAsNumpy().tobytes())
