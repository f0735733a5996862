"""Follows the batch from the inputs to the outputs, and plans where each node is to have it.

Only tensors that hold the rows' data have the batch. Sizes and constants are left as they were at the traced size, and
are widened where they meet such a tensor, so that a number which merely equals the batch is never taken for it.

A batch of 1 could lie anywhere, and exporters make use of that. So it may be moved to where the next node needs it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ....errors import RefusedError
from ....graph.values import RESHAPES, describe, is_op, is_random, is_used, subgraphs
from ..flow import indexing
from ..flow.lanes import SCALED_AS_A_WHOLE, Lane, Traced, lanes
from ..flow.places import EXTRA_AXIS, Place, Sizes, flattened_axis, operands, places_after_reshape
from ..flow.trace import Trace, is_close
from .bodies import Holder
from .steps import Kind, Step

_PRODUCTS = ("MatMul", "Gemm", "Einsum")
_MIXING = ("Reduce", "Arg", "Softmax", "LogSoftmax", "Hardmax", "TopK", "Cum", "Normalization", *_PRODUCTS)
_MAY_COUNT_ROWS = ("Add", "Sub", "Cast", "Concat", "Expand", "Identity", "Transpose", *RESHAPES)


@dataclass
class Rows:
    trace: Trace
    axes: dict[str, int]
    size: int
    places: dict[ir.Value, Place] = field(default_factory=dict)
    steps: dict[ir.Node, Step] = field(default_factory=dict)
    plain: set[ir.Value] = field(default_factory=set)

    def __post_init__(self) -> None:
        tracer = self.trace.tracer
        self.places = {tracer.values[name]: Place(axis) for name, axis in self.axes.items()}
        self.plain = set(self.places)
        self._drawn: dict[ir.Value, ir.Node] = {}  # what a random node gives to all rows at once
        self._row_numbers: dict[ir.Value, ir.Node] = {}  # what has had each row's number put into it, and where
        for node in tracer.model.graph:
            self._visit(node)
        for node, step in self.steps.items():  # only now is it known which states of a loop have the batch
            self._check_rows_are_alike(node, step, operands(node))
        for value in tracer.model.graph.outputs:
            if value in self._row_numbers:
                raise _told_apart(self._row_numbers[value])
        if not any(value in self.places for value in tracer.model.graph.outputs):
            raise RefusedError("no output depends on its rows.")

    def declared_place(self, output: ir.Value) -> Place:
        """Where the caller is to find the batch."""
        place = self.places[output]
        is_sure = self.size > 1 or output in self.plain
        return place if is_sure else _expected_place(place, self.trace.dims(output))

    def _visit(self, node: ir.Node) -> None:
        given = operands(node)
        batched = {index: self.places[value] for index, value in given.items() if value in self.places}
        drawn = next((self._drawn[value] for value in given.values() if value in self._drawn), None)
        if not batched:
            if drawn or is_random(node):
                self._drawn |= dict.fromkeys(node.outputs, drawn or node)
            return
        if drawn:
            raise RefusedError(
                f"{describe(drawn)} draws random numbers for one batch size, which all rows would share."
            )
        if subgraphs(node):
            Holder(node, self.trace, self.size, self.places, self._visit, self._settle).follow()
        else:
            self._settle(node, self._plan(Traced(node, self.trace), batched))

    def _settle(self, node: ir.Node, step: Step) -> None:
        self.steps[node] = step
        self.places.update(zip(node.outputs, step.outputs))
        self.plain.update(node.outputs if step.is_plain else ())

    def _plan(self, at: Traced, batched: dict[int, Place]) -> Step:
        node = at.node
        found = lanes(node, self.trace)
        straight = (lane for lane in found or () if not _misplaced(lane, batched))
        if step := next(filter(None, (self._along(at, lane, batched) for lane in straight)), None):
            return step
        if batched.keys() == {0} and (is_op(node, *RESHAPES) or self._only_drops_the_batch(at, batched[0])):
            return self._reshape(at, batched[0])
        step = self._stack(at, batched) or self._moved(at, found or [], batched) or self._index(at, batched)
        if step is None:
            raise _why_not(node, found, batched)
        return step

    def _along(self, at: Traced, lane: Lane, batched: dict[int, Place]) -> Step | None:
        """None if the operands would pair one row with another."""
        axis = lane.outputs[0]
        main = next((index for index, value in enumerate(at.node.outputs) if value.name), 0)
        dims = self.trace.dims(at.node.outputs[main])  # none of a list of maps
        dim = dims[lane.outputs[main]] if axis >= 0 and dims else self.size
        fitting = [
            place.on(axis)
            for index, place in batched.items()
            if place.axis == lane.inputs[index] and place.outer * self.size * place.inner == dim
        ]
        if self.size > 1 and (len(fitting) < len(batched) or len(set(fitting)) > 1):
            return None
        place = fitting[0] if fitting else Place(axis, 1, dim)
        is_plain = place.is_alone and any(
            at.node.inputs[index] in self.plain and batched[index].axis == lane.inputs[index] for index in batched
        )
        inputs = {index: place.on(axis) for index, axis in lane.inputs.items() if index in operands(at.node)}
        return Step(Kind.LANE, inputs, [place.on(axis) for axis in lane.outputs], lane.broadcasts, is_plain)

    def _moved(self, at: Traced, found: list[Lane], batched: dict[int, Place]) -> Step | None:
        """For a batch of 1: the lane that takes the least moving."""
        usable = [lane for lane in found if batched.keys() <= lane.inputs.keys()]
        if self.size > 1 or not usable or self._plainly_mixes(at, found, batched):
            return None
        best = min(usable, key=lambda lane: sum(math.prod(at.dims(index)) for index in _misplaced(lane, batched)))
        return self._along(at, best, batched)

    def _plainly_mixes(self, at: Traced, found: list[Lane], batched: dict[int, Place]) -> bool:
        """Whether the node sums or ranks along the batch, which says that it was meant to see all rows."""
        plain = {index for index in batched if at.node.inputs[index] in self.plain}
        if not any(word in at.node.op_type for word in _MIXING):
            return False
        if at.node.op_type in _PRODUCTS and any(self._widens(at, index, found, batched) for index in plain):
            return False
        return all(plain & _misplaced(lane, batched) for lane in found)

    def _widens(self, at: Traced, index: int, found: list[Lane], batched: dict[int, Place]) -> bool:
        """Whether an operand's batch of 1 is broadcast against something else, as code for one row may do."""
        axes = [lane.outputs[0] for lane in found if lane.inputs.get(index) == batched[index].axis]
        return any(axis >= 0 and at.result[axis] > 1 for axis in axes)

    def _only_drops_the_batch(self, at: Traced, place: Place) -> bool:
        """x[0], of a batch of 1."""
        is_pick = is_op(at.node, "Gather") and at.axis() == place.axis and math.prod(at.dims(1)) == 1
        return is_pick and at.dims()[place.axis] == 1

    def _reshape(self, at: Traced, place: Place) -> Step:
        node, first = at.node, Place(0, 1, at.dims()[0]) if at.dims() else Place(EXTRA_AXIS)
        source = first if node.op_type == "Flatten" and place.axis < 0 else place
        found = places_after_reshape(source, self.size, at.dims(), at.result)
        if node.op_type == "Flatten" and source.axis >= 0:
            found = [option for option in found if option.axis == flattened_axis(node, source, at.rank())]
        if not found and self.size > 1:
            raise _not_independent(node, "cuts across them")
        if not found:
            source = first
            found = places_after_reshape(source, 1, at.dims(), at.result) or [Place(EXTRA_AXIS)]
        alone = [option for option in found if option.is_alone]
        is_dropped = node.op_type in ("Squeeze", "Gather") and place.is_alone and source.count_before(at.dims()) == 1
        result = alone[0] if alone else Place(EXTRA_AXIS) if is_dropped else _likeliest(found, at.result)
        is_plain = node.inputs[0] in self.plain and len(alone) == 1 and source == place
        return Step(Kind.RESHAPE, {0: source}, [result], is_plain=is_plain)

    def _stack(self, at: Traced, batched: dict[int, Place]) -> Step | None:
        node, first = at.node, next(iter(batched.values()))
        joins = is_op(node, "Concat")
        if not is_op(node, "Concat", "Split", "Slice", "Tile") or first.axis < 0:
            return None
        if batched.keys() != {0} and not (joins and first.axis == at.axis()):
            return None
        block = self.size * first.inner
        stacked = [*(node.inputs if joins else node.inputs[:1]), *node.outputs]
        counts = [self.trace.dims(value)[first.axis] / block for value in stacked]
        if not all(count.is_integer() and count for count in counts):
            return None
        places = [Place(first.axis, int(count), first.inner) for count in counts]
        inputs = dict(enumerate(places[: -len(node.outputs)]))
        if any(inputs[index] != place for index, place in batched.items()):
            return None
        if node.op_type == "Slice" and not _slices_whole_blocks(at, first.axis, block):
            return None
        return Step(Kind.STACK, inputs, places[len(inputs) :])

    def _index(self, at: Traced, batched: dict[int, Place]) -> Step | None:
        planned = indexing.own_rows(at, batched, self.size)
        return planned and Step(Kind.INDEX, planned[0], [planned[1]])

    def _check_rows_are_alike(self, node: ir.Node, step: Step, given: dict[int, ir.Value]) -> None:
        """What the rows meet must be the same for each. Row numbers may be, on their way to being used as indices."""
        for index, value in given.items():
            if step.kind is Kind.INDEX and index == 1:
                continue
            origin, place = self._row_numbers.get(value), step.inputs.get(index)
            if value not in self.places and place and not self._is_alike(value, place):
                origin = node
                if self.trace.content(value).dtype.kind != "i" or value.is_graph_input():
                    raise _told_apart(node, value)
            if origin and not is_op(node, *_MAY_COUNT_ROWS):
                raise _told_apart(origin)
            if origin:
                self._row_numbers |= dict.fromkeys(filter(is_used, node.outputs), origin)

    def _is_alike(self, value: ir.Value, place: Place) -> bool:
        if self.size == 1 or place.axis < 0 or self.trace.dims(value)[place.axis] == 1:
            return True
        rows = indexing.by_row(self.trace.content(value), place, self.size)
        if value.is_graph_input() or rows.dtype.kind != "f":
            return not value.is_graph_input() and bool(np.all(rows == rows[0]))
        return is_close(rows, rows[0])  # an exporter that folds a product rounds each row in its own way


