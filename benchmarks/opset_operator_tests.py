"""Converts ONNX's own operator tests, with `opsetN` and with onnx's version converter, and judges the results.

    python benchmarks/opset_operator_tests.py [--list] [up28 down17 ...]

A test counts if ONNX Runtime passes it unconverted and its opset lies on the far side of the target. A result is right
if it has the target opset and ONNX Runtime gives the test's expected outputs, to the test's own tolerance; ours must
also pass the checker. The verifier is off, so that it cannot turn a wrong result into a refusal.
"""

from __future__ import annotations

import argparse
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import measure  # noqa: F401 (switches ONNX Runtime's telemetry off)
import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase

from onnx_gpt2_tools import protos
from onnx_gpt2_tools.adapters import bridge
from onnx_gpt2_tools.errors import RefusedError
from onnx_gpt2_tools.passes.opset import convert
from onnx_gpt2_tools.rewriting.base import Log
from onnx_gpt2_tools.storage import reading

Converter = Callable[[onnx.ModelProto, int], onnx.ModelProto]
VERDICTS = ("right", "refused", "does not run", "wrong")


def ours(model: onnx.ModelProto, target: int) -> onnx.ModelProto:
    editable = bridge.to_ir(reading.adopt(model))
    convert(editable, target, Log())
    return bridge.from_ir(editable).to_proto()


def plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def agrees(got: Any, wanted: Any, case: TestCase) -> bool:
    if isinstance(wanted, list):
        return len(got) == len(wanted) and all(agrees(a, plain(b), case) for a, b in zip(got, wanted))
    if wanted is None or got is None:
        return got is wanted
    if got.shape != wanted.shape or (got.dtype != wanted.dtype and wanted.dtype.kind not in "OUS"):
        return False
    if wanted.dtype.kind == "f":
        return bool(np.allclose(got, wanted, case.rtol, case.atol, equal_nan=True))
    return bool(np.array_equal(got, wanted))


def run(model: onnx.ModelProto, case: TestCase) -> tuple[str, str]:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    try:
        session = ort.InferenceSession(model.SerializeToString(), options)
        for inputs, outputs in case.data_sets:
            feed = {info.name: plain(value) for info, value in zip(case.model.graph.input, inputs)}
            if not agrees(session.run(None, feed), list(outputs), case):
                return "wrong", ""
    except Exception as error:
        return "does not run", str(error)
    return "right", ""


def judge(converter: Converter, case: TestCase, target: int) -> tuple[str, str]:
    try:
        model = converter(case.model, target)
    except Exception as error:  # the version converter has no one way to refuse
        return "refused" if isinstance(error, RefusedError) or converter is not ours else "does not run", repr(error)
    if protos.opset(model) != target:
        return "refused", "the opset is unchanged"
    if converter is ours:
        try:
            onnx.checker.check_model(model, full_check=True)
        except Exception as error:
            return "does not run", f"checker: {error}"
    return run(model, case)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", default=["up28", "down17", "down13", "down11"])
    parser.add_argument("--list", action="store_true", help="name each of our results that is not right")
    parser.add_argument("--alone", action="store_true", help="leave the version converter out")
    args = parser.parse_args()
    ort.set_default_logger_severity(4)
    warnings.simplefilter("ignore")
    cases = [
        case for case in collect_testcases() if protos.opset(case.model) >= 7 and run(case.model, case)[0] == "right"
    ]

    print(f"| target | tests | converter | {' | '.join(VERDICTS)} |\n| --- | ---: | --- |{' ---: |' * len(VERDICTS)}")
    faults = 0
    for name in args.targets:
        if not (match := re.fullmatch(r"(up|down)(\d+)", name)):
            parser.error(f"{name!r} is not like up28 or down17")
        target, sign = int(match[2]), 1 if match[1] == "up" else -1
        chosen = [case for case in cases if sign * (target - protos.opset(case.model)) > 0]
        for label, converter in [("version_converter", onnx.version_converter.convert_version), ("opsetN", ours)][
            args.alone :
        ]:
            counts: Counter[str] = Counter()
            for case in chosen:
                verdict, detail = judge(converter, case, target)
                counts[verdict] += 1
                if args.list and converter is ours and verdict != "right":
                    print(name, verdict, case.name, " ".join(detail.split())[:300], file=sys.stderr)
            cells = " | ".join(f"{counts[verdict]:,}" for verdict in VERDICTS)
            print(f"| {match[1]} to {target} | {len(chosen):,} | {label} | {cells} |", flush=True)
        faults += counts["wrong"] + counts["does not run"]
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
