"""The value of a small computed input, for operators that take it as an attribute in older opsets."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

from ...graph.values import producer
from .facts import SMALL, Facts

_OPS = "Add Cast Concat Div Gather Identity Mul Neg Range Reshape Shape Size Slice Squeeze Sub Unsqueeze"
_MAX_NODES = 64


def fold(value: ir.Value, facts: Facts, opset: int) -> np.ndarray | None:
    """What `value` holds, if that follows from constants and known dims. The nodes that make it are in `opset`."""
    known: dict[ir.Value, np.ndarray | None] = {}

    def evaluate(value: ir.Value) -> np.ndarray | None:
        if value not in known:
            known[value] = None
            if (tensor := facts.tensor(value)) is not None:
                known[value] = tensor.numpy() if tensor.size <= SMALL else None
            elif len(known) <= _MAX_NODES and (node := producer(value, *_OPS.split())):
                known[value] = run(node)
        return known[value]

    def run(node: ir.Node) -> np.ndarray | None:
        inputs = [each for each in node.inputs if each is not None]
        if node.op_type in ("Shape", "Size"):
            shape = facts.of(inputs[0]).shape
            arrays = [np.broadcast_to(False, shape.numpy()) if shape is not None and shape.is_static() else None]
        else:
            arrays = [evaluate(each) for each in inputs]
        if any(array is None for array in arrays) or (proto := facts.node_proto(node)) is None:
            return None
        if node.op_type == "Range" and any(abs(array) > SMALL for array in arrays):  # type: ignore[arg-type]
            return None
        from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

        infos = [[onnx.ValueInfoProto(name=each.name) for each in side] for side in (inputs, node.outputs)]
        graph = onnx.helper.make_graph([proto], "fold", infos[0], infos[1])
        try:
            [result] = ReferenceEvaluator(graph, {"": opset}).run(None, dict(zip(filter(None, proto.input), arrays)))
        except Exception:  # the node is invalid, or was blocked on its way to `opset`
            return None
        return np.asarray(result) if np.size(result) <= SMALL else None

    return evaluate(value)
