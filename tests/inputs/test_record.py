"""`record`, as a command around a real program and as a block."""

import os
import signal
import subprocess
import sys

import numpy as np
import onnxruntime as ort
import pytest
from builders import model, saved, session

from onnx_gpt2_tools import InputError, assert_equivalent, record

COMMAND = [sys.executable, "-m", "onnx_gpt2_tools", "record", "-o", "feeds"]
START = """
import os, sys, numpy as np, onnxruntime as ort
net = ort.InferenceSession("net.onnx")
def run(number, session=net):
    return session.run(None, {"x": np.full((1, 4), number, "f")})[0]
"""


def net(op="Neg"):
    return model(f"(float[N, W] x) => (float[N, W] y) {{ y = {op}(x) }}")


def recorded(folder):
    return [int(np.load(path)["x"].flat[0]) for path in sorted(folder.iterdir())]


@pytest.fixture
def program(tmp_path):
    saved(net(), tmp_path / "net.onnx")

    def start(code, *options, **more):
        (tmp_path / "app.py").write_text(START + code)
        command = [*COMMAND, *options, "--", sys.executable, "app.py", "-o", "own"]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen(command, cwd=tmp_path, text=True, **pipes, **more)

    return start


def test_the_program_runs_as_it_would_and_its_feeds_are_sampled_privately(tmp_path, program):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import builtins; builtins.OWN = 'customised'")
    search_path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    code = "print(sum(run(n).sum() for n in range(3000)), sys.argv[1:], input(), OWN); print('warned', file=sys.stderr); sys.exit(7)"
    process = program(code, env=os.environ | {"PYTHONPATH": search_path})
    out, err = process.communicate("typed")
    assert (process.returncode, out) == (7, "-1.7994e+07 ['-o', 'own'] typed customised\n")
    assert err.startswith("warned\n") and "Recorded net.onnx: feeds/net holds" in err
    kept = recorded(tmp_path / "feeds/net")
    assert 128 <= len(kept) <= 256 and np.diff([*kept, 3000]).max() < 32
    assert not any(path.stat().st_mode & 0o077 for path in [tmp_path / "feeds", *(tmp_path / "feeds").rglob("*")])
    assert assert_equivalent(net(), net(), inputs=tmp_path / "feeds/net", only_inputs=True).verdict == "verified"


def test_children_and_models_of_one_name_are_kept_apart_within_the_size_limit(tmp_path, program):
    (tmp_path / "other").mkdir()
    saved(net("Abs"), tmp_path / "other/net.onnx")
    code = """
import subprocess
run(1)
if "child" in sys.argv:
    run(2, ort.InferenceSession("other/net.onnx"))
    sys.exit()
subprocess.run([sys.executable, "app.py", "child"])
if not os.fork():
    [run(n) for n in range(1000, 2000)]
    os._exit(0)
os.wait()
os.kill(os.getpid(), 9)
"""
    process = program(code, "--max-mb", "0.01")
    process.communicate()
    assert process.returncode == 128 + 9
    first, again, *forked = recorded(tmp_path / "feeds/net")
    assert (first, again) == (1, 1) and forked[-1] > 1900 and recorded(tmp_path / "feeds/net-2") == [2]
    assert 4000 < sum(path.stat().st_size for path in (tmp_path / "feeds").rglob("*.npz")) <= 10_000


def test_a_signal_reaches_the_program(tmp_path, program):
    code = "import signal; signal.signal(15, lambda *_: sys.exit(5)); run(3); print('up', flush=True); input()"
    process = program(code)
    process.stdout.readline()
    process.send_signal(signal.SIGTERM)
    assert process.wait(20) == 5 and recorded(tmp_path / "feeds/net") == [3]
    process.communicate()


def test_no_program_or_no_session_is_said(tmp_path, command):
    result = command("record", "-o", tmp_path, "--", "no-such-program")
    assert result.exit_code == 2 and "Cannot run no-such-program" in result.stderr
    result = command("record", "-o", tmp_path, sys.executable, "-c", "pass")
    assert result.exit_code == 0 and "Nothing was recorded" in result.stderr


def test_every_way_to_run_a_session_is_recorded_as_it_was_at_that_moment(tmp_path):
    runner, original = session(net()), ort.InferenceSession.run

    def value(number):
        return np.full((2, 3), number, "f")

    with record(tmp_path):
        runner.run(output_names=None, input_feed={"x": [[0.0, 0.0]]})
        runner.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(value(1))})
        binding, buffer = runner.io_binding(), value(4)
        binding.bind_output("y")
        binding.bind_cpu_input("x", value(2))
        runner.run_with_iobinding(binding)
        binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(value(3)))
        runner.run_with_iobinding(binding)
        binding.bind_input("x", "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data)
        binding.bind_output("y", "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data)
        runner.run_with_iobinding(binding)
        runner.run_with_iobinding(binding)
        with pytest.raises(Exception, match="rank"):
            runner.run(None, {"x": np.zeros(3, "f")})
    runner.run(None, {"x": value(9)})
    assert recorded(tmp_path / "model") == [0, 1, 2, 3, 4, -4]
    assert ort.InferenceSession.run is original


def test_strings_and_sequences_come_back_as_they_were(tmp_path):
    text = "(string[N] words, seq(float[A]) items) => (string[N] same, float[B] y) { same = Identity(words) y = ConcatFromSequence<axis = 0>(items) }"
    with record(tmp_path):
        session(model(text)).run(
            None, {"words": np.array(["é", "b"], object), "items": [np.ones(2, "f"), np.zeros(1, "f")]}
        )
    [tried] = assert_equivalent(model(text), model(text), inputs=tmp_path / "model", only_inputs=True).feeds
    assert tried.inputs == {"words": "object[2]", "items": "sequence of 2"}


def test_a_second_recording_adds_to_the_first_and_never_mixes_models(tmp_path):
    for number, op in enumerate(["Neg", "Abs", "Neg"]):
        with record(tmp_path):
            session(net(op)).run(None, {"x": np.full((1, 1), number, "f")})
    assert recorded(tmp_path / "model") == [0, 2] and recorded(tmp_path / "model-2") == [1]


def test_what_cannot_be_kept_is_a_warning_and_the_program_goes_on(tmp_path):
    with pytest.warns(UserWarning, match="larger than the size limit"), record(tmp_path, max_mb=0.001):
        assert session(net()).run(None, {"x": np.ones((30, 30), "f")})[0].sum() == -900
    assert not list(tmp_path.rglob("*.npz"))
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Cannot record into"), record(tmp_path / "file"):
        pass


def test_a_relative_path_is_that_of_the_folder_where_the_model_was_loaded(tmp_path, monkeypatch):
    with record(tmp_path / "feeds"):
        sessions = []
        for op in ("Neg", "Abs"):
            (tmp_path / op).mkdir()
            monkeypatch.chdir(tmp_path / op)
            sessions.append(ort.InferenceSession(saved(net(op), tmp_path / op / "net.onnx").name))
        for number, runner in enumerate(sessions):
            runner.run(None, {"x": np.full((1, 1), number, "f")})
    assert recorded(tmp_path / "feeds/net") == [0] and recorded(tmp_path / "feeds/net-2") == [1]


def test_a_run_in_the_middle_of_the_recorders_own_work_does_not_hang(tmp_path):
    """As one in a signal handler may be."""
    runner = session(net())

    class Interrupting(dict):
        def get(self, name):
            runner.run(None, {"x": np.zeros((1, 1), "f")})
            return self[name]

    with record(tmp_path):
        runner.run(None, Interrupting(x=np.ones((1, 1), "f")))
    assert recorded(tmp_path / "model") == [1]
