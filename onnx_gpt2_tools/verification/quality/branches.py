"""A model as it runs on one feed: each If gives way to the branch that it takes.

The layers of that branch then lie in the main graph, where their values can be looked at one by one.
"""

from __future__ import annotations

import onnx

from ... import protos
from ...promise import Values
from ..program import Program


def as_taken(program: Program, feed: Values) -> Program:
    """The Ifs in a branch come to light as it is spliced in, and go in the next round. Raises RunFailure."""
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
    """Append the nodes of the If's branch to the graph."""
    branch = protos.attributes(node)["then_branch" if condition else "else_branch"]
    graph.initializer.extend(branch.initializer)
    graph.node.extend(branch.node)
    for inner, outer in zip(branch.output, node.output):
        if inner.name != outer:
            graph.node.append(onnx.helper.make_node("Identity", [inner.name], [outer]))
