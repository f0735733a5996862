import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from builders import floats, inference_gpt2, legacy_gpt2, model, saved
from click.shell_completion import ShellComplete

from onnx_gpt2_tools.cli import cli
from onnx_gpt2_tools.passes import cleanup, fuse
from onnx_gpt2_tools.passes.registry import catalogue

ROOT = Path(__file__).parents[1]
BREAKER = """
from onnx_gpt2_tools import Pass
class Breaker(Pass):
    def apply(self, model, log):
        next(node for node in model.graph if node.op_type == "Tanh").op_type = "Erf"
"""
HANGS_UP = """
import os, signal
os.fsync = lambda file: os.kill(os.getpid(), signal.SIGHUP)
from onnx_gpt2_tools.cli import main
main()
"""
LISTS_MODULES = """
import atexit, sys
from onnx_gpt2_tools.cli import main
atexit.register(lambda: print(*sys.modules))
main()
"""
USES_SYMPY = """
import onnx_ir as ir
from sympy import Max, Symbol
from onnx_gpt2_tools import Pass
class Sums(Pass):
    def apply(self, model, log):
        print("found", (ir.SymbolicDim("max(n, 7)") + 2).evaluate({"n": 3}), isinstance(Max(Symbol("n"), 1), Max))
"""


def test_help_imports_neither_onnx_nor_onnxruntime():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "onnx_gpt2_tools", "--help"], capture_output=True, text=True
    )
    assert "transform" in done.stdout
    assert not re.search(r"\| +(onnx|onnxruntime|numpy)$", done.stderr, re.MULTILINE)


def test_the_example_is_what_its_script_builds():
    assert onnx.load(ROOT / "examples/legacy_gpt2.onnx") == legacy_gpt2()


@pytest.mark.parametrize(
    ("passes", "name"), [("opset12,dropout", "gpt2_opset12.onnx"), ("dropout", "gpt2_transformed.onnx")]
)
def test_the_main_job(tmp_path, command, passes, name):
    result = command(
        "transform", saved(legacy_gpt2(), tmp_path / "gpt2.onnx"), "--passes", passes, "--report", tmp_path / "r.json"
    )
    assert result.exit_code == 0
    assert re.search(r"7 x TrainableDropout to Dropout|opset 10 to 12 .* verified", result.stdout)
    assert "[1/" in result.stderr and "[1/" not in result.stdout
    assert sorted(os.listdir(tmp_path)) == sorted(["gpt2.onnx", name, "r.json"])
    assert json.loads((tmp_path / "r.json").read_text())["verdict"] == "verified"
    assert command("verify", tmp_path / "gpt2.onnx", tmp_path / name).exit_code == 0


def test_a_broken_model_is_not_written_but_its_report_is(tmp_path, command):
    (tmp_path / "breaker.py").write_text(BREAKER)
    path = saved(inference_gpt2(), tmp_path / "gpt2.onnx")
    result = command(
        "transform", path, "--load", tmp_path / "breaker.py", "--passes", "breaker", "--report", tmp_path / "r.html"
    )
    assert result.exit_code == 1 and "breaker broke the model" in result.stderr
    assert [each.name for each in tmp_path.glob("*.onnx")] == ["gpt2.onnx"]
    page = (tmp_path / "r.html").read_text()
    assert "Error along the graph" in page and "Nodes after each pass" in page
    assert not re.search(r"<script|<link|src=|href=|url\(", page)


