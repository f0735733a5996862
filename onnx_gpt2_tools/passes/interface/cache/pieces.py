"""Sizes, positions and masks are worked out as for the whole text. This takes the part of them that a piece needs."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ....errors import RefusedError
from ....graph.values import RESHAPES, describe, input_at, is_op, is_random
from ..flow.building import Building, Size, stated_sizes
from ..flow.lanes import Traced
from ..flow.places import Place, operands, places_after_reshape
from .text import LENGTH
from .tokens import Marks, Tokens, token_lanes

_MAX_DEPTH = 100


class Pieces:
    def __init__(self, tokens: Tokens, build: Building, past: ir.Value) -> None:
        self._tokens, self._measures, self._build = tokens, tokens.measures, build
        self._trace, self._fixed = tokens.trace, tokens.measures.text.fixed_length
        values = self._trace.tracer.values
        self.symbols: dict[Hashable, Size] = dict(self._measures.sizes)
        for symbol in self._measures.varied:
            name, axis = self._measures.sources[symbol]
            self.symbols[symbol] = build.dim(values[name], axis)
        text = self._measures.text
        self.past, self.new = build.dim(past, 2), build.dim(values[text.tokens.name], text.axis)
        self.total = build.op.Add(self.past, self.new)
        self.symbols[LENGTH] = self._fixed or self.total
        self._known: dict[tuple[ir.Value, Marks], ir.Value] = {}
        self.histories: list[ir.Value] = []  # the positions of past tokens, where the graph asks for them

    def stand_in_for(self, given: ir.Value, whole: ir.Value, readers: list[tuple[ir.Node, int]]) -> None:
        """From now on these readers get `whole`, which is what the input `given` was for the whole text."""
        for node, index in readers:
            node.replace_input_with(index, whole)
        self._measures.alias(whole, given)
        if given.name in self._measures.text.positions:
            self._known[whole, Marks(Place(self._measures.text.axes[given.name]))] = given
            self.histories.append(whole)

    def dims(self, value: ir.Value, marks: Marks = Marks()) -> list[Size] | None:  # noqa: B008
        """As for the whole text, but on the marked axes."""
        if (monomials := self._measures.monomials(value)) is None:
            return None
        sizes = []
        for axis, dim in enumerate(monomials):
            factor, symbols, lengths = dim.factor, list(dim.symbols), []
            for role in (role for role, place in marks.places().items() if place.axis == axis):
                lengths.append(self.new if role == "new" else self.total)
                if self._fixed:
                    factor //= self._fixed
                elif LENGTH in symbols:
                    symbols.remove(LENGTH)
                else:
                    return None
            sizes.append(self._build.times(factor, *(self.symbols[symbol] for symbol in symbols), *lengths))
        return sizes

    def sure_dims(self, value: ir.Value, marks: Marks = Marks()) -> list[Size]:  # noqa: B008
        if (dims := self.dims(value, marks)) is None:
            raise RefusedError(
                f"the dims of {value.name!r} are not plain multiples of its inputs', so a cache cannot be fitted."
            )
        return dims

    def fit(self, node: ir.Node, at: Traced, source: Marks, marks: Marks) -> None:
        """Give `node`, the traced one or a copy, the settings for a first input and an output with these marks."""
        build, axes = self._build, {place.axis for place in marks.places().values()}
        if stated_sizes(node) is not None or (is_op(node, "Squeeze") and not at.axes(1)):
            build.resize(node, self.sure_dims(at.node.outputs[0], marks), self.dims(operands(at.node)[0], source) or ())
        elif is_op(node, "Slice") and not axes.isdisjoint(at.sliced_axes()):
            build.set_bounds(node, {axis: bound for axis, bound in build.bounds(at).items() if axis not in axes})
        elif is_op(node, "Trilu") and marks.new and marks.new.axis >= at.rank() - 2:
            shift = build.op.Add if marks.new.axis == at.rank() - 2 else build.op.Sub
            build.set_input(node, 1, shift(input_at(node, 1) or 0, build.op.Squeeze(self.past, axes=[0])))

    def part(self, value: ir.Value, marks: Marks, depth: int = 0) -> ir.Value:
        """The cut is made as early as can be, or a step would build a mask for every pair of tokens."""
        marks = marks.spanned(self._trace.dims(value))
        marks = marks if self._fixed else Marks(marks.new)
        if not marks.places():
            return value
        if (value, marks) not in self._known:
            node = value.producer()
            inputs = self._marks_before(Traced(node, self._trace), marks) if node and depth < _MAX_DEPTH else None
            if node is None or inputs is None:
                self._known[value, marks] = self._cut(value, marks)
            else:
                self._known[value, marks] = self._remade(Traced(node, self._trace), inputs, marks, depth)
        return self._known[value, marks]

    def _remade(self, at: Traced, inputs: dict[int, Marks], marks: Marks, depth: int) -> ir.Value:
        build, given = self._build, operands(at.node)
        parts = {index: self.part(given[index], wanted, depth + 1) for index, wanted in inputs.items()}
        if is_op(at.node, "Slice") and marks.new and not inputs:  # of a table
            picks = build.op.Add(self._picks("new"), build.vector(build.bounds(at)[marks.new.axis][:1]))
            parts[0] = build.op.Gather(given[0], picks, axis=marks.new.axis)
        self.fit(copy := build.copy(at.node), at, inputs.get(0, Marks()), marks)
        for index, part in parts.items():
            build.set_input(copy, index, part)
        return copy.outputs[0]

    def _marks_before(self, at: Traced, marks: Marks) -> dict[int, Marks] | None:
        """The parts of a node's inputs from which this part of its output follows. None if there are none."""
        node = at.node
        if node.outputs[0] not in self._tokens.varying or len(node.outputs) > 1 or is_random(node):
            return None
        if self.dims(node.outputs[0], marks) is None:
            return None
        inputs: dict[int, Marks] = {}
        for role, place in marks.places().items():
            if (before := self._places_before(at, place)) is None:
                return None
            for index, found in before.items():
                inputs[index] = replace(inputs.get(index, Marks()), **{role: found})
        return inputs

    def _places_before(self, at: Traced, place: Place) -> dict[int, Place] | None:
        node = at.node
        if is_op(node, "ConstantOfShape"):
            return {}
        if is_op(node, *RESHAPES):
            found = places_after_reshape(place, self._measures.length, at.result, at.dims())
            is_plain = found and found[0].is_alone and self.dims(operands(node)[0], Marks(found[0])) is not None
            return {0: found[0]} if is_plain else None
        for lane in token_lanes(at) or ():
            axes = {index: axis for index, axis in lane.inputs.items() if index in operands(node)}
            if lane.outputs[0] == place.axis and all(self._is_as_long(at, *item, place.axis) for item in axes.items()):
                return {index: place.on(axis) for index, axis in axes.items()}
        return {} if is_op(node, "Slice") and not self._fixed and _takes_a_run(at, place) else None

    def _is_as_long(self, at: Traced, index: int, axis: int, result_axis: int) -> bool:
        """Or is broadcast. A table may merely be as long as the traced text."""
        if axis < 0 or at.dims(index)[axis] == 1:
            return True
        return self._measures.grows(operands(at.node)[index], axis) == self._measures.grows(
            at.node.outputs[0], result_axis
        )

    def _cut(self, value: ir.Value, marks: Marks) -> ir.Value:
        build, dims = self._build, self._trace.dims(value)
        for role, place in marks.places().items():
            if 1 not in (place.outer, place.inner) and not self._fixed:
                raise RefusedError(
                    f"at {describe(build.node)} the tokens lie between two dims, where they cannot be cut."
                )
            picks = self._picks(role)
            if not place.is_alone:
                outer, inner = place.factors()
                size = dims[place.axis] if len(marks.places()) > 1 else build.dim(value, place.axis)
                entries = build.op.Reshape(build.count(size), build.vector([outer, self.symbols[LENGTH], inner]))
                picks = build.op.Reshape(build.op.Gather(entries, picks, axis=1), [-1])
            value = build.op.Gather(value, picks, axis=place.axis)
        return value

    def _picks(self, role: str) -> ir.Value:
        """A Gather fails on these if the text outgrows a table, where a Slice would quietly give less."""
        count = self._build.count
        return count(self.total) if role == "whole" else self._build.op.Add(count(self.new), self.past)

    def filled_out(self, mask: ir.Value) -> ir.Value:
        """A mask of the tokens so far, as long as the fixed length. No token sees what is added."""
        return self._build.op.Gather(mask, self._clamped(self._build.count(self.symbols[LENGTH]), self.total), axis=-1)

    def with_history(self, positions: ir.Value, axis: int) -> ir.Value:
        """The positions of the whole text, if the past ones counted up to the first new one, from 0 at the least."""
        op, rank = self._build.op, len(self._trace.dims(positions))
        steps = op.Sub(self._build.count(self.symbols[LENGTH]), self.past)
        nearest = self._clamped(steps, self.new)
        given = op.Cast(op.Gather(positions, nearest, axis=axis), to=int(ir.DataType.INT64))
        counted = op.Add(given, op.Reshape(op.Sub(steps, nearest), [-1] + [1] * (rank - 1 - axis)))
        assert positions.dtype is not None
        return op.Cast(op.Where(op.Less(counted, 0), 0, counted), to=int(positions.dtype))

    def _clamped(self, indices: ir.Value, size: ir.Value) -> ir.Value:
        op = self._build.op
        return op.Where(op.Less(indices, 0), 0, op.Where(op.Less(indices, size), indices, op.Sub(size, 1)))


def _takes_a_run(at: Traced, place: Place) -> bool:
    if not place.is_alone or place.axis not in (axes := at.sliced_axes()):
        return False
    index = axes.index(place.axis)
    is_inside = at.numbers("starts", 1)[index] >= -at.dims()[place.axis]
    return is_inside and np.all(np.array(at.numbers("steps", 4)[index : index + 1]) == 1).item()
