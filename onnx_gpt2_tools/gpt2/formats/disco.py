"""DISCO's model file: msgpack `[1, bin, config]`, where the bin is a msgpack list of {shape, data}.

msgpack's library copies every payload, so it is used for the small values only.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgpack
import onnx_ir as ir

from ...adapters.bridge import StoredTensor
from ...errors import InputError, RefusedError
from ...storage import atomic
from ...storage.bits import blocks
from ...storage.datafile import DataFile, Range
from ...storage.manifests import brief, checked_shape
from ...storage.reading import open_file
from ...text import listing
from ...weights.arrays import shape_of
from ..model import GPT2, Config, assemble, check_declared

OPENING = b"\x93\x01"  # a list of three, the first of which is GPT's tag
_SIZES = {  # layers, heads, width
    "gpt2": (12, 12, 768),
    "gpt2-medium": (24, 16, 1024),
    "gpt2-large": (36, 20, 1280),
    "gpt2-xl": (48, 25, 1600),
    "gpt-mini": (6, 6, 192),
    "gpt-micro": (4, 4, 128),
    "gpt-nano": (3, 3, 48),
}
_DECLARED = {
    "contextLength": "context",
    "vocabSize": "vocabulary",
    "nLayer": "layers",
    "nHead": "heads",
    "nEmbd": "width",
}
_BIN, _EXT = b"\xc4\xc5\xc6", b"\xc7\xc8\xc9"  # with a length of 1, 2 or 4 bytes
_FLOAT32 = 0x17
_MAX_VALUE_BYTES = 1 << 16


def _model_type(config: Config) -> str | None:
    return next((name for name, sizes in _SIZES.items() if sizes == (config.layers, config.heads, config.width)), None)


def check(model: GPT2) -> None:
    model.require_original_design("DISCO's file")
    if _model_type(config := model.config) is None:
        known = ", ".join("/".join(map(str, sizes)) for sizes in _SIZES.values())
        raise RefusedError(
            f"DISCO has no model of the shape {config.layers}/{config.heads}/{config.width} (layers/heads/width). "
            f"It has {known}."
        )
    if (size := _bin_size(model)) >= 2**32:
        raise RefusedError(f"The weights take {size:,} bytes, and DISCO's msgpack file holds at most 4 GiB.")


def _entry_head(tensor: ir.TensorProtocol) -> bytes:
    fields = b"".join(map(msgpack.packb, ("shape", shape_of(tensor), "data")))
    return b"\x82" + fields + struct.pack(">BIB", _EXT[2], 4 * tensor.size % 2**32, _FLOAT32)


def _list_head(model: GPT2) -> bytes:
    return msgpack.Packer().pack_array_header(len(model.weights))


def _bin_size(model: GPT2) -> int:
    return len(_list_head(model)) + sum(len(_entry_head(tensor)) + 4 * tensor.size for tensor in model.weights.values())


def write(model: GPT2, path: Path) -> None:
    config = model.config
    settings = {"modelType": _model_type(config), "contextLength": config.context, "vocabSize": config.vocabulary}
    with atomic.durable(path) as file:
        file.write(OPENING + struct.pack(">BI", _BIN[2], _bin_size(model)) + _list_head(model))
        for name, tensor in model.weights.items():
            file.write(_entry_head(tensor))
            file.writelines(block.data for block in blocks(model.array(name)))
        file.write(msgpack.packb(settings))


class _Cursor:
    def __init__(self, file: DataFile, position: int) -> None:
        self.file, self.position = file, position

    def small(self, read: Callable[[msgpack.Unpacker], Any] = msgpack.Unpacker.unpack) -> Any:
        unpacker = msgpack.Unpacker(max_buffer_size=_MAX_VALUE_BYTES)
        unpacker.feed(self.file.data[self.position : self.position + _MAX_VALUE_BYTES])
        value = read(unpacker)
        self.position += unpacker.tell()
        return value

    def payload(self, markers: bytes) -> Range:
        """Step over a bin, or over an ext that holds float32."""
        head = self.file.data[self.position : self.position + 6].ljust(6, b"\0")
        if head[0] not in markers:
            raise ValueError(f"byte {self.position:,} does not begin an array of weights")
        end = 1 + (1 << markers.index(head[0]))
        if markers == _EXT and head[end] != _FLOAT32:
            raise ValueError(f"the weights at byte {self.position:,} are not float32")
        stored = Range(self.file, self.position + end + (markers == _EXT), int.from_bytes(head[1:end], "big"))
        self.position = stored.offset + stored.length
        if self.position > self.file.size:
            raise ValueError(f"its weights end at byte {self.position:,}, and the file at {self.file.size:,}")
        return stored

    def tensor(self, where: str) -> StoredTensor:
        fields: dict[str, Any] = {}
        for _ in range(min(self.small(msgpack.Unpacker.read_map_header), 3)):
            key = str(self.small())
            fields[key] = self.payload(_EXT) if key == "data" else self.small()
        if fields.keys() != {"shape", "data"}:
            raise ValueError(f"a weight has the fields {brief([*fields])}, not shape and data")
        shape = checked_shape(fields["shape"], where)
        if len(fields["data"]) != 4 * math.prod(shape):
            raise ValueError(f"{len(fields['data']):,} bytes do not make the shape {[*shape]}")
        return StoredTensor(fields["data"], ir.DataType.FLOAT, shape)


def read(path: Path) -> GPT2:
    file = open_file(path)
    try:
        if file.data[:2] != OPENING:
            raise ValueError(f"it begins with {file.data[:12]!r}")
        outer = _Cursor(file, len(OPENING))
        body = outer.payload(_BIN)
        settings = outer.small()
        if outer.position != file.size or not isinstance(settings, dict):
            raise ValueError("it does not end with a config")
        if (kind := str(settings.get("modelType"))) not in _SIZES:
            raise RefusedError(f"{path} has the modelType {brief(kind)}. DISCO's are {listing(_SIZES, 9)}.")
        layers, heads, width = _SIZES[kind]
        names = Config(1, 1, width, heads, layers, 1).shapes()  # weights go by position
        cursor = _Cursor(file, body.offset)
        if (count := cursor.small(msgpack.Unpacker.read_array_header)) != len(names):
            raise ValueError(f"it holds {count:,} weights, and {kind} has {len(names)}")
        weights = {name: cursor.tensor(f"{path}: {name}") for name in names}
        if cursor.position != body.offset + body.length:
            raise ValueError("its weights do not fill their place")
    except (ValueError, msgpack.UnpackException) as error:
        raise InputError(f"{path} is truncated or damaged: {str(error) or 'a value is not msgpack'}.") from error
    model = assemble({**weights}, path, heads)
    if model.config.width != width:
        raise InputError(f"{path} says it is {kind}, of width {width}, but its weights have {model.config.width}.")
    check_declared(model.config, settings, _DECLARED, path)
    return model
