"""The IR version: what a file may hold besides operators."""

from __future__ import annotations

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from ...graph.functions import defaults as defaults_of
from ...graph.values import all_graphs, all_nodes, attribute_values, attributes, describe, roots
from ...rewriting.base import Log
from ...rewriting.inlining import inline_functions
from ...text import listing
from .runtime import NEWEST_IN_TABLE

# The IR version that brought each.
_UNLISTED_WEIGHTS = 4
_FUNCTIONS = 8
_OPTIONALS = 8
_ATTRIBUTE_DEFAULTS = 9
_OVERLOADS = 10
_NODE_METADATA = 10
_DEVICES = 11
# Element types are numbered in the order they came: IR version -> the last one that it knows.
_LAST_TYPE = {4: 16, 9: 20, 10: 22, 11: 23, 12: 24, 13: 26, 14: 28}


def ir_version_for(opset: int, domain: str = "ai.onnx") -> int:
    """The IR version of the first ONNX release that has this opset."""
    known = onnx.helper.OP_SET_ID_VERSION_MAP
    return min((needed for (name, version), needed in known.items() if name == domain and version >= opset), default=0)


def adapt_functions(model: ir.Model, version: int, log: Log) -> None:
    """Rewrite what this IR version does not know of local functions."""
    if version < _FUNCTIONS and model.functions:
        _inline_functions(model, log)
    if version < _ATTRIBUTE_DEFAULTS:
        _spell_out_defaults(model, log)
    if version < _OVERLOADS:
        calls = [(node, model.functions.get(node.op_identifier())) for node in all_nodes(model)]
        functions = list(model.functions.values())
        for function in (function for function in functions if function.overload):
            name = f"{function.name}_{function.overload}"
            while any(name == other.name for other in functions):
                name += "_"
            function.name, function.overload = name, ""
        model.functions.clear()
        model.functions.update({function.identifier(): function for function in functions})
        for node, callee in calls:
            if callee is not None:
                node.op_type, node.overload = callee.name, ""


def _spell_out_defaults(model: ir.Model, log: Log) -> None:
    # A reference that its caller leaves unset falls back on the callee's default, which no single body can spell out.
    defaults = {identifier: defaults_of(function) for identifier, function in model.functions.items()}
    references = ((node, given.name) for node in all_nodes(model) for given in attributes(node) if given.is_ref())
    if any(name in defaults.get(node.op_identifier(), ()) for node, name in references):
        _inline_functions(model, log)
    for node in all_nodes(model):
        for name, default in defaults.get(node.op_identifier(), {}).items():
            node.attributes.setdefault(name, default)
    for function in model.functions.values():
        for name in defaults[function.identifier()]:
            function.attributes[name] = ir.Attr(name, ir.AttributeType.UNDEFINED, None)


def _inline_functions(model: ir.Model, log: Log) -> None:
    names = listing(function.name for function in model.functions.values())
    log.note(f"The older IR version cannot hold these functions, so they were inlined and removed: {names}.")
    inline_functions(model, log)


def obstacles(model: ir.Model, target: int) -> Iterator[tuple[int, str, str]]:
    """What the target's IR version cannot hold: the opset that it needs, why, and its name."""
    version = ir_version_for(target)
    for needed, what, holder in _features(model):
        if needed > version:
            opsets = (opset for opset in range(target, NEWEST_IN_TABLE + 1) if ir_version_for(opset) >= needed)
            yield next(opsets, NEWEST_IN_TABLE), f"IR version {version} has no {what}", holder


def settle_ir_version(model: ir.Model, target: int, log: Log, keeps_functions: bool = False) -> None:
    """Lower the IR version to that of this opset, or as far towards it as the model's contents allow."""
    version = max(ir_version_for(target) or onnx.IR_VERSION, _UNLISTED_WEIGHTS)
    if model.ir_version <= version:
        return
    if not keeps_functions:
        adapt_functions(model, version, log)
    needed, what, holder = max(_features(model), default=(0, "", ""))
    if needed > version:
        version = needed
        log.note(f"The IR version cannot go below {needed}, which brought {what}, as in {holder}.")
    version = _settle_domains(model, version, log)
    if version < _NODE_METADATA <= model.ir_version and any(node.metadata_props for node in all_nodes(model)):
        log.note(f"Node metadata is kept. A reader of IR version {version} skips it.")
    if version < model.ir_version:
        log.changed(f"IR version {model.ir_version} to {version}")
        model.ir_version = version


def _settle_domains(model: ir.Model, version: int, log: Log) -> int:
    """The IR version that the other domains allow, once those that are too new and unused have been dropped."""
    used = {node.domain for node in all_nodes(model)}
    for domain, opset in list(model.opset_imports.items()):
        if domain and (needed := ir_version_for(opset, domain)) > version:
            if domain in used:
                version = needed
                log.note(f"Opset {opset} of {domain} is left as it is, and keeps the IR version at {needed}.")
            else:
                for graph in roots(model):
                    graph.opset_imports.pop(domain, None)
                log.note(f"The import of {domain} was dropped: no node uses it, and an older runtime would refuse it.")
    return version


def _features(model: ir.Model) -> Iterator[tuple[int, str, str]]:
    """Whatever needs a certain IR version: that version, the feature, and what holds it."""
    if model.device_configurations:
        yield _DEVICES, "device configurations", "the model"
    for function in model.functions.values():
        holder = f"function {function.name!r}"
        yield _FUNCTIONS, "local functions", holder
        if defaults_of(function):
            yield _ATTRIBUTE_DEFAULTS, "defaults for attributes", holder
        if function.overload:
            yield _OVERLOADS, "overloads", holder
    for graph in all_graphs(model):
        for value in (*graph.inputs, *graph.outputs, *graph.initializers.values()):
            type_ = value.type
            while isinstance(type_, ir.SequenceType | ir.OptionalType):
                if isinstance(type_, ir.OptionalType):
                    yield _OPTIONALS, "optional types", f"value {value.name!r}"
                type_ = type_.elem_type
            if isinstance(type_, ir.TensorType):
                yield _version_of(type_.dtype), f"type {type_.dtype.name.lower()}", f"value {value.name!r}"
        for node in graph:
            for tensor in attribute_values(node, ir.AttributeType.TENSOR, ir.AttributeType.TENSORS):
                yield _version_of(tensor.dtype), f"type {tensor.dtype.name.lower()}", describe(node)


def _version_of(dtype: ir.DataType) -> int:
    return next((version for version, last in _LAST_TYPE.items() if dtype <= last), onnx.IR_VERSION + 1)
