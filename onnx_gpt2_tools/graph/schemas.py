"""Questions about ONNX's operator schemas."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema


@cache
def schema(op_type: str, opset: int) -> OpSchema | None:
    return onnx.defs.get_schema(op_type, opset) if onnx.defs.has(op_type, opset) else None


@cache
def defaults(op_type: str, opset: int) -> dict[str, ir.Attr]:
    found = schema(op_type, opset)
    declared = [each.default_value for each in found.attributes.values()] if found else []
    return {each.name: ir.serde.deserialize_attribute(each) for each in declared if each.type}


@cache
def _parameters(op_type: str, opset: int) -> list[list[tuple[str, frozenset[str]]]]:
    found = schema(op_type, opset)
    sides = (found.inputs, found.outputs) if found else ([], [])
    return [[(each.type_str if each.is_homogeneous else "", frozenset(each.types)) for each in side] for side in sides]


def slots(node: ir.Node, opset: int) -> Iterator[tuple[ir.Value, str, frozenset[str]]]:
    """Each input and output, with its type variable (empty if it shares none) and the types that it may have."""
    for values, formal in zip((node.inputs, node.outputs), _parameters(node.op_type, opset)):
        for index, value in enumerate(values if formal else ()):
            if value is not None and value.name:
                yield value, *formal[min(index, len(formal) - 1)]


def type_name(type_: ir.TypeProtocol) -> str:
    """A type as schemas spell it."""
    if isinstance(type_, ir.SequenceType | ir.OptionalType):
        return f"{'seq' if isinstance(type_, ir.SequenceType) else 'optional'}({type_name(type_.elem_type)})"
    return f"tensor({type_.dtype.name.lower()})" if isinstance(type_, ir.TensorType) else ""
