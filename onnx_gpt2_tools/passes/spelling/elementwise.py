"""Spellings of ops that work on each element alone."""

from __future__ import annotations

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
