"""Measures how far rounding alone moves a model's output on one feed. Some feeds amplify it many times over."""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..promise import Values
from ..protos.inference import declared_types, infer
from ..runtime.process import RunFailure
from ..runtime.session import Runtime
from ..storage.snapshot import Snapshot
from .compare import Tolerance, compare
from .program import Program

MAX_WIDENING = 10  # of the usual tolerance, however noisy the model
NOISE_MARGIN = 4  # two samples of the noise may both be low
# Ops whose result depends on the order in which a kernel adds.
_SUMMING = {"MatMul", "Gemm", "Conv", "Einsum", "Attention", "LayerNormalization", "ReduceMean", "ReduceSum"}
_LAST_BIT = 2.0**-23


def rounding_noise(reference: Program, runtime: Runtime, feed: Values, output: str) -> float:
    """The largest change in `output` when each float32 sum is off in its last bit; 0 if that cannot be measured."""
    with suppress(RunFailure, KeyError):
        exact = reference.run(feed)[output]
        programs = (Program(_nudged(reference.source, sign), runtime, reference) for sign in (1, -1))
        noise = max(compare(exact, each.run(feed)[output], Tolerance()).largest for each in programs)
        return noise if math.isfinite(noise) else 0.0
    return 0.0


def _nudged(model: Snapshot, sign: int) -> Snapshot:
    types = declared_types(infer(model.proto).graph)
    result = model.copy()
    graph = result.proto.graph
    graph.ClearField("node")
    for node in model.proto.graph.node:
        graph.node.append(node)
        name = node.output[0] if node.output and node.op_type in _SUMMING else ""
        if name in types and types[name].tensor_type.elem_type == onnx.TensorProto.FLOAT:
            sign, exact, factor = -sign, f"{name}/exact", f"{name}/last bit"
            graph.node[-1].output[0] = exact
            value = numpy_helper.from_array(np.array(1 + sign * _LAST_BIT, np.float32))
            graph.node.append(helper.make_node("Constant", [], [factor], value=value))
            graph.node.append(helper.make_node("Mul", [exact, factor], [name]))
    return result
