"""Operators that move data or read shapes."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
import onnx_ir as ir

from ....graph.dims import Dim
from ....graph.values import producer
from ....rewriting.site import Replacement, Site, require

END = np.iinfo(np.int64).max


def slice_10(s: Site) -> None:
    s.set_inputs(s.x, s.pop("starts"), s.pop("ends"), s.pop("axes") or None)


def top_k_10(s: Site) -> None:
    s.set_inputs(s.x, [s.pop("k")])


def pad_11(s: Site) -> None:
    value = s.pop("value")
    s.set_inputs(s.x, s.pop("pads"), s.like(value) if value and s.attribute("mode") == "constant" else None)


def split_18(s: Site) -> None:
    if s.input(1) is None:
        s.set(num_outputs=len(s.node.outputs))


def reshape_before_14(s: Site) -> Replacement:
    """Without allowzero, a 0 in the shape copies the input's dim. So a 0 must be spelt another way."""
    shape = s.input(1)
    if not s.pop("allowzero"):
        return None
    given, wanted = s.dims() or (), _entries(s, shape)
    if -1 in (wanted or ()) or (given and all(map(_is_size, given))):
        return None  # no 0 can occur
    entries = [None, None] if wanted is None else wanted
    doubtful = [dim for axis, dim in enumerate(entries) if not _is_size(dim) and (dim,) != given[axis : axis + 1]]
    if not doubtful:
        return None
    single = len(doubtful) == 1 and sum(not _is_size(dim) for dim in entries) == 1
    spelt, emptying = s.once(("without zeros", shape, single), lambda: _without_zeros(s, shape, single))
    if not single:
        return s.op.Expand(s.op.Reshape(s.x, spelt), emptying)
    s.set_inputs(s.x, spelt)
    return None


def _is_size(dim: Dim | None) -> bool:
    """Whether it is fixed, and not 0."""
    return isinstance(dim, int) and dim != 0


def _without_zeros(s: Site, shape: ir.Value, single: bool) -> tuple[ir.Value, ir.Value | None]:
    """The shape with its first 0 as -1 and any other as 1, and a shape that broadcasts those 1s to 0."""
    if (fixed := s.constant(shape)) is not None:
        spelt = np.maximum(fixed, 1)
        spelt[np.argmin(fixed)] = -1
        return s.const(spelt), s.const(np.minimum(fixed, 1))
    is_zero = s.op.Equal(shape, 0)
    if single:
        return s.op.Where(is_zero, -1, shape), None
    zeros = s.cast(is_zero, ir.DataType.INT64)
    stand_in = s.op.Where(s.op.Equal(s.op.CumSum(zeros, 0), 1), -1, 1)
    return s.op.Where(is_zero, stand_in, shape), s.op.Sub(1, zeros)


def _entries(s: Site, vector: ir.Value) -> list[Dim | None] | None:
    """What is known of each entry of a shape vector. None if even its length is unknown."""
    if (content := s.shapes[vector].content) is not None:
        return list(content.flat)
    if node := producer(vector, "Concat"):
        parts = [_entries(s, part) for part in node.inputs if part is not None]
        return None if None in parts else [entry for part in parts for entry in part or ()]
    length = s.dim(vector, 0)
    return [None] * length if isinstance(length, int) else None


def shape_before_15(s: Site) -> Replacement:
    start, end = s.pop("start"), s.pop("end", END)
    if (start, end) != (0, END):
        return s.op.Slice(s.op.Shape(s.x), [start], [end])
    return None


