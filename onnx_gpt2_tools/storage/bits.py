"""Arrays as bytes, a block at a time, so that a weight on disk never enters memory whole."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

import numpy as np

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


def digest(array: np.ndarray) -> bytes:
    hashed = hashlib.sha256()
    for block in [repr(array.tolist()).encode()] if array.dtype.kind in "OSU" else blocks(array):
        hashed.update(memoryview(block))  # type: ignore[arg-type]
    return hashed.digest()
