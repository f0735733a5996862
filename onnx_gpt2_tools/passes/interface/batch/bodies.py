"""Follows the batch through the subgraphs of If, Loop and Scan.

The nodes inside are planned like any others. What is added here is the way in and out: both branches of an If must
give the batch at one place, and a loop's state must have it at the same place in every turn.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ....errors import RefusedError
from ....graph.editor import Editor
from ....graph.values import attribute, describe, is_op, subgraphs
from ..flow.places import Place
from ..flow.trace import Trace
from .plans import RowPlan, RowRoute
from .refusals import not_independent

_SCAN_OPSET = 9  # before it, Scan has other inputs, and a batch axis of its own
_LOOP_SETTINGS = 2  # a Loop's inputs begin with its number of turns and its condition


@dataclass
class SubgraphFollower:
    node: ir.Node
    trace: Trace
    size: int  # of the batch that was traced
    places: dict[ir.Value, Place]  # of all tensors that hold rows; this adds to them
    visit: Callable[[ir.Node], None]  # plans a node, and adds its outputs to `places`
    adopt: Callable[[ir.Node, RowPlan], None]  # likewise, with a given plan

    def follow(self) -> None:
        node = self.node
        if not is_op(node, "If", "Loop", "Scan") or (node.op_type == "Scan" and self.trace.opset < _SCAN_OPSET):
            raise self._cannot_follow()
        for body in subgraphs(node):
            self._end_in_identities(body)
        if not self.trace.enter(node):
            raise self._cannot_follow()
        if node.op_type == "If":
            self._follow_branches()
            inputs = {}
        else:
            inputs = self._follow_turns()
        if any(value in self.places for value in self._deciding_values()):
            raise RefusedError(f"its rows are not independent: they decide together what {describe(node)} does.")
        self.adopt(node, RowPlan(RowRoute.SUBGRAPH, inputs, []))

    def _cannot_follow(self) -> RefusedError:
        return RefusedError(f"the batch goes into a subgraph of {describe(self.node)}, where it cannot be followed.")

    def _deciding_values(self) -> Sequence[ir.Value | None]:
        """Those that choose the branch, or end the loop."""
        if self.node.op_type == "If":
            return self.node.inputs
        if self.node.op_type == "Loop":
            [body] = subgraphs(self.node)
            return [*self.node.inputs[:_LOOP_SETTINGS], body.outputs[0]]
        return []

    def _end_in_identities(self, body: ir.Graph) -> None:
        """Give each result an Identity of its own, at which it can be moved or widened like any other input."""
        editor = Editor(self.trace.tracer.model)
        for index, value in enumerate(list(body.outputs)):
            is_shared = value.uses() or body.outputs.count(value) > 1
            if is_shared or not is_op(value.producer(), "Identity"):
                result = ir.Value(name=editor.fresh_name(f"{value.name}_out"), type=value.type, shape=value.shape)
                body.append(ir.node("Identity", [value], outputs=[result]))
                body.outputs[index] = result

    def _require(self, result: ir.Value, place: Place) -> None:
        """Make a subgraph give this result with the batch at `place`. Only a batch of 1 can be moved there."""
        identity = result.producer()
        must_move = self.places.get(result, place) != place
        if identity is None or (must_move and self.size > 1):
            raise self._cannot_follow()
        self.adopt(identity, RowPlan(RowRoute.LANE, {0: place}, [place]))

    def _follow_branches(self) -> None:
        branches = subgraphs(self.node)
        for branch in branches:
            for inner in list(branch):
                self.visit(inner)
        for index, output in enumerate(self.node.outputs):
            results = [branch.outputs[index] for branch in branches]
            places = [self.places[result] for result in results if result in self.places]
            if not places:
                continue
            if len({self.trace.dims(result) for result in results}) > 1:
                raise self._cannot_follow()
            for result in results:
                self._require(result, places[0])
            self.places[output] = places[0]

    def _follow_turns(self) -> dict[int, Place]:
        """Returns where the inputs of a Loop or a Scan must have the batch.

        Its body gives the states for the next turn, and then further results, which are stacked over all turns.
        """
        node = self.node
        [body] = subgraphs(node)
        if node.op_type == "Loop":
            states = range(_LOOP_SETTINGS, len(node.inputs))
            results = body.outputs[1:]  # after its condition
        else:
            states = range(len(node.inputs) - attribute(node, "num_scan_inputs", 0))
            results = body.outputs[:]
        inputs = self._follow_until_settled(body, states, results)
        for index, result, output in zip(states, results, node.outputs):
            if self.trace.dims(result) != self.trace.dims(body.inputs[index]):
                raise self._cannot_follow()
            if index in inputs:
                self._require(result, inputs[index])
                self.places[output] = inputs[index]
        self._place_stacked(results[len(states) :], node.outputs[len(states) :])
        return inputs

    def _follow_until_settled(self, body: ir.Graph, states: range, results: Sequence[ir.Value]) -> dict[int, Place]:
        """A state that starts as a constant may have the batch from the second turn on, and so must from the first."""
        inputs = {index: self.places[value] for index, value in enumerate(self.node.inputs) if value in self.places}
        while True:
            for index, place in inputs.items():
                is_scanned = index >= states.stop
                self.places[body.inputs[index]] = self._place_in_slice(index, place, states) if is_scanned else place
            for inner in list(body):
                self.visit(inner)
            carried = {index: self.places[result] for index, result in zip(states, results) if result in self.places}
            if carried.keys() <= inputs.keys():
                return inputs
            inputs = carried | inputs

    def _place_in_slice(self, index: int, place: Place, states: range) -> Place:
        """A Scan hands its body one slice of this input at a time, without the axis that it goes along."""
        scan_axes = attribute(self.node, "scan_input_axes", [0] * len(self.node.inputs))
        rank = len(self.trace.dims(self.node.inputs[index]))
        scan_axis = scan_axes[index - states.stop] % rank
        if scan_axis == place.axis:
            raise not_independent(self.node, "goes through them in turn")
        if place.axis < 0:
            raise self._cannot_follow()
        return place.on(place.axis - 1) if scan_axis < place.axis else place

    def _place_stacked(self, results: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> None:
        """Each of these outputs has an axis more than the body's result, for the turns."""
        stack_axes = attribute(self.node, "scan_output_axes", [0] * len(results))
        for result, output, stated_axis in zip(results, outputs, stack_axes):
            place = self.places.get(result)
            if place is None:
                continue
            if place.axis < 0:
                raise self._cannot_follow()
            stack_axis = stated_axis % len(self.trace.dims(output))
            self.places[output] = place.on(place.axis + 1) if stack_axis <= place.axis else place
