"""What the checks cost on full-size models, beside peers that check nothing.

python benchmarks/checks.py FOLDER [ROW]... [--rounds N]

The rows are piper, whisper, epsilon and inspect. FOLDER holds, at any depth, piper.onnx and whisper-encoder.onnx, which
real_models.py makes, and the GPT-2s opset11.onnx and large-legacy.onnx. A row whose model is not there is left out.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from measure import TOOL, python, side_by_side
from onnx import numpy_helper

from onnx_gpt2_tools import protos

SLIM = "import onnxslim, sys; onnxslim.slim(*sys.argv[1:])"
SLIM_INSPECT = "import onnxslim, sys; onnxslim.slim(sys.argv[1], inspect=True)"
TWO_RUNS = """import sys, numpy as np, onnxruntime as ort
for session in map(ort.InferenceSession, sys.argv[1:]):
    session.run(None, {port.name: np.ones((2, 16), np.int64) for port in session.get_inputs()})"""
EPSILON = np.float32(1e-5)
DIFFERENT, UNCHECKED = 1, 3  # the exit statuses of `verify`
MAX_PROTO_BYTES = 2**31


def beside_onnxslim(model, passes, rounds):
    commands = {
        "onnxslim": lambda folder: python(SLIM, model, folder / "out.onnx"),
        f"{passes}, verified": lambda folder: [*TOOL, "transform", model, "-p", passes, "-o", folder / "out.onnx"],
    }
    side_by_side(commands, rounds)


def save_with_epsilon_doubled(model, path):
    """That of the middle layer, where it hardly moves the outputs, so that the search for a feed runs to its end."""
    proto = onnx.load(model)
    scalars = [tensor for tensor in protos.tensors(proto) if not tensor.dims]
    epsilons = [tensor for tensor in scalars if numpy_helper.to_array(tensor) == EPSILON]
    middle = epsilons[len(epsilons) // 2]
    middle.CopyFrom(numpy_helper.from_array(np.array(2 * EPSILON), middle.name))
    onnx.save(proto, path)


def epsilon(model, rounds):
    with tempfile.TemporaryDirectory() as scratch:
        faulty = Path(scratch, "faulty.onnx")
        save_with_epsilon_doubled(model, faulty)
        commands = {
            "one run of each": lambda folder: python(TWO_RUNS, model, faulty),
            "verify, which objects": lambda folder: [*TOOL, "verify", model, faulty],
        }
        side_by_side(commands, rounds, statuses={"verify, which objects": (DIFFERENT, UNCHECKED)})


def seconds_to_first_line(command):
    start = time.perf_counter()
    with subprocess.Popen([str(word) for word in command], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        seconds = time.perf_counter() - start
        process.stdout.read()
    return seconds


def inspect(model, rounds):
    ours = [*TOOL, "inspect", model]
    commands = {"inspect, with its advice": lambda folder: ours}
    fits_one_proto = sum(file.stat().st_size for file in model.parent.glob(f"{model.name}*")) < MAX_PROTO_BYTES
    if fits_one_proto:
        commands = {"onnxslim --inspect": lambda folder: python(SLIM_INSPECT, model)} | commands
    side_by_side(commands, rounds)
    print(f"\nThe description begins after {min(seconds_to_first_line(ours) for _ in range(rounds)):.2f} s.")


ROWS = [
    ("piper", "piper.onnx", lambda model, rounds: beside_onnxslim(model, "cleanup", rounds)),
    ("whisper", "whisper-encoder.onnx", lambda model, rounds: beside_onnxslim(model, "optimize", rounds)),
    ("epsilon", "opset11.onnx", epsilon),
    ("inspect", "opset11.onnx", inspect),
    ("inspect", "large-legacy.onnx", inspect),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.rows).difference(row for row, _, _ in ROWS):
        parser.error(f"there is no row {min(unknown)!r}")
    for row, name, run in ROWS:
        if args.rows and row not in args.rows:
            continue
        print(f"\n{row}: {name}\n", flush=True)
        if found := next(args.folder.rglob(name), None):
            run(found, args.rounds)
        else:
            print(f"It is not in {args.folder}.")
