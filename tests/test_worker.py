"""The worker process on machines that are not like a developer's."""

import errno
import fcntl
import json
import os
import resource
import subprocess
import sys
from collections import defaultdict

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from builders import floats, model, saved

from onnx_gpt2_tools.runtime import kernels, memory, process, session
from onnx_gpt2_tools.runtime.session import Runtime
from onnx_gpt2_tools.storage.snapshot import Snapshot

GB = 1 << 30
PLAIN = "(float[N] x) => (float[N] y) { y = Neg(x) }"


def command_with(tmp_path, site_code, *arguments):
    """Runs `onnx-gpt2` with this code at the start of it and of its workers."""
    (tmp_path / "sitecustomize.py").write_text(site_code)
    places = os.pathsep.join([str(tmp_path), *sys.path])
    words = [sys.executable, "-m", "onnx_gpt2_tools", *arguments]
    return subprocess.check_output(words, env=os.environ | {"PYTHONPATH": places}, text=True)


def test_a_full_quota_of_pipes(monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(fcntl, "fcntl", refuse)
    monkeypatch.setattr(process, "_idle", defaultdict(list))
    with Runtime() as runtime:
        x = floats(100_000)
        np.testing.assert_array_equal(runtime.run(Snapshot(model(PLAIN)), {"x": x})["y"], -x)
        runtime.restart()


def test_a_worker_that_has_grown_large_is_not_lent_again(monkeypatch):
    for limit, is_kept in ((1 << 60, True), (1, False)):
        monkeypatch.setattr(session, "_MAX_KEPT_BYTES", limit)
        with Runtime() as runtime:
            runtime.run(Snapshot(model(PLAIN)), {"x": floats(2)})
        assert runtime._worker.usable == is_kept


def test_a_callers_lower_limit_on_memory_stays(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (GB, resource.RLIM_INFINITY))
    monkeypatch.setattr(memory, "_available", lambda: 64 * GB)
    with Runtime() as runtime:
        runtime.run(Snapshot(model(PLAIN)), {"x": floats(2)})
        assert resource.prlimit(runtime._worker._process.pid, resource.RLIMIT_DATA)[0] == GB


@pytest.mark.parametrize(
    ("memberships", "files"),
    [
        ("0::/", {"memory.max": GB}),
        ("0::/pods/ours", {"pods/memory.max": GB, "pods/ours/memory.max": "max"}),
        ("5:cpu:/other\n4:memory:/docker/1f", {"memory/memory.limit_in_bytes": GB}),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, memberships, files):
    for name, content in (files | {"memberships": memberships}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_available", memory._available.__wrapped__)
    assert memory.memory_cap(1000) == GB // 2 + 1000


def test_bench_on_a_system_like_windows(tmp_path):
    site_code = """
import builtins, sys
sys.modules["resource"] = None
usual = builtins.open
builtins.open = lambda path, *more, **options: usual(str(path).replace("/proc/", "/none/") if isinstance(path, str) else path, *more, **options)
"""
    path = saved(model("(float[4] x) => (float[4] y) { y = Neg(x) }"), tmp_path / "model.onnx")
    found = json.loads(command_with(tmp_path, site_code, "bench", path, "--seconds", "0.01", "--json"))
    assert found["models"][0]["peak_bytes"] is None and found["workloads"][0]["results"][0]["median_seconds"] > 0


def test_weights_that_nothing_reads_do_not_change_the_rounding():
    """ONNX Runtime splits this product's sums by the number of threads."""
    text = "(float[8, 512] x) => (float[8, 64] y) { y = MatMul(x, w) }"
    feed = {"x": floats(8, 512)}
    small, large = (model(text, w=floats(512, 64), spare=floats(size)) for size in (1, 300_000))
    with Runtime() as runtime:
        np.testing.assert_array_equal(*(runtime.run(Snapshot(proto), feed)["y"] for proto in (small, large)))


def test_the_kernels_that_are_found_are_those_that_the_runtime_lists():
    ranges = defaultdict(list)
    for kernel in ort.capi.onnxruntime_pybind11_state.get_all_opkernel_def():
        if not kernel.domain and kernel.provider == "CPUExecutionProvider":
            ranges[kernel.op_name].append(kernel.version_range)
    differences = set()
    for schema in onnx.defs.get_all_schemas_with_history():
        since = schema.since_version
        if not schema.domain and 21 < since <= kernels.newest_opset():
            is_listed = any(first == since or first < since <= last < 1000 for first, last in ranges[schema.name])
            if kernels.has_kernel(schema.name, since) != is_listed:
                differences.add((schema.name, since))
    assert differences <= {("QuantizeLinear", 23)}  # listed in 1.23, but never chosen


def test_the_main_process_never_loads_the_runtime(tmp_path):
    """It could not survive a crash there, as a GPU build has when asked for its kernels."""
    site_code = "import sys\nif '-m' in sys.orig_argv: sys.modules['onnxruntime'] = None"
    body = "kt = Transpose<perm=[0, 1, 3, 2]>(x) s = MatMul(x, kt) p = Softmax<axis=3>(s) y = MatMul(p, x)"
    path = saved(model(f"(float[B, 2, T, 4] x) => (float[B, 2, T, 4] y) {{ {body} }}"), tmp_path / "model.onnx")
    assert "Attention fused" in command_with(tmp_path, site_code, "transform", path, "--passes", "optimize:opset=23")
