"""Pooling, recurrent layers, Gemm and signal processing."""

from __future__ import annotations

import onnx_ir as ir

from ....rewriting.site import Replacement, Site, require

_TO_THE_END = 2**63 - 1


def without_dilations(s: Site) -> None:
    if set(s.attribute("dilations", [1])) == {1}:
        s.set(dilations=None)


def average_pool_before_19(s: Site) -> None:
    """With a stride over the kernel, SAME can ask for negative pads. ONNX Runtime crops since 19, and failed before."""
    without_dilations(s)
    mode, kernel = s.attribute("auto_pad"), s.attribute("kernel_shape")
    if not mode.startswith("SAME"):
        if not any(s.attribute("pads", [])):  # else a window over the end of a short input would count the overhang
            s.set(count_include_pad=None)
        return
    strides = s.attribute("strides", [1] * len(kernel))
    crops = [
        [_crop(rest, size, stride, mode) for rest in range(stride)]
        for size, stride in zip(kernel, strides, strict=True)
    ]
    if set(kernel) == {1} and not any(start for bounds in crops for start, _ in bounds):
        if set(strides) != {1}:
            count = len(kernel)
            s.set_inputs(s.op.Slice(s.x, [0] * count, [_TO_THE_END] * count, list(range(2, 2 + count)), strides))
            s.set(strides=[1] * count)
        return
    x = s.x
    for axis, bounds in enumerate(crops, 2):
        if isinstance(length := s.dim(s.x, axis), int):
            bounds = [bounds[length % len(bounds)]]
        if set(bounds) != {(0, _TO_THE_END)}:
            starts, ends = map(list, zip(*bounds))
            if len(bounds) > 1:
                rest = s.op.Mod(s.size(s.x, axis), [len(bounds)])
                starts, ends = s.op.Gather(starts, rest), s.op.Gather(ends, rest)
            x = s.op.Slice(x, starts, ends, [axis])
    s.set_inputs(x)


def _crop(rest: int, kernel: int, stride: int, mode: str) -> tuple[int, int]:
    """The start and end of what the windows cover, on a length that leaves `rest` when divided by the stride."""
    spare = max(0, (rest or stride) - kernel)
    start = max(0, spare - (mode == "SAME_LOWER")) // 2
    return start, start - spare or _TO_THE_END


def pool_before_22(s: Site) -> None:
    """Since 22, ceil_mode drops a last window that starts in the padding. Floor mode with more padding does too."""
    is_same = s.attribute("auto_pad").startswith("SAME")
    if is_same and set(s.attribute("dilations", [1])) == {1}:
        s.set(ceil_mode=None)  # SAME fixes the size by itself, but older shape inference rounds up once more
    if is_same or not s.attribute("ceil_mode"):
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
        s.set(ceil_mode=None, auto_pad=None, pads=[*pads[:count], *ends])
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
