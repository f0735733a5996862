"""Shapes and casts of weights."""

from __future__ import annotations

import warnings

import numpy as np
import onnx_ir as ir


def shape_of(tensor: ir.TensorProtocol) -> tuple[int, ...]:
    return tuple(tensor.shape.numpy())


def is_integer(dtype: np.dtype) -> bool:
    return "int" in dtype.name or dtype.kind == "b"


def cast(array: np.ndarray, dtype: np.dtype | type) -> np.ndarray:
    """`astype` without its warnings, for callers that judge the result themselves."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            return array.astype(dtype, copy=False)
        except TypeError:  # ml_dtypes casts few of its types straight to one another
            return array.astype(np.float64).astype(dtype)


def cast_exactly(array: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """The same values in another type, or None if it cannot hold them."""
    if array.dtype == dtype:
        return array
    if "O" in (array.dtype.kind, dtype.kind):
        return None
    result = cast(array, dtype)
    # The way back alone would miss a sign that wraps around.
    kept = (cast(result, array.dtype) == array) & (cast(result, np.float64) == cast(array, np.float64))
    return result if np.all(kept | ((array != array) & (result != result))) else None
