"""LevelDB's sorted table, uncompressed, as TensorFlow uses it for the index of a checkpoint."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import google_crc32c

from ...storage.wire import read_varint, varint

MAX_ENTRIES = 100_000
MAX_KEY_BYTES = 1024
_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_HANDLES_BYTES, _FOOTER_BYTES, _TRAILER_BYTES = 40, 48, 5


def checksum(pieces: Iterable[Any]) -> int:
    """CRC32C, masked as LevelDB masks it."""
    crc = 0
    for piece in pieces:
        crc = google_crc32c.extend(crc, bytes(piece))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def write(entries: Mapping[bytes, bytes]) -> bytes:
    table = bytearray()

    def append(block: bytes) -> bytes:
        handle = varint(len(table)) + varint(len(block))
        table.extend(block + b"\0" + struct.pack("<I", checksum([block, b"\0"])))
        return handle

    data = append(_block(entries, restart_every=16))
    successor = bytes([max(entries)[0] + 1])  # the shortest key after the last
    handles = append(_block({}, 1)) + append(_block({successor: data}, 1))
    return bytes(table) + handles.ljust(_HANDLES_BYTES, b"\0") + _MAGIC


def _block(entries: Mapping[bytes, bytes], restart_every: int) -> bytes:
    block, restarts, previous = bytearray(), [0], b""
    for index, (key, value) in enumerate(sorted(entries.items())):
        if index and index % restart_every == 0:
            restarts.append(len(block))
            previous = b""
        shared = next((at for at, pair in enumerate(zip(previous, key)) if pair[0] != pair[1]), len(previous))
        block += varint(shared) + varint(len(key) - shared) + varint(len(value)) + key[shared:] + value
        previous = key
    return bytes(block) + struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))


def read(table: bytes) -> dict[bytes, bytes]:
    """Raises ValueError, saying what is wrong."""
    if len(table) < _FOOTER_BYTES or not table.endswith(_MAGIC):
        raise ValueError("it does not end as an index does, so it is truncated or is another kind of file")
    _, _, footer = _handle(table[-_FOOTER_BYTES:])  # the metaindex holds nothing
    entries: dict[bytes, bytes] = {}
    end = 0
    for _, handle in _entries(table, *_handle(footer)[:2]):
        offset, size, _ = _handle(handle)
        if offset < end:
            raise ValueError("its blocks overlap")
        end = offset + size
        for key, value in _entries(table, offset, size):
            if key in entries:
                raise ValueError(f"it lists {key!r} twice")
            if len(entries) > MAX_ENTRIES:
                raise ValueError(f"it is past the limit of {MAX_ENTRIES:,} tensors")
            entries[key] = value
    return entries


def _handle(data: bytes) -> tuple[int, int, bytes]:
    """A block's offset and size, and the bytes after them."""
    offset, position = read_varint(data, 0, len(data))
    size, position = read_varint(data, position, len(data))
    return offset, size, data[position:]


def _entries(table: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    end = offset + size
    if size < 4 or end + _TRAILER_BYTES > len(table):
        raise ValueError(f"the block at byte {offset:,} does not fit in the file")
    if struct.unpack_from("<I", table, end + 1)[0] != checksum([table[offset : end + 1]]):
        raise ValueError(f"the block at byte {offset:,} fails its checksum")
    if table[end]:
        raise ValueError("it is compressed, and TensorFlow's checkpoints are not")
    end -= 4 * (1 + struct.unpack_from("<I", table, end - 4)[0])  # the restart points serve only for seeking
    if end < offset:
        raise ValueError("a block has more restart points than room")
    position, key = offset, b""
    while position < end:
        shared, position = read_varint(table, position, end)
        fresh, position = read_varint(table, position, end)
        length, position = read_varint(table, position, end)
        if shared > len(key) or position + fresh + length > end:
            raise ValueError("an entry runs past its block")
        if shared + fresh > MAX_KEY_BYTES:
            raise ValueError(f"a name is past the limit of {MAX_KEY_BYTES:,} bytes")
        key = key[:shared] + table[position : position + fresh]
        position += fresh + length
        yield key, table[position - length : position]
