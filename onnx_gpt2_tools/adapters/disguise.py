"""Sparse tensors and map types have no form in onnx-ir, so they travel through it in disguise.

A sparse tensor goes as a marked string tensor, and a map as an opaque type, each holding its own serialised proto.
"""

from __future__ import annotations

import onnx

from .. import protos
from ..graph.values import DISGUISE


def _leaf_types(body: protos.Body) -> list[onnx.TypeProto]:
    ends = [*body.input, *body.output] if isinstance(body, onnx.GraphProto) else []
    return [protos.innermost(info.type) for info in (*ends, *body.value_info)]


def _wrapped(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    payload = [sparse.SerializeToString().hex().encode()]
    string = onnx.TensorProto.STRING
    return onnx.TensorProto(name=sparse.values.name, data_type=string, string_data=payload, doc_string=DISGUISE)


def _unwrapped(tensor: onnx.TensorProto) -> onnx.SparseTensorProto:
    sparse = onnx.SparseTensorProto.FromString(bytes.fromhex(tensor.string_data[0].decode()))
    sparse.values.name = tensor.name
    return sparse


def disguise(proto: onnx.ModelProto) -> None:
    for body in protos.bodies(proto):
        if isinstance(body, onnx.GraphProto):
            body.initializer.extend(map(_wrapped, body.sparse_initializer))
        for type_ in _leaf_types(body):
            if type_.HasField("map_type"):
                name = type_.map_type.SerializeToString().hex()
                type_.opaque_type.domain, type_.opaque_type.name = DISGUISE, name
        for node in body.node:
            for attribute in node.attribute:
                if attribute.HasField("sparse_tensor"):
                    attribute.t.CopyFrom(_wrapped(attribute.sparse_tensor))
                    attribute.type = onnx.AttributeProto.TENSOR


def reveal(proto: onnx.ModelProto) -> None:
    for body in protos.bodies(proto):
        if isinstance(body, onnx.GraphProto):
            disguised = [index for index, tensor in enumerate(body.initializer) if tensor.doc_string == DISGUISE]
            body.sparse_initializer.extend(_unwrapped(body.initializer[index]) for index in disguised)
            for index in reversed(disguised):
                del body.initializer[index]
        for type_ in _leaf_types(body):
            if type_.HasField("opaque_type") and type_.opaque_type.domain == DISGUISE:
                type_.map_type.CopyFrom(onnx.TypeProto.Map.FromString(bytes.fromhex(type_.opaque_type.name)))
        for node in body.node:
            for attribute in node.attribute:
                if attribute.HasField("t") and attribute.t.doc_string == DISGUISE:
                    attribute.sparse_tensor.CopyFrom(_unwrapped(attribute.t))
                    attribute.ClearField("t")
                    attribute.type = onnx.AttributeProto.SPARSE_TENSOR
