"""Moves the second model's graph and functions into the first, with no name in two places."""

from __future__ import annotations

import onnx_ir as ir

from ...graph.values import all_nodes, defined_values, nested_graphs, walk
from ...promise import Ends, InTurn
from ...rewriting.base import Log
from ...text import unused_name


def merge(first: ir.Model, second: ir.Model, wiring: InTurn, log: Log) -> None:
    """The models must import each domain at one version. `second` is left empty."""
    _separate_functions(second, first, log)
    _separate_functions(first, second, log)
    _drop_overridden_defaults(second.graph, wiring)
    ends = _name_values(first, second, wiring, log)

    graph = first.graph
    nodes = list(second.graph)
    weights = list(second.graph.initializers.values())
    inputs = list(second.graph.inputs)
    for held in (graph.inputs, graph.outputs, second.graph.inputs, second.graph.outputs, second.graph.initializers):
        held.clear()
    second.graph.remove(nodes)
    for value in inputs:
        if (source := ends[str(value.name)]) is not value:
            value.replace_all_uses_with(source)
    for value in weights:
        graph.register_initializer(value)
    graph.extend(nodes)
    graph.inputs.extend(ends[name] for name in wiring.inputs)
    graph.outputs.extend(ends[name] for name in wiring.outputs)
    for name in wiring.first.outputs.values():
        _forget_dims_if_inner(ends[name])

    first.functions.update(second.functions)
    first.opset_imports.update(second.opset_imports)
    first.ir_version = max(first.ir_version, second.ir_version)
    for ours, theirs in ((first, second), (graph, second.graph)):
        _add_metadata(ours, theirs, log)


def _forget_dims_if_inner(value: ir.Value) -> None:
    """An output's declared dims may be wrong and do no harm, but a runtime plans its memory by an inner value's."""
    if value.producer() and not value.is_graph_output() and value.shape is not None:
        value.shape = ir.Shape([None] * len(value.shape))


def _separate_functions(model: ir.Model, other: ir.Model, log: Log) -> None:
    """Rename each function of `model` whose name means something in `other`: a function, or an op of that domain."""
    foreign = {*other.functions, *(node.op_identifier() for node in all_nodes(other))}
    calls = [(node, model.functions.get(node.op_identifier())) for node in all_nodes(model)]
    taken = {name for _, name, _ in (*foreign, *model.functions)} | {node.op_type for node, _ in calls}
    functions = list(model.functions.values())
    for function in functions:
        if function.identifier() in foreign:
            function.name = unused_name(function.name, taken)
            log.changed("function renamed")
    model.functions.clear()
    model.functions.update({function.identifier(): function for function in functions})
    for node, callee in calls:
        if callee is not None:
            node.op_type = callee.name


def _drop_overridden_defaults(second: ir.Graph, wiring: InTurn) -> None:
    for name, joined_name in wiring.second.inputs.items():
        if name in second.initializers and joined_name in wiring.first.outputs.values():
            del second.initializers[name]


def _name_values(first: ir.Model, second: ir.Model, wiring: InTurn, log: Log) -> dict[str, ir.Value]:
    """Returns the inputs and outputs of both, by their new names. Of those that are to be one, the first model's."""
    names = [_ends(first.graph, wiring.first), _ends(second.graph, wiring.second)]
    values = [_values(model.graph) for model in (first, second)]
    reserved = {name for each in names for name in each.values()}
    taken = reserved | {str(value.name) for each in values for value in each}
    for ends, own in zip(names, values):
        clashing = [value for value in own if value.name in reserved and value not in ends]
        for value in clashing:
            value.name = unused_name(str(value.name), taken)
        log.changed("value renamed", len(clashing))
        moving = {value: name for value, name in ends.items() if value.name != name}
        for value in moving:  # first out of each other's way, since initializers are kept by name
            value.name = unused_name(str(value.name), taken)
        for value, name in moving.items():
            value.name = name
        reserved |= {str(value.name) for value in own}

    node_names = {str(node.name) for node in walk(first.graph)}
    taken = node_names | {str(node.name) for node in walk(second.graph)}
    for node in walk(second.graph):
        if node.name and node.name in node_names:
            node.name = unused_name(node.name, taken)
    return {name: value for ends in reversed(names) for value, name in ends.items()}


def _ends(graph: ir.Graph, ends: Ends) -> dict[ir.Value, str]:
    """Each input and output with its new name. A value that is both gets a copy, if it needs two names."""
    named = {value: ends.inputs[str(value.name)] for value in graph.inputs}
    for value in dict.fromkeys(graph.outputs):
        name = ends.outputs[str(value.name)]
        if named.setdefault(value, name) != name:
            copy = ir.Value(name=name, type=value.type, shape=value.shape)
            graph.append(ir.node("Identity", [value], outputs=[copy]))
            named[copy] = name
    return named


def _values(graph: ir.Graph) -> list[ir.Value]:
    """Those of subgraphs too, but not those of functions, which have names of their own."""
    return list(dict.fromkeys(value for each in nested_graphs(graph) for value in defined_values(each) if value.name))


def _add_metadata(ours: ir.Model | ir.Graph, theirs: ir.Model | ir.Graph, log: Log) -> None:
    taken = {*ours.metadata_props, *theirs.metadata_props}
    for key, text in theirs.metadata_props.items():
        if ours.metadata_props.setdefault(key, text) != text:
            new_key = unused_name(key, taken)
            ours.metadata_props[new_key] = text
            log.note(f"Both models have the metadata {key!r}. The second one's is now {new_key!r}.")
    ours.doc_string = "\n\n".join(dict.fromkeys(filter(None, [ours.doc_string, theirs.doc_string]))) or None
