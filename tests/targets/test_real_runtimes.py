"""`--for` in the runtimes themselves. Each result is run again there, on a feed that the tool never saw."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from builders import floats, gpt2_feed, inference_gpt2, model, ops, run

from onnx_gpt2_tools import InputError, RefusedError, bench, inspect_model, transform
from onnx_gpt2_tools.runtime.deployment import Deployment
from onnx_gpt2_tools.runtime.target import parse_target
from onnx_gpt2_tools.storage import reading

pytestmark = pytest.mark.interop
TARGETS = ["openvino", "opencv", "tract", "web"]


@pytest.fixture(scope="module")
def old_onnxruntime(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "-q", "--no-deps"]
    subprocess.run([*pip, "onnxruntime==1.16.3", "numpy<2"], check=True)
    return f"onnxruntime:python={folder}"


def assert_right_in(target, original, path, feed, atol=1e-4):
    with Deployment(parse_target(target)) as deployment:
        outputs = deployment.run(reading.load(path), feed)
    for info, expected in zip(original.graph.output, run(original, feed)):
        np.testing.assert_allclose(outputs[info.name], expected, atol=atol, strict=True)


@pytest.mark.parametrize("external_data", [False, True])
@pytest.mark.parametrize("target", TARGETS)
def test_gpt2_is_right_in_each(target, external_data, tmp_path):
    original = inference_gpt2(layers=1, opset=14)
    feed = gpt2_feed(3, 11) | {"attention_mask": np.ones((3, 11), np.int64)}
    transform(original, "optimize", targets=target, output=tmp_path / "out.onnx", external_data=external_data)
    assert_right_in(target, original, tmp_path / "out.onnx", feed)


@pytest.mark.parametrize("target", TARGETS)
def test_int8_is_within_its_budget_in_each(target, tmp_path):
    text = "(float[N, 128] x) => (float[N, 128] y) { a = MatMul(x, w) b = Relu(a) y = MatMul(b, v) }"
    original = model(text, w=floats(128, 128) / 11, v=floats(128, 128, seed=1) / 11)
    feeds = [{"x": floats(16, 128, seed=seed)} for seed in range(8)]
    transform(original, "int8", inputs=feeds, targets=target, output=tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").stat().st_size < original.ByteSize() / 3
    assert_right_in(target, original, tmp_path / "out.onnx", {"x": floats(5, 128, seed=99)}, atol=0.1)


def test_an_old_onnxruntime_gets_an_opset_that_it_has(old_onnxruntime, tmp_path):
    original = model("(float[N, 4] x) => (float[N, 4] y) { y = Gelu(x) }", 21)
    [tried] = inspect_model(original, targets=old_onnxruntime)["targets"]
    assert (tried["runtime"], tried["is_right"]) == ("ONNX Runtime 1.16.3", False)
    transform(original, "optimize", targets=old_onnxruntime, output=tmp_path / "out.onnx")
    assert "Gelu" not in ops(onnx.load(tmp_path / "out.onnx"))
    assert_right_in(old_onnxruntime, original, tmp_path / "out.onnx", {"x": floats(9, 4)})


def test_an_environment_without_the_runtime_never_borrows_ours(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    with pytest.raises(InputError, match="pip install onnxruntime"):
        transform(inference_gpt2(layers=1), "cleanup", targets=f"onnxruntime:python={tmp_path}")


@pytest.mark.parametrize("target", ["openvino", "tract"])
def test_a_fed_input_that_a_runtime_takes_for_a_constant_is_named(target):
    proto = model("(float[N, 4] x, float[4] w) => (float[N, 4] y) { y = Mul(x, w) }", w=floats(4))
    with pytest.raises(RefusedError, match="takes 'w' for a constant"):
        transform(proto, "cleanup", targets=target, inputs=[{"x": floats(2, 4), "w": floats(4, seed=1)}])


def test_bench_times_each():
    found = bench(model("(float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }"), targets=TARGETS, seconds=0.02)
    titles = [entry["runtime"].split()[0] for entry in found["models"]]
    assert titles == ["OpenVINO", "OpenCV", "tract", "onnxruntime-web"]


def test_hashed_ids_are_refused_where_they_lose_their_digits(tmp_path):
    text = "(int64[N] ids) => (float[N] y) { bucket = Mod(ids, count) y = Gather(table, bucket) }"
    original = model(text, count=1000, table=floats(1000))
    with pytest.raises(RefusedError, match=r"At Mod node.*large integers"):
        transform(original, "optimize", targets="openvino")
    transform(original, "optimize", targets="tract", output=tmp_path / "out.onnx")
    assert_right_in("tract", original, tmp_path / "out.onnx", {"ids": np.int64([2**50 + 7, 3])})
