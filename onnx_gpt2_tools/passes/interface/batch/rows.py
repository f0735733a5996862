"""Follows the batch from the inputs to the outputs, and plans where each node is to have it.

Only tensors that hold the rows' data have the batch, each at a `Place`: an axis, and what is merged with it there.
Sizes and constants are left as they were at the traced size, and are widened where they meet such a tensor. So a
number that merely equals the batch is never taken for it.

A model is refused if its rows meet each other, or if one of them is treated otherwise than the rest.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from .... import ops
from ....errors import RefusedError
from ....graph.values import describe, is_op, is_random, is_used, subgraphs
from ..flow.comparing import equal_but_for_rounding
from ..flow.operands import operands
from ..flow.places import Place, Sizes, followed_axis_first
from ..flow.trace import Trace
from ..flow.traced_node import TracedNode
from .bodies import SubgraphFollower
from .plans import RowPlan, RowRoute
from .refusals import told_apart
from .routes import RouteFinder

BatchAxes = dict[str, int]  # by an input's name, the axis that holds the batch; the main input is first
# The ops by which exporters turn the rows' numbers into indices.
_BUILDING_INDICES = ("Add", "Sub", "Cast", "Concat", "Expand", "Identity", "Transpose", *ops.RESHAPES)


class Rows:
    """The plan for a model whose inputs have a batch of `size` on these `axes`. The trace's rows must all be equal."""

    def __init__(self, trace: Trace, axes: BatchAxes, size: int) -> None:
        self.trace = trace
        self.axes = axes
        self.size = size
        self.places = {trace.tracer.values[name]: Place(axis) for name, axis in axes.items()}
        self.plans: dict[ir.Node, RowPlan] = {}
        self._certain = set(self.places)  # those whose place is surely the batch, and not just some dim of 1
        self._random: dict[ir.Value, ir.Node] = {}  # what is drawn once for the whole batch, and by which node
        self._numbered: dict[ir.Value, ir.Node] = {}  # what has had each row's number put into it, and by which node

        graph = trace.tracer.model.graph
        for node in graph:
            self._visit(node)
        for node, plan in self.plans.items():  # only now is it known which states of a loop have the batch
            self._check_rows_are_treated_alike(node, plan)
        for value in graph.outputs:
            if value in self._numbered:
                raise told_apart(self._numbered[value])
        if not any(value in self.places for value in graph.outputs):
            raise RefusedError("no output depends on its rows.")

    def declared_place(self, output: ir.Value) -> Place:
        """Where the caller is to find the batch."""
        place = self.places[output]
        if self.size > 1 or output in self._certain:
            return place
        return _expected_place(place, self.trace.dims(output))

    def _visit(self, node: ir.Node) -> None:
        given = operands(node)
        batched = {index: self.places[value] for index, value in given.items() if value in self.places}
        drawer = next((self._random[value] for value in given.values() if value in self._random), None)
        if not batched:
            if drawer or is_random(node):
                self._random |= dict.fromkeys(node.outputs, drawer or node)
        elif drawer:
            raise RefusedError(
                f"{describe(drawer)} draws random numbers for one batch size, which all rows would share."
            )
        elif subgraphs(node):
            SubgraphFollower(node, self.trace, self.size, self.places, self._visit, self._adopt).follow()
        else:
            finder = RouteFinder(TracedNode(node, self.trace), batched, self.size, self._certain)
            self._adopt(node, finder.plan())

    def _adopt(self, node: ir.Node, plan: RowPlan) -> None:
        self.plans[node] = plan
        self.places.update(zip(node.outputs, plan.outputs))
        if plan.is_certain:
            self._certain.update(node.outputs)

    def _check_rows_are_treated_alike(self, node: ir.Node, plan: RowPlan) -> None:
        """What the rows meet must be the same for each. Only their numbers may differ, on the way to being indices."""
        for index, value in operands(node).items():
            if plan.route is RowRoute.INDEX and index == 1:  # these indices were found to stay in their rows
                continue
            numberer = self._numbered.get(value)
            if self._differs_by_row(value, plan.inputs.get(index)):
                may_be_row_numbers = self.trace.content(value).dtype.kind == "i" and not value.is_graph_input()
                if not may_be_row_numbers:
                    raise told_apart(node, value)
                numberer = node
            if numberer is None:
                continue
            if not is_op(node, *_BUILDING_INDICES):
                raise told_apart(numberer)
            self._numbered |= dict.fromkeys(filter(is_used, node.outputs), numberer)

    def _differs_by_row(self, value: ir.Value, place: Place | None) -> bool:
        """Whether a tensor that holds no rows itself, and meets them at `place`, has other entries for each."""
        if place is None or value in self.places or self.size == 1:
            return False
        is_broadcast = place.axis < 0 or self.trace.dims(value)[place.axis] == 1
        if is_broadcast:
            return False
        if value.is_graph_input():  # it may be fed anything
            return True
        by_row = followed_axis_first(self.trace.content(value), place, self.size)
        if by_row.dtype.kind == "f":  # an exporter that folds a product rounds each row in its own way
            return not equal_but_for_rounding(by_row, by_row[0])
        return not np.all(by_row == by_row[0])


def _expected_place(place: Place, dims: Sizes) -> Place:
    """Where a caller would look for a batch of 1 that has been moved about, and has ended up at `place`."""
    if dims[:1] == (1,):
        return Place(0)
    is_at_an_end_of_first_axis = place.axis == 0 and 1 in (place.outer, place.inner)
    if place.is_alone or is_at_an_end_of_first_axis:
        return place
    if 1 in dims:
        return Place(dims.index(1))
    return Place(0, 1, dims[0])
