"""Runs ONNX's own operator tests through `cleanup`, unverified, and judges the results by their expected outputs.

    python benchmarks/cleanup_operator_tests.py

Each test is run as it is, and again with its inputs made initializers, so that every operator meets constant folding.
"""

import sys
import warnings
from collections import Counter
from dataclasses import replace

import measure  # noqa: F401 (switches ONNX Runtime's telemetry off)
import numpy as np
import onnx
import onnxruntime as ort
from onnx.backend.test.case.node import collect_testcases
from opset_operator_tests import plain, run

from onnx_gpt2_tools import transform


def with_constant_inputs(case):
    [(inputs, outputs), *_] = case.data_sets
    if not all(isinstance(plain(each), np.ndarray) for each in inputs):
        return None
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    model.ir_version = max(model.ir_version, 4)
    for info, value in zip(model.graph.input, inputs):
        model.graph.initializer.append(onnx.numpy_helper.from_array(plain(value), info.name))
    del model.graph.input[:]
    return replace(case, model=model, data_sets=[([], outputs)])


if __name__ == "__main__":
    ort.set_default_logger_severity(4)
    warnings.simplefilter("ignore")
    tests, faults = collect_testcases(), 0
    print("| inputs | tests | right | changed by a second run |\n| --- | ---: | ---: | ---: |")
    for label, cases in (("fed", tests), ("constant", filter(None, map(with_constant_inputs, tests)))):
        counts = Counter()
        for case in (case for case in cases if run(case.model, case)[0] == "right"):
            once = transform(case.model, "cleanup", verify=False).model
            verdict, detail = run(once, case)
            settled = transform(once, "cleanup", verify=False).report.steps[0].verdict == "unchanged"
            counts.update(tests=1, right=verdict == "right", changed=not settled)
            if verdict != "right" or not settled:
                faults += 1
                print(label, case.name, verdict, detail[:200], "" if settled else "unsettled", file=sys.stderr)
        print(f"| {label} | {counts['tests']:,} | {counts['right']:,} | {counts['changed']} |", flush=True)
    sys.exit(faults > 0)
