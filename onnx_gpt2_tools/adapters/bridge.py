"""Between snapshots and onnx-ir's editable graphs, carrying what onnx-ir alone would lose.

Sparse tensors and map types have no form in onnx-ir, so they travel through it in disguise: a sparse tensor as a
marked string tensor, a map as an opaque type, each holding its own serialised proto.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, MutableSequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from .. import protos
from ..errors import InputError, RefusedError
from ..graph.functions import check_not_recursive
from ..graph.values import DISGUISE, attributes, defined_values, held, is_sparse, roots, subgraphs
from ..storage.datafile import DataFile, Range, Spill
from ..storage.reading import adopt
from ..storage.snapshot import Origin, Snapshot, as_array, belongs_on_disk

_ORIGIN = "onnx_gpt2_tools.origin"
_FILES = "onnx_gpt2_tools.files"
_DECLARED = "onnx_gpt2_tools.declared"

logging.getLogger("onnx_ir").addHandler(logging.NullHandler())  # its warnings would otherwise print, unescaped


class StoredTensor(ir.ExternalTensor):
    """A tensor whose bytes stay in a file."""

    def __init__(self, stored: Range, dtype: ir.DataType, shape: Iterable[int], name: str = "") -> None:
        super().__init__(stored.file.location, stored.offset, stored.length, dtype, shape=ir.Shape(shape), name=name)
        self.stored = stored

    def numpy(self) -> np.ndarray:
        return as_array(self.stored, self.dtype, [*self.shape.numpy()])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def tobytes(self) -> bytes:
        return bytes(self.stored.view())

    def tofile(self, file: Any) -> None:
        file.write(self.stored.view())


def to_ir(snapshot: Snapshot) -> ir.Model:
    """An editable copy."""
    proto = snapshot.copy().proto
    try:
        _disguise(proto)
        model = ir.serde.deserialize_model(proto)
    except Exception as error:  # onnx-ir wraps whatever went wrong, several deep
        raise InputError(f"The model is not valid ONNX: {_root_cause(error)}") from error
    model.meta[_FILES] = snapshot.files
    _attach_tensors(model)
    check_not_recursive(model)
    model.meta[_ORIGIN] = snapshot.origin
    model.meta[_DECLARED] = {info.name for graph in protos.graphs(proto) for info in graph.value_info}
    return model


def _attach_tensors(model: ir.Model) -> None:
    files = model.meta[_FILES]
    for holder, tensor in _tensor_slots(model):
        if type(tensor) is ir.ExternalTensor and (file := files.get(str(tensor.location))) is not None:
            _put(holder, tensor, _stored_like(tensor, Range(file, tensor.offset or 0, tensor.length or 0)))
        elif is_sparse(tensor) and isinstance(holder, ir.Value) and not holder.is_graph_input():
            holder.type = holder.shape = None


def take_over(model: ir.Model, other: ir.Model) -> None:
    """Give `model` the contents of an edited copy."""
    if other is model:
        return
    for name in ("graph", "ir_version", "producer_name", "producer_version", "domain", "model_version", "doc_string"):
        setattr(model, name, getattr(other, name))
    for ours, theirs in ((model.functions, dict(other.functions)), (model.metadata_props, dict(other.metadata_props))):
        ours.clear()
        ours.update(theirs)  # type: ignore[arg-type]
    model.meta.update(other.meta)
    _attach_tensors(model)


def from_ir(model: ir.Model) -> Snapshot:
    """A sorted snapshot of a model of our own, whose large tensors are moved to disk on the way."""
    files = _move_to_disk(model)
    _rename_shadowing_values(model)
    proto = _serialise(model)
    protos.sort(proto)
    return Snapshot(proto, {file.location: file for file in files}, model.meta.get(_ORIGIN, Origin()))


def adopt_ir(model: ir.Model) -> Snapshot:
    """A snapshot of a caller's model, which is left as it is."""
    external = [tensor for _, tensor in _tensor_slots(model) if isinstance(tensor, ir.ExternalTensor)]
    return adopt(_serialise(model), {str(tensor.location): Path(tensor.base_dir) for tensor in external})


def check_editable(snapshot: Snapshot) -> None:
    """Refuse a model that holds something an edit would lose."""
    if snapshot.proto.training_info:
        raise RefusedError("The model has training_info, whose graphs the passes cannot keep in step with their edits.")
    known = snapshot.copy().proto
    known.DiscardUnknownFields()
    if known.ByteSize() != snapshot.proto.ByteSize():
        raise RefusedError(f"The model has fields that onnx {onnx.__version__} does not know, and would lose them.")


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error


def _tensor_slots(model: ir.Model) -> list[tuple[ir.Value | ir.Node, ir.TensorProtocol]]:
    """Each tensor, with the initializer or the node that holds it."""
    slots: list[tuple[ir.Value | ir.Node, ir.TensorProtocol]] = []
    pending = roots(model)
    for graph in pending:
        slots += [(value, value.const_value) for value in graph.initializers.values() if value.const_value is not None]
        for node in graph:
            if attributes(node):
                slots += [(node, tensor) for tensor in held(node, ir.AttributeType.TENSOR, ir.AttributeType.TENSORS)]
                pending += subgraphs(node)
    return slots


