"""Pooling, recurrent layers, Gemm and signal processing."""

from __future__ import annotations

import onnx_ir as ir

from ....rewriting.site import Replacement, Site, require


def without_dilations(s: Site) -> None:
    if set(s.attribute("dilations", [1])) == {1}:
        s.set(dilations=None)


def pool_before_22(s: Site) -> None:
    """Since 22, ceil_mode drops a last window that starts in the padding. Floor mode with more padding does too."""
    if not s.attribute("ceil_mode") or s.attribute("auto_pad") != "NOTSET":
        return
    kernel = s.attribute("kernel_shape")
    count = len(kernel)
    pads, strides = s.attribute("pads", [0] * 2 * count), s.attribute("strides", [1] * count)
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, s.attribute("dilations", [1] * count))]
    ends, drops = [], False
    for axis, (span, stride, before, after) in enumerate(zip(spans, strides, pads, pads[count:])):
        if isinstance(length := s.dim(s.x, 2 + axis), int):
            last_start = -((span - length - before - after) // stride) * stride
            dropped = last_start >= length + before
            ends.append(after if dropped else last_start + span - length - before)
        else:
            dropped = after + stride > span
            ends.append(min(after + stride, span) - 1)
        drops |= dropped
    if drops:
        same_divisor = ends == pads[count:] or not s.attribute("count_include_pad") or not any(pads)
        fits = all(end < size for end, size in zip(ends, kernel))
        require(same_divisor and fits, "older opsets keep a last window that starts in the padding")
        s.set(ceil_mode=None, pads=[*pads[:count], *ends])
        if not any(pads):
            s.set(count_include_pad=None)


def recurrent_before_14(s: Site) -> Replacement:
    """layout=1 puts the batch first."""
    if s.pop("layout"):
        inputs = s.inputs
        for index in (0, 5, 6):  # X, initial_h, initial_c
            if s.input(index) is not None:
                inputs[index] = s.op.Transpose(inputs[index], perm=[1, 0, 2])
        y, *states = s.copy(inputs)
        return (s.op.Transpose(y, perm=[2, 0, 1, 3]), *(s.op.Transpose(state, perm=[1, 0, 2]) for state in states))
    return None


def gemm_before_29(s: Site) -> Replacement:
    """A had to be a matrix."""
    a, b, c = s.first_inputs(3)
    c = c if s.attribute("beta") else None
    if len(s.dims() or ()) == 2:
        s.set_inputs(a, b, c)
        return None
    if s.attribute("transA") and (rank := s.rank()) > 1:
        a = s.op.Transpose(a, perm=[*range(rank - 2), rank - 1, rank - 2])

    def scaled(value: ir.Value, factor: float) -> ir.Value:
        require(factor % 1 == 0 or s.dtype().is_floating_point(), "it scales integers by a fraction")
        return value if factor == 1 else s.op.Mul(value, s.like(factor))

    y = scaled(s.op.MatMul(a, s.op.Transpose(b) if s.attribute("transB") else b), s.attribute("alpha"))
    return y if c is None else s.op.Add(y, scaled(c, s.attribute("beta")))


def dft_20(s: Site) -> None:
    """The axis became an input, and its default moved from 1 to -2."""
    s.set_inputs(*s.first_inputs(2), s.pop("axis"))


def dft_before_20(s: Site) -> None:
    [axis] = s.fixed(2, "axis") or [-2]
    s.set(axis=axis if axis >= 0 or s.dims() is None else axis + s.rank())
    s.set_inputs(*s.first_inputs(2))
