"""What goes into and comes out of the subgraphs of If, Loop, Scan and SequenceMap."""

from __future__ import annotations

import onnx_ir as ir

from .inferred import Inferred, NodeView

_SCAN_WITHOUT_BATCH = 9  # the opset; before it, Scan's tensors have a batch axis in front


def body_input(holder: NodeView, index: int) -> Inferred:
    """What is known of an input of the subgraph of the node `holder`."""
    outer = holder.inputs[index] if index < len(holder.inputs) else Inferred()
    match holder.node.op_type:
        case "Loop" if index == 0:  # the turn's number
            return Inferred(ir.DataType.INT64)
        case "Loop" if index == 1:  # whether to go on
            return Inferred(ir.DataType.BOOL)
        case "Loop":  # what it carries may change shape from one turn to the next
            return Inferred.of_type(outer.type)
        case "SequenceMap" if isinstance(type_ := outer.type, ir.SequenceType):
            return Inferred.of_type(type_.elem_type)
        case "Scan" if holder.opset >= _SCAN_WITHOUT_BATCH:
            return _scan_input(holder, index, outer)
    return Inferred()


def _scan_input(scan: NodeView, index: int, outer: Inferred) -> Inferred:
    """A state comes in whole, and a scanned input without the axis that is scanned."""
    place = index - _state_count(scan)
    if place < 0:
        return Inferred(outer.dtype, outer.dims)
    if not outer.dims:
        return Inferred(outer.dtype)
    axes = scan.attribute("scan_input_axes", ())
    axis = axes[place] % len(outer.dims) if place < len(axes) else 0
    return Inferred(outer.dtype, outer.dims[:axis] + outer.dims[axis + 1 :])


def holder_outputs(holder: NodeView, bodies: list[list[Inferred]]) -> list[Inferred]:
    """`bodies` holds the outputs of each subgraph."""
    outputs = range(len(holder.node.outputs))
    match holder.node.op_type:
        case "If":
            return [_of_both_branches(holder, index, *pair) for index, *pair in zip(outputs, *bodies)]
        case "Loop":
            return [_of_loop(holder, index, known) for index, known in zip(outputs, bodies[0][1:])]
        case "Scan" if holder.opset >= _SCAN_WITHOUT_BATCH:  # unlike a Loop, it fails if a state changes shape
            states = [Inferred(known.dtype, known.dims) for known in holder.inputs[: _state_count(holder)]]
            stacks = [_stacked(holder, index, known) for index, known in zip(outputs, bodies[0])]
            return states + stacks[len(states) :]
        case "SequenceMap":
            return [Inferred.of_type(known.type and ir.SequenceType(known.type)) for known in bodies[0]]
    return []


def _of_loop(loop: NodeView, index: int, known: Inferred) -> Inferred:
    """After no turn at all, ONNX Runtime gives a stack of rank 1 unless it knows the rank of a row."""
    is_carried = index < len(loop.inputs) - 2
    declared = loop.attribute("body").outputs[index + 1].shape
    return Inferred.of_type(known.type) if is_carried or declared is None else _stacked(loop, index, known)


def _state_count(scan: NodeView) -> int:
    return max(0, len(scan.inputs) - scan.attribute("num_scan_inputs"))


def _of_both_branches(holder: NodeView, index: int, one: Inferred, other: Inferred) -> Inferred:
    if one.dims is None or other.dims is None or len(one.dims) != len(other.dims):
        return Inferred.of_type(one.type or other.type)
    # What one branch implies about a size need not hold when the other runs, so only agreement counts.
    dims = zip(one.dims, other.dims, holder.unknown_dims(len(one.dims), index))
    return Inferred(one.dtype or other.dtype, tuple(ours if ours == theirs else new for ours, theirs, new in dims))


def _stacked(holder: NodeView, index: int, row: Inferred) -> Inferred:
    """Only the rank is kept: after no turn at all, the sizes are whatever the runtime makes up."""
    return Inferred(row.dtype, None if row.dims is None else holder.unknown_dims(len(row.dims) + 1, index))
