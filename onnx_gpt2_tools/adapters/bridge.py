"""Between snapshots and onnx-ir's editable graphs, carrying what onnx-ir alone would lose."""

from __future__ import annotations

import logging
from collections.abc import MutableSequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from .. import protos
from ..errors import InputError, RefusedError
from ..graph.functions import check_not_recursive
from ..graph.values import DISGUISE, defined_values, roots, subgraphs
from ..storage.reading import adopt
from ..storage.snapshot import Origin, Snapshot
from .disguise import disguise, reveal_maps, reveal_tensors
from .tensors import StoredTensor as StoredTensor
from .tensors import attach_tensors, move_to_disk, tensor_slots

_ORIGIN = "onnx_gpt2_tools.origin"
_FILES = "onnx_gpt2_tools.files"
_DECLARED = "onnx_gpt2_tools.declared"

logging.getLogger("onnx_ir").addHandler(logging.NullHandler())  # its warnings would otherwise print, unescaped


def to_ir(snapshot: Snapshot) -> ir.Model:
    """An editable copy."""
    proto = snapshot.copy().proto
    for holder in (proto, *proto.functions):
        versions = {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in holder.opset_import}
        holder.ClearField("opset_import")
        holder.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in versions.items())
    bodies = snapshot.census.bodies_of(proto)
    protos.clear_negative_dims(bodies)
    try:
        disguise(bodies, snapshot.census.has_sparse_attributes)
        model = ir.serde.deserialize_model(proto)
    except Exception as error:  # onnx-ir wraps whatever went wrong, several deep
        raise InputError(f"The model is not valid ONNX: {_root_cause(error)}") from error
    model.meta[_FILES] = snapshot.files
    attach_tensors(model, model.meta[_FILES])
    check_not_recursive(model)
    model.meta[_ORIGIN] = snapshot.origin
    model.meta[_DECLARED] = {info.name for graph in snapshot.census.graphs for info in graph.value_info}
    return model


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
    attach_tensors(model, model.meta[_FILES])


def from_ir(model: ir.Model) -> Snapshot:
    """A sorted snapshot of a model of our own, whose large tensors are moved to disk on the way."""
    files = {file.location: file for file in move_to_disk(model)}
    _rename_shadowing_values(model)
    return _serialise(model).stored_in(files, model.meta.get(_ORIGIN, Origin())).sorted()


def adopt_ir(model: ir.Model) -> Snapshot:
    """A snapshot of a caller's model, which is left as it is."""
    external = [tensor for _, tensor in tensor_slots(model) if isinstance(tensor, ir.ExternalTensor)]
    return adopt(_serialise(model).proto, {str(tensor.location): Path(tensor.base_dir) for tensor in external})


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


def _serialise(model: ir.Model) -> Snapshot:
    try:
        snapshot = Snapshot(ir.serde.serialize_model(model))
    except Exception as error:
        raise InputError(f"The model is not valid ONNX: {_root_cause(error)}") from error
    census = snapshot.census
    for graph in census.graphs:  # onnx-ir declares every initializer anew, and writes some entries twice
        _undeclare(graph, {tensor.name for tensor in graph.initializer}.difference(model.meta.get(_DECLARED, ())))
        _keep_last(graph.quantization_annotation, "tensor_name")
    for tensor in census.tensors:
        if tensor.metadata_props:
            _keep_last(tensor.metadata_props, "key")
    bodies: list[protos.Body] = [*census.graphs, *snapshot.proto.functions]
    reveal_maps(bodies)
    if any(tensor.doc_string == DISGUISE for tensor in census.tensors):
        reveal_tensors(bodies)
        return Snapshot(snapshot.proto)  # the census is out of date
    return snapshot


def _undeclare(graph: onnx.GraphProto, names: set[str]) -> None:
    kept = [info for info in graph.value_info if info.name not in names or info.doc_string or info.metadata_props]
    if len(kept) < len(graph.value_info):
        graph.ClearField("value_info")
        graph.value_info.extend(kept)


def _keep_last(entries: MutableSequence[Any], key: str) -> None:
    last = {getattr(entry, key): index for index, entry in enumerate(entries)}
    for index in sorted(set(range(len(entries))) - set(last.values()), reverse=True):
        del entries[index]
