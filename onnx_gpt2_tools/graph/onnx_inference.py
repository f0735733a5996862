"""ONNX's own inference for one node, for the ops that have no rule here."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

from ..protos.types import innermost
from . import schemas
from .dims import Dim
from .inferred import Inferred, NodeView

_REJECTIONS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError)


def ask_onnx(view: NodeView, constants: list[ir.TensorProtocol | None]) -> list[Inferred]:
    """`constants` holds, for each input, its tensor if that is a small constant."""
    node = view.node
    schema = schemas.schema(node.op_type, view.opset, node.domain)
    if schema is None or not all(known.is_typed for value, known in zip(node.inputs, view.inputs) if value):
        return []
    names: dict[Dim, str] = {}
    types = {"": onnx.TypeProto()}
    arrays = {}
    for value, known, tensor in zip(node.inputs, view.inputs, constants):
        if value is not None:
            types[value.name or ""] = known.as_proto(names)
            arrays[value.name or ""] = known.as_array() if tensor is None else tensor.numpy()
    data = {
        name: onnx.numpy_helper.from_array(np.asarray(array)) for name, array in arrays.items() if array is not None
    }
    imports = [onnx.helper.make_opsetid(node.domain, view.opset)]
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, data, None, imports
        )
    except _REJECTIONS:
        return []
    dims = {name: dim for dim, name in names.items()}
    trusted = _trusted_axes(view, list(arrays.values()))
    return [
        _read_type(view, index, found.get(value.name or "", onnx.TypeProto()), dims, trusted)
        for index, value in enumerate(node.outputs)
    ]


def _trusted_axes(view: NodeView, constants: list[np.ndarray | None]) -> int | None:
    """None if ONNX Runtime gives the sizes that inference does. Else the leading axes that may keep their size."""
    if view.node.op_type in ("Resize", "Upsample"):
        scales = [scale for scale in (view.attribute("scales"), *constants[1:]) if scale is not None]
        # Multiples of 1/64 are taken to multiply a size exactly. With others, the precision decides how it rounds.
        rounds = any(np.any(np.asarray(scale, np.float64) * 64 % 1) for scale in scales)
        return len(view.inputs[0].dims or ()) if rounds else None
    if view.attribute("ceil_mode"):
        return 2
    if view.node.op_type == "SplitToSequence" and len(view.inputs) > 1 and not view.attribute("keepdims", 1):
        return 0  # given a split, the standard ignores keepdims, and ONNX Runtime does not
    return 0 if view.node.domain else None


def _read_type(
    view: NodeView, output: int, type_: onnx.TypeProto, by_name: dict[str, Dim], trusted: int | None
) -> Inferred:
    tensor = innermost(type_).tensor_type
    if not tensor.elem_type:
        return Inferred()
    if not type_.HasField("tensor_type"):
        for dim in tensor.shape.dim:
            dim.ClearField("dim_param")  # a name stands for a symbol at this node only
        if trusted is not None:
            tensor.ClearField("shape")
        return Inferred(container=type_)
    if not tensor.HasField("shape"):
        return Inferred(ir.DataType(tensor.elem_type))
    dims = [dim.dim_value if dim.HasField("dim_value") else by_name.get(dim.dim_param) for dim in tensor.shape.dim]
    if trusted is not None:
        kept = (view.inputs[0].dims or ())[:trusted]
        dims = [dim if kept[axis : axis + 1] == (dim,) else None for axis, dim in enumerate(dims)]
    sizes = (new if dim is None else dim for dim, new in zip(dims, view.unknown_dims(len(dims), output)))
    return Inferred(ir.DataType(tensor.elem_type), tuple(sizes))
