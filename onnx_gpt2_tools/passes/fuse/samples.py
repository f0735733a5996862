"""A small model of each fused op, as the fusions write it. With `--for`, an op is fused only if the targets run it."""

from __future__ import annotations

from functools import cache

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.parser import parse_graph

from ..opset.container import ir_version_for

_HEADS = "float[B, 4, T, 8]"
_SHARED_HEADS = "float[B, 2, T, 8]"
_TOKENS = "float[B, T, 8]"
_GRAPHS = {
    "HardSwish": f"({_TOKENS} x) => ({_TOKENS} y) {{ y = HardSwish(x) }}",
    "Gelu": f"({_TOKENS} x) => ({_TOKENS} y) {{ y = Gelu(x) }}",
    "LayerNormalization": f"({_TOKENS} x) => ({_TOKENS} y) {{ y = LayerNormalization(x, weight, weight) }}",
    "RMSNormalization": f"({_TOKENS} x) => ({_TOKENS} y) {{ y = RMSNormalization(x, weight) }}",
    "RotaryEmbedding": f"""({_HEADS} x, float[B, T, 4] cos, float[B, T, 4] sin) => ({_HEADS} y) {{
        y = RotaryEmbedding(x, cos, sin)
    }}""",
    "Attention": f"""({_HEADS} q, {_SHARED_HEADS} k, {_SHARED_HEADS} v, float[B, 1, T, T] bias) => ({_HEADS} y) {{
        y = Attention<scale = 0.3>(q, k, v, bias)
    }}""",
}


@cache
def sample_of(op_type: str, opset: int) -> onnx.ModelProto:
    graph = parse_graph(f"sample {_GRAPHS[op_type]}")
    if any("weight" in node.input for node in graph.node):
        graph.initializer.append(numpy_helper.from_array(np.linspace(0.5, 2, 8, dtype=np.float32), "weight"))
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version_for(opset))
