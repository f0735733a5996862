"""TensorFlow's checkpoint: PREFIX.index, and raw tensors in PREFIX.data-K-of-N."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ...adapters.bridge import StoredTensor
from ...errors import InputError, RefusedError
from ...storage import atomic, wire
from ...storage.bits import blocks
from ...storage.datafile import DataFile, Range
from ...storage.manifests import MAX_MANIFEST_BYTES, brief, checked_shape
from ...storage.reading import open_file
from . import table

Message = dict[int, list[bytes]]  # each field's payloads, by number

_TYPES = {1: ir.DataType.FLOAT, 2: ir.DataType.DOUBLE, 14: ir.DataType.BFLOAT16, 19: ir.DataType.FLOAT16}
_SHARDS, _ENDIANNESS, _VERSION = 1, 2, 3  # fields of the header
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CHECKSUM, _SLICES = range(1, 8)  # fields of a tensor's entry
_DIM, _DIM_SIZE = 2, 1


def _data_path(prefix: Path, shard: int, shards: int) -> Path:
    return Path(f"{prefix}.data-{shard:05}-of-{shards:05}")


def write(prefix: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """The tensors are float32, and come in the order of their names."""
    entries = {b"": _number_field(_SHARDS, 1) + _message_field(_VERSION, _number_field(1, 1))}
    with atomic.durable(_data_path(prefix, 0, 1)) as file:
        for name, array in tensors:
            dims = b"".join(_message_field(_DIM, _number_field(_DIM_SIZE, size)) for size in array.shape)
            entries[name.encode()] = (
                _number_field(_DTYPE, 1)
                + _message_field(_SHAPE, dims)
                + _number_field(_OFFSET, file.tell())
                + _number_field(_SIZE, array.nbytes)
                + struct.pack("<BI", _CHECKSUM << 3 | wire.FIXED32, table.checksum(blocks(array)))
            )
            file.writelines(block.data for block in blocks(array))
    atomic.write_durably(Path(f"{prefix}.index"), table.write(entries))


def _number_field(number: int, value: int) -> bytes:
    return wire.varint(number << 3) + wire.varint(value) if value else b""


def _message_field(number: int, payload: bytes) -> bytes:
    return wire.delimited_header(number, len(payload)) + payload


def read(prefix: Path, choose: Callable[[Mapping[str, int]], Iterable[str]]) -> dict[str, StoredTensor]:
    """The tensors that `choose` picks, given each name's rank, with their checksums checked."""
    path = Path(f"{prefix}.index")
    index = open_file(path)
    if index.size > MAX_MANIFEST_BYTES:
        raise InputError(f"{path} holds {index.size:,} bytes, past the limit of 64 MiB for an index.")
    try:
        entries = {key.decode(errors="backslashreplace"): _parse(v) for key, v in table.read(index.data[:]).items()}
        if (header := entries.pop("", None)) is None:
            raise ValueError("it has no header")
        if _number(header, _ENDIANNESS):
            raise RefusedError(f"{path} was written on a big-endian machine.")
        shard = cache(lambda number: open_file(_data_path(prefix, number, _number(header, _SHARDS))))
        names = choose({name: len(_sizes(entry)) for name, entry in entries.items()})
        tensors = {name: _tensor(entries[name], shard, f"{path}: tensor {brief(name)}") for name in names}
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}.") from error
    files = {tensor.stored.file for tensor in tensors.values()}
    if sum(tensor.nbytes for tensor in tensors.values()) > sum(file.size for file in files):
        raise InputError(f"{path} is damaged: its tensors overlap.")
    for name, tensor in tensors.items():
        if struct.pack("<I", table.checksum(blocks(tensor.numpy()))) not in entries[name].get(_CHECKSUM, [bytes(4)]):
            raise InputError(f"{tensor.stored.file.path} is damaged: tensor {brief(name)} fails its checksum.")
    return tensors


def _tensor(entry: Message, shard: Callable[[int], DataFile], where: str) -> StoredTensor:
    if _SLICES in entry:
        raise RefusedError(f"{where} is a partitioned variable, which cannot be read.")
    if (dtype := _TYPES.get(_number(entry, _DTYPE))) is None:
        raise RefusedError(f"{where} is not floating-point: it has TensorFlow's type {_number(entry, _DTYPE)}.")
    shape, offset, size = checked_shape(_sizes(entry), where), _number(entry, _OFFSET), _number(entry, _SIZE)
    if size != math.prod(shape) * dtype.bitwidth // 8:
        raise InputError(f"{where} is damaged: {size:,} bytes do not make the shape {[*shape]}.")
    file = shard(_number(entry, _SHARD))
    if offset + size > file.size:
        raise InputError(f"{where} ends at byte {offset + size:,}, but {file.path} is truncated at {file.size:,}.")
    return StoredTensor(Range(file, offset, size), dtype, shape)


def _parse(data: bytes) -> Message:
    message: Message = {}
    for field in wire.fields(data, 0, len(data)):
        message.setdefault(field.number, []).append(data[field.payload : field.end])
    return message


def _number(message: Message, field: int) -> int:
    payload = message.get(field, [b"\0"])[-1]
    return wire.read_varint(payload, 0, len(payload))[0]


def _sizes(entry: Message) -> list[int]:
    return [_number(_parse(dim), _DIM_SIZE) for dim in _parse(b"".join(entry.get(_SHAPE, []))).get(_DIM, [])]
