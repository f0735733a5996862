"""How many single faults planted in a small GPT-2 the verifier catches, and how many false alarms it raises.

    python benchmarks/catch_rate.py [FAULTS]

A fault counts if ONNX Runtime, on feeds that read every table row and position, shows an error above the verifier's
tolerance of 1e-5 of the logits' scale. The honest changes are planted edits with no such effect, and our own passes'
results on random graphs, whose rightness the property tests judge independently.
"""

import sys
from collections import Counter
from pathlib import Path

import measure  # noqa: F401 (switches ONNX Runtime's telemetry off)

sys.path += [str(Path(__file__).parents[1] / name) for name in ("tests", "examples")]
from builders import inference_gpt2
from planted_faults import KINDS, largest_effect, plant
from random_graphs import RandomGraph

from onnx_gpt2_tools import MismatchError, RefusedError, assert_equivalent, transform


def is_flagged(first, second):
    try:
        assert_equivalent(first, second)
    except MismatchError:
        return True
    return False


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 700
    original, total, flagged = inference_gpt2(), Counter(), Counter()
    for seed in range(count):
        kind, faulty = plant(original, seed)
        effect = largest_effect(original, faulty)
        kind = kind if effect > 1e-5 else "honest: edits without effect"
        total[kind] += 1
        flagged[kind] += (found := is_flagged(original, faulty))
        if found != (effect > 1e-5):
            print(f"seed {seed}, {kind}: effect {effect:.2g}, {'flagged' if found else 'missed'}", file=sys.stderr)
    for seed in range(count // 2):
        graph, kind = RandomGraph(seed).model(), "honest: random graphs after opset23,cleanup"
        try:
            flagged[kind] += is_flagged(graph, transform(graph, "opset23,cleanup", verify=False).model)
        except RefusedError:  # it runs on no feed
            continue
        total[kind] += 1
    print("| change | models | flagged |\n| --- | ---: | ---: |")
    for kind in [*KINDS, *sorted(total.keys() - KINDS)]:
        print(f"| {kind} | {total[kind]} | {flagged[kind]} |")
