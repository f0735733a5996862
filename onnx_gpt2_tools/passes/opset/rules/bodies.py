"""Expansion of an operator by the function body that its schema defines it with."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from ....graph.values import constant, walk
from .. import schemas
from ..functions import bound_body, splice
from ..site import Blocked, Site


def function_body(s: Site) -> None:
    schema, inputs = schemas.schema(s.node.op_type, s.source), s.inputs(len(s.node.inputs))
    assert schema is not None
    for name in s.node.attributes:
        s.get(name)  # must be known
    attributes = schemas.defaults(s.node.op_type, s.source) | {each.name: each for each in s.facts.attributes(s.node)}
    if schema.has_context_dependent_function:
        opset = min(schema.context_dependent_function_opset_versions)
        call = onnx.helper.make_node(
            s.node.op_type,
            [value.name or "" if value else "" for value in inputs],
            [value.name or "" for value in s.node.outputs],
        )
        call.attribute.extend(map(ir.serde.serialize_attribute, attributes.values()))
        types = [s.facts.type_proto(value).SerializeToString() for value in inputs]
        try:
            serialised = schema.get_context_dependent_function_with_opset_version(
                opset, call.SerializeToString(), types
            )
        except (ValueError, RuntimeError, onnx.shape_inference.InferenceError) as error:
            raise Blocked(f"ONNX's definition does not expand it: {error}") from error
    else:
        opset = min(schema.function_opset_versions)
        serialised = schema.get_function_with_opset_version(opset)
    function = ir.serde.deserialize_function(onnx.FunctionProto.FromString(serialised))
    if not len(function):
        raise Blocked("ONNX's definition does not expand it with what is known of its inputs' types")

    nodes, outputs = splice(s.scope.editor, s.node, bound_body(function, list(attributes.values())), inputs)
    for node in nodes:
        if node.op_type == "Constant":
            node.outputs[0].replace_all_uses_with(s.const(constant(node.outputs[0])))
            s.scope.editor.remove(node)
            continue
        s.adopt(node, opset)
        for graph in (each.value for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH):
            for inner in walk(graph):
                s.facts.infer(inner, opset)
    s.replace(*outputs)
