"""Questions about the nodes and values of an onnx-ir graph."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from .. import protos
from ..adapters import bridge
from ..adapters.bridge import subgraphs as subgraphs
from ..protos.inference import declared_types, infer

_SCALAR_CONSTANTS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def opset(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)


def roots(model: ir.Model) -> list[ir.Graph]:
    """The main graph and the body of each local function."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def walk(graph: ir.Graph) -> Iterator[ir.Node]:
    """Each node, then those of its subgraphs. Nodes may be edited on the way; ones added meanwhile are not met."""
    for node in list(graph):
        if node.graph is not None:
            inner = subgraphs(node)
            yield node
            for body in inner:
                yield from walk(body)


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    for root in roots(model):
        yield from walk(root)


def all_graphs(model: ir.Model) -> list[ir.Graph]:
    return [*roots(model), *(graph for node in all_nodes(model) for graph in subgraphs(node))]


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in op_types


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that makes `value`, if it is one of these standard ops."""
    node = None if value is None else value.producer()
    return node if is_op(node, *op_types) else None


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """An attribute's value. A reference to a function's attribute has none: check `is_ref` where one may occur."""
    found = node.attributes.get(name)
    return default if found is None else found.value


def is_used(value: ir.Value) -> bool:
    # `uses()` copies the whole list, which is quadratic for a constant that every layer shares.
    return value.is_graph_output() or bool(value._uses)


def only_reader(value: ir.Value) -> ir.Node | None:
    """The node that reads `value`, if nothing else does."""
    if value.is_graph_output() or not 0 < len(value._uses) <= 4:
        return None
    readers = value.consumers()
    return readers[0] if len(readers) == 1 else None


def scalar(value: ir.Value | None) -> float | None:
    """The number in a constant that holds just one."""
    tensor = constant_tensor(value)
    if tensor is None or tensor.size != 1 or not (tensor.dtype.is_floating_point() or tensor.dtype.is_integer()):
        return None
    return float(tensor.numpy().item())


def is_random(node: ir.Node) -> bool:
    """Whether two runs of the node, or of one inside it, may differ. A Dropout may, unless it is surely off."""
    if node.op_type == "Dropout":
        mode = input_at(node, 2)
        return mode is not None and ((known := constant(mode)) is None or bool(known.any()))
    if node.op_type.startswith("Random") or node.op_type in ("Multinomial", "Bernoulli", "TrainableDropout"):
        return True
    return any(is_random(inner) for graph in subgraphs(node) for inner in graph)


def describe(node: ir.Node) -> str:
    return f"{node.op_type} node {node.name or (node.outputs[0].name if node.outputs else '')!r}"


def constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The dense tensor that `value` always holds. An initializer that is also an input is only a default."""
    if value is None:
        return None
    tensor = None
    if value.is_initializer() and not value.is_graph_input():
        tensor = value.const_value
    elif (node := producer(value, "Constant")) is not None:
        for name, held in node.attributes.items():
            if name == "value" and not held.is_ref():
                tensor = held.value
            elif name in _SCALAR_CONSTANTS and not held.is_ref():
                tensor = ir.Tensor(np.array(held.value, _SCALAR_CONSTANTS[name]))
    return None if tensor is None or bridge.is_sparse(tensor) else tensor


def constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = constant_tensor(value)
    return None if tensor is None else tensor.numpy()


def inferred_types(model: ir.Model) -> dict[ir.Value, ir.TypeAndShape]:
    """Types and shapes that follow from the inputs, for the main graph and its subgraphs. The model must be sorted.

    Use these in place of `Value.shape`, which holds what the file declares and is often stale.
    """
    found: dict[ir.Value, ir.TypeAndShape] = {}

    def visit(graph: ir.Graph, proto: Any) -> None:
        types = declared_types(proto)
        for value in (*graph.inputs, *graph.initializers.values(), *(out for node in graph for out in node.outputs)):
            if (type_ := types.get(value.name or "")) is not None:
                try:
                    element = ir.serde.deserialize_type_proto_for_type(type_)
                    found[value] = ir.TypeAndShape(element, ir.serde.deserialize_type_proto_for_shape(type_))
                except ir.serde.SerdeError:  # a map, or a sequence of something unknown
                    continue
        for node, node_proto in zip(graph, proto.node):
            for body, body_proto in zip(subgraphs(node), protos.subgraphs(node_proto)):
                visit(body, body_proto)

    visit(model.graph, infer(bridge.from_ir(model).proto).graph)
    return found