@pytest.mark.parametrize(
    ("passes", "says"),
    [
        ("opset12,dropuot", "Did you mean 'dropout'"),
        ("opset-13", "Did you mean 'opset13'"),
        ("attention-mask:inptu=m", "Did you mean 'input'"),
        ("attention-mask:m", "PASS:NAME=VALUE"),
        ("dropout:ratio=1", "takes none"),
        ("static-shapes:batch=one", "not a whole number"),
        ("static-shapes:batch=1:batch=2", "twice"),
        ("cleanup:skip=fold-shape", "Did you mean 'fold-shapes'"),
        (" , ", "No pass"),
    ],
)
def test_a_bad_pipeline_is_reported_before_the_model_is_read(command, passes, says):
    result = command("transform", "absent.onnx", "--passes", passes)
    assert (result.exit_code, says in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    "options",
    [("-o", "gpt2.onnx"), ("-o", "absent/out.onnx"), ("-o", "."), ("--report", "r.txt"), ("--load", "absent.py")],
)
def test_bad_paths_are_reported_before_any_pass_runs(tmp_path, command, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    result = command("transform", saved(legacy_gpt2(), "gpt2.onnx"), "--passes", "dropout", *options)
    assert result.exit_code == 2 and "[1/" not in result.stderr
    assert os.listdir() == ["gpt2.onnx"]


@pytest.mark.parametrize(("inherited", "status", "left"), [(signal.SIG_DFL, 130, []), (signal.SIG_IGN, 0, ["w.npz"])])
def test_a_hang_up_leaves_no_partial_file_and_nohup_still_works(tmp_path, inherited, status, left):
    arguments = ["extract", ROOT / "examples/legacy_gpt2.onnx", "-o", tmp_path / "w.npz"]
    done = subprocess.run(
        [sys.executable, "-c", HANGS_UP, *arguments], preexec_fn=lambda: signal.signal(signal.SIGHUP, inherited)
    )
    assert (done.returncode, os.listdir(tmp_path)) == (status, left)


def test_a_command_imports_neither_sympy_nor_passes_that_it_does_not_run(tmp_path):
    arguments = ["transform", ROOT / "examples/legacy_gpt2.onnx", "-p", "opset12,dropout", "-o", tmp_path / "out.onnx"]
    done = subprocess.run([sys.executable, "-c", LISTS_MODULES, *arguments], capture_output=True, text=True, check=True)
    modules = done.stdout.split()
    assert "onnx_ir" in modules and "onnx_gpt2_tools.passes.dropout" in modules
    assert {"sympy.core", "onnx_gpt2_tools.passes.fuse", "onnx_gpt2_tools.passes.interface.cache"}.isdisjoint(modules)


@pytest.mark.parametrize("first", ["", "import sympy.abc", "from sympy import *"])
def test_sympy_works_in_a_pass_of_the_users(tmp_path, first):
    (tmp_path / "own.py").write_text(first + USES_SYMPY)
    arguments = ["transform", ROOT / "examples/legacy_gpt2.onnx", "--load", "own.py", "-p", "sums", "--no-verify"]
    done = subprocess.run(
        [sys.executable, "-m", "onnx_gpt2_tools", *arguments, "-o", "out.onnx"],
        capture_output=True,
        text=True,
        cwd=tmp_path,
    )
    assert "found 9 True" in done.stdout, done.stderr


def test_passes_lists_each_pass_with_its_options_and_the_manual_covers_them(command):
    listed, manual = command("passes").stdout, (ROOT / "docs/passes.md").read_text()
    assert "attention-mask[:input=INPUT]" in listed
    members = {member.name for member in (*cleanup.MEMBERS, *fuse.MEMBERS)}
    for name in catalogue():
        assert f"\n{name}" in f"\n{listed}"
        assert f"`{name}" in manual or name in members


def test_passes_says_more_of_one_that_is_named(command):
    listed, named = command("passes").stdout, command("passes", "fuse-attention").stdout
    assert named.startswith("fuse-attention\n") and "fuse-gelu" not in named
    assert "Attention(q, k, v, mask)" in listed and "Attention(q, k, v, mask)" in named
    assert "is left as it is if" in " ".join(named.split()) and "is left as it is if" not in " ".join(listed.split())
    assert command("passes", "opset17").stdout.startswith("opsetN, opset-latest\n")


def test_passes_suggests_a_name_and_prints_nothing_for_an_unknown_one(command):
    done = command("passes", "cleanup", "optimise")
    assert (done.exit_code, done.stdout) == (2, "")
    assert "Did you mean 'optimize'?" in done.stderr


def test_names_from_a_model_stay_text(tmp_path, command):
    name = "\x1b[2J[bold]</td><script>alert(1)</script>"
    for file, op_type in (("a.onnx", "Neg"), ("b.onnx", "Abs")):
        proto = model(f"(float[N] x) => (float[N] y) {{ y = {op_type}(x) }}")
        node, graph = proto.graph.node[0], proto.graph
        node.name = node.output[0] = graph.output[0].name = proto.producer_name = name
        graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
        saved(proto, tmp_path / file)
    for result in (
        command("verify", tmp_path / "a.onnx", tmp_path / "b.onnx", "--report", tmp_path / "r.html"),
        command("inspect", tmp_path / "a.onnx"),
    ):
        assert "\\x1b[2J[bold]" in result.output and "\x1b" not in result.output
    page = (tmp_path / "r.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page


def inspected(command, path):
    return json.loads(command("inspect", path, "--json").stdout)


def test_inspect_describes_the_model_and_its_command_mends_every_finding(tmp_path, command):
    proto = legacy_gpt2()
    head = onnx.numpy_helper.to_array(proto.graph.initializer[0]).T
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(*each) for each in ((head, "head"), (floats(9), "spare"))
    )
    next(node for node in proto.graph.node if node.output[0] == "logits").input[1] = "head"
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info(proto.graph.node[0].output[0], 7, [3]))
    path = saved(proto, tmp_path / "my model.onnx")
    found = inspected(command, path)
    assert found["architecture"] == {"name": "GPT-2", "layers": 2, "heads": 2, "width": 16, "vocabulary": 97}
    assert (found["ops"]["TrainableDropout"], found["largest_weights"][0]["bytes"]) == (7, 97 * 16 * 4)
    kinds = "unsorted legacy-op pinned-mask dead-weight wrong-shapes training-dropout duplicated-head"
    kinds += " fusable-formula extra-nodes"
    assert [finding["kind"] for finding in found["findings"]] == kinds.split()
    [_, offer, _], printed = found["offers"], command("inspect", path).stdout
    assert offer["command"].endswith(",add-cache") and offer["command"] in printed
    assert printed.rstrip().endswith(found["command"])

    assert command(*shlex.split(found["command"])[1:]).exit_code == 0
    mended = inspected(command, tmp_path / "my model_transformed.onnx")
    assert (mended["findings"], mended["command"], mended["architecture"]) == ([], None, found["architecture"])


