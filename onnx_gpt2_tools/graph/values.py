"""Questions about the nodes and values of an onnx-ir graph."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from .. import ops, protos
from ..storage.bits import digest

DISGUISE = "onnx_gpt2_tools.disguised"  # the doc string of a sparse tensor, for which onnx-ir has no form
_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS
_LITERAL_TYPES = {"value_float": np.float32, "value_int": np.int64}  # of a Constant, and likewise in the plural


def opset(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)


def roots(model: ir.Model) -> list[ir.Graph]:
    """The main graph and the body of each local function."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def attributes(node: ir.Node) -> Iterable[ir.Attr]:
    return node.attributes.data.values()  # the dict itself is several times faster than its wrapper


def attribute_values(node: ir.Node, one: ir.AttributeType, several: ir.AttributeType) -> list[Any]:
    """What the node's attributes of these two types hold."""
    found: list[Any] = []
    for attribute in attributes(node):
        kind = attribute.type
        if (kind is one or kind is several) and not attribute.is_ref():
            found += [attribute.value] if kind is one else attribute.value
    return found


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    for given in node.attributes.data.values():  # every walk asks, and few nodes have any
        if (kind := given.type) is _GRAPH or kind is _GRAPHS:
            return attribute_values(node, _GRAPH, _GRAPHS)
    return []


def defined_values(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]


def walk(graph: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """Each node, then those of its subgraphs. Nodes may be edited on the way; ones added meanwhile are not met."""
    for node in list(graph):
        if node.graph is not None:
            inner = subgraphs(node)
            yield node
            for body in inner if inner and node.graph is not None else ():
                yield from walk(body)


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    for root in roots(model):
        yield from walk(root)


def nested_graphs(root: ir.Graph) -> list[ir.Graph]:
    """`root` and every graph inside it, outermost first."""
    graphs = [root]
    for graph in graphs:
        graphs += [body for node in graph for body in subgraphs(node)]
    return graphs


def all_graphs(model: ir.Model) -> list[ir.Graph]:
    return [graph for root in roots(model) for graph in nested_graphs(root)]


def all_values(model: ir.Model) -> list[ir.Value]:
    """Each once, though an input with a default is an initializer too."""
    return list(dict.fromkeys(value for graph in all_graphs(model) for value in defined_values(graph)))


def full_op_type(node: ir.Node) -> str:
    """As in Relu, or com.microsoft.FastGelu."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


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
    found = node.attributes.data.get(name)
    return default if found is None else found.value


def use_count(value: ir.Value) -> int:
    # The public `uses()` copies the whole list, which is quadratic for a constant that every layer shares.
    return len(value._uses)


def is_used(value: ir.Value) -> bool:
    return value.is_graph_output() or use_count(value) > 0


def only_reader(value: ir.Value) -> ir.Node | None:
    """The node that reads `value`, if nothing else does."""
    if value.is_graph_output() or not 0 < use_count(value) <= 4:
        return None
    readers = value.consumers()
    return readers[0] if len(readers) == 1 else None


def upstream(value: ir.Value, op_types: Iterable[str], limit: int) -> list[ir.Value]:
    """`value`, and about `limit` values that it is computed from by these ops, nearest first."""
    found = [value]
    for current in found:
        if (node := producer(current, *op_types)) and len(found) < limit:
            found += [source for source in dict.fromkeys(node.inputs) if source is not None and source not in found]
    return found


def scalar(value: ir.Value | None) -> float | None:
    """The number in a constant that holds just one."""
    tensor = constant_tensor(value)
    return None if tensor is None else number_in(tensor)


def number_in(tensor: ir.TensorProtocol) -> float | None:
    if tensor.size != 1 or not (tensor.dtype.is_floating_point() or tensor.dtype.is_integer()):
        return None
    return float(tensor.numpy().item())


def attribute_key(node: ir.Node) -> Hashable:
    """Equal only for attributes with the same bits: 0.0 and -0.0 differ."""

    def bits(value: object) -> Hashable:
        if isinstance(value, tuple | list):
            return tuple(map(bits, value))
        if isinstance(value, int | float | str | bytes):
            return repr(value)
        if isinstance(value, ir.TensorProtocol) and not is_sparse(value):
            return value.dtype, value.shape.numpy(), digest(value.numpy())
        return id(value)

    return frozenset((given.name, given.ref_attr_name, bits(given.value)) for given in attributes(node))


def is_dequantised(value: ir.Value | None) -> bool:
    node = None if value is None else value.producer()
    return node is not None and full_op_type(node) in ops.DEQUANTIZERS


def is_random(node: ir.Node) -> bool:
    """Whether two runs of the node, or of one inside it, may differ. A Dropout may, unless it is surely off."""
    if node.op_type == "Dropout":
        mode = input_at(node, 2)
        return mode is not None and ((known := constant(mode)) is None or bool(known.any()))
    if node.op_type in ops.RANDOM or node.op_type.startswith("Random"):  # the name is all we know of a custom op
        return True
    return any(is_random(inner) for graph in subgraphs(node) for inner in graph)


def describe(node: ir.Node) -> str:
    return f"{node.op_type} node {node.name or (node.outputs[0].name if node.outputs else '')!r}"


def describe_type(value: ir.Value) -> str:
    """As in float32[batch, 3]."""
    return protos.describe_type(ir.serde.serialize_value(value).type)


def is_sparse(tensor: ir.TensorProtocol) -> bool:
    return tensor.doc_string == DISGUISE


def constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The dense tensor that `value` always holds. An initializer that is also an input is only a default."""
    tensor = None
    if value is not None and value.is_initializer() and not value.is_graph_input():
        tensor = value.const_value
    elif node := producer(value, "Constant"):
        given = next(iter(attributes(node)), None)
        tensor = None if given is None or given.is_ref() else _as_tensor(given)
    return None if tensor is None or is_sparse(tensor) else tensor


def _as_tensor(given: ir.Attr) -> ir.TensorProtocol | None:
    """A Constant's attribute, in whichever of its forms."""
    if given.name == "value":
        return given.value
    form = given.name.removesuffix("s")
    if form == "value_string":
        words = [word.encode() if isinstance(word, str) else word for word in np.array(given.value, object).flat]
        return ir.StringTensor(words, shape=ir.Shape(np.shape(given.value)))
    return ir.Tensor(np.array(given.value, _LITERAL_TYPES[form])) if form in _LITERAL_TYPES else None


def constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = constant_tensor(value)
    return None if tensor is None else tensor.numpy()
