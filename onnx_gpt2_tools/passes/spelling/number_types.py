"""Spellings that keep an op, and compute it in another element type between two Casts."""

from __future__ import annotations

from collections.abc import Collection

import onnx
from onnx_ir import DataType as T

from ...graph import schemas
from ...ops.axes import ARG_REDUCTIONS, CUMULATIVE, NORMS, POOLS, REDUCTIONS, SOFTMAXES
from ...ops.elementwise import ARITHMETIC, CASTS, COMPARISONS, DROPOUTS, ELEMENTWISE
from ...ops.layers import LAYERS
from ...rewriting.site import Replacement, Site
from ..opset.narrowing import compute_in
from .magnitudes import fits_int32
from .spelling import spelling

_COMPUTING = ELEMENTWISE - CASTS - DROPOUTS - {"Identity"}
_COMBINING = ARG_REDUCTIONS | CUMULATIVE | LAYERS | NORMS | POOLS | REDUCTIONS | SOFTMAXES
_LOSSES = {"NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"}
_FLOAT_OPS = {*_COMPUTING, *_COMBINING, *_LOSSES, "CausalConvWithState", "GridSample", "Range", "Resize", "TopK"}
_INTEGER_OPS = {*ARITHMETIC, *COMPARISONS, "Abs", "Clip", "Max", "Min", "Mod", "Neg", "Where"}


@spelling("float16 computed in float32", *sorted(filter(onnx.defs.has, _FLOAT_OPS)), form="float16-arithmetic")
def without_float16(site: Site) -> Replacement:
    """ONNX Runtime's CPU kernels do the same, so a long sum neither overflows nor loses its small terms."""
    return _computed_in(site, T.FLOAT, instead_of=[T.FLOAT16])


@spelling("short integers computed in int32", *sorted(_INTEGER_OPS), form="short-integers")
def without_short_integers(site: Site) -> Replacement:
    """What overflows the short type wraps in the Cast back, as it did in the op."""
    return _computed_in(site, T.INT32, instead_of=[T.INT8, T.UINT8, T.INT16, T.UINT16])


@spelling("int64 computed in int32", "CumSum", *sorted(_INTEGER_OPS), form="int64")
def without_int64(site: Site) -> Replacement:
    for value in filter(None, (*site.inputs, *site.node.outputs)):
        if site.has_type(value, T.INT64):
            site.require(fits_int32(site, value), "its values are not known to fit int32")
    return _computed_in(site, T.INT32, instead_of=[T.INT64])


def _computed_in(site: Site, dtype: T, instead_of: Collection[T]) -> Replacement:
    """Inputs that can have one type only, such as axes, keep it."""
    name = f"tensor({dtype.name.lower()})"
    variables = {
        variable: dtype
        for value, variable, allowed in schemas.slots(site.node, site.opset)
        if value in site.inputs and name in allowed and site.has_type(value, *instead_of)
    }
    return compute_in(site, variables) if variables else None


@spelling("BitCast between integers as Cast", "BitCast")
def bit_cast(site: Site) -> Replacement:
    """Both types have one width, and a Cast between such integers keeps every bit."""
    dtype = T(site.attribute("to"))
    site.require(site.is_integer(site.x) and dtype.is_integer(), "it reads or makes another type than an integer")
    return site.cast(site.x, dtype)
