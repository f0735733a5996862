"""`cleanup` beside onnxslim, onnxsim and onnxscript: time, memory and the nodes that each leaves.

pip install onnxslim onnxsim onnxscript
python benchmarks/cleanup.py MODEL.onnx [--rounds N]
"""

import argparse

from measure import TOOL, python, side_by_side

PEERS = {
    "onnxslim": "import onnxslim; model = onnxslim.slim(source)",
    "onnxsim": "import onnxsim; model, _ = onnxsim.simplify(source)",
    "onnxscript": "from onnxscript import optimizer; model = optimizer.optimize(onnx.load(source))",
}
AROUND = "import onnx, sys; source, target = sys.argv[1:]; {}; onnx.save(model, target); print(len(model.graph.node))"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    commands = {
        f"{name}, unverified": lambda folder, code=code: python(AROUND.format(code), args.model, folder / "out.onnx")
        for name, code in PEERS.items()
    }
    commands["cleanup, verified"] = lambda folder: [
        *TOOL,
        "transform",
        args.model,
        "-p",
        "cleanup",
        "-o",
        folder / "out.onnx",
    ]
    results = side_by_side(commands, args.rounds)
    for name in PEERS:
        print(f"{name} leaves {int(results[f'{name}, unverified'].stdout.split()[-1]):,} nodes")
    print(results["cleanup, verified"].stdout)
