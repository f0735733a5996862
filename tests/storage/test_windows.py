"""Windows renames and deletes no file that is open or mapped, and no folder there spans two drives."""

import gc
import os
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from builders import floats, model, saved
from gpt2.tiny import write_hf

from onnx_gpt2_tools import MismatchError, assert_equivalent, transform
from onnx_gpt2_tools.storage import datafile

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def files_in_use(process="self"):
    """By this process and its workers."""
    root, found = Path("/proc", process), set()
    for link in (root / "fd").iterdir():
        with suppress(OSError):
            found.add(os.readlink(link))
    found |= {line.split(maxsplit=5)[-1] for line in (root / "maps").read_text().splitlines()}
    children = (child for task in root.glob("task/*/children") for child in task.read_text().split())
    return found.union(*map(files_in_use, children))


@pytest.fixture(autouse=True)
def as_on_windows(monkeypatch):
    touched, faults = [], []

    def guarded(function):
        def call(*paths, **options):
            for path in paths if not options.get("dir_fd") else ():
                touched.append(place := os.path.realpath(path))
                faults.extend(name for name in files_in_use() if name == place or name.startswith(f"{place}/"))
            return function(*paths, **options)

        return call

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    gc.disable()  # so that no file is closed by luck
    yield
    gc.enable()
    gc.collect()
    assert touched and not faults


def layer(seed=0):
    text = "(float[N, 64] x) => (float[N, 64] y) { p = MatMul(x, w) y = Mul(p, g) }"
    return model(text, w=floats(64, 64, seed=seed), g=floats(64))


@pytest.mark.parametrize("storage", ["--single-file", "--external-data"])
def test_an_output_is_replaced(tmp_path, command, storage):
    for seed in range(2):
        source = saved(layer(seed), tmp_path / f"{seed}.onnx")
        assert command("transform", source, "-p", "fuse", storage, "-o", tmp_path / "out.onnx").exit_code == 0


def test_spilt_weights_are_deleted_once_no_array_looks_into_them(scratch):
    result = transform(layer(), "fuse")
    [file] = result._snapshot.files.values()
    array = np.frombuffer(file.data, np.uint8)
    del result, file
    gc.collect()
    assert len(list(scratch.iterdir())) == 1 and array.any()
    del array
    transform(layer(), "fuse")
    gc.collect()
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("target", ["onnx", "hf", "tflite", "tfjs"])
def test_convert_writes_and_replaces(tmp_path, command, target):
    source = write_hf(tmp_path / "source")
    for _ in range(2):
        done = command(
            "convert", source, "--to", target, *["--length", 8] * (target == "tflite"), "-o", tmp_path / f"out.{target}"
        )
        assert done.exit_code == 0, done.stderr


def test_weights_on_two_drives(tmp_path, monkeypatch):
    monkeypatch.setattr(datafile, "_drive", lambda path: "D:" if path.is_relative_to(tmp_path / "d") else "C:")
    for drive, seed in (("c", 0), ("d", 1)):
        (tmp_path / drive / "in").mkdir(parents=True)
        proto = layer(seed)
        proto.graph.node.append(onnx.helper.make_node("MatMul", ["y", "v"], ["z"]))
        proto.graph.initializer.append(onnx.numpy_helper.from_array(floats(64, 99), "v"))
        proto.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("z", 1, ["N", 99]))
        saved(proto, tmp_path / drive / "in/model.onnx")
    assert transform(tmp_path / "d/in/model.onnx", "fuse").report.verdict == "verified"
    with pytest.raises(MismatchError):
        assert_equivalent(tmp_path / "c/in/model.onnx", tmp_path / "d/in/model.onnx")
