"""Upsample, Resize and the other sampling operators."""

from __future__ import annotations

import numpy as np

from ..site import Site, require
from .forms import respelt
from .shapes import spread

_NOTHING = np.zeros(0, np.float32)
_ENLARGES = "onnx_gpt2_tools.enlarges"


def upsample_10(s: Site) -> None:
    s.node.op_type, s.edited = "Resize", True
    s.node.meta[_ENLARGES] = True


def resize_11(s: Site) -> None:
    """Resize-10 samples asymmetrically. Its nearest rounds down where it enlarges, and up where it shrinks."""
    x, scales = s.inputs(2)
    fixed, one = s.constant(scales), np.float32(1)
    s.set(coordinate_transformation_mode="asymmetric")
    if s.get("mode") == "nearest":
        if s.node.meta.get(_ENLARGES) or (fixed is not None and fixed.min() >= 1):
            s.set(nearest_mode="floor")
        else:
            if fixed is None or fixed.max() > 1:
                up = s.op.Max(scales, one) if fixed is None else np.maximum(fixed, one)
                down = s.op.Min(scales, one) if fixed is None else np.minimum(fixed, one)
                [x], scales = s.copy([x, _NOTHING, down], nearest_mode="ceil"), up
                s.set(nearest_mode="floor")
            else:
                s.set(nearest_mode="ceil")
    s.set_inputs(x, _NOTHING, scales)


def resize_13(s: Site) -> None:
    x, roi, scales, sizes = s.inputs(4)
    mode = s.get("coordinate_transformation_mode")
    if mode == "tf_half_pixel_for_nn":  # half_pixel without its final -0.5
        rounding = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}.get(s.get("nearest_mode"))
        require(s.get("mode") == "nearest" and rounding, f"{mode} is gone, and no other mode samples the same points")
        s.set(coordinate_transformation_mode="half_pixel", nearest_mode=rounding)
    if sizes is not None and s.dims(sizes) == [0]:
        sizes = None
    s.set_inputs(x, roi if mode == "tf_crop_and_resize" else None, scales if sizes is None else None, sizes)


def resize_before_13(s: Site) -> None:
    x, roi, scales, sizes = s.inputs(4)
    s.set_inputs(x, roi or _NOTHING, scales or _NOTHING, sizes)


def resize_before_18(s: Site) -> None:
    x, roi, scales, sizes = (None if value is None or s.dims(value) == [0] else value for value in s.inputs(4))
    if sizes is None:
        s.set(keep_aspect_ratio_policy=None)
    if s.get("mode") == "nearest":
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


def roi_align_16(s: Site) -> None:
    s.set(coordinate_transformation_mode="output_half_pixel")


def roi_align_before_16(s: Site) -> None:
    mode = s.pop("coordinate_transformation_mode")
    require(mode == "output_half_pixel", f"older opsets have no coordinate_transformation_mode={mode}")
