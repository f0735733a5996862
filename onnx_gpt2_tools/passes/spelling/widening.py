"""A float16 node that computes in float32, for a runtime that lacks its kernel, misreads it or overflows in it."""

from __future__ import annotations

import onnx_ir as ir

from ...graph.values import subgraphs
from ...rewriting.site import Replacement, Site
from .spelling import Spelling

_HALF = ir.DataType.FLOAT16
_FLOAT = ir.DataType.FLOAT


def in_float32(op_type: str) -> Spelling:
    return Spelling(f"float16 {op_type} computed in float32", (op_type,), _widen)


def _widen(site: Site) -> Replacement:
    node = site.node
    halves = {value for value in node.inputs if value is not None and site.dtype(value) == _HALF}
    if not halves or node.op_type in ("Cast", "CastLike") or any(True for _ in subgraphs(node)):
        return None
    inputs = [site.op.Cast(value, to=int(_FLOAT)) if value in halves else value for value in node.inputs]
    wide = site.copy(inputs)
    return [
        site.op.Cast(result, to=int(_HALF)) if site.dtype(old) == _HALF else result
        for old, result in zip(node.outputs, wide)
    ]
