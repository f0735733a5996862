"""Writes JSON Lines: `{"key": NAME, "dtype": TYPE, "shape": SIZES, "value": NESTED LISTS}` for each tensor."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO

import numpy as np
import onnx_ir as ir
import orjson

from ..storage.bits import blocks
from .arrays import cast, is_integer, shape_of

_BLOCK_VALUES = 1 << 16
_SYNC_BYTES = 32 << 20
# The one float32 whose shortest digits, 7.038531e-26, come back as its neighbour when they are read through a double.
_ROUNDS_TWICE = np.uint32(0x15AE43FD).view(np.float32)
_SPELLINGS = ((b"NaN", b'"NaN"'), (b"Infinity", b'"Infinity"'), (b'-"', b'"-'))


def obstacle(name: str, tensor: ir.TensorProtocol) -> str | None:
    if tensor.dtype == ir.DataType.STRING:
        clean = all(text.decode(errors="replace").encode() == text for text in tensor.numpy().flat)
        return None if clean else "a string that is not UTF-8"
    return "complex numbers" if tensor.dtype.numpy().kind == "c" else None


def write(file: BinaryIO, tensors: Mapping[str, ir.TensorProtocol]) -> Iterator[int]:
    # The disk catches up while digits are being made, and not all at the end.
    with ThreadPoolExecutor(1) as syncer:
        syncing: Future[None] = syncer.submit(os.fsync, file.fileno())
        synced = 0
        for name, tensor in tensors.items():
            for text, count in _line(name, tensor):
                file.write(text)
                yield count
                if syncing.done() and file.tell() - synced > _SYNC_BYTES:
                    syncing.result()
                    syncing, synced = syncer.submit(os.fsync, file.fileno()), file.tell()
        syncing.result()


def _line(name: str, tensor: ir.TensorProtocol) -> Iterator[tuple[bytes | memoryview, int]]:
    """Pieces of text, each with the number of values in it."""
    array = tensor.numpy()
    dtype = "string" if tensor.dtype == ir.DataType.STRING else array.dtype.name
    fields = {"key": name, "dtype": dtype, "shape": shape_of(tensor)}
    if dtype != "string" and not is_integer(array.dtype) and (bits := _unusual_nans(array)):
        fields["nan_bits"] = bits
    yield json.dumps(fields)[:-1].encode() + b', "value": ', 0
    yield from _nested(array)
    yield b"}\n", 0


def _unusual_nans(array: np.ndarray) -> list[str]:
    """The bits of each NaN in order, or once if all are alike, unless the word "NaN" alone brings them back."""
    unsigned = f"u{array.itemsize}"
    with np.errstate(invalid="ignore"):
        parts = [values[values != values].view(unsigned) for values in (b.view(array.dtype) for b in blocks(array))]
    bits = np.concatenate(parts) if parts else np.empty(0, unsigned)
    if np.all(bits == cast(np.array(np.nan), array.dtype).view(unsigned)):
        return []
    return [f"{pattern:x}" for pattern in (bits[:1] if np.all(bits == bits[0]) else bits)]


def _nested(array: np.ndarray) -> Iterator[tuple[bytes | memoryview, int]]:
    if array.size <= _BLOCK_VALUES:
        yield _text(array), array.size
        return
    step = _BLOCK_VALUES * len(array) // array.size
    for start in range(0, len(array), step or 1):
        yield b"," if start else b"[", 0
        if step:
            rows = array[start : start + step]
            yield memoryview(_text(rows))[1:-1], rows.size
        else:
            yield from _nested(array[start])
    yield b"]", 0


def _text(array: np.ndarray) -> bytes:
    if array.dtype.kind in "OS":
        return json.dumps(array.tolist(), default=bytes.decode).encode()
    if is_integer(array.dtype):
        array = array if array.dtype.kind in "biu" else array.astype(np.int8)
    else:
        array = cast(array, np.float64 if array.itemsize == 8 else np.float32)
    if not array.ndim or not array.size or (array.dtype.kind == "f" and not _is_ordinary(array)):
        text = json.dumps(array.tolist(), separators=(",", ":")).encode()
        for bare, quoted in _SPELLINGS:  # JSON has no word for these, and JavaScript would reject the line
            text = text.replace(bare, quoted)
        return text
    return orjson.dumps(np.require(array, requirements=["C", "A"]), option=orjson.OPT_SERIALIZE_NUMPY)


def _is_ordinary(array: np.ndarray) -> bool:
    return bool(np.isfinite(array).all() and not (np.abs(array) == _ROUNDS_TWICE).any())
