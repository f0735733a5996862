"""Protobuf's wire format: enough to find and replace tensors without parsing their data."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

Buffer = bytes | mmap.mmap
VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
MAX_MESSAGE_DEPTH = 100  # protobuf's own limit; a level of subgraphs takes three

# For each ONNX message, the fields that can lead to a tensor.
_TOWARDS_TENSORS = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 10: "tensor", 6: "graph", 11: "graph"},
}


class WireError(ValueError):
    """The bytes are not a protobuf message."""


class TruncatedError(WireError):
    """A field runs past the end of its message."""


class Field(NamedTuple):
    number: int
    wire_type: int
    start: int  # of the tag
    payload: int
    end: int


class Chunk(Protocol):
    """Bytes, or something that stands for bytes which are still on disk."""

    def __len__(self) -> int: ...


def read_varint(data: Buffer, position: int, end: int) -> tuple[int, int]:
    """The value at `position`, and the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        if position >= end:
            raise TruncatedError("a number is cut short")
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise WireError("a number is longer than ten bytes")


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def delimited_header(number: int, length: int) -> bytes:
    return varint(number << 3 | DELIMITED) + varint(length)


def fields(data: Buffer, start: int, end: int) -> Iterator[Field]:
    while start < end:
        tag, payload = read_varint(data, start, end)
        number, wire_type = tag >> 3, tag & 7
        if number == 0 or wire_type not in (VARINT, FIXED64, DELIMITED, FIXED32):
            raise WireError(f"byte {start} does not begin a field")
        if wire_type == VARINT:
            _, stop = read_varint(data, payload, end)
        elif wire_type == DELIMITED:
            length, payload = read_varint(data, payload, end)
            stop = payload + length
        else:
            stop = payload + (8 if wire_type == FIXED64 else 4)
        if stop > end:
            raise TruncatedError(f"a field ends at byte {stop:,}, but the data ends at {end:,}")
        yield Field(number, wire_type, start, payload, stop)
        start = stop


def replace_tensors(
    model: Buffer,
    worth_entering: Callable[[Field], bool],
    replace: Callable[[Field], list[Chunk]],
    kind: str = "model",
    within: Field | None = None,
    depth: int = 0,
) -> list[Chunk]:
    """A serialised model in pieces, with `replace(field)` as the payload of each tensor that is reached.

    It calls itself for inner messages. An inner function would form a cycle, which would keep the file open.
    """
    if depth > MAX_MESSAGE_DEPTH:
        raise WireError(f"messages are nested more than {MAX_MESSAGE_DEPTH} deep")
    start, end = (within.payload, within.end) if within else (0, len(model))
    chunks: list[Chunk] = []
    for field in fields(model, start, end):
        inner = _TOWARDS_TENSORS[kind].get(field.number)
        if inner and field.wire_type == DELIMITED and worth_entering(field):
            is_tensor = inner == "tensor"
            body = (
                replace(field)
                if is_tensor
                else replace_tensors(model, worth_entering, replace, inner, field, depth + 1)
            )
            chunks += [model[start : field.start], delimited_header(field.number, sum(map(len, body))), *body]
            start = field.end
    return [*chunks, model[start:end]]
