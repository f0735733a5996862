"""GridSample as GatherElements, for an image or a volume of fixed size.

The grid names points between the pixels. Along each axis a point has one or two *taps*: the pixels beside it, each
with a weight. Its value is the weighted sum over every way to choose one tap on each axis.
"""

from __future__ import annotations

import itertools
import math
from functools import reduce
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir import DataType as T

from ...rewriting.site import Replacement, Site
from .axes import fixed_length
from .spelling import spelling


class _Tap(NamedTuple):
    """Each has the dims [batch, 1, points]."""

    offset: ir.Value  # that it adds to a position in the flattened image
    is_inside: ir.Value
    weight: ir.Value


@spelling("GridSample as a weighted GatherElements", "GridSample")
def grid_sample(site: Site) -> Replacement:
    x, grid = site.inputs
    site.require(site.has_type(x, T.FLOAT) and site.has_type(grid, T.FLOAT), "it samples another type than float32")
    site.require("cubic" not in site.attribute("mode"), "it is cubic")
    site.require(site.attribute("padding_mode") != "reflection", "it pads by reflection")
    lengths = [fixed_length(site, x, axis) for axis in range(2, site.rank())]
    pixels = site.op.Reshape(x, [0, 0, math.prod(lengths)])
    points = site.op.Transpose(site.op.Reshape(grid, [0, -1, len(lengths)]), perm=[0, 2, 1])
    over_channels = site.op.Concat([1], site.size(x, 1), [1], axis=0)

    taps_by_axis = []
    for axis, length in enumerate(lengths):
        coordinate = site.op.Gather(points, [len(lengths) - 1 - axis], axis=1)  # the grid has the last axis first
        places = _in_pixels(site, coordinate, length)
        taps_by_axis.append(_taps(site, places, length, stride=math.prod(lengths[axis + 1 :])))

    terms = []
    for taps in itertools.product(*taps_by_axis):
        offsets, are_inside, weights = zip(*taps)
        positions = site.op.Expand(reduce(site.op.Add, offsets), over_channels)
        values = site.op.GatherElements(pixels, positions, axis=2)
        if site.attribute("padding_mode") == "zeros":
            values = site.op.Where(reduce(site.op.And, are_inside), values, site.like(0))
        terms.append(reduce(site.op.Mul, weights, values))
    sizes = [site.size(grid, axis) for axis in range(1, len(lengths) + 1)]
    return site.op.Reshape(reduce(site.op.Add, terms), site.op.Concat([0, 0], *sizes, axis=0))


def _in_pixels(site: Site, coordinate: ir.Value, length: int) -> ir.Value:
    """-1 and 1 are the outer edges of the first and last pixels, or with `align_corners` their centres."""
    shifted = site.op.Add(coordinate, site.like(1))
    if site.attribute("align_corners"):
        return site.op.Mul(site.op.Div(shifted, site.like(2)), site.like(length - 1))
    return site.op.Div(site.op.Sub(site.op.Mul(shifted, site.like(length)), site.like(1)), site.like(2))


def _taps(site: Site, places: ir.Value, length: int, stride: int) -> list[_Tap]:
    def tap(pixel: ir.Value, weight: ir.Value) -> _Tap:
        nearest_inside = site.op.Clip(pixel, site.like(0), site.like(length - 1))
        offset = site.op.Mul(site.cast(nearest_inside, T.INT64), stride)
        return _Tap(offset, site.op.Equal(pixel, nearest_inside), weight)

    if site.attribute("mode") == "nearest":
        return [tap(site.op.Round(places), site.like(1))]
    below = site.op.Floor(places)
    above = site.op.Add(below, site.like(1))
    return [tap(below, site.op.Sub(above, places)), tap(above, site.op.Sub(places, below))]
