"""Finds how the rows of a batch get through one node without meeting each other, or refuses.

The usual route is a lane: an axis along which the op works slice by slice. The others are a reshape, a stack of whole
batches, and indices that point to their own rows. A `Place` says on which axis of a tensor the batch lies, and with
what it is merged there.

A batch of 1 is special. It could lie anywhere without changing a tensor's memory, and exporters make use of that: they
drop its axis, or put it wherever a dim of 1 is needed. So such a batch may be moved to where the node needs it.
"""

from __future__ import annotations

import math
from collections.abc import Container
from functools import cached_property

import onnx_ir as ir

from .... import ops
from ....graph.values import full_op_type, is_op
from ..flow import indexing
from ..flow.lanes import Lane, lanes
from ..flow.operands import operands
from ..flow.places import EXTRA_AXIS, Place, Sizes, flattened_axis, places_after_reshape
from ..flow.traced_node import TracedNode
from .plans import RowPlan, RowRoute
from .refusals import no_route, not_independent

# Ops that sum or rank along an axis. If that is surely the batch, the model was meant to see all rows together.
_SUMMING_OR_RANKING = (
    ops.REDUCTIONS
    | ops.ARG_REDUCTIONS
    | ops.CUMULATIVE
    | ops.SOFTMAXES
    | ops.NORMS
    | ops.PRODUCTS
    | ops.named("TopK")
    | ops.named("EmbedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization", ops.RUNTIME_DOMAIN)
)


