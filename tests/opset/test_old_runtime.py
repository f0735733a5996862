"""A downgraded model loads in a runtime of its time, which refuses the original."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from opset.support import assert_agree, converted, feed_for, model, run

pytestmark = pytest.mark.interop

# The first release with a wheel for each Python.
OLDEST = {(3, 11): ["onnxruntime==1.15.0", "numpy<2"], (3, 12): ["onnxruntime==1.17.0", "numpy<2"]}
BLOCK = """(float[B,T,8] x, bool[T,T] mask, float[8] g, float[8,8] w) => (float[B,T,8] y) {
    a = LayerNormalization(x, g, g)  b = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1>(a, a, a, mask)
    c = local.Mlp(b, w)  d = RMSNormalization(c, g)  s = Shape(x)  y = Reshape<allowzero=1>(d, s) }
    FUNCTION Mlp(x, w) => (y) { h = MatMul(x, w) y = Gelu<approximate="tanh">(h) }"""
RUN = """
import sys
sys.path.insert(0, sys.argv[1])
import numpy, onnxruntime
assert onnxruntime.__file__.startswith(sys.argv[1])
session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
numpy.save("y.npy", session.run(None, dict(numpy.load("feed.npz")))[0])
"""


@pytest.fixture(scope="module")
def old_runtime(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old_runtime")
    wheels = OLDEST.get(sys.version_info[:2]) or pytest.skip("no old ONNX Runtime is listed for this Python")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, *wheels], check=True)
    return folder


@pytest.mark.parametrize("target", [11, 13, 17])
def test_an_old_runtime_runs_the_downgrade(old_runtime, tmp_path, target):
    def run_there(candidate):
        onnx.save(candidate, tmp_path / "model.onnx")
        return subprocess.run([sys.executable, "-c", RUN, old_runtime], cwd=tmp_path, capture_output=True, text=True)

    source = model(23, BLOCK)
    feed = feed_for(source)
    np.savez(tmp_path / "feed.npz", **feed)
    assert "IR version" in run_there(source).stderr
    done = run_there(converted(source, target))
    assert done.returncode == 0, done.stderr
    assert_agree([np.load(tmp_path / "y.npy")], run(source, feed))
