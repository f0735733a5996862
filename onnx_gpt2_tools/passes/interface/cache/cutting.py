"""Takes the part of a mask, or of positions, that one piece of the text needs.

With a cache, the graph still works such tensors out as for the whole text. Cutting them only where they meet the tokens
would be right, but each step would then build a mask for every pair of tokens. So the cut is moved up: a node that
works slice by slice along the axis, which is one of its lanes, is copied and given the parts of its own inputs. The old
node stays for whatever else reads it.

A tensor's `Marks` say which of its axes is to hold the new tokens, and which the whole text so far.
"""

from __future__ import annotations

import onnx_ir as ir

from .... import ops
from ....errors import RefusedError
from ....graph.values import describe, is_op, is_random
from ..flow.building import Building
from ..flow.operands import operands
from ..flow.places import Place, places_after_reshape
from ..flow.resizing import slice_bounds
from ..flow.traced_node import TracedNode
from .marks import UNMARKED, Marks, TokenSpan
from .pieces import Pieces
from .routes import token_lanes
from .text import LENGTH
from .tokens import Tokens

_MAX_DEPTH = 100  # nodes that a cut is moved up by; each takes two frames of Python's stack


class Cutter:
    def __init__(self, tokens: Tokens, pieces: Pieces, build: Building) -> None:
        self._tokens = tokens
        self._measures = tokens.measures
        self._trace = tokens.trace
        self._fixed_length = tokens.measures.text.fixed_length
        self._pieces = pieces
        self._build = build
        self._parts: dict[tuple[ir.Value, Marks], ir.Value] = {}

    def know_part(self, whole: ir.Value, marks: Marks, part: ir.Value) -> None:
        """For a part that is there already, and need not be cut out."""
        self._parts[whole, marks] = part

    def part(self, value: ir.Value, marks: Marks, depth: int = 0) -> ir.Value:
        """`value`, with only its span on each marked axis."""
        marks = marks.unless_broadcast(self._trace.dims(value))
        if not self._fixed_length:  # then it holds the whole text so far, and no more
            marks = Marks(new=marks.new)
        if marks == UNMARKED:
            return value
        if (value, marks) in self._parts:
            return self._parts[value, marks]
        node = value.producer()
        inputs = self._marks_of_inputs(node, marks) if node and depth < _MAX_DEPTH else None
        if node is None or inputs is None:
            part = self._gathered(value, marks)
        else:
            part = self._remade(TracedNode(node, self._trace), inputs, marks, depth)
        self._parts[value, marks] = part
        return part

    def _remade(self, traced: TracedNode, inputs: dict[int, Marks], marks: Marks, depth: int) -> ir.Value:
        """The result of a copy of the node that reads these parts of its inputs."""
        build = self._build
        parts = {index: self.part(traced.input(index), wanted, depth + 1) for index, wanted in inputs.items()}
        if is_op(traced.node, "Slice") and marks.new and not inputs:  # as table[start : start + length]
            axis = marks.new.axis
            new_indices = self._pieces.indices(TokenSpan.NEW)
            start = build.vector([slice_bounds(build, traced)[axis].start])
            parts[0] = build.op.Gather(traced.input(), build.op.Add(new_indices, start), axis=axis)
        copy = build.copy(traced.node)
        self._pieces.fit(copy, traced, inputs.get(0, UNMARKED), marks)
        for index, part in parts.items():
            build.set_input(copy, index, part)
        return copy.outputs[0]

    def _marks_of_inputs(self, node: ir.Node, marks: Marks) -> dict[int, Marks] | None:
        """The parts of a node's inputs from which this part of its result follows. None if the cut stays below it."""
        result = node.outputs[0]
        if result not in self._tokens.varying or len(node.outputs) > 1 or is_random(node):
            return None
        if self._pieces.dims(result, marks) is None:
            return None
        inputs: dict[int, Marks] = {}
        for span, place in marks.places().items():
            places = self._places_in_inputs(TracedNode(node, self._trace), place)
            if places is None:
                return None
            for index, in_input in places.items():
                inputs[index] = inputs.get(index, UNMARKED).with_place(span, in_input)
        return inputs

    def _places_in_inputs(self, traced: TracedNode, place: Place) -> dict[int, Place] | None:
        """Where this place of the result comes from. Empty if the node can make a part without cutting any input."""
        node = traced.node
        if is_op(node, "ConstantOfShape"):
            return {}
        if is_op(node, *ops.RESHAPES):
            options = places_after_reshape(place, self._measures.length, traced.result_dims, traced.dims())
            if not options or not options[0].is_alone:
                return None
            has_known_dims = self._pieces.dims(traced.input(), Marks(new=options[0])) is not None
            return {0: options[0]} if has_known_dims else None
        for lane in token_lanes(traced) or ():
            if lane.result_axis != place.axis:
                continue
            axes = {index: axis for index, axis in lane.inputs.items() if index in operands(node)}
            if all(self._keeps_pace(traced, index, axis, place.axis) for index, axis in axes.items()):
                return {index: place.on(axis) for index, axis in axes.items()}
        if is_op(node, "Slice") and not self._fixed_length and _takes_neighbouring_entries(traced, place):
            return {}
        return None

    def _keeps_pace(self, traced: TracedNode, index: int, axis: int, result_axis: int) -> bool:
        """Whether an input is broadcast, or grows with the text as the result does. A table may merely be as long."""
        if axis < 0 or traced.dims(index)[axis] == 1:
            return True
        input_grows = self._measures.grows(traced.input(index), axis)
        return input_grows == self._measures.grows(traced.node.outputs[0], result_axis)

    def _gathered(self, value: ir.Value, marks: Marks) -> ir.Value:
        """The cut itself. A Gather fails if the text outgrows a table, where a Slice would quietly give less."""
        build = self._build
        traced_dims = self._trace.dims(value)
        for span, place in marks.places().items():
            if 1 not in (place.outer, place.inner) and not self._fixed_length:
                raise RefusedError(
                    f"at {describe(build.node)} the tokens lie between two dims, where they cannot be cut."
                )
            indices = self._pieces.indices(span)
            if not place.is_alone:  # each token has several entries on this axis
                has_fixed_dims = len(marks.places()) > 1  # only at a fixed length are there two cuts
                size = traced_dims[place.axis] if has_fixed_dims else build.dim(value, place.axis)
                outer, inner = place.factors()
                all_entries = build.arange(size)
                by_token = build.op.Reshape(all_entries, build.vector([outer, self._pieces.symbols[LENGTH], inner]))
                indices = build.op.Reshape(build.op.Gather(by_token, indices, axis=1), [-1])
            value = build.op.Gather(value, indices, axis=place.axis)
        return value


def _takes_neighbouring_entries(traced: TracedNode, place: Place) -> bool:
    """Whether a Slice gives token i the entry at its start + i. A start before the axis would be clamped."""
    if not place.is_alone or place.axis not in traced.sliced_axes():
        return False
    starts_inside = traced.slice_starts()[place.axis] >= -traced.dims()[place.axis]
    return starts_inside and traced.slice_steps()[place.axis] == 1
