"""Files that hold tensor bytes, and ranges of them."""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from ..errors import InputError

ALIGNMENT = 64
_COPY_BYTES = 16 << 20


class DataFile:
    """An open file that tensors point into."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self._file = self.path.open("rb")
        weakref.finalize(self, self._file.close)
        self._stamp = self._current_stamp()
        self.size = self._stamp[0]

    @cached_property
    def data(self) -> mmap.mmap | bytes:
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) if self.size else b""

    @property
    def location(self) -> str:
        """How a proto refers to this file. onnx's checker does not go looking for a location that starts with '#'."""
        return f"#{self.path}"

    def fileno(self) -> int:
        return self._file.fileno()

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise InputError(f"{self.path} was overwritten after it was read, so its weights are gone. Start again.")


@dataclass(frozen=True)
class Range:
    file: DataFile
    offset: int
    length: int

    def __len__(self) -> int:
        return self.length

    def view(self) -> memoryview:
        return memoryview(self.file.data)[self.offset : self.offset + self.length]

    def copy_to(self, target: BinaryIO) -> None:
        """Copied by the kernel where it can, else written from the page cache. Neither takes private memory."""
        target.flush()
        place, done = target.tell(), 0
        with suppress(AttributeError, OSError):  # not on every system, nor between all file systems
            while done < self.length and (
                count := os.copy_file_range(
                    self.file.fileno(),
                    target.fileno(),
                    min(self.length - done, _COPY_BYTES),
                    self.offset + done,
                    place + done,
                )
            ):
                done += count
        target.seek(place + done)
        for start in range(done, self.length, _COPY_BYTES):
            target.write(self.view()[start : start + _COPY_BYTES])


class Spill:
    """A temporary file that takes weights out of memory. It is deleted when nothing points into it."""

    def __init__(self) -> None:
        descriptor, name = tempfile.mkstemp(prefix="onnx-gpt2-", suffix=".weights")
        self._path = Path(name)
        self._writer = os.fdopen(descriptor, "wb")
        self._remove = weakref.finalize(self, _remove, self._path, os.getpid())

    def append(self, data: bytes | memoryview) -> tuple[int, int]:
        """The offset and length at which `data` now lies."""
        try:
            self._writer.write(bytes(-self._writer.tell() % ALIGNMENT))
            offset = self._writer.tell()
            length = self._writer.write(data)
            self._writer.flush()
        except OSError as error:
            raise InputError(f"Cannot write to {self._path.parent}: {error.strerror}. Set TMPDIR elsewhere.") from error
        return offset, length

    def finish(self) -> DataFile:
        self._writer.close()
        file = DataFile(self._path)
        self._remove.detach()
        weakref.finalize(file, _remove, self._path, os.getpid())
        return file


def spill(blocks: Iterable[bytes | memoryview]) -> list[Range]:
    """Write each block to one temporary file as it comes."""
    writer = Spill()
    places = [writer.append(block) for block in blocks]
    file = writer.finish()
    return [Range(file, *place) for place in places]


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked data loader must not delete its parent's file
        path.unlink(missing_ok=True)
