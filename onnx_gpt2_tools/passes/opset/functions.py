"""Local functions. Each is converted with what its calls tell, and split only if the calls need different bodies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import count

import onnx_ir as ir

from ...errors import InputError
from ...graph.editor import Editor
from ...graph.values import inferred_types, subgraphs, walk
from .facts import SMALL, Facts


def check_not_recursive(model: ir.Model) -> None:
    calls = {name: {node.op_identifier() for node in walk(each.graph)} for name, each in model.functions.items()}
    try:
        TopologicalSorter(calls).prepare()
    except CycleError as error:
        names = " -> ".join(name for _, name, _ in reversed(error.args[1]))
        raise InputError(f"The model is not valid ONNX: its functions call themselves ({names}).") from None


def bindings(function: ir.Function, given: Sequence[ir.Attr]) -> dict[str, ir.Attr]:
    defaults = [each for each in function.attributes.values() if each.value is not None]
    return {each.name: each for each in (*defaults, *given)}


def bound_body(function: ir.Function, given: Sequence[ir.Attr]) -> ir.Graph:
    """A copy of the body with the attribute references filled in."""
    body, facts = function.clone().graph, Facts({}, bindings(function, given))
    for node in walk(body):
        resolved = facts.attributes(node)
        node.attributes.clear()
        node.attributes.update({each.name: each for each in resolved})
    return body


def splice(
    editor: Editor, call: ir.Node, body: ir.Graph, inputs: Sequence[ir.Value | None]
) -> tuple[list[ir.Node], list[ir.Value | None]]:
    """Move a body's nodes in front of `call`, reading `inputs`. Returns them, and what stands for the outputs."""
    stem = call.name or call.outputs[0].name
    actual = {formal: inputs[index] if index < len(inputs) else None for index, formal in enumerate(body.inputs)}
    outputs = [actual.get(value, value) for value in body.outputs]
    body.outputs.clear()
    for node in walk(body):
        node.name = editor.fresh_name(f"{stem}/{node.name or node.op_type}")
        for index, value in enumerate(node.inputs):
            if value in actual:
                node.replace_input_with(index, actual[value])
    for value in _values(body):
        if value.name and value not in actual:
            value.name = editor.fresh_name(f"{stem}/{value.name}")
    nodes = list(body)
    body.remove(nodes)
    call.prepend(nodes)
    return nodes, outputs


def _graphs(body: ir.Graph) -> list[ir.Graph]:
    return [body, *(inner for node in walk(body) for inner in subgraphs(node))]


def _values(body: ir.Graph) -> list[ir.Value]:
    return [
        value
        for graph in _graphs(body)
        for value in (*graph.inputs, *graph.initializers.values(), *(out for node in graph for out in node.outputs))
    ]


class Variants:
    """The converted functions. The originals stay in the model, for type inference, until `install`."""

    def __init__(self, model: ir.Model, source: int, convert: Callable[[ir.Model, ir.Graph, Facts, int], None]) -> None:
        self._model, self._source, self._convert = model, source, convert
        self._by_call: dict[tuple[object, ...], ir.Function] = {}
        self._by_body: dict[ir.OperatorIdentifier, dict[bytes, ir.Function]] = {}

    def redirect(self, call: ir.Node, caller: Facts) -> None:
        """Point `call` at a converted function that suits it."""
        function = self._model.functions[call.op_identifier()]
        given = caller.attributes(call)
        inputs = [*map(caller.present, call.inputs), *[None] * len(function.inputs)][: len(function.inputs)]
        types = [caller.of(value) for value in inputs]
        arguments: dict[int, ir.TensorProtocol | None] = {}
        for index, value in enumerate(inputs):
            tensor = caller.tensor(value)
            if value is None or (tensor is not None and tensor.size <= SMALL and not tensor.dtype.is_string()):
                arguments[index] = tensor
        key = (
            call.op_identifier(),
            tuple((each.name, each.ref_attr_name or _fingerprint(each.value)) for each in given),
            str(types),
            tuple((index, None if tensor is None else tensor.tobytes()) for index, tensor in arguments.items()),
        )
        if key not in self._by_call:
            copy = function.clone()
            facts = Facts(self._types(copy, given, types), bindings(function, given))
            facts.arguments = {copy.inputs[index]: tensor for index, tensor in arguments.items()}
            self._by_call[key] = self._add(copy, facts)
        call.op_type = self._by_call[key].name

    def install(self) -> None:
        functions = self._model.functions
        for identifier, function in reversed(functions.items()):
            if identifier not in self._by_body:  # never called
                self._add(function.clone(), Facts({}))
        converted = [variant for identifier in functions for variant in self._by_body[identifier].values()]
        functions.clear()
        functions.update({variant.identifier(): variant for variant in converted})

    def _types(
        self, function: ir.Function, given: list[ir.Attr], inputs: list[ir.TypeAndShape]
    ) -> dict[ir.Value, ir.TypeAndShape]:
        if any(each.is_ref() for each in given):
            return {}
        body = bound_body(function, given)
        body.opset_imports.update(self._model.opset_imports | {"": self._source} | function.opset_imports)
        for value, known in zip(body.inputs, inputs):
            value.type, value.shape = known.type, known.shape
        found = inferred_types(ir.Model(body, ir_version=10, functions=self._callees(body)))
        pairs = zip(_values(function.graph), _values(body))
        return {value: found[twin] for value, twin in pairs if twin in found}

    def _callees(self, body: ir.Graph) -> list[ir.Function]:
        found: dict[ir.Function, None] = {}
        pending = [body]
        while pending:
            for node in walk(pending.pop()):
                if (function := self._model.functions.get(node.op_identifier())) is not None and function not in found:
                    found[function] = None
                    pending.append(function.graph)
        return list(found)

    def _add(self, function: ir.Function, facts: Facts) -> ir.Function:
        variants = self._by_body.setdefault(function.identifier(), {})
        owner = ir.Model(ir.Graph([], [], nodes=[]), ir_version=self._model.ir_version, functions=[function])
        self._convert(owner, function.graph, facts, function.opset_imports.get("", self._source))
        if "" in function.opset_imports:
            function.opset_imports[""] = owner.opset_imports[""]
        body = ir.serde.serialize_function(function).SerializeToString(deterministic=True)
        if variants and body not in variants:
            taken = {each.name for group in self._by_body.values() for each in group.values()}
            taken.update(each.name for each in self._model.functions.values())
            function.name = next(name for n in count(1) if (name := f"{function.name}_{n}") not in taken)
        return variants.setdefault(body, function)


def _fingerprint(value: object) -> object:
    if isinstance(value, tuple | list):
        return tuple(map(_fingerprint, value))
    return repr(value) if isinstance(value, int | float | str | bytes) else id(value)
