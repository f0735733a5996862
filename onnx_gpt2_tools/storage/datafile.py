"""Files that hold tensor bytes, and ranges of them."""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import InputError

ALIGNMENT = 64
_COPY_BYTES = 16 << 20
_discarded: dict[Path, int] = {}  # temporary files that could not be deleted yet, each with the process that owns it


class DataFile:
    """An open file that tensors point into. A temporary one is deleted when nothing does."""

    def __init__(self, path: Path, is_temporary: bool = False) -> None:
        self.path = path.resolve()
        self._file = self.path.open("rb")
        self._handles: list[BinaryIO | mmap.mmap] = [self._file]
        if is_temporary:
            weakref.finalize(self, _discard, self.path, self._handles, os.getpid())
        else:
            weakref.finalize(self, self._file.close)
        self._stamp = self._current_stamp()
        self.size = self._stamp[0]

    @cached_property
    def data(self) -> mmap.mmap | bytes:
        if not self.size:
            return b""
        self._handles.append(mapping := mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
        return mapping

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
        self._remove = weakref.finalize(self, _discard, self._path, [self._writer], os.getpid())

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
        file = DataFile(self._path, is_temporary=True)
        self._remove.detach()
        return file


def spill(blocks: Iterable[bytes | memoryview]) -> list[Range]:
    """Write each block to one temporary file as it comes."""
    writer = Spill()
    places = [writer.append(block) for block in blocks]
    file = writer.finish()
    return [Range(file, *place) for place in places]


def _discard(path: Path, handles: list[Any], owner: int) -> None:
    """Windows deletes no open file. One that an array still looks into waits for that array, or for the exit."""
    _discarded[path] = owner
    for handle in handles:
        try:
            handle.close()
        except BufferError:  # the mapping, which is the last handle, and closes when its last array is gone
            weakref.finalize(handle, _discard, path, [], owner)
            return
        except OSError:
            pass
    with suppress(OSError):
        _delete(path, owner)


def _delete(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked data loader must not delete its parent's file
        path.unlink(missing_ok=True)
    _discarded.pop(path, None)


def _delete_the_rest() -> None:
    for path, owner in _discarded.copy().items():
        with suppress(OSError):
            _delete(path, owner)


weakref.finalize(DataFile, _delete_the_rest)  # at the exit, after each file's own finalizer


def common_folder(files: Collection[DataFile]) -> Path:
    """That of the files on the drive which holds the most, since no folder spans two of Windows' drives."""
    sizes: Counter[str] = Counter()
    for file in files:
        sizes[_drive(file.path)] += file.size
    [(drive, _)] = sizes.most_common(1)
    return Path(os.path.commonpath([file.path.parent for file in files if _drive(file.path) == drive]))


def _drive(path: Path) -> str:
    return path.anchor
