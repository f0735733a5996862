import re
import shlex
from pathlib import Path

import build_legacy_gpt2
import numpy as np
import onnx
from builders import floats, gpt2_feed, model, saved

from onnx_gpt2_tools import protos, transform

PAGE = (Path(__file__).parents[1] / "docs/recipes.md").read_text()
ENCODER = """(int64[batch, S] input_ids, int64[batch, S] attention_mask) => (float[batch, S, 4] states) {
    states = Gather(table, input_ids)
}"""
PICTURE = """(float[1, 3, 32, 32] x) => (float[1, 4, 256] y) {
    maps = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w)
    y = Reshape(maps, flat)
}"""


def save_the_models():
    legacy = build_legacy_gpt2.build(2, mask_batch="batch")
    transform(legacy, "strip-dropout,opset14", verify=False, output="model.onnx")
    transform("model.onnx", "static-shapes:batch=1:sequence=12,cleanup", verify=False, output="static.onnx")
    np.savez("feed.npz", **gpt2_feed(8, 24))
    saved(model(ENCODER, table=floats(9, 4)), "encoder.onnx")
    saved(model("(float[B, 4] x) => (float[B, 2] y) { y = MatMul(x, w) }", w=floats(4, 2)), "head.onnx")
    saved(model(PICTURE, w=floats(4, 3, 3, 3), flat=np.array([1, 4, 256])), "picture.onnx")
    saved(model("(float16[B] x) => (float16[B] y) { y = Tanh(x) }"), "half.onnx")


def ports(name):
    graph = onnx.load(f"{name}.onnx").graph
    return {info.name: protos.describe_type(info.type) for info in (*graph.input, *graph.output)}


def test_every_recipe_works_in_turn(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(build_legacy_gpt2, "WIDTH", 64)  # wide enough to be worth quantising
    save_the_models()
    lines = [line for block in re.findall(r"```sh\n(.*?)```", PAGE, re.S) for line in block.splitlines()]
    for line in lines:
        done = command(*shlex.split(line)[1:])
        assert done.exit_code == 0, f"{line}\n{done.stderr}"
    for small in ("small.onnx", "deployed.onnx"):
        assert Path(small).stat().st_size < Path("model.onnx").stat().st_size / 2
    assert protos.opset(onnx.load("old.onnx")) == 13
    assert ports("free")["input_ids"] == "int64[batch, sequence]"
    assert ports("any_size")["x"] == "float32[1, 3, height, width]"
    assert ports("resized") == {"x": "float32[1, 3, 48, 64]", "y": "float32[1, 4, 768]"}
    assert "past_key_values.1.value" in ports("cached")
    assert ports("bytes")["x"] == "uint8[1, 32, 32, 3]"
    assert ports("classifier")["y"] == "float32[batch, 2]"
    assert ports("full")["y"] == "float32[B]"
    assert ports("renamed")["tokens"] == "int32[N, S]"