def _put(holder: ir.Value | ir.Node, old: ir.TensorProtocol, new: ir.TensorProtocol) -> None:
    if isinstance(holder, ir.Value):
        holder.const_value = new
        return
    for name, attribute in list(holder.attributes.items()):
        if attribute.value is old:
            holder.attributes[name] = ir.Attr(name, attribute.type, new, doc_string=attribute.doc_string)
        elif attribute.type is ir.AttributeType.TENSORS and not attribute.is_ref():
            tensors = [new if tensor is old else tensor for tensor in attribute.value]
            holder.attributes[name] = ir.Attr(name, attribute.type, tensors, doc_string=attribute.doc_string)


def _stored_like(tensor: ir.TensorProtocol, stored: Range) -> StoredTensor:
    result = StoredTensor(stored, tensor.dtype, tensor.shape.numpy(), tensor.name or "")
    result.doc_string = tensor.doc_string
    result.metadata_props.update(tensor.metadata_props)
    return result


def _move_to_disk(model: ir.Model) -> list[DataFile]:
    """Spill the large tensors that are in memory. Returns every file that the model then points into."""
    slots = _tensor_slots(model)
    files = [tensor.stored.file for _, tensor in slots if isinstance(tensor, StoredTensor)]
    in_memory = [
        (holder, tensor)
        for holder, tensor in slots
        if not isinstance(tensor, StoredTensor)
        and (isinstance(tensor, ir.ExternalTensor) or belongs_on_disk(tensor.dtype, [*tensor.shape.numpy()]))
    ]
    if in_memory:
        spill = Spill()
        places = [spill.append(tensor.tobytes()) for _, tensor in in_memory]
        files.append(spill.finish())
        for (holder, tensor), place in zip(in_memory, places):
            _put(holder, tensor, _stored_like(tensor, Range(files[-1], *place)))
    return files


def _rename_shadowing_values(model: ir.Model) -> None:
    """A subgraph may reuse a name that its parent defines later, which an edit can turn into a clash."""

    def visit(graph: ir.Graph, outer: list[set[str | None]]) -> None:
        bodies = [body for node in graph for body in subgraphs(node)]
        values = defined_values(graph) if outer or bodies else []
        scopes = [*outer, {value.name for value in values}]
        for value in values if outer else ():
            if (name := value.name) and any(name in scope for scope in outer):
                while any(name in scope for scope in scopes):
                    name += "_inner"
                value.name = name
                scopes[-1].add(name)
        for body in bodies:
            visit(body, scopes)

    for root in roots(model):
        visit(root, [])


def _serialise(model: ir.Model) -> onnx.ModelProto:
    try:
        proto = ir.serde.serialize_model(model)
    except Exception as error:
        raise InputError(f"The model is not valid ONNX: {_root_cause(error)}") from error
    declared = model.meta.get(_DECLARED, ())
    for graph in protos.graphs(proto):
        # onnx-ir declares every initializer anew, and writes some entries twice.
        weights = {tensor.name for tensor in graph.initializer}.difference(declared)
        for index, info in reversed(list(enumerate(graph.value_info)) if weights else []):
            if info.name in weights and not (info.doc_string or info.metadata_props):
                del graph.value_info[index]
        _keep_last(graph.quantization_annotation, "tensor_name")
    for tensor in protos.tensors(proto):
        if tensor.metadata_props:
            _keep_last(tensor.metadata_props, "key")
    _reveal(proto)
    return proto


def _keep_last(entries: MutableSequence[Any], key: str) -> None:
    last = {getattr(entry, key): index for index, entry in enumerate(entries)}
    for index in sorted(set(range(len(entries))) - set(last.values()), reverse=True):
        del entries[index]


def _leaf_types(body: protos.Body) -> Iterator[onnx.TypeProto]:
    ends = [*body.input, *body.output] if isinstance(body, onnx.GraphProto) else []
    for info in (*ends, *body.value_info):
        type_ = info.type
        while (kind := type_.WhichOneof("value")) in ("sequence_type", "optional_type"):
            type_ = getattr(type_, kind).elem_type
        yield type_


def _wrapped(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    payload = [sparse.SerializeToString().hex().encode()]
    string = onnx.TensorProto.STRING
    return onnx.TensorProto(name=sparse.values.name, data_type=string, string_data=payload, doc_string=DISGUISE)


def _unwrapped(tensor: onnx.TensorProto) -> onnx.SparseTensorProto:
    sparse = onnx.SparseTensorProto.FromString(bytes.fromhex(tensor.string_data[0].decode()))
    sparse.values.name = tensor.name
    return sparse


def _disguise(proto: onnx.ModelProto) -> None:
    for holder in (proto, *proto.functions):
        versions = {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in holder.opset_import}
        holder.ClearField("opset_import")
        holder.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in versions.items())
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


def _reveal(proto: onnx.ModelProto) -> None:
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
