"""How the passes' time grows with ten times the nodes, on a very deep and narrow GPT-2.

python benchmarks/scaling.py [--verify] [--nodes 20000]
"""

import argparse
import sys
import time
from pathlib import Path

import onnx_ir as ir

from onnx_gpt2_tools import transform

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from build_legacy_gpt2 import build

PIPELINES = ["dropout", "dropout,strip-dropout,opset23,cleanup,fuse"]
NODES_PER_LAYER = len(build(2).graph.node) - len(build(1).graph.node)


def round_trip(model):
    start = time.perf_counter()
    ir.serde.serialize_model(ir.serde.deserialize_model(model))
    return time.perf_counter() - start


def in_steps(model, passes, verify):
    return sum(step.seconds for step in transform(model, passes, verify=verify).report.steps)


def fastest(nodes, rounds, verify):
    model = build(nodes // NODES_PER_LAYER)
    runs = [[*(in_steps(model, passes, verify) for passes in PIPELINES), round_trip(model)] for _ in range(rounds)]
    return [min(column) for column in zip(*runs)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--verify", action="store_true")
    parser.add_argument("--nodes", type=int, default=20_000, help="of the smaller graph")
    args = parser.parse_args()
    smaller = fastest(args.nodes, 2, args.verify)  # the first round also imports the passes and starts the runtime
    larger = fastest(10 * args.nodes, 1, args.verify)
    print(f"| job | {args.nodes:,} nodes, s | {10 * args.nodes:,} nodes, s | growth |\n| --- | ---: | ---: | ---: |")
    for name, small, large in zip([*PIPELINES, "into onnx-ir and out"], smaller, larger):
        print(f"| {name} | {small:.2f} | {large:.1f} | {large / small:.1f} |")
