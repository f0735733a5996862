"""Times a verified opset conversion against onnx's load, version converter and save, which verifies nothing.

python benchmarks/opset_speed.py MODEL.onnx [--opset 21] [--rounds 3]
"""

import argparse

from measure import TOOL, python, side_by_side

PEER = """
import sys, onnx
onnx.save(onnx.version_converter.convert_version(onnx.load(sys.argv[1]), int(sys.argv[2])), sys.argv[3])
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--opset", type=int, default=21)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    ours = [*TOOL, "transform", args.model, "--passes", f"opset{args.opset}", "-o"]
    side_by_side(
        {
            "load, version_converter, save": lambda out: python(PEER, args.model, args.opset, out / "model.onnx"),
            f"opset{args.opset}, verified": lambda out: [*ours, out / "model.onnx"],
            f"opset{args.opset} --no-verify": lambda out: [*ours, out / "model.onnx", "--no-verify"],
        },
        args.rounds,
    )
