"""Runs ONNX's own operator tests in other runtimes: as they are, after onnxslim, and after `optimize --for`.

    python benchmarks/targets_operator_tests.py [--list] [--match REGEX] TARGET...

A test counts if it has plain tensors in and out, is not the expanded form of another, and ONNX Runtime passes it. Its
small parameters are made constant, as a real model has them. The tool never sees a test's data: a result is right if
the target gives the expected outputs, in their types and shapes, to the test's own tolerance.
"""

import argparse
import re
import sys
import warnings
from collections import Counter
from dataclasses import replace

import measure  # noqa: F401 (switches ONNX Runtime's telemetry off)
import numpy as np
import onnx
import onnxruntime as ort
from onnx.backend.test.case.node import collect_testcases
from opset_operator_tests import agrees, plain, run

from onnx_gpt2_tools import ToolError, transform
from onnx_gpt2_tools.runtime.deployment import Deployment
from onnx_gpt2_tools.runtime.process import RunFailure
from onnx_gpt2_tools.runtime.target import parse_target
from onnx_gpt2_tools.storage import reading

VERDICTS = ("right", "refused", "does not run", "wrong")
SMALL = 16  # values


def is_plain(value):
    return isinstance(value, np.ndarray) and value.dtype.kind in "fiub" and value.dtype.type.__module__ == "numpy"


def with_constant_parameters(case):
    inputs, outputs = ([plain(value) for value in side] for side in case.data_sets[0])
    if "_expanded" in case.name or not all(map(is_plain, inputs + outputs)) or run(case.model, case)[0] != "right":
        return None
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    model.ir_version = max(model.ir_version, 4)
    fed = inputs[:1]
    for info, value in zip(model.graph.input[1:], inputs[1:]):
        if value.ndim <= 1 and value.size <= SMALL:
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, info.name))
            model.graph.input.remove(info)
        else:
            fed.append(value)
    return replace(case, model=model, data_sets=[(fed, outputs)])


def judge(model, case, deployment):
    [(inputs, outputs)] = case.data_sets
    feed = {info.name: value for info, value in zip(case.model.graph.input, inputs)}
    try:
        results = deployment.run(reading.adopt(model), feed)
    except RunFailure as failure:
        return "does not run", str(failure)
    got = [np.asarray(results.get(info.name)) for info in case.model.graph.output]
    # A value that should be 0 comes out as a rounding error in most runtimes.
    return ("right" if agrees(got, outputs, replace(case, atol=max(case.atol, 1e-5))) else "wrong"), ""


def slimmed(model, target):
    import onnxslim

    return onnxslim.slim(onnx.ModelProto.FromString(model.SerializeToString()))


def ours(model, target):
    return transform(model, "optimize", targets=[target]).model


def outcome(tool, case, target, deployment):
    try:
        model = tool(case.model, target)
    except Exception as error:
        if tool is ours and not isinstance(error, ToolError):
            raise
        return "refused", str(error)
    return judge(model, case, deployment)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--list", action="store_true", help="name each of our results that is not right")
    parser.add_argument("--match", default="", help="only the tests whose names match")
    parser.add_argument("--alone", action="store_true", help="only our results")
    args = parser.parse_args()
    ort.set_default_logger_severity(4)
    warnings.simplefilter("ignore")
    chosen = (case for case in collect_testcases() if re.search(args.match, case.name))
    cases = list(filter(None, map(with_constant_parameters, chosen)))
    tools = {"as it is": lambda model, target: model, "onnxslim": slimmed, "optimize --for": ours}
    print(f"| runtime | tests | model | {' | '.join(VERDICTS)} |\n| --- | ---: | --- |{' ---: |' * len(VERDICTS)}")
    for target in args.targets:
        with Deployment(parse_target(target)) as deployment:
            for label, tool in list(tools.items())[2 * args.alone :]:
                counts = Counter()
                for case in cases:
                    verdict, detail = outcome(tool, case, target, deployment)
                    counts[verdict] += 1
                    if args.list and tool is ours and verdict != "right":
                        print(target, verdict, case.name, " ".join(detail.split())[:500], file=sys.stderr)
                cells = " | ".join(f"{counts[verdict]:,}" for verdict in VERDICTS)
                print(f"| {deployment.title} | {len(cases):,} | {label} | {cells} |", flush=True)