def _expected_place(place: Place, dims: tuple[int, ...]) -> Place:
    """Where a caller would look for a batch of 1 that has been moved about."""
    if dims[:1] == (1,):
        return Place(0)
    if place.is_alone or (place.axis == 0 and 1 in (place.outer, place.inner)):
        return place
    return Place(dims.index(1)) if 1 in dims else Place(0, 1, dims[0])


def _misplaced(lane: Lane, batched: dict[int, Place]) -> set[int]:
    return {index for index, place in batched.items() if lane.inputs.get(index) != place.axis}


def _likeliest(found: list[Place], dims: Sizes) -> Place:
    """A batch between two axes goes in front of the second, as it does of heads; but the last axis holds features."""
    return found[0] if found[-1].axis == len(dims) - 1 else found[-1]


def _slices_whole_blocks(at: Traced, axis: int, block: int) -> bool:
    index = at.sliced_axes().index(axis)
    start, step = at.numbers("starts", 1)[index], next(iter(at.numbers("steps", 4)[index:]), 1)
    return step == 1 and slice(start, None).indices(at.dims()[axis])[0] % block == 0


def _not_independent(node: ir.Node, because: str) -> RefusedError:
    return RefusedError(f"its rows are not independent: {describe(node)} {because}.")


def _told_apart(node: ir.Node, value: ir.Value | None = None) -> RefusedError:
    what = "other numbers" if value is None else f"its own part of {value.name!r}"
    return RefusedError(
        f"its rows are not independent of their place in the batch: {describe(node)} gives each {what}."
    )


def _why_not(node: ir.Node, found: list[Lane] | None, batched: dict[int, Place]) -> RefusedError:
    if node.op_type in SCALED_AS_A_WHOLE:
        return _not_independent(node, "takes one scale from all of them. Start from the float model")
    if is_op(node, "NonZero", "NonMaxSuppression", "Compress", "Unique"):
        return _not_independent(node, "puts what it finds in all of them into one list")
    if found is None and not is_op(node, "Range", "ConstantOfShape", *RESHAPES):
        return RefusedError(f"it is not known whether the rows stay independent in {describe(node)}.")
    operand_indices = {index for lane in found or () for index in lane.inputs} | ({0} if found is not None else set())
    if not batched.keys() <= operand_indices:
        return _not_independent(node, "takes one size or setting from all of them")
    return _not_independent(node, "works across them")
