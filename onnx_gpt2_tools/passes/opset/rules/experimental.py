"""Operators that ONNX withdrew at opset 10, and that ONNX Runtime still runs in older models."""

from __future__ import annotations

import numpy as np

from ..site import Site
from .shapes import END


def affine(s: Site) -> None:
    s.replace(s.op.Add(s.op.Mul(s.x, s.like(s.get("alpha", 1))), s.like(s.get("beta", 0))))


def scale(s: Site) -> None:
    s.replace(s.op.Mul(s.x, s.like(s.get("scale", 1))))


def image_scaler(s: Site) -> None:
    bias = np.reshape(s.get("bias", [0]), (-1, 1, 1))
    s.replace(s.op.Add(s.op.Mul(s.x, s.like(s.get("scale", 1))), s.like(bias)))


def scaled_activation(s: Site) -> None:
    op_type = "Tanh" if s.node.op_type == "ScaledTanh" else "Softplus"
    [curve] = s.add(op_type, [s.op.Mul(s.x, s.like(s.get("beta", 1)))])
    s.replace(s.op.Mul(curve, s.like(s.get("alpha", 1))))


def crop(s: Site) -> None:
    left, top, right, bottom = s.get("border", [0] * 4)
    size = s.get("scale")
    ends = [top + size[0], left + size[1]] if size else [-bottom or END, -right or END]
    s.replace(s.op.Slice(s.x, [top, left], ends, [2, 3]))


def mean_variance_9(s: Site) -> None:
    axes = [0, 1, 2, 3] if s.pop("across_channels", 0) else [0, 2, 3]
    if s.pop("normalize_variance", 1):
        s.set(axes=axes)
    else:
        s.replace(s.op.Sub(s.x, s.op.ReduceMean(s.x, axes=axes)))
