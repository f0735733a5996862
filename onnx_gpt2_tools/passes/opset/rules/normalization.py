"""Batch, group, layer and RMS normalization."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from ....rewriting.site import Replacement, Site, require
from .shapes import END


def _reshaped_like(s: Site, value: ir.Value, model: ir.Value) -> ir.Value:
    shape = s.op.Shape(model)
    if s.space.opset < 11:  # the form that is right for empty dims needs operators of 11
        return s.op.Reshape(value, shape)
    return s.op.Reshape(value, shape, opset=14, allowzero=1)


def batch_norm_9(s: Site) -> Replacement:
    """With spatial=0 each element has its own statistics, as each channel of the flattened input has."""
    if not s.pop("spatial"):
        x, *parameters = s.first_inputs(5)
        y, *statistics = s.copy([s.op.Flatten(x), *(s.op.Reshape(parameter, [-1]) for parameter in parameters)])
        return (_reshaped_like(s, y, x), *(_reshaped_like(s, statistic, parameters[0]) for statistic in statistics))
    return None


def batch_norm_14(s: Site) -> Replacement:
    """Extra outputs meant training mode."""
    require(not (s.uses(3) or s.uses(4)), "saved_mean and saved_var are gone")
    if any(value.name for value in s.node.outputs[1:]):
        return s.copy(s.first_inputs(5), 3, training_mode=1)
    s.node.resize_outputs(1)
    return None


def batch_norm_before_15(s: Site) -> Replacement:
    """The parameters had the data's type."""
    inputs = s.first_inputs(5)
    dtypes = {s.dtype(value) for value in inputs if s.type(value)}
    if len(dtypes) > 1:
        wide = T.DOUBLE if T.DOUBLE in dtypes else T.FLOAT
        results = s.copy([s.cast(value, wide) for value in inputs])
        return [s.cast(result, s.dtype(inputs[index])) for result, index in zip(results, (0, 3, 4))]
    return None


def batch_norm_before_14(s: Site) -> Replacement:
    if not s.pop("training_mode"):
        return None
    x, scale, bias, old_mean, old_variance = s.first_inputs(5)
    axes, momentum = [0, *range(2, s.rank())], s.attribute("momentum")
    y, mean, variance, _ = _standardised(s, _stashed(s, x, T.FLOAT), axes)
    per_channel = [-1] + [1] * (s.rank() - 2)
    y = s.op.Add(s.op.Mul(s.cast(y, s.dtype()), s.op.Reshape(scale, per_channel)), s.op.Reshape(bias, per_channel))

    def running(old: ir.Value, current: ir.Value) -> ir.Value:
        current = s.cast(s.op.Reshape(current, [-1]), s.dtype(old))
        return s.op.Add(s.op.Mul(old, s.like(momentum, old)), s.op.Mul(current, s.like(1 - momentum, old)))

    return (y, running(old_mean, mean), running(old_variance, variance))


def _stashed(s: Site, x: ir.Value, stash: int) -> ir.Value:
    """`x` in the type that statistics are taken in. Runtimes never narrow a double for that."""
    return x if s.dtype(x) == T.DOUBLE else s.cast(x, T.DOUBLE if stash == T.DOUBLE else T.FLOAT)


def _standardised(s: Site, x: ir.Value, axes: list[int]) -> tuple[ir.Value, ir.Value, ir.Value, ir.Value]:
    """`x` with mean 0 and variance 1, then its mean, variance and standard deviation. Written in opsets 11 to 17."""
    mean = s.op.ReduceMean(x, axes=axes)
    centred = s.op.Sub(x, mean)
    variance = s.op.ReduceMean(s.op.Pow(centred, s.like(2, x)), axes=axes)
    deviation = s.op.Sqrt(s.op.Add(variance, s.like(s.attribute("epsilon"), x)))
    return s.op.Div(centred, deviation), mean, variance, deviation


