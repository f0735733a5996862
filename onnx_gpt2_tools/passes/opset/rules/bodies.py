"""Expansion of an operator by the function body that its schema defines it with."""

from __future__ import annotations

from typing import Any

import onnx
import onnx_ir as ir

from ....graph import schemas
from ....graph.values import attribute, constant, subgraphs
from ..functions import bound_body, splice
from ..site import Blocked, Site, require


def function_body(s: Site) -> None:
    call = s.facts.node_proto(s.node)
    if call is None:
        raise Blocked("its attributes are set by the caller, and the function is never called")
    defaults = schemas.defaults(s.node.op_type, s.source)
    given = {each.name: each for each in s.facts.attributes(s.node)}
    call.attribute.extend(ir.serde.serialize_attribute(defaults[name]) for name in defaults if name not in given)
    body, opset = _definition(s, call)
    require(body.node, "ONNX's definition does not expand it with what is known of its inputs")
    del body.output[len(call.output) :]  # some bodies list outputs that they do not make

    graph = bound_body(ir.serde.deserialize_function(body), list((defaults | given).values()))
    nodes, outputs = splice(s.scope.editor, s.node, graph, s.inputs(len(call.input)))
    for node in nodes:
        if node.op_type == "Constant":
            node.outputs[0].replace_all_uses_with(s.const(constant(node.outputs[0])))
            s.scope.editor.remove(node)
        else:
            _infer_subgraphs(s, node, opset)
            s.adopt(node, opset)
    s.replace(*outputs)


def _definition(s: Site, call: onnx.NodeProto) -> tuple[onnx.FunctionProto, int]:
    """The body, empty if it cannot be built, and the opset that it is written in."""
    schema: Any = schemas.schema(call.op_type, s.source)
    if not schema.has_context_dependent_function:
        opset = min(schema.function_opset_versions)
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(opset)), opset
    opset = min(schema.context_dependent_function_opset_versions)
    types = [s.facts.type_proto(value).SerializeToString() for value in s.inputs(len(call.input))]
    try:
        body = schema.get_context_dependent_function_with_opset_version(opset, call.SerializeToString(), types)
    except (ValueError, RuntimeError, onnx.shape_inference.InferenceError):
        body = b""
    return onnx.FunctionProto.FromString(body), opset


def _infer_subgraphs(s: Site, node: ir.Node, opset: int) -> None:
    for graph in subgraphs(node):
        for index, (formal, actual) in enumerate(zip(graph.inputs, node.inputs) if node.op_type == "Scan" else ()):
            outer, scanned = s.facts.of(actual), index >= len(node.inputs) - attribute(node, "num_scan_inputs")
            shape = None if outer.shape is None else ir.Shape([None] * (len(outer.shape) - scanned))
            s.facts.types[formal] = ir.TypeAndShape(outer.type, shape)
        for inner in graph:
            _infer_subgraphs(s, inner, opset)
            s.facts.infer(inner, opset)
