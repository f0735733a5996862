"""Which ops the installed ONNX Runtime has a kernel for, found by loading a node of each in a worker.

Its own list of kernels is of no use: asking for it crashes a GPU build that lacks TensorRT, and it holds kernels that
are never chosen.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import onnx
from onnx import TensorProto, helper
from onnx.defs import OpSchema
from onnx.parser import parse_graph

from . import process
from .session import BASE_TIMEOUT

_IR_VERSION = 10  # every supported release reads it
_MISSING_KERNEL = "Could not find an implementation"
# A kernel serves some of the types that its op allows. None of those at issue lacks the first of these that is allowed.
_LIKELY_TYPES = ("float", "uint8", "int64", "int32", "bool", "string")
_KINDS = OpSchema.AttrType
_PLAIN_VALUES = {_KINDS.INT: 1, _KINDS.INTS: [1, 1], _KINDS.FLOAT: 1.0, _KINDS.STRING: ""}
_BRANCH = parse_graph("branch () => (bool y) { y = Not(cond) }")
_SETTINGS: dict[str, dict[str, Any]] = {  # where a plain value will not do
    "BitShift": {"direction": "LEFT"},
    "Constant": {"value_int": 1},
    "Einsum": {"equation": "i->i"},
    "If": {"then_branch": _BRANCH, "else_branch": _BRANCH},
    "Loop": {"body": parse_graph("body (int64 i, bool c) => (bool d, int64 j) { d = Identity(c) j = Identity(i) }")},
    "Scan": {"body": parse_graph("body (float[] x) => (float[] y) { y = Identity(x) }")},
}


@cache
def newest_opset() -> int:
    return _ask("newest_opset")


@cache
def has_kernel(op_type: str, opset: int) -> bool:
    """False also for an op that runs only as the small ops of its definition."""
    if opset > newest_opset() or not onnx.defs.has(op_type, opset):
        return False
    schema = onnx.defs.get_schema(op_type, opset)
    try:
        loaded = onnx.load_from_string(_ask("as_loaded", _probe(schema, opset).SerializeToString()))
    except process.RunFailure as failure:
        # Any other complaint is about the made-up node, or comes from a definition that was tried for want of a kernel.
        return _MISSING_KERNEL not in str(failure) and not has_definition(schema)
    return any(node.op_type == op_type for node in loaded.graph.node)


def has_definition(schema: Any) -> bool:
    """Whether the standard says how to compute the op from others."""
    return bool(schema.has_function or schema.has_context_dependent_function)


def _ask(question: str, *arguments: Any) -> Any:
    worker = process.borrow()
    try:
        return worker.call("ask", question, *arguments, timeout=BASE_TIMEOUT)
    finally:
        process.give_back(worker)


def _probe(schema: OpSchema, opset: int) -> onnx.ModelProto:
    """One node with no more than it must have. Its inputs have no shapes, so that there are none to get wrong."""
    allowed = {kind.type_param_str: kind.allowed_type_strs for kind in schema.type_constraints}
    inputs = [
        helper.make_value_info(port.name, _likely_type(allowed.get(port.type_str, [port.type_str])))
        for port in schema.inputs[: max(schema.min_input, 1)]
    ]
    outputs = [onnx.ValueInfoProto(name=f"result_{index}") for index in range(max(schema.min_output, 1))]
    settings: dict[str, Any] = {
        name: _PLAIN_VALUES.get(attribute.type) for name, attribute in schema.attributes.items() if attribute.required
    }
    settings |= _SETTINGS.get(schema.name, {})
    node = helper.make_node(schema.name, [info.name for info in inputs], [info.name for info in outputs], **settings)
    graph = helper.make_graph([node], "probe", inputs, outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=_IR_VERSION)


def _likely_type(allowed: Sequence[str]) -> onnx.TypeProto:
    name = next((name for name in _LIKELY_TYPES if f"tensor({name})" in allowed), "float")
    return helper.make_tensor_type_proto(TensorProto.DataType.Value(name.upper()), None)
