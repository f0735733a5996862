"""A model as it runs on one feed: each If gives way to the branch that it takes."""

from __future__ import annotations

import onnx

from ... import protos
from ...promise import Values
from ..program import Program


def as_taken(program: Program, feed: Values) -> Program:
    """Raises RunFailure."""
    while ifs := [node for node in program.circuit.nodes if node.op == "If"]:
        conditions = program.tap(node.inputs[0] for node in ifs)(feed)
        model = program.circuit.snapshot.copy()
        graph = model.proto.graph
        nodes = list(graph.node)
        graph.ClearField("node")
        for node in nodes:
            if node.op_type == "If":
                _splice(node, bool(conditions[node.input[0]].item()), graph)
            else:
                graph.node.append(node)
        program = Program(model, program.runtime, made_repeatable=True)
    return program


def _splice(node: onnx.NodeProto, condition: bool, graph: onnx.GraphProto) -> None:
    branch = protos.attributes(node)["then_branch" if condition else "else_branch"]
    graph.initializer.extend(branch.initializer)
    graph.node.extend(branch.node)
    for inner, outer in zip(branch.output, node.output):
        if inner.name != outer:
            graph.node.append(onnx.helper.make_node("Identity", [inner.name], [outer]))
