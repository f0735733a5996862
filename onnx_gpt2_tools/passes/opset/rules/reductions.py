"""Softmax and its kin, and the Reduce operators."""

from __future__ import annotations

import onnx_ir as ir

from ....rewriting.site import Replacement, Site
from ..narrowing import compute_in
from .shapes import END


def _only_axis(s: Site, axis: int) -> bool:
    """Whether `axis` is as good as the last: no dim after it is longer than 1."""
    dims = s.dims()
    return axis == -1 or (bool(dims) and all(dim == 1 for dim in (dims or [])[axis:][1:]))


def softmax_13(s: Site) -> Replacement:
    """Before 13 it works on all axes from `axis` on, taken as one. Since, on `axis` alone."""
    axis = s.attribute("axis")
    if not _only_axis(s, axis):
        [flat] = s.copy([s.op.Flatten(s.x, axis=axis)], axis=-1)
        return s.op.Reshape(flat, s.op.Shape(s.x), opset=14, allowzero=1)
    s.set(axis=axis)
    return None


def softmax_before_13(s: Site) -> Replacement:
    axis = s.attribute("axis")
    if _only_axis(s, axis):
        s.set(axis=axis)
        return None
    if s.dims() is not None or s.node.op_type == "Hardmax":
        swap = list(range(s.rank()))
        swap[axis], swap[-1] = swap[-1], swap[axis]
        return s.op.Transpose(*s.copy([s.op.Transpose(s.x, perm=swap)], axis=-1), perm=swap)
    shifted = s.op.Sub(s.x, s.op.ReduceMax(s.x, axes=[axis]))
    powers = s.op.Exp(shifted)
    total = s.op.ReduceSum(powers, axes=[axis])
    return s.op.Div(powers, total) if s.node.op_type == "Softmax" else s.op.Sub(shifted, s.op.Log(total))


def axes_to_attribute(s: Site) -> Replacement:
    """Also for Squeeze and Unsqueeze."""
    axes, noop = s.fixed(1, "axes"), s.pop("noop_with_empty_axes", s.node.op_type == "Unsqueeze")
    if axes or not noop:
        s.set(axes=axes or None)
        s.set_inputs(s.x)
        return None
    match s.node.op_type:  # a reduction over no axis still applies the operator's other steps
        case "ReduceL1" | "ReduceL2":
            return s.op.Abs(s.x)
        case "ReduceSumSquare":
            return s.op.Mul(s.x, s.x)
        case "ReduceLogSum":
            return s.op.Log(s.x)
        case _:
            return s.x


def without_integers(s: Site) -> Replacement:
    """The newer version takes floats only."""
    if s.is_integer(s.x):
        return compute_in(s, {"T": ir.DataType.FLOAT if s.node.op_type == "Erf" else ir.DataType.DOUBLE})
    return None


def arg_before_12(s: Site) -> Replacement:
    """The last index of the extreme is the first one of the reversed axis, counted from the end."""
    if s.pop("select_last_index"):
        axis = s.attribute("axis")
        [index] = s.copy([s.op.Slice(s.x, [-1], [-END], [axis], [-1])])
        return s.op.Sub(s.op.Sub(s.op.Gather(s.op.Shape(s.x), axis), 1), index)
    return None
