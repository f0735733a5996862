"""Upsample, Resize and the other sampling operators."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from ....rewriting.site import Replacement, Site, require
from .bodies import function_body
from .forms import respelt
from .shapes import spread

_NOTHING = np.zeros(0, np.float32)
_ENLARGES = "onnx_gpt2_tools.enlarges"


def upsample_10(s: Site) -> None:
    s.node.op_type = "Resize"
    s.node.meta[_ENLARGES] = True


def resize_11(s: Site) -> None:
    """Resize-10 samples asymmetrically. Its nearest rounds down where it enlarges, and up where it shrinks."""
    x, scales = s.first_inputs(2)
    fixed, one = s.constant(scales), np.float32(1)
    s.set(coordinate_transformation_mode="asymmetric")
    if s.attribute("mode") == "nearest":
        if s.node.meta.get(_ENLARGES) or (fixed is not None and fixed.min() >= 1):
            s.set(nearest_mode="floor")
        else:
            s.set(nearest_mode="ceil")
            if fixed is None:
                [x], scales = s.copy([x, _NOTHING, s.op.Max(scales, one)], nearest_mode="floor"), s.op.Min(scales, one)
            elif fixed.max() > 1:
                x, scales = _enlarged(s, x, fixed), np.minimum(fixed, one)
    s.set_inputs(x, _NOTHING, scales)


def _enlarged(s: Site, x: ir.Value, scales: np.ndarray) -> ir.Value:
    if scales.max() >= 1.5:
        return s.copy([x, _NOTHING, np.maximum(scales, np.float32(1))], nearest_mode="floor")[0]
    # So small a scale may leave the shape as it is, and then ONNX Runtime's Resize only copies.
    for axis in np.flatnonzero(scales > 1).tolist():
        length = s.op.Floor(s.op.Mul(s.cast(s.op.Gather(s.op.Shape(x), axis), T.FLOAT), scales[axis]))
        x = s.op.Gather(x, s.cast(s.op.Div(s.op.Range(0.0, length, 1.0), scales[axis]), T.INT64), axis=axis)
    return x


def resize_13(s: Site) -> Replacement:
    x, roi, scales, sizes = s.first_inputs(4)
    mode = s.attribute("coordinate_transformation_mode")
    if sizes is not None and s.dims(sizes) == (0,):
        sizes = None
    s.set_inputs(x, roi if mode == "tf_crop_and_resize" else None, scales if sizes is None else None, sizes)
    if mode == "tf_half_pixel_for_nn":  # half_pixel without its final -0.5
        require(s.attribute("mode") == "nearest", f"{mode} is gone, and no other mode interpolates at the same points")
        if rounding := {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}.get(s.attribute("nearest_mode")):
            s.set(coordinate_transformation_mode="half_pixel", nearest_mode=rounding)
        else:
            return _gathered_past_half_pixel(s)
    return None


def _gathered_past_half_pixel(s: Site) -> ir.Value:
    """These roundings land a whole pixel beyond any that half_pixel has, so the pixels are picked by index."""
    x, _, scales, sizes = s.first_inputs(4)
    fixed, lengths = s.constant(scales), s.cast(s.op.Shape(x), T.FLOAT)
    counts = s.op.Floor(s.op.Mul(lengths, scales)) if sizes is None else s.cast(sizes, T.FLOAT)
    scales = scales or s.op.Div(counts, lengths)
    for axis in range(s.rank()) if fixed is None else np.flatnonzero(fixed != 1).tolist():
        length, count, scale = (s.op.Gather(vector, axis) for vector in (lengths, counts, scales))
        places = s.op.Range(0.0, count, 1.0)
        points = s.op.Div(s.op.Add(places, 0.5), scale)
        picks = s.op.Ceil(points) if s.attribute("nearest_mode") == "ceil" else s.op.Floor(s.op.Add(points, 0.5))
        picks = s.op.Where(s.op.Equal(scale, 1.0), places, s.op.Min(picks, s.op.Sub(length, 1.0)))
        x = s.op.Gather(x, s.cast(picks, T.INT64), axis=axis)
    return x


def resize_before_13(s: Site) -> None:
    x, roi, scales, sizes = s.first_inputs(4)
    s.set_inputs(x, roi or _NOTHING, scales or _NOTHING, sizes)


def resize_before_18(s: Site) -> None:
    x, roi, scales, sizes = (None if value is None or s.dims(value) == (0,) else value for value in s.first_inputs(4))
    if sizes is None:
        s.set(keep_aspect_ratio_policy=None)
    if s.attribute("mode") == "nearest":
        s.set(antialias=None)
    if axes := s.pop("axes"):
        ones = np.ones(s.rank(), np.float32)
        s.set_inputs(
            s.x,
            roi and spread(s, roi, axes, s.like(np.concatenate([0 * ones, ones]), roi)),
            scales and spread(s, scales, axes, s.const(ones)),
            sizes and spread(s, sizes, axes, s.op.Shape(x)),
        )


grid_sample_20 = respelt("mode", bilinear="linear", bicubic="cubic")


def grid_sample_before_20(s: Site) -> None:
    require(s.rank(s.x if s.dims() else s.input(1)) == 4, "older opsets sample 4-D inputs only")
    respelt("mode", linear="bilinear", cubic="bicubic")(s)


def affine_grid(s: Site) -> Replacement:
    if s.attribute("align_corners"):  # its definition divides by each length less one
        require(1 not in s.fixed(1, "size")[2:], "aligning the corners of an axis of one has no defined result")
    return function_body(s)


def roi_align_before_16(s: Site) -> None:
    mode = s.pop("coordinate_transformation_mode")
    require(mode == "output_half_pixel", f"older opsets have no coordinate_transformation_mode={mode}")
