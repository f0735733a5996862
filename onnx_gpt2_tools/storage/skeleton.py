"""Copies a proto without its large weights, which go straight to a temporary file."""

from __future__ import annotations

from typing import Any

import onnx
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from .datafile import DataFile, Spill
from .snapshot import belongs_on_disk, point_at


def skeleton_of(model: onnx.ModelProto, location: str) -> tuple[onnx.ModelProto, DataFile | None]:
    """The copy, and the file that its main graph's large initializers point into, under the name `location`."""
    copy = onnx.ModelProto()
    initializers = model.graph.initializer
    moves = [_lies_in_one_block(tensor) for tensor in initializers]
    if not (any(moves) and _has_only_plain_fields(model) and _has_only_plain_fields(model.graph)):
        copy.CopyFrom(model)
        return copy, None
    _copy_fields(model, copy, but="graph")
    _copy_fields(model.graph, copy.graph, but="initializer")
    spill = Spill()
    for tensor, is_moved in zip(initializers, moves):
        new = copy.graph.initializer.add()
        if is_moved:
            _copy_fields(tensor, new, but="raw_data")
            point_at(new, location, *spill.append(tensor.raw_data))
        else:
            new.CopyFrom(tensor)
    return copy, spill.finish()


def _lies_in_one_block(tensor: onnx.TensorProto) -> bool:
    is_raw = tensor.HasField("raw_data") and tensor.data_location != onnx.TensorProto.EXTERNAL
    return is_raw and belongs_on_disk(tensor.data_type, tensor.dims[:]) and _has_only_plain_fields(tensor)


def _has_only_plain_fields(message: Message) -> bool:
    """Only protobuf itself can copy a field that onnx does not know, or a string that is not UTF-8."""
    strings = (field.name for field in message.DESCRIPTOR.fields if field.type == field.TYPE_STRING)
    return not len(UnknownFieldSet(message)) and not any(isinstance(getattr(message, name), bytes) for name in strings)


def _copy_fields(source: Any, target: Any, but: str) -> None:
    """`ListFields` would be shorter, but copies the bytes of the field that is left out."""
    for name in set(source.DESCRIPTOR.fields_by_name) - {but}:
        value = getattr(source, name)
        if hasattr(value, "add"):  # `extend` would parse each message anew, and fail on one that is nested deeply
            for item in value:
                getattr(target, name).add().CopyFrom(item)
        elif hasattr(value, "extend"):
            getattr(target, name).extend(value)
        elif source.HasField(name) and isinstance(value, Message):
            getattr(target, name).CopyFrom(value)
        elif source.HasField(name):
            setattr(target, name, value)
