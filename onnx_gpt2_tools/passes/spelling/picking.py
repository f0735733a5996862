"""Spellings of the ops that pick entries out of a tensor, or add some around it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from ...rewriting.site import Replacement, Site
from .axes import END, fixed_length
from .spelling import spelling


@spelling("Slice with ends inside the tensor", "Slice", form="far-ends")
def slice_within(site: Site) -> Replacement:
    """Slice(x, 0, 1000000000)  ->  Slice(x, 0, Min(1000000000, length))"""
    ends = site.constant(site.input(2))
    if ends is None:
        return None
    to_the_end = np.iinfo(ends.dtype).max
    axes = site.fixed(3, "axes") or range(len(ends))
    steps = site.fixed(4, "steps") or [1] * len(ends)
    parts = []
    is_changed = False
    for end, axis, step in zip(ends.tolist(), axes, steps):
        length = site.dim(site.x, axis)
        is_inside = end <= length if isinstance(length, int) else end <= 0 or end == to_the_end
        if is_inside or step < 0:
            parts.append(site.const([end]))
        else:
            parts.append(site.op.Min([end], site.size(site.x, axis)))
            is_changed = True
    if not is_changed:
        return None
    starts = site.cast(site.input(1), T.INT64)
    return site.op.Slice(site.x, starts, site.op.Concat(*parts, axis=0), list(axes), steps)


@spelling("negative pads as a Slice", "Pad", form="negative-pads")
def crop_by_slice(site: Site) -> Replacement:
    given = site.input(1)
    pads = None if given is None else site.folded(given)
    if pads is None or pads.min() >= 0:
        return None
    before, after = np.split(np.maximum(-pads, 0), 2)
    axes = site.fixed(3, "axes") or list(range(len(before)))

    def cropped(value: ir.Value) -> ir.Value:
        return site.op.Slice(value, before, np.where(after > 0, -after, END), axes)

    def padded(value: ir.Value) -> ir.Value:
        if pads.max() <= 0:
            return value
        return site.copy([value, np.maximum(pads, 0), site.input(2), site.fixed(3, "axes")])[0]

    if site.attribute("mode") == "constant":  # a crop may reach into the padding of the other side
        return cropped(padded(site.x))
    return padded(cropped(site.x))  # an edge or a reflection is that of what is left


@spelling("computed pads as a Pad and a Slice", "Pad")
def crop_computed_by_slice(site: Site) -> Replacement:
    """Pads that follow a length, as `length - window` does, are negative on a short input."""
    pads = site.input(1)
    if pads is None or site.folded(pads) is not None:
        return None
    site.require(site.attribute("mode") == "constant" and site.input(3) is None, "it has another mode, or names axes")
    op = site.op
    rank = site.rank()
    added = op.Where(op.Less(pads, [0]), [0], pads)
    cropped = op.Sub(added, pads)
    [padded] = site.copy([site.x, added, site.input(2)])
    starts = op.Slice(cropped, [0], [rank])
    ends = op.Sub(op.Shape(padded), op.Slice(cropped, [rank], [2 * rank]))
    return op.Slice(padded, starts, ends, list(range(rank)))


@spelling("GatherND as Gather", "GatherND")
def gather_nd(site: Site) -> Replacement:
    """The axes that it indexes are merged into one, and each index becomes a position on that."""
    x, indices = site.inputs
    site.require(not site.attribute("batch_dims"), "it has batch dims")
    last = site.rank(indices) - 1
    depth = fixed_length(site, indices, last)
    position = None
    for axis in range(depth):
        length = site.op.Gather(site.op.Shape(x), axis)
        index = site.op.Gather(indices, axis, axis=last)
        index = site.op.Where(site.op.Less(index, 0), site.op.Add(index, length), index)
        position = index if position is None else site.op.Add(site.op.Mul(position, length), index)
    rest = [fixed_length(site, x, axis) for axis in range(depth, site.rank())]
    site.require(0 not in rest, "its entries are empty")
    return site.op.Gather(site.op.Reshape(x, [-1, *rest]), position, axis=0)


@spelling("ReverseSequence as GatherElements", "ReverseSequence")
def reverse_sequence(site: Site) -> Replacement:
    """Step t of a row comes from step length - 1 - t, and the padding stays where it is."""
    x, lengths = site.inputs
    time_axis = site.attribute("time_axis")
    shape = site.op.Shape(x)
    steps = _on_axis(site, site.op.Range(0, site.op.Gather(shape, time_axis), 1), time_axis)
    lengths = _on_axis(site, lengths, site.attribute("batch_axis"))
    mirrored = site.op.Sub(site.op.Sub(lengths, 1), steps)
    sources = site.op.Where(site.op.Less(steps, lengths), mirrored, steps)
    return site.op.GatherElements(x, site.op.Expand(sources, shape), axis=time_axis)


def _on_axis(site: Site, vector: ir.Value, axis: int) -> ir.Value:
    return site.op.Unsqueeze(vector, axes=[other for other in range(site.rank()) if other != axis])


@spelling("Compress as Gather", "Compress")
def compress(site: Site) -> Replacement:
    kept = np.flatnonzero(site.fixed(1, "condition"))
    axis = site.attribute("axis")
    if axis is None:
        return site.op.Gather(site.op.Reshape(site.x, [-1]), kept, axis=0)
    return site.op.Gather(site.x, kept, axis=axis)


@spelling("OneHot as Equal and Where", "OneHot")
def one_hot(site: Site) -> Replacement:
    """A negative index counts from the end, and one that is out of range matches no class."""
    site.require(site.source >= 11, "it needs opset 11")
    depth = int(site.fixed(1, "depth")[0])
    rank = site.rank() + 1
    axis = site.attribute("axis") % rank
    indices = site.op.Unsqueeze(site.cast(site.x, T.INT64), axes=[axis])
    indices = site.op.Where(site.op.Less(indices, 0), site.op.Add(indices, depth), indices)
    classes = np.arange(depth).reshape([depth] + [1] * (rank - 1 - axis))
    off, on = (site.op.Gather(site.input(2), place) for place in (0, 1))
    return site.op.Where(site.op.Equal(indices, classes), on, off)
