"""Sparse tensors and map types have no form in onnx-ir, so they travel through it in disguise.

A sparse tensor goes as a marked string tensor, and a map as an opaque type, each holding its own serialised proto.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx

from .. import protos
from ..graph.values import DISGUISE


def _leaf_types(bodies: Iterable[protos.Body]) -> list[onnx.TypeProto]:
    return [protos.innermost(info.type) for body in bodies for info in protos.declarations(body)]


def _attributes(bodies: Iterable[protos.Body]) -> Iterator[onnx.AttributeProto]:
    return (attribute for body in bodies for node in body.node for attribute in node.attribute)


def _wrapped(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    payload = [sparse.SerializeToString().hex().encode()]
    string = onnx.TensorProto.STRING
    return onnx.TensorProto(name=sparse.values.name, data_type=string, string_data=payload, doc_string=DISGUISE)


def _unwrapped(tensor: onnx.TensorProto) -> onnx.SparseTensorProto:
    sparse = onnx.SparseTensorProto.FromString(bytes.fromhex(tensor.string_data[0].decode()))
    sparse.values.name = tensor.name
    return sparse


def disguise(bodies: list[protos.Body], has_sparse_attributes: bool) -> None:
    for graph in (body for body in bodies if isinstance(body, onnx.GraphProto)):
        graph.initializer.extend(map(_wrapped, graph.sparse_initializer))
    for type_ in _leaf_types(bodies):
        if type_.HasField("map_type"):
            name = type_.map_type.SerializeToString().hex()
            type_.opaque_type.domain, type_.opaque_type.name = DISGUISE, name
    for attribute in _attributes(bodies) if has_sparse_attributes else ():
        if attribute.HasField("sparse_tensor"):
            attribute.t.CopyFrom(_wrapped(attribute.sparse_tensor))
            attribute.type = onnx.AttributeProto.TENSOR


def reveal_maps(bodies: list[protos.Body]) -> None:
    for type_ in _leaf_types(bodies):
        if type_.HasField("opaque_type") and type_.opaque_type.domain == DISGUISE:
            type_.map_type.CopyFrom(onnx.TypeProto.Map.FromString(bytes.fromhex(type_.opaque_type.name)))


def reveal_tensors(bodies: list[protos.Body]) -> None:
    for graph in (body for body in bodies if isinstance(body, onnx.GraphProto)):
        disguised = [index for index, tensor in enumerate(graph.initializer) if tensor.doc_string == DISGUISE]
        graph.sparse_initializer.extend(_unwrapped(graph.initializer[index]) for index in disguised)
        for index in reversed(disguised):
            del graph.initializer[index]
    for attribute in _attributes(bodies):
        if attribute.HasField("t") and attribute.t.doc_string == DISGUISE:
            attribute.sparse_tensor.CopyFrom(_unwrapped(attribute.t))
            attribute.ClearField("t")
            attribute.type = onnx.AttributeProto.SPARSE_TENSOR
