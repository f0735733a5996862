"""What the installed ONNX Runtime runs. It is imported only when the answer is in doubt."""

from __future__ import annotations

from functools import cache

NEWEST_IN_TABLE = 29
ALWAYS_RUNS = 28  # in the oldest ONNX Runtime that this package accepts


@cache
def newest_opset() -> int:
    """The newest opset that both the table of rules and the installed ONNX Runtime know."""
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    return min(NEWEST_IN_TABLE, max(each.since_version for each in get_all_operator_schema() if not each.domain))
