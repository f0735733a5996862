"""Real data from real tools: PyTorch's loaders, a tokenizer on the hub, and a program that streams."""

import numpy as np
import onnxruntime as ort
import pytest
from precision.lowering import mlp
from published import published

from onnx_gpt2_tools import record, transform

pytestmark = pytest.mark.interop


def test_a_data_loader_of_tensors_and_labels():
    import torch

    rows = torch.utils.data.TensorDataset(torch.randn(4000, 128).bfloat16(), torch.zeros(4000))
    report = transform(mlp(), "int8", inputs=torch.utils.data.DataLoader(rows, batch_size=4)).report
    assert report.quality.feeds == "given" and 0 < report.quality.loss < 0.005
    assert "of the 1,000 feeds" in report.steps[0].notes[0] and "'item 2'" in report.steps[0].notes[1]


def test_text_finds_the_tokenizer_of_a_model_on_the_hub(tmp_path):
    (tmp_path / "lines.txt").write_text("Hello world.\n" + "A very long line. " * 200)
    address = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
    report = transform(address, "opset17", inputs=tmp_path / "lines.txt", only_inputs=True).report
    assert [feed.inputs["token_type_ids"] for feed in report.feeds] == ["int64[1, 5]", "int64[1, 510]"]


def voice_probabilities(path, seed):
    """Of bursts of a buzz with a vowel's overtones."""
    random, times = np.random.default_rng(seed), np.arange(400 * 512) / 16000
    phase = 2 * np.pi * np.cumsum(130 + 25 * np.sin(5 * times + seed)) / 16000
    buzz = sum(np.sin(overtone * phase) / (1 + abs(overtone - 5 - 3 * np.sin(9 * times))) for overtone in range(1, 25))
    sound = np.float32(0.1 * buzz * np.maximum(np.sin(3 * times), 0) + random.normal(0, 0.002, len(times)))
    session, state, found = ort.InferenceSession(path), np.zeros((2, 1, 128), "f"), []
    for start in range(0, len(sound) - 576, 512):
        feed = {"input": sound[None, start : start + 576], "state": state, "sr": np.array(16000)}
        probability, state = session.run(None, feed)
        found.append(probability.item())
    return np.array(found)


def test_silero_is_judged_as_the_stream_that_was_recorded(tmp_path):
    with record(tmp_path / "feeds"):
        before = voice_probabilities(published("silero"), 0)
    result = transform(published("silero"), "int8", inputs=tmp_path / "feeds", output=tmp_path / "small.onnx")
    assert before.max() > 0.25 and result.report.after.weight_bytes < 0.75 * result.report.before.weight_bytes
    assert np.abs(voice_probabilities(tmp_path / "small.onnx", 0) - before).max() < 0.005**0.5
