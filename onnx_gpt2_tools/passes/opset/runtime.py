"""What the installed ONNX Runtime runs. It is imported only when the answer is in doubt."""

from __future__ import annotations

from functools import cache
from typing import Any

from ...graph import schemas
from ...runtime.builds import is_older_than
from ...runtime.process import import_here

NEWEST_IN_TABLE = 29
ALWAYS_RUNS = 21  # up to here, every ONNX Runtime that this package accepts has all its kernels
_BINDINGS = "onnxruntime.capi.onnxruntime_pybind11_state"
_RUNS_AS = {"Bernoulli": "RandomUniformLike"}


@cache
def newest_opset() -> int:
    """The newest opset that both the table of rules and the installed ONNX Runtime know."""
    known = import_here(_BINDINGS).get_all_operator_schema()
    return min(NEWEST_IN_TABLE, max(schema.since_version for schema in known if not schema.domain))


def gap(op_type: str, source: int, target: int) -> int | None:
    """The opset, on the way up from `source` to `target`, from which the runtime no longer runs this operator."""
    schema, kernel = schemas.schema(op_type, target), _RUNS_AS.get(op_type, op_type)
    if op_type == "Swish" and source < 25 <= target and not has_kernel(op_type, target):
        return 25  # its definition there does not load
    if op_type == "QuantizeLinear" and source < 23 <= target and is_older_than(1, 24):
        return 23  # its kernel there is listed, but never chosen
    if schema is None or schema.deprecated or schema.since_version <= max(source, ALWAYS_RUNS):
        return None
    if (_has_body(schema) and op_type not in _RUNS_AS) or has_kernel(kernel, target):
        return None
    last = last_kernel(kernel, max(source, ALWAYS_RUNS), target)
    return last and last + 1


def loses_kernel(op_type: str, source: int, target: int) -> int | None:
    """The last opset with a kernel, if an upgrade leaves the runtime only this operator's definition to run."""
    schema = schemas.schema(op_type, target)
    if schema is None or schema.since_version <= max(source, ALWAYS_RUNS) or not _has_body(schema):
        return None
    return None if has_kernel(op_type, target) else last_kernel(op_type, source, target)


def _has_body(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def last_kernel(op_type: str, first: int, last: int) -> int | None:
    return next((opset for opset in range(last, first - 1, -1) if has_kernel(op_type, opset)), None)


def has_kernel(op_type: str, opset: int) -> bool:
    schema = schemas.schema(op_type, opset)
    since = schema.since_version if schema else 0
    # A range with no end serves only the version that it starts at.
    return any(
        first == since or first < since <= last <= NEWEST_IN_TABLE for first, last in _kernels().get(op_type, ())
    )


@cache
def _kernels() -> dict[str, list[tuple[int, int]]]:
    ranges: dict[str, list[tuple[int, int]]] = {}
    for kernel in import_here(_BINDINGS).get_all_opkernel_def():
        if not kernel.domain and kernel.provider == "CPUExecutionProvider":
            ranges.setdefault(kernel.op_name, []).append(kernel.version_range)
    return ranges
