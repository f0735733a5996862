"""Questions about ONNX's operator schemas."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from .values import attributes

OLDER_IN_RUNTIME = ("LayerNormalization", "MeanVarianceNormalization", "ThresholdedRelu")  # than in ONNX


@cache
def schema(op_type: str, opset: int, domain: str = "") -> OpSchema | None:
    return onnx.defs.get_schema(op_type, opset, domain) if onnx.defs.has(op_type, opset, domain) else None


@cache
def defaults(op_type: str, opset: int, domain: str = "") -> dict[str, ir.Attr]:
    found = schema(op_type, opset, domain)
    declared = [attribute.default_value for attribute in found.attributes.values()] if found else []
    return {default.name: ir.serde.deserialize_attribute(default) for default in declared if default.type}


@cache
def second_input(op_type: str, opset: int) -> str:
    found = schema(op_type, opset)
    return found.inputs[1].name if found and len(found.inputs) > 1 else ""


def fits(node: ir.Node, opset: int) -> bool:
    """Whether the node has the inputs and attributes that its schema asks for, none of them left to a caller."""
    given = [(attribute.name, None if attribute.is_ref() else attribute.type) for attribute in attributes(node)]
    return _fits(node.op_type, opset, node.domain, len(node.inputs), *given)


@cache
def _fits(op_type: str, opset: int, domain: str, inputs: int, *given: tuple[str, ir.AttributeType | None]) -> bool:
    kinds = dict(given)
    if None in kinds.values():
        return False
    if (found := schema(op_type, opset, domain)) is None:
        is_too_new = not domain and onnx.defs.has(op_type) and op_type not in OLDER_IN_RUNTIME
        return inputs > 0 and not is_too_new
    known = {name: int(attribute.type) for name, attribute in found.attributes.items()}  # type: ignore[call-overload]
    needed = {name for name, attribute in found.attributes.items() if attribute.required}
    return found.min_input <= inputs <= found.max_input and kinds.items() <= known.items() and needed <= kinds.keys()


@cache
def _parameters(op_type: str, opset: int) -> list[list[tuple[str, frozenset[str]]]]:
    found = schema(op_type, opset)
    sides = (found.inputs, found.outputs) if found else ([], [])
    # `port.types` would say the same, but onnx 1.20 cannot hand it to Python.
    allowed = {kind.type_param_str: kind.allowed_type_strs for kind in (found.type_constraints if found else ())}
    return [
        [
            (port.type_str if port.is_homogeneous else "", frozenset(allowed.get(port.type_str, [port.type_str])))
            for port in side
        ]
        for side in sides
    ]


def slots(node: ir.Node, opset: int) -> Iterator[tuple[ir.Value, str, frozenset[str]]]:
    """Each input and output, with its type variable (empty if it shares none) and the types that it may have."""
    for values, formal in zip((node.inputs, node.outputs), _parameters(node.op_type, opset)):
        for index, value in enumerate(values if formal else ()):
            if value is not None and value.name:
                yield value, *formal[min(index, len(formal) - 1)]


def typed_alike(node: ir.Node, opset: int, value: ir.Value) -> list[ir.Value]:
    """The node's inputs and outputs that must have the type of `value`."""
    found = [] if node.domain else list(slots(node, opset))
    variables = {variable for other, variable, _ in found if variable and other is value}
    return [other for other, variable, _ in found if variable in variables]


def type_name(type_: ir.TypeProtocol) -> str:
    """A type as schemas spell it."""
    if isinstance(type_, ir.SequenceType | ir.OptionalType):
        return f"{'seq' if isinstance(type_, ir.SequenceType) else 'optional'}({type_name(type_.elem_type)})"
    return f"tensor({type_.dtype.name.lower()})" if isinstance(type_, ir.TensorType) else ""
