"""Operators that work on each element alone."""

from __future__ import annotations

import math

import numpy as np
from onnx_ir import DataType as T

from ....graph.values import constant_tensor
from ....rewriting.site import Replacement, Site, require

_PLAIN = (T.FLOAT, T.DOUBLE, T.FLOAT16, T.BOOL, T.INT32, T.INT64)


def clip_11(s: Site) -> None:
    """The old bounds default to the limits of float, and the new ones to those of the data's type."""
    explicit = [name in s.node.attributes or s.has_type(s.x, T.DOUBLE, T.FLOAT16) for name in ("min", "max")]
    bounds = s.pop("min"), s.pop("max")
    s.set_inputs(s.x, *(s.like(bound) if needed else None for bound, needed in zip(bounds, explicit)))


def clip_before_12(s: Site) -> Replacement:
    """Clip took no integers, and runtimes have no Clip-11 for double."""
    if s.is_integer(s.x) or s.has_type(s.x, T.DOUBLE):
        x, low, high = s.first_inputs(3)
        s.opset = 12
        x = x if low is None else s.op.Max(x, low)
        return x if high is None else s.op.Min(x, high)
    return None


def extreme_before_12(s: Site) -> Replacement:
    """Max and Min took no integers. Those of 32 and 64 bits fit no float, so they are compared and picked."""
    if s.has_type(s.x, T.INT32, T.INT64, T.UINT32):
        dtype = s.dtype()
        signed = T.INT64 if dtype == T.UINT32 else dtype
        best, *others = (s.cast(value, signed) for value in s.inputs)
        for other in others:
            beats = s.op.Greater(other, best) if s.node.op_type == "Max" else s.op.Less(other, best)
            best = s.op.Where(beats, other, best)
        return s.cast(best, dtype)
    return None


def relu_before_14(s: Site) -> Replacement:
    if s.has_type(s.x, T.INT32, T.INT64):
        return s.op.Max(s.x, s.like(0))
    return None


def pow_before_12(s: Site) -> Replacement:
    """The base and the exponent shared one float type."""
    base, exponent = s.first_inputs(2)
    if s.type(base) is None or s.type(exponent) is None:
        return None
    dtype, fixed = s.dtype(), s.constant(exponent)
    require(dtype not in (T.INT64, T.UINT64), "older opsets have no Pow of 64-bit integers")
    if dtype.is_floating_point() and fixed is not None and np.array_equal(fixed.astype(dtype.numpy()), fixed):
        s.set_inputs(base, exponent if s.has_type(exponent, dtype) else s.like(fixed))
    elif not (dtype.is_floating_point() and s.has_type(exponent, dtype)):
        return s.cast(s.op.Pow(s.cast(base, T.DOUBLE), s.cast(exponent, T.DOUBLE)), dtype)
    return None


def mod_before_28(s: Site) -> Replacement:
    """Floats had only the remainder with the dividend's sign."""
    if s.attribute("fmod") or s.dtype().is_integer():
        return None
    a, b = s.first_inputs(2)
    rest, zero = s.op.Mod(a, b, fmod=1), s.like(0)
    crossed = s.op.Less(s.op.Mul(s.op.Sign(rest), s.op.Sign(b)), zero)
    return s.op.Where(crossed, s.op.Add(rest, b), rest)


def or_equal(s: Site) -> Replacement:
    """With a NaN, `a >= b` is not `not a < b`."""
    a, b = s.first_inputs(2)
    strict, opposite = ("Greater", "Less") if s.node.op_type == "GreaterOrEqual" else ("Less", "Greater")
    if s.is_integer(a):
        return s.op.Not(*s.add(opposite, [a, b]))
    return s.op.Or(*s.add(strict, [a, b]), s.op.Equal(a, b))


def cast_like(s: Site) -> Replacement:
    dtype = s.dtype(s.input(1))
    fixed = s.constant(s.x) if s.has_type(s.x, *_PLAIN) else None
    if fixed is not None and fixed.size == 1 and dtype in _PLAIN and (dtype.is_floating_point() or abs(fixed) < 2**31):
        return s.like(fixed, s.input(1))
    return s.op.Cast(s.x, to=int(dtype))


def float8_options(s: Site) -> None:
    """These bear only on casts to float8 types, which the older version refuses in any case."""
    s.set(**{"saturate" if s.source == 19 else "round_mode": None})


def bitwise_not(s: Site) -> Replacement:
    return s.op.Sub(s.like(-1), s.x)


def bit_shift_before_28(s: Site) -> Replacement:
    """A shift by the type's width or more was undefined, and now gives 0."""
    (x, amount), dtype = s.first_inputs(2), s.dtype()
    require(not dtype.is_signed(), "older opsets shift unsigned integers only")
    if (fixed := s.constant(amount)) is None or (fixed >= dtype.bitwidth).any():
        within = s.cast(s.op.Less(s.cast(amount, T.FLOAT), float(dtype.bitwidth)), dtype)
        return s.op.Mul(*s.copy([x, s.op.Mul(amount, within)]), within)
    return None


def constant_before_12(s: Site) -> None:
    for name in [name for name in s.node.attributes if name.startswith("value_")]:
        tensor = constant_tensor(s.node.outputs[0])
        s.pop(name)
        s.set(value=tensor)


def gelu(s: Site) -> Replacement:
    x = s.cast(s.x, T.FLOAT) if s.has_type(s.x, T.FLOAT16, T.BFLOAT16) else s.x
    if s.attribute("approximate") == "tanh":
        cubic = s.op.Add(x, s.op.Mul(s.op.Pow(x, s.like(3, x)), s.like(0.044715, x)))
        curve = s.op.Tanh(s.op.Mul(cubic, s.like(math.sqrt(2 / math.pi), x)))
    else:
        curve = s.op.Erf(s.op.Div(x, s.like(math.sqrt(2), x)))
    result = s.op.Mul(s.op.Mul(x, s.like(0.5, x)), s.op.Add(curve, s.like(1, x)))
    return result if x is s.x else s.cast(result, s.dtype())
