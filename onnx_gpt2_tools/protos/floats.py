"""The float types that compute, other than float32, and values brought from them to it."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto

from .types import dtype_name

OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
OTHER_FLOAT_NAMES = frozenset(map(dtype_name, OTHER_FLOATS))


def in_float32(value: Any) -> Any:
    """An array, or a list or a dict of them, such as a feed. Arrays of other types stay the very same."""
    if isinstance(value, dict):
        return {key: in_float32(item) for key, item in value.items()}
    if isinstance(value, list):
        return [in_float32(item) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.name in OTHER_FLOAT_NAMES:
        with np.errstate(over="ignore"):
            return value.astype(np.float32)
    return value
