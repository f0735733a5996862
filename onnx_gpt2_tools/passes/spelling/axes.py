"""Small steps along one axis, which several spellings take."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...rewriting.site import Site

END = int(np.iinfo(np.int64).max)  # as the end of a Slice: to the end of the axis


def flipped(site: Site, value: ir.Value, axis: int) -> ir.Value:
    return site.op.Slice(value, [-1], [-END], [axis], [-1])


def fixed_length(site: Site, value: ir.Value, axis: int) -> int:
    """The length of an axis. The rule declines if it is free."""
    length = site.dim(value, axis)
    if not isinstance(length, int):
        site.decline(f"axis {axis} of {value.name!r} has no fixed length; static-shapes can give it one")
    return length


def along(site: Site, array: np.ndarray, axis: int) -> np.ndarray:
    """`array`, with dims of 1 added so that it broadcasts against the node's first input from this axis on."""
    return array.reshape(array.shape + (1,) * (site.rank() - 1 - axis))
