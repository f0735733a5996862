"""Follows the tokens from a decoder's inputs to its outputs, with a plan for each node that they go through.

Only tensors that are made from the tokens' contents are marked. Their marks give the axis that will hold just the new
tokens, and for attention scores also the axis that will hold the whole text. Whatever is made from sizes, positions or
the mask is not marked: it stays as for the whole text, and is cut where it meets a marked tensor.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from ....errors import RefusedError
from ....graph.values import describe, full_op_type, is_op
from ..flow.operands import operands
from ..flow.places import Place
from ..flow.selections import selections_of
from ..flow.traced_node import TracedNode
from .fused import FUSED_OPS
from .marks import Marks, SpeltAttention, TokenPlan
from .measures import Measures
from .routes import Attending, MarkedInputs, TokenRouter, mixes_tokens


class Tokens:
    """What `follow` finds. If that ends in a refusal, this still holds what it had found by then."""

    def __init__(self, measures: Measures, keys_on_left: bool) -> None:
        self.measures = measures
        self.trace = measures.trace
        self.marks: dict[ir.Value, Marks] = {}
        self.plans: dict[ir.Node, TokenPlan] = {}
        self.attending = Attending()
        self.picking_last: list[ir.Node] = []  # nodes that keep only the last token, as x[:, -1] does
        self.picking_last_row: dict[ir.Node, int] = {}  # the same from a mask or from positions, with the axis
        self._of_last_token: set[ir.Value] = set()  # what is made from their results

        tracer = self.trace.tracer
        inputs = [tracer.values[port.name] for port in tracer.inputs]
        self.varying = set(inputs)  # what depends on an input, if only on its size
        self._fed = set(inputs)  # what depends on an input's contents
        self._router = TokenRouter(measures, keys_on_left, self.attending, self._fed)

    def follow(self) -> None:
        text = self.measures.text
        tracer = self.trace.tracer
        for name, axis in text.axes.items():
            if name not in text.positions:
                self.marks[tracer.values[name]] = Marks(new=Place(axis))
        for node in tracer.model.graph:
            self._visit(node)
        paired_keys = {found.keys for found in self.attending.found if isinstance(found, SpeltAttention)}
        for keys in self.attending.keys_of.values():
            if keys not in paired_keys:  # their scores never weigh any values
                raise mixes_tokens(keys.product)

    def _visit(self, node: ir.Node) -> None:
        given = operands(node)
        if not self.varying.isdisjoint([*node.inputs, *given.values()]):
            self.varying.update(node.outputs)
        if not self._fed.isdisjoint(given.values()):
            self._fed.update(node.outputs)

        marked = {index: self.marks[value] for index, value in given.items() if value in self.marks}
        if not self._of_last_token.isdisjoint(given.values()):
            if marked:
                self._router.attend_from_last(TracedNode(node, self.trace), marked)
            else:
                self._hand_on_keys(node, given.values(), node.outputs)
            self._of_last_token.update(node.outputs)
        elif self._picks_last(node, marked):
            self.picking_last.append(node)
            self._of_last_token.update(node.outputs)
        elif marked:
            plan = self._router.plan(TracedNode(node, self.trace), marked)
            self.plans[node] = plan
            results = node.outputs[:1] if full_op_type(node) in FUSED_OPS else node.outputs
            self.marks |= dict.fromkeys(results, plan.output)
            self._hand_on_keys(node, given.values(), results if plan.output.whole else [])
        else:
            self._note_last_row(node)

    def _note_last_row(self, node: ir.Node) -> None:
        selections = selections_of(node)
        if len(selections) != 1 or self.measures.text.fixed_length:
            return
        [(axis, selection)] = selections.items()
        traced = TracedNode(node, self.trace)
        if selection.keeps_an_end and selection.is_last_entry(self.measures.length) and traced.rank():
            axis %= traced.rank()
            if traced.dims()[axis] == self.measures.length and self.measures.grows(traced.input(), axis):
                self.picking_last_row[node] = axis

    def _hand_on_keys(self, node: ir.Node, sources: Iterable[ir.Value], scores: Sequence[ir.Value]) -> None:
        """Scores that are scaled, masked or made into weights are still those of the same keys."""
        keys_of = self.attending.keys_of
        keys = {keys_of[value] for value in sources if value in keys_of}
        if len(keys) > 1:
            raise RefusedError(
                f"{describe(node)} joins scores from two sets of keys, and a cache holds one for each layer."
            )
        if keys:
            keys_of |= dict.fromkeys(scores, keys.pop())

    def _picks_last(self, node: ir.Node, marked: MarkedInputs) -> bool:
        """It must do so in the shorter trace too, or it may pick a fixed position that merely was the last."""
        if marked.keys() != {0} or not is_op(node, "Gather", "GatherND", "Slice"):
            return False
        place = marked[0].new
        if place is None or not place.is_alone or marked[0].whole:
            return False
        if not self._fed.isdisjoint(node.inputs[1:]):
            return False
        traces = [trace for trace in (self.trace, self.measures.shorter) if trace is not None]
        return all(_takes_only_the_last(TracedNode(node, trace), place.axis) for trace in traces)


def _takes_only_the_last(traced: TracedNode, axis: int) -> bool:
    last = traced.dims()[axis] - 1
    if traced.node.op_type == "Slice":
        return traced.slice_starts().get(axis) in (last, -1) and traced.result_dims[axis] == 1
    indexed_axis = traced.attribute("batch_dims", traced.axis())  # a GatherND's, or a Gather's
    return indexed_axis == axis and traced.numbers("indices", 1) in ([last], [-1])
