"""The recipe for a cache, in transformers.js."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from builders import gpt2_feed, inference_gpt2, run

from onnx_gpt2_tools import transform

NEW_TOKENS = 6


def greedy(proto, ids):
    for _ in range(NEW_TOKENS):
        positions = np.tile(np.arange(ids.shape[1]), (len(ids), 1))
        [logits] = run(proto, {"input_ids": ids, "position_ids": positions, "attention_mask": np.ones_like(ids)})
        ids = np.concatenate([ids, logits[:, -1:].argmax(-1)], axis=1)
    return ids.tolist()


@pytest.mark.interop
def test_it_generates_what_the_original_does(tmp_path):
    original = inference_gpt2()
    (tmp_path / "onnx").mkdir()
    transform(original, "add-cache,optimize,last-token", output=tmp_path / "onnx/model.onnx")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": 2, "n_head": 2, "n_embd": 16}))
    ids = gpt2_feed()["input_ids"]
    script = Path(__file__).with_name("run_transformers.js")
    command = ["node", script, tmp_path, json.dumps(ids.tolist()), str(NEW_TOKENS)]
    printed = subprocess.check_output(command, env=os.environ | {"NODE_PATH": str(Path(sys.prefix, "node_modules"))})
    assert json.loads(printed.splitlines()[-1]) == greedy(original, ids)
