"""What a node reads: its operands, whose contents it needs, and the input that states its output's dims."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from .... import ops
from ....graph.values import input_at, is_op, subgraphs, walk


def operands(node: ir.Node) -> dict[int, ir.Value]:
    """The inputs whose contents the node reads, by index. One that gives only its shape or its type is left out.

    Whatever the node's subgraphs read or give is counted in, under indices past those of its own inputs.
    """
    values = list(node.inputs)
    if is_op(node, *ops.MEASURES, "CastLike"):
        values = values[: ops.VALUE_INPUTS[node.op_type]]
    for body in subgraphs(node):
        values.extend(body.outputs)
        for inner in walk(body):
            values.extend(inner.inputs)
    return {index: value for index, value in enumerate(values) if value is not None}


def made_from(sources: Iterable[ir.Value], graph: ir.Graph) -> set[ir.Value]:
    """These values, and all that depend on their contents."""
    found = set(sources)
    for node in graph:
        if not found.isdisjoint(operands(node).values()):
            found.update(node.outputs)
    return found


def stated_sizes(node: ir.Node) -> ir.Value | None:
    """The input that lists the dims of the node's output, as a Reshape's second does. Most ops have none."""
    if not is_op(node, *ops.RESULT_DIMS_INPUT):
        return None
    return input_at(node, ops.RESULT_DIMS_INPUT[node.op_type])
