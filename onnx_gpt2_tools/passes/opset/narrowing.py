"""The step down that every operator shares: fit the node to the older schema, or say what does not fit."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir import DataType as T

from ... import ops
from ...graph import schemas
from ...rewriting.site import Replacement, Site, decline, require

# These give the same result in a type that holds every value of the narrower one. Integers wrap when cast back.
_WIDENS = (
    ops.MOVES
    | ops.MEASURES
    | ops.COMPARISONS
    | ops.ARG_REDUCTIONS
    | ops.ARITHMETIC
    | ops.named("Clip Compress IsInf IsNaN Max MaxPool Min NonZero OneHot ReduceMax ReduceMin Relu")
    | ops.named("ReverseSequence TopK Unique Where")
)
_WIDER = {
    T.BOOL: (T.UINT8, T.INT32),
    **dict.fromkeys((T.INT8, T.UINT8, T.INT16, T.UINT16), (T.INT32, T.FLOAT)),
    **dict.fromkeys((T.FLOAT16, T.BFLOAT16), (T.FLOAT,)),
    T.INT32: (T.INT64, T.DOUBLE),
    T.UINT32: (T.INT64, T.DOUBLE),
}


def narrow(s: Site) -> Replacement:
    node, older = s.node, schemas.schema(s.node.op_type, s.opset)
    if older is None or older.deprecated:
        decline("older opsets have neither this operator nor an exact expansion of it")
    defaults = schemas.defaults(node.op_type, s.source)
    for name in [name for name in node.attributes if name not in older.attributes]:
        require(
            name in defaults and s.attribute(name) == defaults[name].value,
            f"older opsets have no {name}={s.attribute(name)}",
        )
        s.set(**{name: None})
    if len(node.inputs) > older.max_input:
        require(not any(s.inputs[older.max_input :]), "older opsets take fewer inputs")
        s.set_inputs(*node.inputs[: older.max_input])
    if len(node.outputs) > older.max_output:
        require(not any(map(s.uses, range(older.max_output, len(node.outputs)))), "older opsets give fewer outputs")
        node.resize_outputs(older.max_output)
    wider = _wider_types(s)
    return compute_in(s, wider) if wider else None


def _wider_types(s: Site) -> dict[str, ir.DataType]:
    """For each type variable whose type the older schema does not allow, one that it does."""
    node = s.node
    wider: dict[str, ir.DataType] = {}
    seen: dict[str, str] = {}
    for value, variable, allowed in schemas.slots(node, s.opset):
        if (type_ := s.type(value)) is None or not (name := schemas.type_name(type_)):
            continue
        require(not variable or seen.setdefault(variable, name) == name, f"older opsets cannot mix {name} in here")
        if name not in allowed:
            choices = _WIDER.get(s.dtype(value), ()) if node.op_type in _WIDENS and name.startswith("tensor") else ()
            choices = tuple(dtype for dtype in choices if schemas.type_name(ir.TensorType(dtype)) in allowed)
            require(choices, f"older opsets do not allow {name} here")
            wider[variable] = choices[0]
    return wider


def compute_in(s: Site, dtypes: dict[str, ir.DataType]) -> Replacement:
    """Give these type variables other types, by casting the inputs to them and the outputs back."""
    variables = {value: variable for value, variable, _ in schemas.slots(s.node, s.opset) if variable in dtypes}
    inputs = s.inputs
    old = {variables[value]: s.dtype(value) for value in inputs if value in variables and s.type(value)}
    results = list(
        s.copy([s.cast(value, dtypes[variables[value]]) if value in variables else value for value in inputs])
    )
    for index, output in enumerate(s.node.outputs):
        if output in variables:
            dtype, result = old[variables[output]], results[index]
            if s.node.op_type in ("ReduceMax", "ReduceMin") and dtype == T.INT8:  # of nothing, they give a type's limit
                result = s.op.Clip(s.cast(result, T.FLOAT), -128.0, 127.0)
            results[index] = s.op.Cast(result, to=int(dtype))
    return results
