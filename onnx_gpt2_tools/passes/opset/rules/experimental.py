"""Operators that ONNX withdrew at opset 10, and that ONNX Runtime still runs in older models."""

from __future__ import annotations

import numpy as np

from ....rewriting.site import Replacement, Site
from .shapes import END


def affine(s: Site) -> Replacement:
    return s.op.Add(s.op.Mul(s.x, s.like(s.attribute("alpha", 1))), s.like(s.attribute("beta", 0)))


def scale(s: Site) -> Replacement:
    return s.op.Mul(s.x, s.like(s.attribute("scale", 1)))


def image_scaler(s: Site) -> Replacement:
    bias = np.reshape(s.attribute("bias", [0]), (-1, 1, 1))
    return s.op.Add(s.op.Mul(s.x, s.like(s.attribute("scale", 1))), s.like(bias))


def scaled_activation(s: Site) -> Replacement:
    op_type = "Tanh" if s.node.op_type == "ScaledTanh" else "Softplus"
    [curve] = s.add(op_type, [s.op.Mul(s.x, s.like(s.attribute("beta", 1)))])
    return s.op.Mul(curve, s.like(s.attribute("alpha", 1)))


def crop(s: Site) -> Replacement:
    left, top, right, bottom = s.attribute("border", [0] * 4)
    size = s.attribute("scale")
    ends = [top + size[0], left + size[1]] if size else [-bottom or END, -right or END]
    return s.op.Slice(s.x, [top, left], ends, [2, 3])


def mean_variance_9(s: Site) -> Replacement:
    axes = [0, 1, 2, 3] if s.pop("across_channels", 0) else [0, 2, 3]
    if not s.pop("normalize_variance", 1):
        return s.op.Sub(s.x, s.op.ReduceMean(s.x, axes=axes))
    s.set(axes=axes)
    return None
