"""Computes nodes whose inputs are constant. ONNX Runtime does it, since NumPy rounds and overflows differently."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ..adapters import bridge
from ..graph.inferred import MAX_CONTENT
from ..graph.values import attribute, is_op, is_random, subgraphs
from ..runtime.process import RunFailure
from ..runtime.session import Runtime
from .base import TIME_LIMIT
from .workspace import Workspace, is_settled

_MAX_NODES = 64


def is_foldable(node: ir.Node) -> bool:
    return not (node.domain or subgraphs(node) or is_random(node)) and is_settled(node)


def evaluate(nodes: Sequence[ir.Node], space: Workspace, widened: bool = False) -> dict[ir.Value, np.ndarray]:
    """The outputs of sorted nodes that read only constants and each other. Raises RunFailure.

    If `widened`, float32 stands in for float16.
    """
    copies: dict[ir.Value, ir.Value] = {}
    graph = ir.Graph([], [], nodes=[], opset_imports={"": space.opset}, name="fold")
    for node in nodes:
        for value in filter(None, node.inputs):
            if value not in copies:
                tensor = _known_tensor(value, space)
                if widened and tensor is not None and tensor.dtype == ir.DataType.FLOAT16:
                    tensor = ir.Tensor(tensor.numpy().astype(np.float32))
                copies[value] = ir.Value(name=f"v{len(copies)}", const_value=tensor)
                graph.register_initializer(copies[value])
        for value in node.outputs:
            copies[value] = ir.Value(name=value.name and f"v{len(copies)}")
        inputs = [value and copies[value] for value in node.inputs]
        outputs = [copies[value] for value in node.outputs]
        copy = ir.Node("", node.op_type, inputs, node.attributes, outputs=outputs)
        graph.append(copy)
        if widened and is_op(node, "Cast") and attribute(node, "to") == ir.DataType.FLOAT16:
            copy.attributes["to"] = ir.AttrInt64("to", int(ir.DataType.FLOAT))
        graph.outputs.extend(value for value in outputs if value.name)
    with Runtime(timeout=space.model.meta.get(TIME_LIMIT)) as runtime:
        results = runtime.run(bridge.from_ir(ir.Model(graph, ir_version=max(4, space.model.ir_version))), {})
    return {value: results[copy.name] for value, copy in copies.items() if copy.name in results}


def _known_tensor(value: ir.Value, space: Workspace) -> ir.TensorProtocol | None:
    tensor = space.shapes.tensor(value)
    if tensor is not None:
        return tensor
    array = space.shapes[value].as_array()
    return None if array is None else ir.Tensor(array)


def fold_small(value: ir.Value, space: Workspace) -> np.ndarray | None:
    """What `value` holds, if a few nodes on a few numbers decide it."""
    if (array := space.shapes[value].as_array()) is not None:
        return array
    nodes: dict[ir.Node, None] = {}

    def gather(wanted: ir.Value, depth: int) -> bool:
        size = space.shapes[wanted].size
        node = wanted.producer()
        if size is None or size > MAX_CONTENT or depth + len(nodes) > _MAX_NODES:
            return False
        if node in nodes or _known_tensor(wanted, space) is not None:
            return True
        if not (node and is_foldable(node) and all(gather(source, depth + 1) for source in node.inputs if source)):
            return False
        nodes[node] = None
        return True

    try:
        return evaluate(list(nodes), space)[value] if gather(value, 0) else None
    except RunFailure:
        return None
