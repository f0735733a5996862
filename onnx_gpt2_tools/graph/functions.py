"""The body of a local function as one call sees it, and a body's move to where it is called."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from graphlib import CycleError, TopologicalSorter

import onnx_ir as ir

from ..errors import InputError
from .editor import Editor
from .values import attributes, defined_values, nested_graphs, walk

Binding = tuple[ir.Node, ir.Attr, ir.Attr | None]  # a node, its reference, and what stands in for that


def check_not_recursive(model: ir.Model) -> None:
    calls = {name: {node.op_identifier() for node in walk(body.graph)} for name, body in model.functions.items()}
    try:
        TopologicalSorter(calls).prepare()
    except CycleError as error:
        names = " -> ".join(name for _, name, _ in reversed(error.args[1]))
        raise InputError(f"The model is not valid ONNX: its functions call themselves ({names}).") from None


def defaults(function: ir.Function) -> dict[str, ir.Attr]:
    return {name: default for name, default in function.attributes.items() if default.value is not None}


def bind(function: ir.Function, given: Iterable[ir.Attr]) -> list[Binding]:
    """Fill in the attribute references from a call's attributes, and drop those that nothing sets."""
    values = defaults(function) | {attribute.name: attribute for attribute in given}
    bindings: list[Binding] = []
    for node in walk(function.graph):
        for reference in [attribute for attribute in attributes(node) if attribute.is_ref()]:
            if (value := values.get(reference.ref_attr_name or "")) is None:
                del node.attributes[reference.name]
            else:
                node.attributes[reference.name] = ir.Attr(reference.name, value.type, value.value, value.ref_attr_name)
            bindings.append((node, reference, node.attributes.get(reference.name)))
    return bindings


def bound_copy(function: ir.Function, given: Iterable[ir.Attr]) -> ir.Function:
    copy = function.clone()
    bind(copy, given)
    return copy


def splice(
    editor: Editor, call: ir.Node, body: ir.Graph, inputs: Sequence[ir.Value | None]
) -> tuple[list[ir.Node], list[ir.Value | None]]:
    """Move a body in front of `call`, reading `inputs`. Returns its nodes, and what stands for its outputs."""
    assert call.graph is not None
    stem = call.name or call.outputs[0].name
    actual = dict(zip(body.inputs, [*inputs, *[None] * len(body.inputs)]))
    for node in walk(body):
        node.name = editor.fresh_name(f"{stem}/{node.name or node.op_type}")
        for index, value in enumerate(node.inputs):
            if value in actual:
                node.replace_input_with(index, actual[value])
    for value in [value for graph in nested_graphs(body) for value in defined_values(graph)]:
        if value.name and value not in actual:
            value.name = editor.fresh_name(f"{stem}/{value.name}")
    nodes = list(body)
    weights = list(body.initializers.values())
    outputs = [actual.get(value, value) for value in body.outputs]
    body.outputs.clear()
    body.initializers.clear()
    body.remove(nodes)
    for value in weights:
        call.graph.register_initializer(value)
    call.prepend(nodes)
    editor.adopt(nodes)
    return nodes, outputs
