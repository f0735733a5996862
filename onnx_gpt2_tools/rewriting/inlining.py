"""Writes local functions out where they are called."""

from __future__ import annotations

import onnx_ir as ir

from ..graph.functions import bind
from ..graph.values import attributes
from .base import Log
from .driver import apply_and_log
from .site import Replacement, Site
from .workspace import Workspace


def inline_functions(model: ir.Model, log: Log) -> None:
    space = Workspace(model, log)
    while calls := [node for node in space.nodes() if node.op_identifier() in model.functions]:
        for call in reversed(calls):  # a call may remove earlier ones, whose results its body does not read
            if call.graph is not None:
                apply_and_log(_body_for_call, space, call)
    model.functions.clear()


def _body_for_call(site: Site) -> Replacement:
    call = site.node
    model = site.space.model
    function = model.functions[call.op_identifier()]
    body = function.clone()
    for node, _, bound in bind(body, attributes(call)):
        if bound is not None and bound.type is ir.AttributeType.GRAPH:  # the call's own graph goes with the call
            node.attributes.add(ir.AttrGraph(bound.name, bound.value.clone(allow_outer_scope_values=True)))
    outputs = site.splice(body.graph)
    for node in site.added:
        node.doc_string = node.doc_string or call.doc_string or function.doc_string
        node.metadata_props.update(function.metadata_props | call.metadata_props | node.metadata_props)
    for domain, version in function.opset_imports.items():
        model.opset_imports.setdefault(domain, version)
    site.change = "function call inlined"
    return outputs
