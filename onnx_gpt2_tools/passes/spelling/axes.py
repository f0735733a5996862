"""Small steps along one axis, which several spellings take."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...rewriting.site import Site

_BEFORE_THE_START = -np.iinfo(np.int64).max


def flipped(site: Site, value: ir.Value, axis: int) -> ir.Value:
    return site.op.Slice(value, [-1], [_BEFORE_THE_START], [axis], [-1])
