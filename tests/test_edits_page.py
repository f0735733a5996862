import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from builders import floats, model, run, saved
from published import published

from onnx_gpt2_tools import join, protos, transform

PAGE = (Path(__file__).parents[1] / "docs/edits.md").read_text()


def test_every_command_works(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    text = "(int64[B, S] input_ids, int64[B, S] attention_mask) => (float[B, S, 4] h) { h = Gather(table, input_ids) }"
    saved(model(text, table=floats(9, 4)), "encoder.onnx")
    saved(model("(float[B, S, 4] x) => (float[B, S, 4] y) { y = Softmax(x) }"), "head.onnx")
    saved(model("(float[B, 3, 8, 8] x) => (float[B, 3, 1, 1] y) { y = GlobalAveragePool(x) }"), "resnet.onnx")
    saved(model("(float16[B] x) => (float16[B] y) { y = Tanh(x) }"), "half.onnx")
    for line in re.findall(r"^onnx-gpt2 (.*)", PAGE, re.M):
        done = command(*shlex.split(line))
        assert done.exit_code == 0, f"{line}\n{done.stderr}"
    graphs = {path.stem: onnx.load(path).graph for path in tmp_path.iterdir()}
    assert graphs["classifier"].output[0].name == "y"
    assert protos.describe_type(graphs["embedder"].output[0].type) == "float32[B, 4]"
    assert protos.describe_type(graphs["bytes"].input[0].type) == "uint8[B, 8, 8, 3]"
    assert protos.describe_type(graphs["full"].input[0].type) == "float32[B]"
    assert protos.describe_type(graphs["named"].input[0].type) == "int64[rows, S]"


@pytest.mark.interop
def test_minilm_pooled_and_joined_to_a_head():
    """Against the pooling that its model card gives for sentence-transformers."""
    mask = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1]])
    ids = np.array([[101, 7592, 102, 0, 0], [0, 0, 101, 2088, 102]])
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask}
    [states] = run(published("minilm"), feed)
    means = (states * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
    vectors = means / np.linalg.norm(means, axis=1, keepdims=True)
    head = model("(float[N, 384] input) => (float[N, 2] output) { output = MatMul(input, w) }", w=floats(384, 2))
    joined = join(transform(published("minilm"), "pool:normalize=true,skip-padding"), head)
    np.testing.assert_allclose(run(joined.model, feed)[0], vectors @ floats(384, 2), atol=1e-5)
