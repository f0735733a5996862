"""The safetensors format. Tensors are read in place and written as a stream, which its own NumPy API cannot do."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import onnx_ir as ir

from ..adapters.bridge import StoredTensor
from ..errors import InputError
from ..storage.bits import blocks
from ..storage.datafile import ALIGNMENT, DataFile, Range
from ..storage.manifests import brief, checked_shape, parse_object
from ..storage.reading import open_file
from .arrays import shape_of

_METADATA = "__metadata__"
_TYPES = {
    "BOOL": ir.DataType.BOOL,
    "F16": ir.DataType.FLOAT16,
    "BF16": ir.DataType.BFLOAT16,
    "F32": ir.DataType.FLOAT,
    "F64": ir.DataType.DOUBLE,
    "C64": ir.DataType.COMPLEX64,
    "F8_E4M3": ir.DataType.FLOAT8E4M3FN,
    "F8_E5M2": ir.DataType.FLOAT8E5M2,
    "F8_E4M3FNUZ": ir.DataType.FLOAT8E4M3FNUZ,
    "F8_E5M2FNUZ": ir.DataType.FLOAT8E5M2FNUZ,
    "F8_E8M0": ir.DataType.FLOAT8E8M0,
    "F4": ir.DataType.FLOAT4E2M1,  # two to a byte, the first in the low bits, as in ONNX
    **{f"I{bits}": ir.DataType[f"INT{bits}"] for bits in (8, 16, 32, 64)},
    **{f"U{bits}": ir.DataType[f"UINT{bits}"] for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _TYPES.items()}


def obstacle(name: str, tensor: ir.TensorProtocol) -> str | None:
    if name == _METADATA:
        return "a reserved name"
    if tensor.dtype not in _CODES:
        return tensor.dtype.name.lower()
    return "an odd number of 4-bit values" if tensor.size * tensor.dtype.bitwidth % 8 else None


def write(file: BinaryIO, tensors: Mapping[str, ir.TensorProtocol]) -> Iterator[int]:
    header: dict[str, Any] = {_METADATA: {"format": "pt"}}  # transformers 4 insists on this
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.bitwidth)  # no gaps are allowed, so widest first
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": shape_of(tensor), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        array = tensors[name].numpy()
        if tensors[name].dtype.bitwidth < 8:
            file.write(ir.Tensor(array).tobytes())
        else:
            file.writelines(block.data for block in blocks(array))
        yield tensors[name].size


def read(path: Path) -> dict[str, StoredTensor]:
    file = open_file(path)
    if file.data[8:9] != b"{":
        raise InputError(f"{path} is not a safetensors file: it begins with {file.data[:12]!r}.")
    start = 8 + int.from_bytes(file.data[:8], "little")
    if start > file.size:
        raise InputError(f"{path} is truncated or damaged: its header ends at byte {start:,} of {file.size:,}.")
    header = parse_object(memoryview(file.data)[8:start], f"The header of {path}")
    header.pop(_METADATA, None)
    tensors = {name: _tensor(file, start, entry, f"{path}: tensor {brief(name)}") for name, entry in header.items()}
    end = start
    for offset, length in sorted((tensor.stored.offset, tensor.stored.length) for tensor in tensors.values()):
        if offset != end:
            raise InputError(f"{path} is damaged: its tensors overlap or leave a gap at byte {end:,}.")
        end += length
    if end != file.size:
        fault = "truncated" if end > file.size else "damaged"
        raise InputError(f"{path} is {fault}: its tensors end at byte {end:,}, and the file at {file.size:,}.")
    return tensors


def _tensor(file: DataFile, start: int, entry: object, where: str) -> StoredTensor:
    match entry:
        case {"dtype": str(code), "shape": declared, "data_offsets": [int(first), int(last)]}:
            shape = checked_shape(declared, where)
        case _:
            raise InputError(f"{where} lacks a dtype, a shape or two offsets: {brief(entry)}.")
    if code not in _TYPES:
        raise InputError(f"{where} has the type {brief(code)}, which cannot be read.")
    needed, spare_bits = divmod(math.prod(shape) * _TYPES[code].bitwidth, 8)
    if spare_bits:
        raise InputError(f"{where} has the shape {[*shape]}, which in {code} is not a whole number of bytes.")
    if last - first != needed:
        raise InputError(f"{where} has the shape {[*shape]}, which takes {needed:,} bytes, but holds {last - first:,}.")
    return StoredTensor(Range(file, start + first, needed), _TYPES[code], shape)
