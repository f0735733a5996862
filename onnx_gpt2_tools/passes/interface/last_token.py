"""Logits for the last token alone."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ...errors import InputError, RefusedError
from ...graph.editor import Editor
from ...graph.shapes import Shapes
from ...graph.values import attribute, full_op_type, opset
from ...promise import NewInterface
from ...rewriting.base import Log, Pass
from .flow.building import relabel
from .token_axis import token_axis

_ELEMENTWISE = "Add Sub Mul Div Pow Neg Cast Identity Sqrt Reciprocal Tanh Erf Sigmoid Relu Gelu"
_ON_THE_LAST_AXIS = "LayerNormalization RMSNormalization Softmax LogSoftmax Gather"
_PRODUCTS = "MatMul MatMulInteger com.microsoft.MatMulNBits"


@dataclass(frozen=True)
class LastToken(Pass):
    """Compute an output for the last token only, which is all that generation reads.

    The tokens may be on the output's `axis` 0 or 1. By default a run of the model shows which.

        logits[batch, sequence, vocabulary]  ->  logits[batch, 1, vocabulary]
    """

    output: str = "logits"
    axis: int | None = None

    def __post_init__(self) -> None:
        if self.axis not in (None, 0, 1):
            raise InputError(f"last-token: the tokens are on axis 0 or 1, not {self.axis}.")

    def apply(self, model: ir.Model, log: Log) -> NewInterface:
        graph, shapes, editor = model.graph, Shapes(model), Editor(model)
        logits = next((value for value in graph.outputs if value.name == self.output), None)
        if logits is None or len(shapes.dims(logits) or logits.shape or ()) != 3:
            raise RefusedError(f"it has no output {self.output!r} of rank 3. Name one, as in last-token:output=NAME.")
        if opset(model) < 10:
            raise RefusedError("it needs opset 10 or later; put opset12 first.")
        axis = self._token_axis(model, logits, log)
        # Cutting in front of an Identity is right whatever makes the output, and whatever else reads it.
        result = ir.Value(name=self.output, type=logits.type, shape=logits.shape)
        relabel(result, axis, 1)
        graph.append(end := ir.node("Identity", [logits], outputs=[result]))
        logits.name = editor.fresh_name(self.output)
        graph.outputs[graph.outputs.index(logits)] = result
        tail = _tail(end, shapes, axis)
        cuts: dict[ir.Value, ir.Value] = {}
        for node, indices in reversed(tail.items()):
            for index in indices:
                if (value := node.inputs[index]) and value.producer() not in tail:
                    if value not in cuts:
                        own_axis = axis - 3 + (shapes.rank(value) or 3)  # an operand may lack the first axes
                        cuts[value] = editor.before(node).Slice(value, [-1], [2**63 - 1], [own_axis])
                    node.replace_input_with(index, cuts[value])
        for node in tail.keys() - {end}:
            node.outputs[0].shape = None
        editor.replace(end, end.inputs[0])
        log.changed("node applied to the last token only", max(1, len(tail) - 1))
        last = (*[slice(None)] * axis, slice(-1, None))
        return NewInterface(outputs=lambda old: old | {self.output: old[self.output][last]})

    def _token_axis(self, model: ir.Model, logits: ir.Value, log: Log) -> int:
        axis = token_axis(model, logits) if self.axis is None else self.axis
        if axis is None:
            log.note("nothing shows where the tokens are, so axis 1 was taken. last-token:axis=0 takes the other")
            return 1
        if axis == 0:
            log.note("the tokens are on axis 0")
        return axis


def _tail(end: ir.Node, shapes: Shapes, axis: int) -> dict[ir.Node, list[int]]:
    """The nodes, last first, that treat each token alone and serve only `end`, with their inputs that hold tokens."""
    tail = {end: [0]}
    for node in reversed(end.graph or ()):
        if node is end or len(node.outputs) != 1 or node.outputs[0].is_graph_output():
            continue
        uses = node.outputs[0].uses()
        serves_tail = uses and all(index in tail.get(reader, ()) for reader, index in uses)
        if serves_tail and (indices := _inputs_by_token(node, shapes, axis)):
            tail[node] = indices
    return tail


def _inputs_by_token(node: ir.Node, shapes: Shapes, axis: int) -> list[int]:
    """Empty unless each token's result comes from that token's inputs alone."""
    ranks = [shapes.rank(value) for value in node.inputs if value]
    if None in ranks or shapes.rank(node.outputs[0]) != 3:
        return []
    if full_op_type(node) in _ELEMENTWISE.split():
        return [index for index, rank in enumerate(ranks) if (rank or 0) >= 3 - axis]
    return [0] if ranks[0] == 3 and _works_on_the_last_axis(node, ranks[1:], shapes.opset) else []


def _works_on_the_last_axis(node: ir.Node, other_ranks: list[int | None], version: int) -> bool:
    op_type = full_op_type(node)
    if op_type in _PRODUCTS.split():
        return bool(node.domain) or (other_ranks[0] == 2 and set(other_ranks[1:]) <= {0, 1})
    default = 0 if op_type == "Gather" else 1 if "Softmax" in op_type and version < 13 else -1
    is_last = attribute(node, "axis", default) in (-1, 2)
    return op_type in _ON_THE_LAST_AXIS.split() and is_last and set(other_ranks) <= {0, 1}
