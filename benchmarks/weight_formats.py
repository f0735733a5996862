"""`extract` against plain json.dumps, and `convert` around every format, with time and private memory.

python benchmarks/weight_formats.py extract MODEL.onnx
python benchmarks/weight_formats.py convert SOURCE [FORMAT ...]
"""

from __future__ import annotations

import argparse
import shutil
import tempfile
from pathlib import Path

from measure import TOOL, measure, python, side_by_side

from onnx_gpt2_tools import gpt2
from onnx_gpt2_tools.storage.bits import same_bits

PLAIN_JSON = """
import json, sys, onnx
with open(sys.argv[2], "w") as file:
    for tensor in onnx.load(sys.argv[1]).graph.initializer:
        file.write(json.dumps({"key": tensor.name, "value": onnx.numpy_helper.to_array(tensor).tolist()}) + "\\n")
"""
ROUND_TRIP = ["onnx", "tfjs", "disco", "openai", "hf"]


def extract(model: str) -> None:
    peer, ours, *_ = side_by_side(
        {
            "json.dumps(array.tolist())": lambda folder: python(PLAIN_JSON, model, folder / "w.jsonl"),
            **{
                f"extract to {suffix}": lambda folder, suffix=suffix: [
                    *TOOL,
                    "extract",
                    model,
                    "-o",
                    folder / f"w{suffix}",
                ]
                for suffix in (".jsonl", ".npz", ".safetensors")
            },
        },
        rounds=1,
    ).values()
    print(f"\nJSON Lines: {peer.seconds / ours.seconds:.1f} times as fast, in {ours.megabytes:,.0f} MB.")


def convert(source: str, formats: list[str]) -> None:
    """Each format is written from the one before it."""
    original = gpt2.read(source)
    megabytes = sum(tensor.nbytes for tensor in original.weights.values()) / 1e6
    print("| convert to | seconds | private MB | copies of the weights |\n| --- | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as folder:
        for step, kind in enumerate(formats):
            (target := Path(folder, str(step), kind)).parent.mkdir()
            options = ["--length", 64] if kind == "tflite" else []
            run = measure([*TOOL, "convert", source, "--to", kind, "-o", target, *options])
            print(f"| {kind} | {run.seconds:.1f} | {run.megabytes:,.0f} | {run.megabytes / megabytes:.2f} |")
            shutil.rmtree(Path(folder, str(step - 1)), ignore_errors=True)
            source = str(target)
        result = gpt2.read(source).weights
        equal = sum(same_bits(tensor.numpy(), result[name].numpy()) for name, tensor in original.weights.items())
    print(f"\n{equal} of {len(original.weights)} tensors came back bit for bit.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["extract", "convert"])
    parser.add_argument("source")
    parser.add_argument("formats", nargs="*", default=ROUND_TRIP)
    arguments = parser.parse_args()
    if arguments.job == "extract":
        extract(arguments.source)
    else:
        convert(arguments.source, arguments.formats)
