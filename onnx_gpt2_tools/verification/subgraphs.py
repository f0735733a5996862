"""Makes a subgraph the end of a main graph, so that whatever can be asked of a circuit can be asked of it."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .. import protos
from .circuit import Circuit, Node


def first_turn(circuit: Circuit, holder: Node, name: str) -> Circuit:
    """The graph up to the holder, then its body run once, whatever the condition says."""
    body = holder.attributes[name]
    weights = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in body.initializer]
    arguments = [node for index, info in enumerate(body.input) for node in _argument(holder, index, info)]
    model = circuit.extract([info.name for info in body.output], more=[*weights, *arguments, *body.node])
    # Behind an op that onnx does not know, only these tell the types. The dims may hold for some turns only.
    model.proto.graph.value_info.extend(
        helper.make_tensor_value_info(info.name, element, None)
        for info in body.value_info
        if (element := info.type.tensor_type.elem_type)
    )
    return Circuit(model)


def _argument(holder: Node, index: int, info: onnx.ValueInfoProto) -> list[onnx.NodeProto]:
    def constant(name: str, value: np.ndarray) -> onnx.NodeProto:
        return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))

    if holder.op == "Loop" and index < 2:
        return [constant(info.name, np.full([1] * len(protos.dims(info.type) or ()), (np.int64(0), True)[index]))]
    source = protos.input_at(holder.proto, index)
    if (scanned := index - len(holder.inputs) + holder.attributes.get("num_scan_inputs", 0)) < 0:
        return [helper.make_node("Identity", [source], [info.name])]
    first, axis = f"{info.name}/first", next(iter(holder.attributes.get("scan_input_axes", ())[scanned:]), 0)
    return [constant(first, np.array(0)), helper.make_node("Gather", [source, first], [info.name], axis=axis)]
