"""Resize as Gather, Mul and ReduceSum, for axes of fixed length.

Whatever its mode, Resize works on one axis after another, and each entry that it makes is a weighted sum of a few that
it is given: its *taps*. The weights are not worked out here. They are what ONNX Runtime makes of an identity matrix,
so antialias, every coordinate mode and every rounding come out as they do there.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from ...rewriting.folding import evaluate
from ...rewriting.site import Replacement, Site
from ...runtime.process import RunFailure
from .axes import along, fixed_length
from .spelling import spelling

_MAX_PROBE = 1 << 25  # entries, or 128 MB


@dataclass(frozen=True)
class _Axis:
    """What the node asks of one axis: a scale or a size, and the part to take."""

    index: int
    scale: float | None
    size: int | None
    region: tuple[float, float]


@spelling("Resize as a weighted Gather", "Resize")
def resize(site: Site) -> Replacement:
    site.require(site.source >= 13, "it needs opset 13")
    is_nearest = site.attribute("mode") == "nearest"
    site.require(is_nearest or site.has_type(site.x, T.FLOAT), "it interpolates another type than float32")
    axes = _resized_axes(site)
    result = site.x
    outside = np.array(False)
    for axis in axes:
        weights = _weights(site, axis, axes)
        if is_nearest:
            result = site.op.Gather(result, weights.argmax(axis=1), axis=axis.index)
        else:
            result = _weighted(site, result, axis.index, weights)
        outside = outside | along(site, np.count_nonzero(weights, axis=1) == 0, axis.index)
    if outside.any():
        return site.op.Where(outside, site.like(site.attribute("extrapolation_value")), result)
    return result


def _resized_axes(site: Site) -> list[_Axis]:
    rank = site.rank()
    indices = [axis % rank for axis in site.attribute("axes", range(rank))]
    count = len(indices)
    crops = site.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    roi = site.fixed(1, "roi") if crops else [0.0] * count + [1.0] * count
    scales = site.fixed(2, "scales") or [None] * count
    sizes = [None] * count
    if scales[0] is None:
        known = site.shapes[site.input(3)].content  # it may copy free dims, such as the batch
        sizes = site.fixed(3, "sizes") if known is None else list(known)

    found = []
    for index, scale, size, *region in zip(indices, scales, sizes, roi[:count], roi[count:]):
        is_kept = scale == 1 or (size is not None and size == site.dim(site.x, index))
        if is_kept and region == [0, 1] and _stretches(site):
            continue
        site.require(size is None or isinstance(size, int), "its sizes are not fixed")
        found.append(_Axis(index, scale, size, (region[0], region[1])))
    return found


def _stretches(site: Site) -> bool:
    return site.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"


def _weights(site: Site, axis: _Axis, axes: list[_Axis]) -> np.ndarray:
    """A row for each entry of the resized axis, and a column for each of the given one."""
    # An axis that keeps the aspect ratio takes its scale from the others, so the probe needs those too.
    probed = [axis] if _stretches(site) else [other for other in axes if other is not axis] + [axis]
    site.require(len(probed) <= 2, "it keeps the aspect ratio of more than two axes")
    lengths = [fixed_length(site, site.x, each.index) for each in probed]
    length = lengths[-1]
    dims = [length, *[1] * (3 - len(probed)), *lengths]  # ONNX Runtime interpolates the last two axes of four
    site.require(0 < math.prod(dims) <= _MAX_PROBE, "its axes are empty, or too long")
    identity = np.broadcast_to(np.eye(length, dtype=np.float32)[:, None, None, :], dims)

    kept = dims[: -len(probed)] if _stretches(site) else []
    starts = [0.0] * len(kept) + [each.region[0] for each in probed]
    ends = [1.0] * len(kept) + [each.region[1] for each in probed]
    scales = None if axis.scale is None else [1.0] * len(kept) + [axis.scale]
    sizes = None if axis.size is None else [*kept, *(each.size for each in probed)]
    named_axes = None if kept else list(range(4 - len(probed), 4))
    [probe] = site.copy([identity.copy(), starts + ends, scales, sizes], axes=named_axes, extrapolation_value=0.0)
    try:
        resized = evaluate([site.added[-1]], site.space)[probe]
    except RunFailure as failure:
        site.decline(f"ONNX Runtime cannot resize its axes one by one: {failure}")
    site.space.editor.remove_if_unused(probe)
    is_copied = resized.shape == identity.shape  # ONNX Runtime then skips the work, which it may not do for the node
    site.require(not is_copied or not _stretches(site), "it resamples an axis that keeps its length")
    return resized[:, 0, 0, :].T


def _weighted(site: Site, value: ir.Value, axis: int, weights: np.ndarray) -> ir.Value:
    """A MatMul would be shorter, but would spread a NaN or an infinity over the whole axis."""
    width = max(1, np.count_nonzero(weights, axis=1).max())
    taps = np.zeros((len(weights), width), np.int64)
    factors = np.zeros(taps.shape, np.float32)
    for index, row in enumerate(weights):
        used = np.flatnonzero(row)
        if used.size:  # a row with fewer taps repeats some and shares their weight, since 0 times infinity is NaN
            taps[index] = np.resize(used, width)
            factors[index] = row[taps[index]] / np.bincount(taps[index])[taps[index]]
    terms = site.op.Mul(site.op.Gather(value, taps, axis=axis), along(site, factors, axis))
    return site.op.ReduceSum(terms, axes=[axis + 1], keepdims=0)
