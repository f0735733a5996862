"""Spellings for a runtime that reasons about free dims as it loads a model, and refuses what it cannot prove.

Two dims may be equal at every size at which the model runs, as those of an image that is halved and doubled again,
and yet not by any arithmetic. A Slice to the wanted length changes nothing at those sizes, and leaves nothing to prove.
At a size at which the original fails, the result may run.
"""

from __future__ import annotations

import math
from functools import reduce

from onnx_ir import DataType as T

from ...graph.dims import all_fixed, never_negative, vanishes_with
from ...rewriting.site import Replacement, Site
from .magnitudes import fits_int32
from .spelling import spelling


@spelling("Concat of parts cut to the dims of the first", "Concat")
def concat_cut_to_fit(site: Site) -> Replacement:
    first, *others = site.inputs
    rank = site.rank()
    beside = [axis for axis in range(rank) if axis != site.attribute("axis") % rank]
    parts = [first]
    for part in others:
        if axes := [axis for axis in beside if site.dim(part, axis) != site.dim(first, axis)]:
            part = site.op.Slice(part, [0] * len(axes), site.op.Gather(site.op.Shape(first), axes), axes)
        parts.append(part)
    return None if parts == site.inputs else site.copy(parts)


@spelling("Reshape of entries cut to the number wanted", "Reshape")
def reshape_cut_to_fit(site: Site) -> Replacement:
    x, shape = site.inputs
    content = site.shapes[shape].content
    if content is None or all_fixed(content.flat):
        return None
    wanted = list(content.flat)
    volume = math.prod(site.dims() or ())
    for dim in wanted:
        is_zero_only_if_empty = vanishes_with(dim, volume) or not site.shapes.symbols.may_vanish(dim)
        site.require(never_negative(dim) and is_zero_only_if_empty, "its shape may hold a 0 or a -1")
    count = reduce(site.op.Mul, [site.op.Gather(shape, [axis]) for axis in range(len(wanted))])
    return site.copy([site.op.Slice(site.op.Reshape(x, [-1]), [0], count), shape])


@spelling("Squeeze as Gather", "Squeeze")
def squeeze_by_gather(site: Site) -> Replacement:
    axes = site.attribute("axes") or site.fixed(1, "axes")
    site.require(axes, "it names no axes")
    result = site.x
    for axis in sorted((axis % site.rank() for axis in axes), reverse=True):
        result = site.op.Gather(result, 0, axis=axis)
    return result


@spelling("a size that scales a tensor as a plain number", "Mul")
def size_as_number(site: Site) -> Replacement:
    """Such a runtime keeps a size as a formula for as long as it is int64."""
    for size, other in (site.inputs, reversed(site.inputs)):
        content = site.shapes[size].content
        is_free_size = content is not None and not all_fixed(content.flat) and site.has_type(size, T.INT64)
        if is_free_size and site.shapes[other].content is None:
            site.require(fits_int32(site, size), "its size is not known to fit int32")
            return site.op.Mul(other, site.op.Cast(site.cast(size, T.INT32), to=int(T.INT64)))
    return None
