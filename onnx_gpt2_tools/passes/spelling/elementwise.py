"""Spellings of ops that work on each element alone."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from ...rewriting.site import Replacement, Site
from .spelling import spelling


@spelling("a bias without its leading dims of 1", "Add", form="flat-bias")
def flat_bias(site: Site) -> None:
    """Add(x, bias[1, 1, n])  ->  Add(x, bias[n])"""
    inputs = site.inputs
    for index, bias in enumerate(inputs):
        array = site.constant(bias)
        other = inputs[1 - index]
        if array is None or array.ndim < 2 or array.size != array.shape[-1] or site.constant(other) is not None:
            continue
        site.require(site.rank(other) >= array.ndim, "its bias gives the result its rank")
        inputs[index] = array.reshape(-1)
        site.set_inputs(*inputs)
        return


@spelling("IsNaN as Not(Equal(x, x))", "IsNaN")
def is_nan(site: Site) -> Replacement:
    return site.op.Not(site.op.Equal(site.x, site.x))


@spelling("PRelu as Where(x < 0, x * slope, x)", "PRelu")
def prelu(site: Site) -> Replacement:
    x, slope = site.inputs
    return site.op.Where(site.op.Less(x, site.like(0)), site.op.Mul(x, slope), x)


@spelling("BitShift as Mul or Div", "BitShift")
def bit_shift(site: Site) -> Replacement:
    """A shift by a negative amount, or by the type's width or more, leaves no bit but the sign."""
    dtype = site.dtype()
    width = dtype.bitwidth
    wide = dtype if width >= 32 else T.INT32  # more runtimes compute in it, and the Cast back wraps
    x = site.cast(site.x, wide)
    amount = site.cast(site.input(1), T.INT64)
    is_outside = site.op.Or(site.op.Less(amount, 0), site.op.Greater(amount, width - 1))
    amount = site.op.Where(is_outside, width, amount)

    def by_amount(table: list[int]) -> ir.Value:
        return site.op.Gather(np.array(table, np.uint64).astype(wide.numpy()), amount)

    if site.attribute("direction") == "LEFT":
        return site.cast(site.op.Mul(x, by_amount([2**bits for bits in range(width)] + [0])), dtype)
    # The largest divisors do not fit the type, so the division takes two steps.
    first = [2 ** (bits // 2) for bits in range(width + 1)]
    second = [2 ** (bits - bits // 2) for bits in range(width + 1)]
    for table in (first, second):
        divisor = by_amount(table)
        x = site.op.Div(site.op.Sub(x, site.op.Mod(x, divisor)), divisor)  # Div alone would round towards 0
    return site.cast(x, dtype)


@spelling("a Dropout that drops nothing as Identity", "Dropout")
def idle_dropout(site: Site) -> Replacement:
    is_training = any(site.fixed(2, "training_mode") or [])
    site.require(not is_training, "it is in training mode; see strip-dropout")
    site.require(not site.uses(1) or site.source >= 12, "before opset 12 its mask is undefined")
    return [site.x, site.op.Expand(True, site.op.Shape(site.x))]


@spelling("And as Not(Or(Not(a), Not(b)))", "And")
def de_morgan(site: Site) -> Replacement:
    return site.op.Not(site.op.Or(*map(site.op.Not, site.inputs)))


@spelling("Softplus as Relu(x) + Log(1 + Exp(-|x|))", "Softplus", writes_out=True)
def softplus(site: Site) -> Replacement:
    """ONNX's definition, Log(1 + Exp(x)), overflows for a large x."""
    small = site.op.Exp(site.op.Neg(site.op.Abs(site.x)))
    return site.op.Add(site.op.Relu(site.x), site.op.Log(site.op.Add(small, site.like(1))))
