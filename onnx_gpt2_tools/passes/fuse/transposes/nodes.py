"""Which nodes can work on transposed tensors, and what has to change in them for that.

An order is the `perm` of the Transpose that turns a tensor as it is now into what the moved node reads or gives.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from .... import ops
from ....graph import schemas
from ....graph.inferred import NodeView
from ....graph.shapes import Shapes
from ....graph.values import input_at, is_op, use_count

Order = tuple[int, ...]

_ELEMENTWISE = ops.ELEMENTWISE - ops.RANDOM - ops.DROPOUTS  # a seed would give its numbers to other entries
_REDUCTIONS = ops.REDUCTIONS | ops.ARG_REDUCTIONS
_WITH_ONE_AXIS = ops.SOFTMAXES | ops.ARG_REDUCTIONS | {"Concat", "Split"}
_MOVABLE = _ELEMENTWISE | _REDUCTIONS | _WITH_ONE_AXIS | {"Pad", "Slice"}
_ONE_AXIS_SOFTMAX_OPSET = 13
_AXES_INPUT = {"Pad": 3, "Slice": 3} | dict.fromkeys(ops.REDUCTIONS, 1)
_MAX_COPIED_ENTRIES = 4096  # of a constant that others read too, and that the file would then hold twice
# Transpose takes the newer types, of 8 bits and fewer, only in some opsets.
_PLAIN_TYPES = {dtype for dtype in ir.DataType if 0 < dtype <= ir.DataType.DOUBLE} - {ir.DataType.STRING}


@dataclass(frozen=True)
class MovedNode:
    """How a node would look if its operands were transposed by `order`."""

    node: ir.Node
    order: Order
    result_order: Order  # shorter, if the node drops axes
    operands: list[int]  # the positions of the inputs to transpose that are computed
    constants: list[int]  # and of those that are constant
    settings: dict[str, Any]  # new axes or pads, by their name in the op's schema

    @property
    def orders(self) -> dict[ir.Value, Order]:
        """Of the computed tensors that it reads and gives."""
        inputs = (self.node.inputs[position] for position in self.operands)
        read = {value: self.order for value in inputs if value is not None}
        return read | dict.fromkeys(self.node.outputs, self.result_order)


def inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def is_identity(order: Sequence[int]) -> bool:
    return list(order) == sorted(order)


def as_moved(node: ir.Node, order: Order, shapes: Shapes) -> MovedNode | None:
    """None if the node cannot work on operands that are transposed by `order`."""
    if not is_op(node, *_MOVABLE) or not schemas.fits(node, shapes.version(node)):
        return None
    operands = []
    constants = []
    has_many_operands = node.op_type in ops.BROADCASTING or node.op_type == "Concat"
    for position, value in enumerate(node.inputs if has_many_operands else node.inputs[:1]):
        dims = shapes.dims(value)
        if value is None or dims is None or len(dims) > len(order) or shapes[value].dtype not in _PLAIN_TYPES:
            return None
        if all(dim == 1 for dim in dims):
            continue  # it is the same in any order
        if _is_cheap_constant(value, shapes):
            constants.append(position)
        elif len(dims) == len(order):
            operands.append(position)
        else:
            return None

    view = shapes.view(node)
    settings = _settings(view, order)
    if settings is None:
        return None
    result_order = _result_order(view, order, settings)
    for output in node.outputs:
        if shapes.rank(output) != len(result_order) or shapes[output].dtype not in _PLAIN_TYPES:
            return None
    return MovedNode(node, order, result_order, operands, constants, settings)


def _is_cheap_constant(value: ir.Value, shapes: Shapes) -> bool:
    tensor = shapes.tensor(value)
    return tensor is not None and (use_count(value) == 1 or tensor.size <= _MAX_COPIED_ENTRIES)


def _settings(view: NodeView, order: Order) -> dict[str, Any] | None:
    """None if they are not known."""
    op_type = view.node.op_type
    if op_type in _ELEMENTWISE:
        return {}
    if len(view.inputs[0].dims or ()) != len(order):
        return None
    if op_type in ops.SOFTMAXES and view.opset < _ONE_AXIS_SOFTMAX_OPSET:
        return None
    if op_type in _WITH_ONE_AXIS:
        axis = view.attribute("axis", ops.default_axis(op_type, view.opset))
        axes = _new_axes([axis], order)
        return {"axis": axes[0]} if axes else None

    named = view.integers("axes", _AXES_INPUT[op_type])
    if named is None:
        return None
    if not named and op_type == "Pad":
        return _new_pads(view, order)
    if not named and op_type == "Slice":
        named = list(range(_count_of_starts(view)))
    axes = _new_axes(named, order)
    return {"axes": axes} if axes else None


def _new_axes(axes: Sequence[int | None], order: Order) -> list[int]:
    """Where these axes are after the Transpose. Empty if one is out of range."""
    rank = len(order)
    found = [order.index(axis % rank) for axis in axes if axis is not None and -rank <= axis < rank]
    return found if len(found) == len(axes) else []


def _new_pads(view: NodeView, order: Order) -> dict[str, Any] | None:
    pads = view.integers("pads", 1)
    rank = len(order)
    if pads is None or len(pads) != 2 * rank:
        return None
    at_starts = [pads[axis] for axis in order]
    at_ends = [pads[rank + axis] for axis in order]
    return {"pads": at_starts + at_ends}


def _count_of_starts(view: NodeView) -> int:
    """A Slice that names no axes cuts this many from the first on. 0 if it is not known."""
    if input_at(view.node, 1) is None:
        return len(view.attribute("starts", ()))
    return view.inputs[1].size or 0


def _result_order(view: NodeView, order: Order, settings: dict[str, Any]) -> Order:
    if view.node.op_type not in _REDUCTIONS or view.attribute("keepdims", 1):
        return order
    dropped = settings.get("axes") or [settings["axis"]]
    kept = [old for new, old in enumerate(order) if new not in dropped]
    return tuple(sorted(kept).index(old) for old in kept)