class RouteFinder:
    """For one node. `batched` has its inputs that hold rows, by index, and `size` is the batch that was traced.

    `certain` has the tensors whose place is surely the batch's own axis, and not just some dim of 1.
    """

    def __init__(self, traced: TracedNode, batched: dict[int, Place], size: int, certain: Container[ir.Value]) -> None:
        self._traced = traced
        self._node = traced.node
        self._batched = batched
        self._size = size
        self._certain = {index for index in batched if traced.input(index) in certain}

    @cached_property
    def _lanes(self) -> list[Lane]:
        return lanes(self._traced) or []

    def plan(self) -> RowPlan:
        plan = self._along_a_lane() or self._reshaped() or self._stacked() or self._moved_to_a_lane() or self._indexed()
        if plan is None:
            raise no_route(self._node, lanes(self._traced), self._batched)
        return plan

    # Lanes

    def _off_lane(self, lane: Lane) -> set[int]:
        """The inputs whose batch does not lie on this lane."""
        return {index for index, place in self._batched.items() if lane.inputs.get(index) != place.axis}

    def _along_a_lane(self) -> RowPlan | None:
        for lane in self._lanes:
            if not self._off_lane(lane) and (plan := self._along(lane)):
                return plan
        return None

    def _along(self, lane: Lane) -> RowPlan | None:
        """None if the operands would pair one row with another."""
        length = self._length_of(lane)
        off_lane = self._off_lane(lane)
        filling = [  # the places of those inputs whose rows fill the lane, and are not broadcast along it
            place.on(lane.result_axis)
            for index, place in self._batched.items()
            if index not in off_lane and place.outer * self._size * place.inner == length
        ]
        all_agree = len(filling) == len(self._batched) and len(set(filling)) == 1
        if self._size > 1 and not all_agree:
            return None
        place = filling[0] if filling else Place(lane.result_axis, 1, length)
        given = operands(self._node)
        return RowPlan(
            RowRoute.LANE,
            inputs={index: place.on(axis) for index, axis in lane.inputs.items() if index in given},
            outputs=[place.on(axis) for axis in lane.outputs],
            broadcasts=lane.broadcasts,
            is_certain=place.is_alone and bool(self._certain - off_lane),
        )

    def _length_of(self, lane: Lane) -> int:
        """The outputs' dim on the lane. It is just the batch if they lack that axis, or are no tensors."""
        first_given = next((index for index, value in enumerate(self._node.outputs) if value.name), 0)
        dims = self._traced.trace.dims(self._node.outputs[first_given])
        if lane.result_axis < 0 or not dims:
            return self._size
        return dims[lane.outputs[first_given]]

    def _moved_to_a_lane(self) -> RowPlan | None:
        """For a batch of 1: the lane that takes the least moving."""
        usable = [lane for lane in self._lanes if self._batched.keys() <= lane.inputs.keys()]
        if self._size > 1 or not usable or self._is_meant_to_mix_rows():
            return None

        def entries_to_move(lane: Lane) -> int:
            return sum(math.prod(self._traced.dims(index)) for index in self._off_lane(lane))

        return self._along(min(usable, key=entries_to_move))

    def _is_meant_to_mix_rows(self) -> bool:
        """Whether the node sums or ranks along what is surely the batch."""
        op_type = full_op_type(self._node)
        if op_type not in _SUMMING_OR_RANKING:
            return False
        if op_type in ops.PRODUCTS and any(self._is_broadcast(index) for index in self._certain):
            return False
        return all(self._certain & self._off_lane(lane) for lane in self._lanes)

    def _is_broadcast(self, index: int) -> bool:
        """Whether an operand's batch of 1 is broadcast against something else, as code for one row may do."""
        batch_axis = self._batched[index].axis
        result_axes = [lane.result_axis for lane in self._lanes if lane.inputs.get(index) == batch_axis]
        return any(axis >= 0 and self._traced.result_dims[axis] > 1 for axis in result_axes)

    # Reshapes

    def _reshaped(self) -> RowPlan | None:
        if self._batched.keys() != {0}:
            return None
        given = self._batched[0]
        if not (is_op(self._node, *ops.RESHAPES) or self._picks_the_only_row(given)):
            return None
        source, options = self._places_around_reshape(given)
        alone = [option for option in options if option.is_alone]
        is_first_in_memory = source.count_before(self._traced.dims()) == 1
        if alone:
            result = alone[0]
        elif self._node.op_type in ("Squeeze", "Gather") and given.is_alone and is_first_in_memory:
            result = Place(EXTRA_AXIS)  # it drops the batch's axis, which is better kept than merged with another
        else:
            result = _likeliest(options, self._traced.result_dims)
        is_certain = 0 in self._certain and len(alone) == 1 and source == given
        return RowPlan(RowRoute.RESHAPE, {0: source}, [result], is_certain=is_certain)

    def _picks_the_only_row(self, place: Place) -> bool:
        """x[0], of a batch of 1, which is a reshape."""
        traced = self._traced
        if not is_op(self._node, "Gather") or traced.axis() != place.axis:
            return False
        return math.prod(traced.dims(1)) == 1 and traced.dims(0)[place.axis] == 1

    def _places_around_reshape(self, given: Place) -> tuple[Place, list[Place]]:
        """Where the input must have the batch, and where the output may then have it."""
        before = self._traced.dims()
        after = self._traced.result_dims
        in_front = Place(0, 1, before[0]) if before else Place(EXTRA_AXIS)
        is_flatten = self._node.op_type == "Flatten"  # it keeps its attribute, which decides where an axis goes
        source = in_front if is_flatten and given.axis < 0 else given
        options = places_after_reshape(source, self._size, before, after)
        if is_flatten and source.axis >= 0:
            axis = flattened_axis(self._node, source, len(before))
            options = [option for option in options if option.axis == axis]
        if options:
            return source, options
        if self._size > 1:
            raise not_independent(self._node, "cuts across them")
        return in_front, places_after_reshape(in_front, 1, before, after) or [Place(EXTRA_AXIS)]

    # Stacks and indices

    def _stacked(self) -> RowPlan | None:
        """As in Concat(x, y) along the batch: the axis then holds blocks, each of which is a whole batch."""
        node = self._node
        first = next(iter(self._batched.values()))
        if not is_op(node, "Concat", "Split", "Slice", "Tile") or first.axis < 0:
            return None
        joins_batches = node.op_type == "Concat" and self._traced.axis() == first.axis
        if self._batched.keys() != {0} and not joins_batches:
            return None
        block = self._size * first.inner
        stacked_inputs = node.inputs if node.op_type == "Concat" else node.inputs[:1]
        places = []
        for value in (*stacked_inputs, *node.outputs):
            block_count, remainder = divmod(self._traced.trace.dims(value)[first.axis], block)
            if remainder or not block_count:
                return None
            places.append(Place(first.axis, block_count, first.inner))
        inputs = dict(enumerate(places[: len(stacked_inputs)]))
        if any(inputs[index] != place for index, place in self._batched.items()):
            return None
        if node.op_type == "Slice" and not self._slices_from_start_of_a_block(first.axis, block):
            return None
        return RowPlan(RowRoute.STACK, inputs, places[len(stacked_inputs) :])

    def _slices_from_start_of_a_block(self, axis: int, block: int) -> bool:
        stated_start = self._traced.slice_starts()[axis]
        start, _, _ = slice(stated_start, None).indices(self._traced.dims()[axis])
        return self._traced.slice_steps()[axis] == 1 and start % block == 0

    def _indexed(self) -> RowPlan | None:
        own = indexing.own_rows(self._traced, self._batched, self._size)
        return None if own is None else RowPlan(RowRoute.INDEX, own.inputs, [own.output])


def _likeliest(options: list[Place], dims: Sizes) -> Place:
    """A batch between two axes goes in front of the second, as it does of heads; but the last axis holds features."""
    return options[0] if options[-1].axis == len(dims) - 1 else options[-1]
