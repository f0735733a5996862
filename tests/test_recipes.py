import re
import shlex
from pathlib import Path

import build_legacy_gpt2
import numpy as np
import onnx
from builders import gpt2_feed

from onnx_gpt2_tools import protos, transform

PAGE = (Path(__file__).parents[1] / "docs/recipes.md").read_text()


def test_every_recipe_works_in_turn(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(build_legacy_gpt2, "WIDTH", 64)  # wide enough to be worth quantising
    legacy = build_legacy_gpt2.build(2, mask_batch="batch")
    transform(legacy, "strip-dropout,opset14", verify=False, output="model.onnx")
    transform("model.onnx", "static-shapes:batch=1,cleanup", verify=False, output="static.onnx")
    np.savez("feed.npz", **gpt2_feed(8, 24))
    lines = [line for block in re.findall(r"```sh\n(.*?)```", PAGE, re.S) for line in block.splitlines()]
    for line in lines:
        done = command(*shlex.split(line)[1:])
        assert done.exit_code == 0, f"{line}\n{done.stderr}"
    small, batched, cached, old = (onnx.load(f"{name}.onnx") for name in ("small", "batched", "cached", "old"))
    assert small.ByteSize() < Path("model.onnx").stat().st_size / 2
    assert protos.dims(batched.graph.input[0].type)[0] == "batch"
    assert "past_key_values.1.value" in [info.name for info in cached.graph.input]
    assert protos.opset(old) == 13
