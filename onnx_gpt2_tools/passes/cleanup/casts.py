"""Casts through a type that holds every value."""

from __future__ import annotations

import ml_dtypes
import onnx_ir as ir

from ...rewriting.site import Replacement, Site
from .functions import cleanup_rule, settled_producer

_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)
_INTEGERS = tuple(ir.DataType[f"{sign}INT{bits}"] for sign in ("", "U") for bits in (8, 16, 32, 64))
_PLAIN = (*_FLOATS, *_INTEGERS, ir.DataType.BOOL)


@cleanup_rule("Cast")
def merge_casts(site: Site) -> Replacement:
    """Skip a Cast that loses nothing, if another one follows it.

    Casts of float8, 4-bit and string types stay.

        Cast(Cast(x, to=float), to=float16)  ->  x, if x is float16
    """
    if (first := settled_producer(site.x, "Cast")) is None:
        return None
    data = first.inputs[0]
    source = site.shapes[data].dtype
    middle = site.shapes[site.x].dtype
    target = site.shapes[site.node.outputs[0]].dtype
    if source not in _PLAIN or middle not in _PLAIN or target not in _PLAIN or not _holds(middle, source):
        return None
    if source in _INTEGERS and middle in _FLOATS and target in _INTEGERS and not _holds(target, source):
        return None  # out of range, an integer wraps around and a float need not
    site.change = "lossless Cast skipped"
    return data if source == target else site.op.Cast(data, to=int(target))


def _holds(wide: ir.DataType, narrow: ir.DataType) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    if narrow == ir.DataType.BOOL or wide == ir.DataType.BOOL:
        return narrow == ir.DataType.BOOL
    if narrow in _FLOATS:
        return wide in _FLOATS and wide.bitwidth > narrow.bitwidth
    limits = ml_dtypes.iinfo(narrow.numpy())
    if wide in _FLOATS:
        exact_up_to = 2 ** (ml_dtypes.finfo(wide.numpy()).nmant + 1)
        return max(-limits.min, limits.max) <= exact_up_to
    room = ml_dtypes.iinfo(wide.numpy())
    return room.min <= limits.min and limits.max <= room.max
