"""`optimize` beside onnxslim and ONNX Runtime's transformer optimizer: the nodes that each leaves, and their speed.

python benchmarks/optimize.py FOLDER [NAME]...      (real_models.py fills the folder)
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from measure import TOOL, measure, python

from onnx_gpt2_tools import ToolError, bench, protos
from onnx_gpt2_tools.adapters.sources import open_model

SLIM = "import onnxslim, sys; onnxslim.slim(*sys.argv[1:])"
TRANSFORMER = """import sys; from onnxruntime.transformers.optimizer import optimize_model
optimize_model(sys.argv[1], sys.argv[3], opt_level=0).save_model_to_file(sys.argv[2])"""
MODEL_TYPES = {"minilm": "bert", "distilbert": "bert", "gpt2": "gpt2", "t5-encoder": "t5", "t5-decoder": "t5"}
MODEL_TYPES |= {"vit": "vit", "dinov2": "vit", "whisper-encoder": "bart"}


def run_peer(code, *arguments):
    """One that fails leaves no file, which the table then shows."""
    subprocess.run([str(word) for word in python(code, *arguments)], capture_output=True, check=False)


def speeds(found):
    """As a multiple of the original's on each feed, in brackets where that is within the noise."""
    results = [workload["results"][1] for workload in found["workloads"]]
    return ", ".join(
        ("({:.2f})" if result["verdict"] == "within noise" else "{:.2f}").format(1 / result["ratio"])
        for result in results
    )


def cells(model, result):
    """The nodes and the speeds of a tool's result."""
    try:
        found = bench(model, result, threads=1, seconds=0.5)
    except ToolError:
        return ["fails", ""]
    return [f"{found['models'][1]['nodes']:,}", speeds(found)]


def row(model, folder):
    ours, slimmed, rewritten = (folder / f"{name}.onnx" for name in ("ours", "slim", "transformer"))
    run = measure([*TOOL, "transform", model, "--passes", "optimize", "-o", ours])
    fused = folder / "fused.onnx"
    measure([*TOOL, "transform", model, "--passes", "optimize:opset=23", "-o", fused])
    run_peer(SLIM, model, slimmed)
    if model_type := MODEL_TYPES.get(model.stem):
        run_peer(TRANSFORMER, model, rewritten, model_type)
    nodes = sum(1 for _ in protos.nodes(open_model(model).proto))
    results = [*cells(model, ours), *cells(model, fused), *cells(model, slimmed)]
    results += cells(model, rewritten) if model_type else ["", ""]
    return [model.stem, f"{nodes:,}", *results, f"{run.seconds:.1f}", f"{run.megabytes:.0f}"]


if __name__ == "__main__":
    source, *names = sys.argv[1:]
    tools = "".join(f" {tool} | speed |" for tool in ("`optimize`", "`opset=23`", "onnxslim", "ORT's optimizer"))
    print(f"| model | nodes |{tools} our seconds | our MB |")
    print("| --- |" + " ---: |" * 11)
    for model in [Path(source, f"{name}.onnx") for name in names] or sorted(Path(source).glob("*.onnx")):
        with tempfile.TemporaryDirectory() as folder:
            print("|", " | ".join(row(model, Path(folder))), "|", flush=True)
