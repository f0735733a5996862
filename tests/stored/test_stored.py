"""Files that a release wrote, in a folder named for it. Every later version must open them, so they never change.

`convert`, `extract` and `transform --report` made them from contents.py. In reports, the temporary folder reads TMPDIR.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from gpt2 import tiny
from stored import contents

from onnx_gpt2_tools import gpt2
from onnx_gpt2_tools.gpt2.reference import NumPyGPT2
from onnx_gpt2_tools.gpt2.runners import open_tflite
from onnx_gpt2_tools.weights import inject

STORED = Path(__file__).with_name("0.1.0")
KEYED_BY_DATA = ("ops", "inputs", "outputs", "changes", "declined")  # their keys are a model's names, not fields


def test_json_lines_give_back_every_bit(tmp_path):
    blank = {name: np.full_like(array, "" if array.dtype == object else 0) for name, array in contents.TENSORS.items()}
    onnx.save(contents.model_holding(blank), tmp_path / "blank.onnx")
    assert inject(tmp_path / "blank.onnx", STORED / "weights.jsonl", tmp_path / "out.onnx").left == []
    assert onnx.load(tmp_path / "out.onnx").graph == contents.model_holding(contents.TENSORS).graph


@pytest.mark.parametrize("name", ["tfjs", "gpt2.tflite"])
def test_gpt2_opens_with_its_settings_and_every_bit(name):
    sizes = {"vocabulary": 10, "context": 6, "width": 4, "heads": 2, "layers": 1, "inner": 16}
    wanted = gpt2.Config(**sizes, activation="relu", epsilon=1e-3, scale_by_width=False, scale_by_layer=True)
    assert gpt2.read(STORED / name).config == wanted
    assert tiny.bits(STORED / name) == tiny.bits(contents.gpt2_weights())


def test_the_tflite_file_still_runs():
    logits, _ = open_tflite(STORED / "gpt2.tflite").next_logits([3, 1, 4], None)
    wanted = NumPyGPT2(gpt2.read(STORED / "tfjs")).logits(np.array([[3, 1, 4]]))[0, -1]
    np.testing.assert_allclose(logits, wanted, atol=1e-5)


def fields(value, path=""):
    """The path and JSON type of every field that is not null, and the path alone of every field."""
    found = {(path, None)}
    if value is not None:
        found.add((path, "number" if type(value) in (int, float) else type(value).__name__))
    if isinstance(value, dict):
        for key, inner in value.items():
            found |= fields(inner, f"{path}.{'*' if path.rpartition('.')[2] in KEYED_BY_DATA else key}")
    elif isinstance(value, list):
        found = found.union(*(fields(element, f"{path}[]") for element in value))
    return found


@pytest.mark.parametrize("verdict", contents.RUNS)
def test_a_report_keeps_every_field(tmp_path, monkeypatch, command, verdict):
    contents.write_run_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    command("transform", "model.onnx", *contents.RUNS[verdict], "-o", "out.onnx", "--report", "report.json")
    stored, today = (json.loads(path.read_bytes()) for path in (STORED / f"{verdict}.json", tmp_path / "report.json"))
    assert (today["format_version"], today["verdict"]) == (stored["format_version"], verdict)
    assert fields(stored) - fields(today) == set()
