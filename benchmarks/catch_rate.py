"""How many single faults planted in eight families of model the verifier catches, and how many false alarms it raises.

    python benchmarks/catch_rate.py [FAULTS_PER_FAMILY [FIRST_SEED]]

A fault counts if the faulty model loads, and ONNX Runtime shows an error above the verifier's tolerance of 1e-5 of an
output's scale on feeds that were written for that family. The verifier never sees those feeds. Far faults are pairs
of models that part only past a limit or on a rare value, each at a random size for every 30 seeds. The honest changes
are our own passes' results on the same models, and on random graphs, which the property tests judge independently.
"""

import random
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import measure  # noqa: F401 (switches ONNX Runtime's telemetry off)

sys.path += [str(Path(__file__).parents[1] / name) for name in ("tests", "examples")]
from families import FAMILIES, Family
from far_faults import FAR_FAULTS
from planted_faults import largest_effect, plant
from random_graphs import RandomGraph

from onnx_gpt2_tools import MismatchError, RefusedError, assert_equivalent, transform

PIPELINES = ["cleanup", "opset11", "opset13", "opset21", "opset23,fuse", "opset-latest,cleanup"]
VERDICTS = ["different", "unchecked", "verified"]


def verdict(first, second):
    """None if the first model runs on no feed."""
    try:
        return assert_equivalent(first, second).verdict
    except MismatchError:
        return "different"
    except RefusedError as error:
        return None if str(error).startswith("The input model") else "unchecked"


def faults(seeds):
    for make in FAMILIES:
        family = make()
        for seed in seeds:
            kind, faulty = plant(family.model, seed)
            if (largest_effect(family, faulty) or 0) > 1e-5:
                yield [make.__name__.replace("_", " "), f"{kind} faults", "all faults"], seed, family.model, faulty


def far_faults(seeds):
    for kind, makers in FAR_FAULTS.items():
        for make in makers:
            for seed in seeds[::30]:
                size = random.Random(f"{make.__name__} {seed}").randrange(40, 1500)
                original, faulty, witness = make(size)
                if largest_effect(Family(original, [witness]), faulty) > 1e-5:
                    yield [f"far {kind} faults", "all far faults"], f"{make.__name__}({size})", original, faulty


def honest_changes(seeds):
    jobs = [("our passes on the families", passes, make().model, passes) for make in FAMILIES for passes in PIPELINES]
    jobs += [("our passes on random graphs", seed, RandomGraph(seed).model(), "opset23,cleanup") for seed in seeds]
    for row, case, model, passes in jobs:
        try:
            yield [row], case, model, transform(model, passes, verify=False).model
        except RefusedError:  # it has no form in that opset
            continue


if __name__ == "__main__":
    count, first = [*map(int, sys.argv[1:]), *[150, 0][len(sys.argv) - 1 :]]
    counts, seeds = defaultdict(Counter), range(first, first + count)
    with tempfile.TemporaryDirectory() as tempfile.tempdir:  # for the reproducers
        groups = [(faults(seeds), "different"), (far_faults(seeds), "different"), (honest_changes(seeds), "verified")]
        for pairs, right in groups:
            for rows, case, before, after in pairs:
                found = verdict(before, after)
                for row in rows:
                    counts[row][found] += 1
                if found not in (right, None):
                    print(f"{', '.join(rows[:2])}, {case}: {found}", file=sys.stderr)
    print(f"| change | models | {' | '.join(VERDICTS)} |\n| --- |{' ---: |' * 4}")
    for row in sorted(counts, key=lambda row: ("our" in row, "far" in row, row.startswith("all"), "faults" in row)):
        cells = [counts[row][name] for name in VERDICTS]
        print(f"| {row} | {sum(cells)} | {' | '.join(map(str, cells))} |")
