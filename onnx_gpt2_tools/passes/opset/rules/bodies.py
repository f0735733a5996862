"""Expansion of an operator by the function body that its schema defines it with."""

from __future__ import annotations

from typing import Any

import onnx
import onnx_ir as ir

from ....graph import schemas
from ....graph.functions import bound_copy
from ....graph.values import attributes, constant, walk
from ....rewriting.site import Replacement, Site, require


def function_body(s: Site) -> Replacement:
    require(not any(given.is_ref() for given in attributes(s.node)), "its attributes are set by the function's caller")
    given = list((schemas.defaults(s.node.op_type, s.source) | dict(s.node.attributes)).values())
    call = onnx.helper.make_node(
        s.node.op_type,
        [value.name if value else "" for value in s.inputs],
        [value.name or "" for value in s.node.outputs],
    )
    call.attribute.extend(map(ir.serde.serialize_attribute, given))
    body, s.opset = _definition(s, call)
    require(body.node, "ONNX's definition does not expand it with what is known of its inputs")
    del body.output[len(call.output) :]  # some bodies list outputs that they do not make
    if s.node.op_type == "AffineGrid":
        _squeeze_range_limits(body)

    graph = bound_copy(ir.serde.deserialize_function(body), given).graph
    for node in walk(graph):
        node.version = s.opset
    outputs = s.splice(graph)
    for node in s.added:
        if node.op_type == "Constant":
            node.outputs[0].replace_all_uses_with(s.const(constant(node.outputs[0])))
    return outputs


def _squeeze_range_limits(body: onnx.FunctionProto) -> None:
    """They are vectors of one value. Range runs on those, but a model does not load once their dims are known."""
    for index, node in reversed(list(enumerate(body.node))):
        if node.op_type == "Range":
            scalar = f"{node.output[0]}_limit"
            squeeze = onnx.helper.make_node("Squeeze", [node.input[1]], [scalar])
            node.input[1] = scalar
            body.node.insert(index, squeeze)


def _definition(s: Site, call: onnx.NodeProto) -> tuple[onnx.FunctionProto, int]:
    """The body, empty if it cannot be built, and the opset that it is written in."""
    schema: Any = schemas.schema(call.op_type, s.source)
    if not schema.has_context_dependent_function:
        opset = min(schema.function_opset_versions)
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(opset)), opset
    opset = min(schema.context_dependent_function_opset_versions)
    types = [s.shapes[value].as_proto({}).SerializeToString() for value in s.inputs]
    try:
        body = schema.get_context_dependent_function_with_opset_version(opset, call.SerializeToString(), types)
    except (ValueError, RuntimeError, onnx.shape_inference.InferenceError):
        body = b""
    return onnx.FunctionProto.FromString(body), opset
