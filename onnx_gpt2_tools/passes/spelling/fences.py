"""The last resort, for a runtime that has every op and fails where it fuses several of them."""

from __future__ import annotations

import onnx

from ...ops.axes import NORMS, POOLS, REDUCTIONS, SOFTMAXES
from ...ops.elementwise import ELEMENTWISE
from ...ops.layers import LAYERS
from ...ops.moving import MOVES
from ...rewriting.site import Replacement, Site
from .spelling import spelling

_FUSABLE = (ELEMENTWISE | LAYERS | MOVES | NORMS | POOLS | REDUCTIONS | SOFTMAXES) - {"Identity"}


@spelling("an Identity that keeps two nodes from being fused", *sorted(filter(onnx.defs.has, _FUSABLE)))
def fence(site: Site) -> Replacement:
    """Mul(Tanh(x), y)  ->  Mul(Identity(Tanh(x)), y)"""
    inputs = site.inputs
    for index, value in enumerate(inputs):
        is_computed = value is not None and value.producer() is not None
        if is_computed and not site.producer(value, "Constant", "Identity"):
            inputs[index] = site.op.Identity(value)
    return None if inputs == site.inputs else site.copy(inputs)
