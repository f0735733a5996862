"""Makes a subgraph the end of a main graph, so that whatever can be asked of a circuit can be asked of it."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .. import protos
from .circuit import Circuit, Node


def first_turn(circuit: Circuit, holder: Node, attribute: str) -> Circuit:
    """The graph up to an If, a Loop or a Scan, then the subgraph in this attribute, whatever the condition says.

    It is run once, with the arguments of a loop's first turn.
    """
    body = holder.attributes[attribute]
    weights = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in body.initializer]
    arguments = [node for index, info in enumerate(body.input) for node in _first_argument(holder, index, info)]
    model = circuit.extract([info.name for info in body.output], more=[*weights, *arguments, *body.node])
    # Behind an op that onnx does not know, only these tell the types. The dims may hold for some turns only.
    for info in body.value_info:
        element = info.type.tensor_type.elem_type
        if element:
            model.proto.graph.value_info.append(helper.make_tensor_value_info(info.name, element, None))
    return Circuit(model)


def _first_argument(holder: Node, index: int, info: onnx.ValueInfoProto) -> list[onnx.NodeProto]:
    """The nodes that give one input of a loop's body."""
    if holder.op == "Loop" and index < 2:
        value = np.int64(0) if index == 0 else True  # the turn's number, then the condition
        rank = len(protos.dims(info.type) or ())
        return [_constant(info.name, np.full([1] * rank, value))]
    source = protos.input_at(holder.proto, index)
    # A Scan's last inputs are gone through slice by slice. All others are states, and start as they are given.
    state_count = len(holder.inputs) - holder.attributes.get("num_scan_inputs", 0)
    if index < state_count:
        return [helper.make_node("Identity", [source], [info.name])]
    axes = holder.attributes.get("scan_input_axes", [])
    place = index - state_count
    axis = axes[place] if place < len(axes) else 0
    zero = f"{info.name}/first"
    return [_constant(zero, np.array(0)), helper.make_node("Gather", [source, zero], [info.name], axis=axis)]


def _constant(name: str, value: np.ndarray) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))