def _trailing_axes(s: Site) -> list[int]:
    axis = s.attribute("axis")
    return list(range(axis if axis < 0 else axis - s.rank(), 0))


def layer_norm_17(s: Site) -> Replacement:
    """ONNX Runtime's older operator allowed any attribute, and data of another type than the scale and the output."""
    s.set(**{name: None for name in s.node.attributes if name not in ("axis", "epsilon", "stash_type")})
    x, scale, bias = s.first_inputs(3)
    if s.type(x) and s.type(scale) and s.dtype(x) != s.dtype(scale):
        wide = T.DOUBLE if T.DOUBLE in (s.dtype(x), s.dtype(scale)) else T.FLOAT
        y, *statistics = s.copy([value and s.cast(value, wide) for value in (x, scale, bias)])
        return (s.cast(y, s.dtype(scale)), *statistics)
    return None


def layer_norm(s: Site) -> Replacement:
    (x, scale, bias), stash = s.first_inputs(3), T(s.attribute("stash_type"))
    wide = _stashed(s, x, stash)
    y, mean, _, deviation = _standardised(s, wide, _trailing_axes(s))
    y = s.op.Mul(y, s.cast(scale, s.dtype(wide)))
    y = y if bias is None else s.op.Add(y, s.cast(bias, s.dtype(wide)))
    return (
        s.cast(y, s.dtype()),
        s.cast(mean, stash) if s.uses(1) else None,
        s.cast(s.op.Reciprocal(deviation), stash) if s.uses(2) else None,
    )


def rms_norm(s: Site) -> Replacement:
    s.opset = 17
    x, scale = _stashed(s, s.x, s.attribute("stash_type")), s.input(1)
    square = s.op.ReduceMean(s.op.Pow(x, s.like(2, x)), axes=_trailing_axes(s))
    y = s.op.Div(x, s.op.Sqrt(s.op.Add(square, s.like(s.attribute("epsilon"), x))))
    return s.cast(s.op.Mul(y, s.cast(scale, s.dtype(x))), s.dtype(scale))


def group_norm_21(s: Site) -> None:
    """The scale and bias had an entry for each group, and now have one for each channel."""
    groups, channels = s.attribute("num_groups"), s.dim(s.x, 1)

    def per_channel(value: ir.Value) -> ir.Value:
        if isinstance(channels, int) and (fixed := s.constant(value)) is not None:
            return s.const(np.repeat(fixed, channels // groups))
        shape = s.op.Concat([groups], s.op.Div(s.size(s.x, 1), groups), axis=0)
        return s.op.Reshape(s.op.Expand(s.op.Unsqueeze(value, [1]), shape), [-1])

    s.set_inputs(s.x, *map(per_channel, s.first_inputs(3)[1:]))
    if s.has_type(s.x, T.DOUBLE):
        s.set(stash_type=int(T.DOUBLE))


def group_norm(s: Site) -> Replacement:
    """GroupNormalization-18 is deprecated, so both versions are expanded."""
    s.opset = 17
    (x, scale, bias), groups, shape = s.first_inputs(3), s.attribute("num_groups"), s.op.Shape(s.x)
    wide = s.cast(x, T(s.attribute("stash_type", s.dtype())))
    length = s.op.Div(s.op.ReduceProd(s.op.Slice(shape, [1], [END])), groups)
    y = _standardised(s, s.op.Reshape(wide, s.op.Concat([0, groups], length, axis=0)), [2])[0]
    y = s.cast(y, s.dtype())
    if s.source >= 21:
        y = s.op.Reshape(y, s.op.Concat([0], s.size(x, 1), s.op.ReduceProd(s.op.Slice(shape, [2], [END])), axis=0))
    y = s.op.Add(s.op.Mul(y, s.op.Unsqueeze(scale, [1])), s.op.Unsqueeze(bias, [1]))
    return _reshaped_like(s, y, x)
