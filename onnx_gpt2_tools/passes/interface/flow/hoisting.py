"""Moves a selection, such as a Slice or a Gather along one axis, up the graph, so that less is computed to be dropped.

    Slice(Add(MatMul(x, w), bias), tokens)  ->  Add(MatMul(Slice(x, tokens), w), bias)

A selection can pass a node along one of its lanes: an axis along which the node works slice by slice. It stops below
a node that mixes the axis, or whose result something else reads whole. Lanes are read off a trace, which has the dims
on one feed, so a selection also stops wherever another feed could have other lanes.
"""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from .... import ops
from ....graph.editor import Builder, Editor
from ....graph.shapes import Shapes
from ....graph.values import constant_tensor, full_op_type, is_op, is_random, is_used
from .lanes import Lane, lanes
from .operands import operands, stated_sizes
from .trace import Trace
from .traced_node import TracedNode

Select = Callable[[Builder, ir.Value, int], ir.Value]  # builds the selection from a value, along an axis that stays
InputAxes = dict[int, int]  # by the index of a node's input, the axis along which it is selected from


def hoist(reader: ir.Node, axis: int, select: Select, trace: Trace | None, editor: Editor) -> list[ir.Node]:
    """Make `reader` get only a selection along this axis of its first input, and make that as early as can be.

    Returns the nodes that now work on the selection alone. There are none without a trace. A free axis must be
    longer than 1 in the trace, or an input that is broadcast along it could not be told from the others.
    """
    selecting = {reader: {0: axis}}
    if trace is not None:
        _add_passable_nodes(selecting, trace)
    selections: dict[tuple[ir.Value, int], ir.Value] = {}
    for node in reversed(selecting):  # first to last, so that a selection comes before all that share it
        for index, input_axis in selecting[node].items():
            value = operands(node)[index]
            if value.producer() in selecting:
                continue
            if (value, input_axis) not in selections:
                selections[value, input_axis] = select(editor.before(node), value, input_axis)
            node.replace_input_with(index, selections[value, input_axis])
    passed = [node for node in selecting if node is not reader]
    for node in passed:
        for value in node.outputs:
            value.shape = None
    return passed


def _add_passable_nodes(selecting: dict[ir.Node, InputAxes], trace: Trace) -> None:
    """Last to first, so that all the readers of a node have been decided before it."""
    shapes = Shapes(trace.tracer.model)
    for node in reversed(trace.tracer.model.graph):
        if node in selecting or not (wanted := _wanted_axes(node, selecting)):
            continue
        traced = TracedNode(node, trace)
        lane = _lane_to(traced, wanted)
        if lane is not None and (input_axes := _input_axes(traced, lane, shapes)):
            selecting[node] = input_axes


def _wanted_axes(node: ir.Node, selecting: dict[ir.Node, InputAxes]) -> dict[int, int] | None:
    """By the index of each used output, the axis along which all its readers select. None if they do not all do so."""
    wanted = {}
    for index, value in enumerate(node.outputs):
        if not is_used(value):
            continue
        if value.is_graph_output():
            return None
        axes = {selecting.get(reader, {}).get(position) for reader, position in value.uses()}
        axis = axes.pop()
        if axis is None or axes:
            return None
        wanted[index] = axis
    return wanted


def _lane_to(traced: TracedNode, wanted: dict[int, int]) -> Lane | None:
    """The lane that leads to these axes of the outputs, if the node can use it as it stands, on any feed."""
    if is_random(traced.node) or not _has_fixed_settings(traced):
        return None
    if not all(traced.trace.has_dims(value) for value in operands(traced.node).values()):
        return None
    for lane in lanes(traced) or ():
        if wanted.items() <= dict(enumerate(lane.outputs)).items():
            has_bounds_there = is_op(traced.node, "Slice") and lane.result_axis in traced.sliced_axes()
            return None if has_bounds_there else lane
    return None


def _has_fixed_settings(traced: TracedNode) -> bool:
    """False if the node states its result's dims, or if the inputs that say where it works are computed."""
    node = traced.node
    if stated_sizes(node) is not None:
        return False
    if is_op(node, "Slice"):
        settings = node.inputs[3:]  # its axes; bounds may vary, as only other axes are passed
    elif is_op(node, "Squeeze", "Unsqueeze", "Pad", "DFT", *ops.REDUCTIONS, *ops.CUMULATIVE):
        settings = node.inputs[1:]
    else:
        settings = node.inputs[ops.SIZE_INPUTS.get(full_op_type(node), slice(0))]
    return all(value is None or constant_tensor(value) is not None for value in settings)


def _input_axes(traced: TracedNode, lane: Lane, shapes: Shapes) -> InputAxes | None:
    """The inputs on the lane that must be selected from. None if that cannot be done to one of them."""
    lane_axes = {index: axis for index, axis in lane.inputs.items() if index in operands(traced.node) and axis >= 0}
    length = max((traced.dims(index)[axis] for index, axis in lane_axes.items()), default=0)
    input_axes = {}
    for index, axis in lane_axes.items():
        value = traced.input(index)
        if traced.dims(index)[axis] == length:
            if not _can_be_selected_from(traced.trace.dtype(value)):
                return None
            input_axes[index] = axis
        elif not _is_always_broadcast(value, axis, shapes):
            return None
    return input_axes


def _is_always_broadcast(value: ir.Value, axis: int, shapes: Shapes) -> bool:
    dims = shapes.dims(value)
    return dims is not None and dims[axis] == 1


def _can_be_selected_from(dtype: ir.DataType | None) -> bool:
    """Slice and Gather take no floats of 8 bits, and nothing narrower."""
    if dtype is None or dtype.is_string():
        return True
    least_bits = 16 if dtype.is_floating_point() else 8
    return dtype.bitwidth >= least_bits
