"""Element types, declared shapes and sizes in bytes."""

from __future__ import annotations

import math

import ml_dtypes
import onnx

Dims = list[int | str | None]  # each a size, a name, or neither


def dims(type_: onnx.TypeProto) -> Dims | None:
    """A tensor type's dims; None if even the rank is unknown."""
    if not type_.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in type_.tensor_type.shape.dim
    ]


def innermost(type_: onnx.TypeProto) -> onnx.TypeProto:
    """What sequences and optionals hold in the end; any other type itself."""
    while (kind := type_.WhichOneof("value")) in ("sequence_type", "optional_type"):
        type_ = getattr(type_, kind).elem_type
    return type_


def dtype_name(data_type: int) -> str:
    known = data_type in onnx.TensorProto.DataType.values()
    name = onnx.TensorProto.DataType.Name(data_type).lower() if known else f"type {data_type}"
    return {"float": "float32", "double": "float64"}.get(name, name)


def describe_type(type_: onnx.TypeProto) -> str:
    kind = type_.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return f"{kind.removesuffix('_type')}({describe_type(getattr(type_, kind).elem_type)})"
    if kind != "tensor_type":
        return kind.removesuffix("_type") if kind else "untyped"
    shape = dims(type_)
    element = dtype_name(type_.tensor_type.elem_type)
    if shape is None:
        return element
    sizes = ["?" if dim is None else str(dim) for dim in shape]
    return f"{element}[{', '.join(sizes)}]"


def _bit_width(data_type: int) -> int:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(data_type)
    if dtype.type.__module__ != "ml_dtypes":
        return dtype.itemsize * 8
    return (ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo)(dtype).bits


BIT_WIDTHS = {data_type: _bit_width(data_type) for data_type in onnx.helper.get_all_tensor_dtypes()}


def byte_count(tensor: onnx.TensorProto) -> int:
    if tensor.data_type == onnx.TensorProto.STRING:
        return sum(map(len, tensor.string_data))
    bits = math.prod(tensor.dims) * BIT_WIDTHS.get(tensor.data_type, 0)
    return (bits + 7) // 8  # narrow types are packed
