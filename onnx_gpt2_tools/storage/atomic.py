"""Writes that either finish or leave the target as it was."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ..errors import InputError


def check_writable(target: Path) -> None:
    """Fail now, not after the work is done."""
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {target}: it is {'a folder' if target.is_dir() else 'not a regular file'}.")
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {target}: the folder {target.parent} does not exist.")
    if not os.access(target.parent, os.W_OK):
        raise InputError(f"Cannot write {target}: the folder {target.parent} is read-only.")


def same_file(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A hidden path beside `target`. Whatever is still there at the end is removed."""
    draft = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.partial")
    try:
        yield draft
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        elif draft.exists():
            draft.unlink()


@contextmanager
def durable(path: Path) -> Iterator[BinaryIO]:
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_durably(path: Path, content: bytes | bytearray) -> None:
    with durable(path) as file:
        file.write(content)


def commit(draft: Path, target: Path) -> None:
    if target.exists():
        shutil.copymode(target, draft)  # a private file stays private
    draft.replace(target)


@contextmanager
def writing(target: Path) -> Iterator[BinaryIO]:
    """A file that becomes `target` once the block ends without an error."""
    check_writable(target)
    with staged(target) as draft:
        with durable(draft) as file:
            yield file
        commit(draft, target)
