"""Follows the batch through the subgraphs of If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ....errors import RefusedError
from ....graph.editor import Editor
from ....graph.values import attribute, describe, is_op, subgraphs
from ..flow.places import Place
from ..flow.trace import Trace
from .steps import Kind, Step


@dataclass
class Holder:
    node: ir.Node
    trace: Trace
    size: int
    places: dict[ir.Value, Place]
    visit: Callable[[ir.Node], None]
    settle: Callable[[ir.Node, Step], None]

    def follow(self) -> None:
        node = self.node
        if not is_op(node, "If", "Loop", "Scan") or (node.op_type == "Scan" and self.trace.opset < 9):
            raise self._cannot()
        for body in subgraphs(node):
            self._end_in_identities(body)
        if not self.trace.enter(node):
            raise self._cannot()
        inputs = self._branches() if node.op_type == "If" else self._turns(subgraphs(node)[0])
        deciding = {"If": node.inputs, "Loop": [*node.inputs[:2], subgraphs(node)[0].outputs[0]]}.get(node.op_type, [])
        if any(value in self.places for value in deciding):
            raise RefusedError(f"its rows are not independent: they decide together what {describe(node)} does.")
        self.settle(node, Step(Kind.HOLDER, inputs, []))

    def _cannot(self) -> RefusedError:
        return RefusedError(f"the batch goes into a subgraph of {describe(self.node)}, where it cannot be followed.")

    def _end_in_identities(self, body: ir.Graph) -> None:
        """At which a result can be moved or widened like any other input."""
        editor = Editor(self.trace.tracer.model)
        for index, value in enumerate(list(body.outputs)):
            if not is_op(value.producer(), "Identity") or value.uses() or body.outputs.count(value) > 1:
                result = ir.Value(name=editor.fresh_name(f"{value.name}_out"), type=value.type, shape=value.shape)
                body.append(ir.node("Identity", [value], outputs=[result]))
                body.outputs[index] = result

    def _require(self, result: ir.Value, place: Place) -> None:
        """Make a subgraph give this result with the batch at `place`."""
        identity = result.producer()
        if identity is None or (self.size > 1 and self.places.get(result, place) != place):
            raise self._cannot()
        self.settle(identity, Step(Kind.LANE, {0: place}, [place]))

    def _branches(self) -> dict[int, Place]:
        bodies = subgraphs(self.node)
        for inner in [inner for body in bodies for inner in body]:
            self.visit(inner)
        for output, *results in zip(self.node.outputs, *(body.outputs for body in bodies)):
            if place := next(filter(None, map(self.places.get, results)), None):
                if len(set(map(self.trace.dims, results))) > 1:
                    raise self._cannot()
                for result in results:
                    self._require(result, place)
                self.places[output] = place
        return {}

    def _turns(self, body: ir.Graph) -> dict[int, Place]:
        """A state that starts as a constant may have the batch from the second turn on, and so must from the first."""
        node, is_loop = self.node, self.node.op_type == "Loop"
        first, results = (2, body.outputs[1:]) if is_loop else (0, body.outputs[:])
        states = range(first, len(node.inputs) - attribute(node, "num_scan_inputs", 0))
        inputs = {index: self.places[value] for index, value in enumerate(node.inputs) if value in self.places}
        while True:
            self.places |= {body.inputs[index]: self._inside(index, place, states) for index, place in inputs.items()}
            for inner in list(body):
                self.visit(inner)
            carried = {index: self.places[result] for index, result in zip(states, results) if result in self.places}
            if carried.keys() <= inputs.keys():
                break
            inputs = carried | inputs
        for index, result, output in zip(states, results, node.outputs):
            if self.trace.dims(result) != self.trace.dims(body.inputs[index]):
                raise self._cannot()
            if index in inputs:
                self._require(result, inputs[index])
                self.places[output] = inputs[index]
        self._stack(results[len(states) :], node.outputs[len(states) :])
        return inputs

    def _inside(self, index: int, place: Place, states: range) -> Place:
        """A Scan hands its body one slice at a time."""
        if index < states.stop:
            return place
        axes = attribute(self.node, "scan_input_axes", [0] * len(self.node.inputs))
        axis = axes[index - states.stop] % len(self.trace.dims(self.node.inputs[index]))
        if axis == place.axis:
            raise RefusedError(f"its rows are not independent: {describe(self.node)} goes through them in turn.")
        if place.axis < 0:
            raise self._cannot()
        return place.on(place.axis - (axis < place.axis))

    def _stack(self, results: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> None:
        for result, output, axis in zip(results, outputs, attribute(self.node, "scan_output_axes", [0] * len(results))):
            if place := self.places.get(result):
                if place.axis < 0:
                    raise self._cannot()
                self.places[output] = place.on(place.axis + (axis % len(self.trace.dims(output)) <= place.axis))
