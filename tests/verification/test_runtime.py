import importlib.util
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from builders import floats, model, saved

from onnx_gpt2_tools import InputError, RefusedError, transform
from onnx_gpt2_tools.gpt2.runners import in_onnx_runtime
from onnx_gpt2_tools.runtime import process, session
from onnx_gpt2_tools.runtime import session as sessions
from onnx_gpt2_tools.storage import reading
from onnx_gpt2_tools.storage.snapshot import Snapshot

ENDLESS = """(float[N, 64] x) => (float[N, 64] y) <bool go = {1}> {
    y = Loop("", go, x) <body = b (int64 i, bool c, float[N, 64] a) => (bool d, float[N, 64] z) {
        d = Identity(c) z = MatMul(a, w)
    }>
}"""
PLAIN = "(float[N] x) => (float[N] y) { y = Neg(x) }"


def test_a_model_that_never_ends_is_refused():
    with pytest.raises(RefusedError, match="did not end"):
        transform(model(ENDLESS, w=floats(64, 64)), "opset18", timeout=0.5)
    assert transform(model(PLAIN), "opset18").report.verdict == "verified"


def test_a_crash_of_the_runtime_is_an_error(monkeypatch):
    call = process.Worker.call

    def crash(self, method, *arguments, timeout):
        if method == "run":
            self._process.send_signal(signal.SIGSEGV)
        return call(self, method, *arguments, timeout=timeout)

    monkeypatch.setattr(process.Worker, "call", crash)
    with pytest.raises(RefusedError, match="crashed ONNX Runtime"):
        transform(model(PLAIN), "opset18")


def test_a_model_that_asks_for_terabytes_is_refused():
    greedy = (
        "(float[N] x) => (float[] y) <int64[3] s = {100000, 100000, 100}> { c = ConstantOfShape(s) y = ReduceSum(c) }"
    )
    with pytest.raises(RefusedError, match="allocate"):
        transform(model(greedy), "cleanup")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_nothing_behind(tmp_path, scratch, stop):
    path = saved(model(ENDLESS, w=floats(64, 64)), tmp_path / "model.onnx")
    words = [sys.executable, "-m", "onnx_gpt2_tools", "transform", path, "--passes", "opset18"]
    with subprocess.Popen(
        words,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as child:
        next(line for line in child.stderr if "opset18" in line)
        try:
            with pytest.raises(subprocess.TimeoutExpired):  # by now it is inside the endless run
                child.wait(1.5)
            child.send_signal(stop)
            assert "Traceback" not in child.communicate(timeout=60)[1]
        finally:
            child.kill()
    assert child.returncode == 130
    assert (os.listdir(tmp_path), os.listdir(scratch)) == (["model.onnx"], [])


@pytest.mark.interop
def test_a_custom_op_library_makes_its_ops_verifiable():
    [library] = Path(importlib.util.find_spec("onnxruntime_extensions").origin).parent.glob("*.so")
    text = "(string[N] x) => (string[N] y) { u = ai.onnx.contrib.StringUpper(x) y = Identity(u) }"
    result = transform(model(text, domains=', "ai.onnx.contrib" : 1'), "cleanup", custom_ops=[library])
    assert result.report.steps[0].verdict == "verified"


def test_a_file_that_is_no_custom_op_library():
    with pytest.raises(InputError, match="not a custom-op library"):
        transform(model(PLAIN), "cleanup", custom_ops=[__file__])


def test_a_model_that_never_ends_is_stopped_in_process_too(monkeypatch):
    monkeypatch.setattr(session, "BASE_TIMEOUT", 0.3)
    run = in_onnx_runtime(reading.adopt(model(ENDLESS, w=floats(64, 64))), "the model")
    with pytest.raises(RefusedError, match="did not end"):
        run({"x": floats(1, 64)})


def test_large_models_are_not_kept_loaded_side_by_side(monkeypatch):
    monkeypatch.setattr(sessions, "_MAX_KEPT_BYTES", 20_000)
    text = "(float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }"
    first, second, third = (Snapshot(model(text, w=floats(64, 64))) for _ in range(3))
    with sessions.Runtime() as runtime:
        before = [runtime.session(snapshot) for snapshot in (first, second, third)]
        assert runtime.session(second) == before[1] and runtime.session(first) != before[0]
