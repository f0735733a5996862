"""Walks over ONNX protos."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx

from .types import innermost

Body = onnx.GraphProto | onnx.FunctionProto
DEFAULT_DOMAINS = ("", "ai.onnx")
_GRAPHS = onnx.AttributeProto.GRAPHS
_TENSORS = onnx.AttributeProto.TENSORS
_NUMBER_ATTRIBUTES = dict.fromkeys([onnx.AttributeProto.INT, onnx.AttributeProto.INTS], "int64")
_NUMBER_ATTRIBUTES |= dict.fromkeys([onnx.AttributeProto.FLOAT, onnx.AttributeProto.FLOATS], "float32")


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    found = []
    for attribute in node.attribute[:]:  # protobuf slices a short field twice as fast as it iterates over it
        if attribute.HasField("g"):
            found.append(attribute.g)
        elif attribute.type == _GRAPHS:
            found += attribute.graphs
    return found


def nested(body: Body) -> Iterator[Body]:
    """`body` and every graph inside it, outermost first."""
    yield body
    for node in body.node:
        for graph in subgraphs(node):
            yield from nested(graph)


def bodies(model: onnx.ModelProto) -> Iterator[Body]:
    roots: list[Body] = [model.graph, *model.functions]
    for root in roots:
        yield from nested(root)


def graphs(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    return (body for body in bodies(model) if isinstance(body, onnx.GraphProto))


def nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return (node for body in bodies(model) for node in body.node)


def makers(model: onnx.ModelProto) -> dict[str, onnx.NodeProto]:
    """The node that makes each value, by the value's name."""
    return {name: node for node in nodes(model) for name in node.output[:]}


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every dense tensor: initializers and attribute values."""
    for body in bodies(model):
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer
        for node in body.node:
            for attribute in node.attribute[:]:
                if attribute.HasField("t"):
                    yield attribute.t
                elif attribute.type == _TENSORS:
                    yield from attribute.tensors


def constants(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    """Initializers and the values of Constant nodes, by the name that nodes read them under."""
    found = {tensor.name: tensor for graph in graphs(model) for tensor in graph.initializer}
    for node in nodes(model):
        tensor = constant_of(node)
        if tensor is not None:
            found[node.output[0]] = tensor
    return found


def constant_of(node: onnx.NodeProto) -> onnx.TensorProto | None:
    """The dense tensor or the numbers that a Constant node gives."""
    if node.op_type != "Constant" or not node.output or not node.attribute or node.attribute[0].ref_attr_name:
        return None
    value = node.attribute[0]
    if dtype := _NUMBER_ATTRIBUTES.get(value.type):
        return onnx.numpy_helper.from_array(np.array(onnx.helper.get_attribute_value(value), dtype))
    return value.t if value.HasField("t") else None


def opset(model: onnx.ModelProto) -> int:
    """The version of the default domain, or 0 if it is not imported."""
    return next((entry.version for entry in model.opset_import if entry.domain in DEFAULT_DOMAINS), 0)


def required_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    weights = {tensor.name for tensor in model.graph.initializer}
    weights |= {tensor.values.name for tensor in model.graph.sparse_initializer}
    return [info for info in model.graph.input if info.name not in weights]


def feedable_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Required inputs and overridable initializers. IR 3 lists every weight as an input, yet none can be fed."""
    return list(model.graph.input) if model.ir_version >= 4 else required_inputs(model)


def reads(node: onnx.NodeProto) -> list[str]:
    """The names a node depends on, those that its subgraphs capture included."""
    names = [name for name in node.input[:] if name]
    for graph in subgraphs(node):
        local = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
        local.update(name for inner in graph.node for name in inner.output)
        names += [name for inner in graph.node for name in reads(inner) if name not in local]
        names += [info.name for info in graph.output if info.name not in local]
    return names


def sort(model: onnx.ModelProto) -> bool:
    """Put every graph in topological order, moving as little as possible. True if anything moved."""
    innermost_first = reversed(list(bodies(model)))  # sorting a body copies its nodes, with the graphs inside them
    moved = [_sort_body(body) for body in innermost_first]
    return any(moved)


def _sort_body(body: Body) -> bool:
    producer = {name: index for index, node in enumerate(body.node) for name in node.output[:]}
    needs = [{producer[name] for name in reads(node) if name in producer} for node in body.node]
    if all(max(needed, default=-1) < index for index, needed in enumerate(needs)):
        return False
    users: list[list[int]] = [[] for _ in needs]
    for index, needed in enumerate(needs):
        for source in needed:
            users[source].append(index)
    ready = [index for index, needed in enumerate(needs) if not needed]
    order = []
    while ready:
        index = heapq.heappop(ready)
        order.append(body.node[index])
        for user in users[index]:
            needs[user].remove(index)
            if not needs[user]:
                heapq.heappush(ready, user)
    if len(order) < len(needs):
        stuck = next(node for node, needed in zip(body.node, needs) if needed)
        raise ValueError(f"the graph has a cycle, at or before {describe_node(stuck)}")
    body.ClearField("node")
    body.node.extend(order)
    return True


def describe_node(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node {node.name or next(iter(node.output), '')!r}"


def input_at(node: onnx.NodeProto, index: int) -> str:
    return node.input[index] if index < len(node.input) else ""


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """The values by name, but for those that refer to a function's attribute."""
    given = (attribute for attribute in node.attribute if attribute.type and not attribute.ref_attr_name)
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in given}


def declarations(body: Body) -> list[onnx.ValueInfoProto]:
    """Its own, and not those of its subgraphs."""
    return [*body.input, *body.output, *body.value_info] if isinstance(body, onnx.GraphProto) else [*body.value_info]


def clear_negative_dims(bodies: Iterable[Body]) -> None:
    """Some exporters store a dynamic dim as -1, which onnx's inference takes for a size."""
    for info in (info for body in bodies for info in declarations(body)):
        for dim in innermost(info.type).tensor_type.shape.dim[:]:
            if dim.dim_value < 0:
                dim.ClearField("dim_value")
