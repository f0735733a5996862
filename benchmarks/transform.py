"""The main job beside a plain load and save.

python benchmarks/transform.py LEGACY_GPT2.onnx [--alone]    (--alone: without the peer, for models over 2 GB)
"""

import argparse

from measure import TOOL, python, side_by_side

LOAD_AND_SAVE = "import onnx, sys; onnx.save(onnx.load(sys.argv[1]), sys.argv[2])"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--alone", action="store_true")
    args = parser.parse_args()
    ours = [*TOOL, "transform", args.model, "--passes", "opset12,dropout", "-o"]
    commands = {
        "onnx.save(onnx.load(...))": lambda folder: python(LOAD_AND_SAVE, args.model, folder / "out.onnx"),
        "transform, verified": lambda folder: [*ours, folder / "out.onnx"],
        "transform --no-verify": lambda folder: [*ours, folder / "out.onnx", "--no-verify"],
    }
    side_by_side(dict(list(commands.items())[args.alone :]), rounds=1 if args.alone else 9)