def test_inspect_works_without_the_data_file(tmp_path, command):
    path = saved(legacy_gpt2(), tmp_path / "gpt2.onnx", save_as_external_data=True, location="weights.bin")
    (tmp_path / "weights.bin").unlink()
    found = inspected(command, path)
    assert "weights.bin" in found["findings"][0]["text"]
    assert (found["architecture"]["name"], found["command"]) == ("GPT-2", None)


@pytest.mark.interop
def test_the_training_pipeline_example(tmp_path):
    subprocess.run([sys.executable, ROOT / "examples/training_pipeline.py", tmp_path / "out.onnx"], check=True)
    assert sum(node.op_type == "Attention" for node in onnx.load(tmp_path / "out.onnx").graph.node) == 2


@pytest.mark.parametrize(
    ("words", "typed", "offered"),
    [
        ([], "tr", ["transform"]),
        (["transform", "m.onnx", "--passes"], "opset12,opt", ["opset12,optimize"]),
        (["transform", "m.onnx", "-p"], "opset13", ["opset13"]),
    ],
)
def test_the_shell_completes_commands_and_passes(words, typed, offered):
    completer = ShellComplete(cli, {}, "onnx-gpt2", "_ONNX_GPT2_COMPLETE")
    assert [item.value for item in completer.get_completions(words, typed)] == offered
    assert [item.type for item in completer.get_completions(["verify"], "m")] == ["file"]
