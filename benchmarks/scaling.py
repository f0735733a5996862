"""How the passes' own time grows from 20,000 nodes to 200,000, on a very deep and narrow GPT-2.

python benchmarks/scaling.py
"""

import sys
from pathlib import Path

from onnx_gpt2_tools import transform

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from build_legacy_gpt2 import build

PASSES = "dropout,strip-dropout,opset23,cleanup,fuse"
NODES_PER_LAYER = len(build(2).graph.node) - len(build(1).graph.node)


def fastest(nodes, rounds):
    model = build(nodes // NODES_PER_LAYER)
    runs = [[step.seconds for step in transform(model, PASSES, verify=False).report.steps] for _ in range(rounds)]
    seconds = [min(column) for column in zip(*runs)]
    return [*seconds, sum(seconds)]


if __name__ == "__main__":
    print("| pass | 20,000 nodes, s | 200,000 nodes, s | growth |\n| --- | ---: | ---: | ---: |")
    for name, small, large in zip([*PASSES.split(","), "all"], fastest(20_000, 2), fastest(200_000, 2)):
        print(f"| {name} | {small:.2f} | {large:.1f} | {large / small:.1f} |")
