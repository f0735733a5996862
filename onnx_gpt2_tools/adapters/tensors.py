"""The tensors of an onnx-ir model, whose bytes stay in files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.values import attribute_values, attributes, is_sparse, roots, subgraphs
from ..protos import byte_count
from ..storage.datafile import DataFile, Range, spill
from ..storage.snapshot import as_array, belongs_on_disk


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


def tensor_slots(model: ir.Model) -> list[tuple[ir.Value | ir.Node, ir.TensorProtocol]]:
    """Each tensor, with the initializer or the node that holds it."""
    slots: list[tuple[ir.Value | ir.Node, ir.TensorProtocol]] = []
    pending = roots(model)
    for graph in pending:
        slots += [(value, value.const_value) for value in graph.initializers.values() if value.const_value is not None]
        for node in filter(attributes, graph):
            held = attribute_values(node, ir.AttributeType.TENSOR, ir.AttributeType.TENSORS)
            slots += [(node, tensor) for tensor in held]
            pending += subgraphs(node)
    return slots


def weight_bytes(model: ir.Model) -> int:
    """As `Snapshot.weight_bytes`."""
    tensors = (tensor for _, tensor in tensor_slots(model) if not is_sparse(tensor))
    return sum(byte_count(held.raw) if type(held) is ir.serde.TensorProtoTensor else held.nbytes for held in tensors)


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


def move_to_disk(model: ir.Model) -> list[DataFile]:
    """Spill the large tensors that are in memory. Returns every file that the model then points into."""
    slots = tensor_slots(model)
    files = [tensor.stored.file for _, tensor in slots if type(tensor) is StoredTensor]
    in_memory = [(holder, tensor) for holder, tensor in slots if _must_move(tensor)]
    if in_memory:
        ranges = spill(tensor.tobytes() for _, tensor in in_memory)
        files.append(ranges[0].file)
        for (holder, tensor), stored in zip(in_memory, ranges):
            _put(holder, tensor, _stored_like(tensor, stored))
    return files


def _must_move(tensor: ir.TensorProtocol) -> bool:
    if type(tensor) is ir.serde.TensorProtoTensor:  # nearly all are, and their `shape` is slow
        return belongs_on_disk(tensor.raw.data_type, tensor.raw.dims[:])
    if isinstance(tensor, ir.ExternalTensor):
        return type(tensor) is not StoredTensor
    return belongs_on_disk(tensor.dtype, [*tensor.shape.numpy()])


def on_disk(groups: Iterable[Mapping[str, ir.Tensor]]) -> list[dict[str, ir.TensorProtocol]]:
    """The same tensors, of which the large ones go to one temporary file as they come."""
    kept: list[dict[str, ir.TensorProtocol]] = []
    moved = []

    def blocks() -> Iterator[bytes | memoryview]:
        for group in groups:
            kept.append({})
            for name, tensor in group.items():
                if belongs_on_disk(tensor.dtype, shape := [*tensor.shape.numpy()]):
                    moved.append((kept[-1], name, tensor.dtype, shape))
                    yield np.ascontiguousarray(tensor.numpy()).data if tensor.dtype.bitwidth >= 8 else tensor.tobytes()
                else:
                    kept[-1][name] = tensor

    for stored, (group, name, dtype, shape) in zip(spill(blocks()), moved):
        group[name] = StoredTensor(stored, dtype, shape)
    return kept


def attach_tensors(model: ir.Model, files: Mapping[str, DataFile]) -> None:
    """Point the tensors of a freshly read model into these files."""
    for holder, tensor in tensor_slots(model):
        if type(tensor) is ir.ExternalTensor and (file := files.get(str(tensor.location))) is not None:
            _put(holder, tensor, _stored_like(tensor, Range(file, tensor.offset or 0, tensor.length or 0)))
        elif is_sparse(tensor) and isinstance(holder, ir.Value) and not holder.is_graph_input():
            holder.type = holder.shape = None