def split_before_18(s: Site) -> None:
    """Before 18 the parts are equal or given. Since, the last may be smaller."""
    if (parts := s.pop("num_outputs")) is None or s.input(1) is not None:
        return
    length = s.dim(s.x, s.attribute("axis"))
    if not isinstance(length, int):
        total = s.size(s.x, s.attribute("axis"))
        chunk = s.op.Div(s.op.Add(total, parts - 1), parts)
        last = s.op.Sub(total, s.op.Mul(chunk, parts - 1))
        s.set_inputs(s.x, s.op.Concat(*[chunk] * (parts - 1), last, axis=0))
    elif length % parts:
        size = -(-length // parts)
        s.set_inputs(s.x, [size] * (parts - 1) + [length - size * (parts - 1)])


def split_before_13(s: Site) -> Replacement:
    sizes = s.input(1)
    if sizes is None or ((fixed := s.folded(sizes)) is not None and (fixed >= 0).all()):
        s.set(split=s.fixed(1, "split") or None)
        s.set_inputs(s.x)
        return None
    ends = s.op.CumSum(sizes, 0)
    edges = [s.const([0]), *(s.op.Gather(ends, [part]) for part in range(len(s.node.outputs)))]
    return [s.op.Slice(s.x, start, end, [s.attribute("axis")]) for start, end in pairwise(edges)]


def spread(s: Site, values: ir.Value, axes: list[int], fill: ir.Value) -> ir.Value:
    """`fill`, one or two entries for each axis, with `values` written at those of `axes`."""
    rank, base, given = s.rank(), s.constant(fill), s.constant(values)
    places = [axis % rank + half for half in range(0, rank if base is None else len(base), rank) for axis in axes]
    if base is None or given is None:
        return s.op.ScatterElements(fill, places, values)
    base = base.copy()
    base[places] = given
    return s.const(base)


def pad_before_18(s: Site) -> None:
    x, pads, value, axes = s.first_inputs(4)
    if axes is None:
        return
    if s.folded(axes) is not None and s.dims() is not None:
        full = spread(s, pads, s.fixed(3, "axes"), s.const([0, 0] * s.rank()))
    else:
        zeros = s.op.Mul(s.op.Shape(x), 0)
        halves = s.op.Split(pads, outputs=2)
        full = s.op.Concat(*(s.op.ScatterElements(zeros, axes, half) for half in halves), axis=0)
    s.set_inputs(x, full, value)


def pad_before_19(s: Site) -> Replacement:
    """Wrapping is a Gather along each padded axis."""
    if s.attribute("mode") != "wrap":
        return None
    pads, axes = s.fixed(1, "pads"), s.fixed(3, "axes")
    require(min(pads) >= 0, "older opsets have no mode=wrap, and its pads are negative")
    result, half = s.x, len(pads) // 2
    for axis, before, after in zip(axes or range(half), pads[:half], pads[half:]):
        if before or after:
            length = s.op.Gather(s.op.Shape(s.x), axis)
            result = s.op.Gather(result, s.op.Mod(s.op.Range(-before, s.op.Add(length, after), 1), length), axis=axis)
    return result


def trilu(s: Site) -> Replacement:
    x, k = s.first_inputs(2)
    shape = s.op.Shape(x)
    rows, columns = (s.op.Range(0, s.op.Gather(shape, axis), 1) for axis in (-2, -1))
    diagonal = s.op.Unsqueeze(rows if k is None else s.op.Add(rows, k), [1])
    outside = s.op.Less(columns, diagonal) if s.attribute("upper") else s.op.Greater(columns, diagonal)
    if s.has_type(x, ir.DataType.BOOL):  # runtimes have no Where for bool
        return s.op.And(x, s.op.Not(outside))
    return s.op.Where(outside, s.like(0), x)


def space_to_depth_before_28(s: Site) -> Replacement:
    """CRD is DCR with the channels in another order."""
    if s.pop("mode") == "CRD":
        cells = s.attribute("blocksize") ** 2
        order = s.op.Range(0, s.op.Mul(s.op.Gather(s.op.Shape(s.x), 1), cells), 1)
        order = s.op.Reshape(s.op.Transpose(s.op.Reshape(order, [cells, -1])), [-1])
        return s.op.Gather(s.copy([s.x])[0], order, axis=1)
    return None


def gather_nd_before_12(s: Site) -> None:
    """Batch dims become leading coordinates of each index."""
    if not (batch_dims := s.pop("batch_dims")):
        return
    x, indices = s.first_inputs(2)
    rank, shape = s.rank(indices), s.op.Shape(indices)
    column = s.op.Concat(s.op.Slice(shape, [0], [-1]), [1], axis=0)
    positions = (s.op.Range(0, s.op.Gather(shape, axis), 1) for axis in range(batch_dims))
    leading = [
        s.op.Expand(s.op.Unsqueeze(position, axes=[other for other in range(rank) if other != axis]), column)
        for axis, position in enumerate(positions)
    ]
    s.set_inputs(x, s.op.Concat(*leading, indices, axis=-1))


def indices_before_29(s: Site) -> None:
    x, indices, updates = s.first_inputs(3)
    s.set_inputs(x, s.cast(indices, ir.DataType.INT64), updates)
