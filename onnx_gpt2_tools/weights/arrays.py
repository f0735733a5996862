"""Arrays as bytes, a block at a time, so that a weight on disk never enters memory whole."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

_BLOCK_VALUES = 1 << 20


def blocks(array: np.ndarray, dtype: np.dtype | type | None = None) -> Iterator[np.ndarray]:
    """The array's bytes in C order, as `dtype` if one is given. It may be a transposed view."""
    if array.size:
        rows = np.atleast_1d(array)
        step = max(1, _BLOCK_VALUES * len(rows) // rows.size)
        for start in range(0, len(rows), step):
            yield np.ascontiguousarray(rows[start : start + step], dtype).reshape(-1).view(np.uint8)


def same_bits(first: np.ndarray, second: np.ndarray, dtype: np.dtype | type | None = None) -> bool:
    """With `dtype`, both are widened to it first."""
    if first.shape != second.shape or (dtype is None and first.dtype != second.dtype):
        return False
    return all(map(np.array_equal, blocks(first, dtype), blocks(second, dtype)))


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
