"""Spellings of the ops that read or change only dims."""

from __future__ import annotations

import math
from functools import reduce

from ...graph.dims import never_negative
from ...ops.inputs import MEASURES
from ...rewriting.site import Replacement, Site
from .axes import fixed_length
from .spelling import spelling


@spelling("Reshape without allowzero", "Reshape", form="allowzero")
def without_allowzero(site: Site) -> None:
    """With allowzero a 0 in the shape is a size, and without it a copy of the input's dim on that axis."""
    if not site.attribute("allowzero"):
        return
    entries = site.shapes[site.input(1)].content
    if entries is None:
        site.decline("its shape is unknown, and may hold a 0")
    wanted = list(entries.flat)
    given = site.dims() or ()
    if -1 not in wanted:  # allowzero forbids a 0 beside a -1
        doubtful = [dim for axis, dim in enumerate(wanted) if (dim,) != given[axis : axis + 1]]
        site.require(not site.shapes.symbols.may_vanish(*doubtful), "a dim of its result may be 0")
        if not all(never_negative(dim - 1) for dim in doubtful):
            site.space.log.note("allowzero was dropped where only an empty input of the model could make a dim 0.")
    site.set(allowzero=None)


@spelling("Flatten as Reshape", "Flatten")
def flatten(site: Site) -> Replacement:
    rank = site.rank()
    dims = site.dims() or ()
    axis = site.attribute("axis")
    rows = math.prod(dims[:axis])
    columns = math.prod(dims[axis:])
    if isinstance(columns, int) and columns > 0:
        return site.op.Reshape(site.x, [-1, columns])
    if isinstance(rows, int) and rows > 0:
        return site.op.Reshape(site.x, [rows, -1])
    sizes = [site.size(site.x, index) for index in range(rank)]
    sides = [reduce(site.op.Mul, side) for side in (sizes[:axis], sizes[axis:])]
    return site.op.Reshape(site.x, site.op.Concat(*sides, axis=0), allowzero=1)


@spelling("Squeeze with its axes named", "Squeeze", form="unnamed-axes")
def squeeze_with_axes(site: Site) -> Replacement:
    if site.input(1) is not None or site.attribute("axes"):
        return None
    axes = [axis for axis in range(site.rank()) if fixed_length(site, site.x, axis) == 1]
    return site.op.Squeeze(site.x, axes=axes) if axes else site.x


@spelling("fixed dims as a constant", *sorted(MEASURES))
def fixed_dims(site: Site) -> Replacement:
    known = site.shapes[site.node.outputs[0]].as_array()
    site.require(known is not None, "it reads a free dim")
    return site.const(known)
