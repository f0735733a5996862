"""Local functions. Each is converted with what its calls tell, and split only if the calls need different bodies."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from itertools import count

import onnx_ir as ir

from ...graph import schemas
from ...graph.functions import Binding, bind
from ...graph.values import attribute_key, attributes, walk
from ...rewriting.site import Site
from ...rewriting.workspace import Workspace


class Variants:
    """The converted functions. The originals stay in the model, for the shape analysis, until `install`."""

    def __init__(self, main: Workspace, convert: Callable[[Workspace, ir.Graph], None]) -> None:
        self._main, self._functions, self._convert = main, main.model.functions, convert
        self._by_call: dict[Hashable, ir.Function] = {}
        self._by_body: dict[ir.OperatorIdentifier, dict[bytes, ir.Function]] = {}

    def redirect(self, call: Site) -> None:
        """Point a call at a converted function that suits it."""
        node, function = call.node, self._functions[call.node.op_identifier()]
        inputs = call.first_inputs(len(function.inputs))
        key = (node.op_identifier(), attribute_key(node), *(value and _argument_key(call, value) for value in inputs))
        if key not in self._by_call:
            copy = function.clone()
            bindings = bind(copy, attributes(node))
            space = self._workspace(copy, call.space, inputs)
            space.omitted = {formal for formal, actual in zip(copy.inputs, inputs) if actual is None}
            self._by_call[key] = self._add(copy, space, bindings)
        if self._by_call[key].name != node.op_type:
            for value in node.outputs:  # under its new name, the analysis would not find the function
                call.shapes[value]
            node.op_type = self._by_call[key].name

    def install(self) -> None:
        for identifier, function in reversed(self._functions.items()):
            if identifier not in self._by_body:  # never called
                copy = function.clone()
                self._add(copy, self._workspace(copy, self._main, []), [])
        converted = [variant for identifier in self._functions for variant in self._by_body[identifier].values()]
        self._functions.clear()
        self._functions.update({variant.identifier(): variant for variant in converted})

    def _workspace(self, function: ir.Function, caller: Workspace, inputs: list[ir.Value | None]) -> Workspace:
        main = self._main.model
        empty = ir.Graph([], [], nodes=[], opset_imports={"": self._main.opset})
        owner = ir.Model(empty, ir_version=main.ir_version, functions=[function])
        owner.meta.update(main.meta)
        return Workspace(owner, caller.log, caller.shapes.inside(function, inputs))

    def _add(self, function: ir.Function, space: Workspace, bindings: list[Binding]) -> ir.Function:
        variants = self._by_body.setdefault(function.identifier(), {})
        self._convert(space, function.graph)
        self._unbind(function, bindings)
        if "" in function.opset_imports:
            function.opset_imports[""] = space.opset
        body = ir.serde.serialize_function(function).SerializeToString(deterministic=True)
        if variants and body not in variants:
            taken = {variant.name for group in self._by_body.values() for variant in group.values()}
            taken.update(original.name for original in self._functions.values())
            function.name = next(name for n in count(1) if (name := f"{function.name}_{n}") not in taken)
        return variants.setdefault(body, function)

    def _unbind(self, function: ir.Function, bindings: list[Binding]) -> None:
        """Put back each reference that the conversion left as it was, so that one body can serve every call."""
        references = {id(bound): reference for _, reference, bound in bindings if bound is not None}
        for node in walk(function.graph):
            node.attributes.update({kept.name: references.get(id(kept), kept) for kept in attributes(node)})
        for node, reference, bound in bindings:
            schema = schemas.schema(node.op_type, self._main.opset, node.domain)
            if bound is None and (schema is None or reference.name in schema.attributes):
                node.attributes.setdefault(reference.name, reference)
        for node in {node for node, _, _ in bindings}:  # in one order, whichever of them the call set
            node.attributes.update({name: node.attributes.pop(name) for name in sorted(node.attributes)})


def _argument_key(call: Site, value: ir.Value) -> Hashable:
    """All that the conversion of a body may learn of an input."""
    tensor = call.shapes.small_tensor(value)
    return repr(call.shapes[value]), None if tensor is None else tensor.tobytes()
