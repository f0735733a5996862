"""How the passes' time grows from 20,000 nodes to 200,000, on a very deep and narrow GPT-2.

python benchmarks/scaling.py [--verify]
"""

import sys
import time
from pathlib import Path

import onnx_ir as ir

from onnx_gpt2_tools import transform

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from build_legacy_gpt2 import build

PIPELINES = ["dropout", "dropout,strip-dropout,opset23,cleanup,fuse"]
NODES_PER_LAYER = len(build(2).graph.node) - len(build(1).graph.node)
VERIFY = "--verify" in sys.argv


def round_trip(model):
    start = time.perf_counter()
    ir.serde.serialize_model(ir.serde.deserialize_model(model))
    return time.perf_counter() - start


def in_steps(model, passes):
    return sum(step.seconds for step in transform(model, passes, verify=VERIFY).report.steps)


def fastest(nodes, rounds):
    model = build(nodes // NODES_PER_LAYER)
    runs = [[*(in_steps(model, passes) for passes in PIPELINES), round_trip(model)] for _ in range(rounds)]
    return [min(column) for column in zip(*runs)]


if __name__ == "__main__":
    print("| job | 20,000 nodes, s | 200,000 nodes, s | growth |\n| --- | ---: | ---: | ---: |")
    for name, small, large in zip(
        [*PIPELINES, "into onnx-ir and out"], fastest(20_000, 1 + (not VERIFY)), fastest(200_000, 1)
    ):
        print(f"| {name} | {small:.2f} | {large:.1f} | {large / small:.1f} |")
