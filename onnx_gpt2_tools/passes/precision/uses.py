"""How the graph reads a constant: which layers take it as a weight, and along which of its axes they sum.

Exporters often put a Transpose, a Cast, a Split or a Reshape between a weight and its layer. The constant is followed
through those, so each use tells of the axes as they are stored.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import onnx_ir as ir

from ... import ops
from ...graph.values import attribute, full_op_type, is_op
from .arrays import FLOAT, HALF

# A `product` is x @ W with a matrix, and a `lookup` reads a matrix's rows. They, and a `convolution`, read the whole
# weight, so their node can be replaced by one that reads integers. Any `other` reader needs the floats back.
Kind = Literal["product", "lookup", "convolution", "other"]


@dataclass(frozen=True)
class Use:
    node: ir.Node
    index: int  # of the node's input
    kind: Kind
    channel_axis: int = 0  # of the weight as it is stored: the one along which the layer's results differ
    summed_axis: int = 1
    dtype: ir.DataType = FLOAT  # as the node reads it


class _View(NamedTuple):
    """A constant, or what is made of it by moving its values."""

    value: ir.Value
    axes: tuple[int, ...] | None  # the stored axis behind each of its own, unless it was reshaped
    dtype: ir.DataType
    is_whole: bool = True  # at most copied, cast or transposed


def uses_of(value: ir.Value, tensor: ir.TensorProtocol, data: set[ir.Value | None]) -> list[Use | None]:
    """None for each reader that takes no weights. `data` are the values that come from the inputs' contents."""
    as_stored = _View(value, tuple(range(len(tensor.shape))), tensor.dtype)
    return list(_uses(as_stored, data))


def _uses(view: _View, data: set[ir.Value | None]) -> Iterator[Use | None]:
    if view.value.is_graph_output():
        yield None
    for node, index in view.value.uses():
        expected = ops.WEIGHT_INPUTS.get(full_op_type(node))
        if expected and index in expected.inputs:
            yield _use(view, node, index, expected)
        elif views := _views_through(view, node, index, data):
            for further in views:
                yield from _uses(further, data)
        else:
            yield None


def _views_through(view: _View, node: ir.Node, index: int, data: set[ir.Value | None]) -> list[_View]:
    """What the node makes of the view. Nothing, unless it only moves its values."""
    if is_op(node, "Identity"):
        return [view._replace(value=node.outputs[0])]
    if is_op(node, "Cast") and attribute(node, "to") in (FLOAT, HALF):
        return [view._replace(value=node.outputs[0], dtype=ir.DataType(attribute(node, "to")))]
    if is_op(node, "Transpose"):
        return [view._replace(value=node.outputs[0], axes=_transposed(view.axes, node))]
    if not data.isdisjoint(node.outputs):  # the inputs decide which piece is taken, or are joined to it
        return []
    if is_op(node, "Concat") or (is_op(node, *ops.CUTS) and index == 0):
        return [view._replace(value=piece, is_whole=False) for piece in node.outputs]
    if is_op(node, *ops.RESHAPES) and index == 0:
        return [view._replace(value=node.outputs[0], axes=None, is_whole=False)]
    return []


def _transposed(axes: tuple[int, ...] | None, transpose: ir.Node) -> tuple[int, ...] | None:
    if axes is None:
        return None
    order = attribute(transpose, "perm", range(len(axes))[::-1])
    return tuple(axes[axis] for axis in order)


def _use(view: _View, node: ir.Node, index: int, expected: ops.WeightInputs) -> Use:
    if view.axes is None:
        return Use(node, index, "other", dtype=view.dtype)
    rank = len(view.axes)
    channel_axis = view.axes[expected.channel_axis % rank]
    summed_axis = view.axes[expected.summed_axis % rank]
    # The expected axes are those of a right operand. To stand on the left swaps them, and so does transB.
    is_left_operand = index == 0 and expected.channel_axis == -1
    if bool(attribute(node, "transB")) != is_left_operand:
        channel_axis, summed_axis = summed_axis, channel_axis
    # A matrix may be transposed, since its forms choose their own layout anyway.
    is_as_stored = view.is_whole and (rank == 2 or view.axes == tuple(range(rank)))
    kind = _kind(node, index, rank) if is_as_stored else "other"
    return Use(node, index, kind, channel_axis, summed_axis, view.dtype)


def _kind(node: ir.Node, index: int, rank: int) -> Kind:
    if is_op(node, "MatMul", "Gemm") and index == 1 and rank == 2 and not attribute(node, "transA"):
        return "product"
    if is_op(node, "Gather") and rank == 2 and attribute(node, "axis", 0) in (0, -2):
        return "lookup"
    if is_op(node, "Conv"):
        return "convolution"
    return "other"
