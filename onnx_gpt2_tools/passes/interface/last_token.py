"""Logits for the last token alone."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ...errors import RefusedError
from ...graph.editor import Editor
from ...graph.shapes import Shapes
from ...graph.values import attribute, full_op_type, opset
from ...promise import NewInterface
from ...rewriting.base import Log, Pass

_ELEMENTWISE = "Add Sub Mul Div Pow Neg Cast Identity Sqrt Reciprocal Tanh Erf Sigmoid Relu Gelu"
_ON_THE_LAST_AXIS = "LayerNormalization RMSNormalization Softmax LogSoftmax Gather"
_PRODUCTS = "MatMul MatMulInteger com.microsoft.MatMulNBits"


@dataclass(frozen=True)
class LastToken(Pass):
    """Compute an output for the last token only, which is all that generation reads.

    logits[batch, sequence, vocabulary]  ->  logits[batch, 1, vocabulary]
    """

    output: str = "logits"

    def apply(self, model: ir.Model, log: Log) -> NewInterface:
        graph, shapes, editor = model.graph, Shapes(model), Editor(model)
        logits = next((value for value in graph.outputs if value.name == self.output), None)
        if logits is None or len(shapes.dims(logits) or logits.shape or ()) != 3:
            raise RefusedError(f"it has no output {self.output!r} of rank 3. Name one, as in last-token:output=NAME.")
        if opset(model) < 10:
            raise RefusedError("it needs opset 10 or later; put opset12 first.")
        # Cutting in front of an Identity is right whatever makes the output, and whatever else reads it.
        end = ir.node("Identity", [logits], outputs=[ir.Value(name=self.output, type=logits.type)])
        graph.append(end)
        logits.name, graph.outputs[graph.outputs.index(logits)] = editor.fresh_name(self.output), end.outputs[0]
        tail = _tail(end, shapes)
        cuts: dict[ir.Value, ir.Value] = {}
        for node, indices in reversed(tail.items()):
            for index in indices:
                if (value := node.inputs[index]) and value.producer() not in tail:
                    cuts[value] = cuts.get(value) or editor.before(node).Slice(
                        value, [-1], [2**63 - 1], [_axis(value, shapes)]
                    )
                    node.replace_input_with(index, cuts[value])
        end.outputs[0].shape = logits.shape and ir.Shape([logits.shape[0], 1, logits.shape[2]])
        for node in tail.keys() - {end}:
            node.outputs[0].shape = None
        editor.replace(end, end.inputs[0])
        log.changed("node applied to the last token only", max(1, len(tail) - 1))
        return NewInterface(outputs=lambda old: old | {self.output: old[self.output][:, -1:]})


def _axis(value: ir.Value, shapes: Shapes) -> int:
    return (shapes.rank(value) or 3) - 2


def _tail(end: ir.Node, shapes: Shapes) -> dict[ir.Node, list[int]]:
    """The nodes, last first, that treat each token alone and serve only `end`, with their inputs that hold tokens."""
    tail = {end: [0]}
    for node in reversed(end.graph or ()):
        if node is end or len(node.outputs) != 1 or node.outputs[0].is_graph_output():
            continue
        uses = node.outputs[0].uses()
        serves_tail = uses and all(index in tail.get(reader, ()) for reader, index in uses)
        if serves_tail and (indices := _inputs_by_token(node, shapes)):
            tail[node] = indices
    return tail


def _inputs_by_token(node: ir.Node, shapes: Shapes) -> list[int]:
    """Empty unless each token's result comes from that token's inputs alone."""
    ranks = [shapes.rank(value) for value in node.inputs if value]
    if None in ranks or shapes.rank(node.outputs[0]) != 3:
        return []
    if full_op_type(node) in _ELEMENTWISE.split():
        return [index for index, rank in enumerate(ranks) if rank not in (0, 1)]
    return [0] if ranks[0] == 3 and _works_on_the_last_axis(node, ranks[1:], shapes.opset) else []


def _works_on_the_last_axis(node: ir.Node, other_ranks: list[int | None], version: int) -> bool:
    op_type = full_op_type(node)
    if op_type in _PRODUCTS.split():
        return bool(node.domain) or (other_ranks[0] == 2 and set(other_ranks[1:]) <= {0, 1})
    default = 0 if op_type == "Gather" else 1 if "Softmax" in op_type and version < 13 else -1
    is_last = attribute(node, "axis", default) in (-1, 2)
    return op_type in _ON_THE_LAST_AXIS.split() and is_last and set(other_ranks) <= {0, 1}
