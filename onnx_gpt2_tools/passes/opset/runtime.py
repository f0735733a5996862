"""In which opsets the installed ONNX Runtime runs an operator. It is asked only when the answer is in doubt."""

from __future__ import annotations

from ...graph import schemas
from ...runtime import kernels
from ...runtime.kernels import has_definition, has_kernel

NEWEST_IN_TABLE = 29
ALWAYS_RUNS = 21  # up to here, every ONNX Runtime that this package accepts has all its kernels
_RUNS_AS = {"Bernoulli": "RandomUniformLike"}


def newest_opset() -> int:
    """The newest opset that both the table of rules and the installed ONNX Runtime know."""
    return min(NEWEST_IN_TABLE, kernels.newest_opset())


def gap(op_type: str, source: int, target: int) -> int | None:
    """The opset, on the way up from `source` to `target`, from which the runtime no longer runs this operator."""
    schema, kernel = schemas.schema(op_type, target), _RUNS_AS.get(op_type, op_type)
    if op_type == "Swish" and source < 25 <= target and not has_kernel(op_type, target):
        return 25  # its definition there does not load
    if schema is None or schema.deprecated or schema.since_version <= max(source, ALWAYS_RUNS):
        return None
    if (has_definition(schema) and op_type not in _RUNS_AS) or has_kernel(kernel, target):
        return None
    last = last_kernel(kernel, max(source, ALWAYS_RUNS), target)
    return last and last + 1


def loses_kernel(op_type: str, source: int, target: int) -> int | None:
    """The last opset with a kernel, if an upgrade leaves the runtime only this operator's definition to run."""
    schema = schemas.schema(op_type, target)
    if schema is None or schema.since_version <= max(source, ALWAYS_RUNS) or not has_definition(schema):
        return None
    return None if has_kernel(op_type, target) else last_kernel(op_type, source, target)


def last_kernel(op_type: str, first: int, last: int) -> int | None:
    return next((opset for opset in range(last, first - 1, -1) if has_kernel(op_type, opset)), None)
