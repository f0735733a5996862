"""Two builds of ONNX Runtime in one environment."""

import os
import subprocess
import sys

from builders import model, saved


def test_a_second_build_is_reported_once_with_its_repair(tmp_path):
    (tmp_path / "onnxruntime_gpu-9.9.dist-info").mkdir()
    (tmp_path / "onnxruntime_gpu-9.9.dist-info/METADATA").write_text("Name: onnxruntime-gpu\nVersion: 9.9\n")
    path = saved(model("(float[2] x) => (float[2] y) { y = Relu(x) }"), tmp_path / "model.onnx")
    command = [sys.executable, "-m", "onnx_gpt2_tools", "transform", path, "--passes", "opset23"]
    places = os.pathsep.join([str(tmp_path), *sys.path])
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": places}, capture_output=True, text=True, check=True)
    assert done.stderr.count("pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu==9.9") == 1
