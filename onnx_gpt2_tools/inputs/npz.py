"""One feed as a .npz file. It needs only NumPy, since a recorded program writes them from its own environment.

A sequence's items are `NAME[0]`, `NAME[1]` and so on, and a map is an array of (key, value) records.
"""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..errors import InputError
from ..promise import Values


def read_npz(path: Path, is_wanted: Callable[[str], bool]) -> Values:
    """A key that is not wanted is not read, and has None."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {key: archive[key] if is_wanted(key) else None for key in archive}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} cannot be read as a .npz file of plain arrays (see numpy.savez): {error}") from error


def write_feed(feed: Values, target: Path | BinaryIO) -> None:
    with zipfile.ZipFile(target, "w") as archive:  # numpy.savez cannot take an input named "file"
        for name, array in _arrays(feed).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, _storable(array), allow_pickle=False)


def _arrays(feed: Values) -> dict[str, np.ndarray]:
    arrays = {}
    for name, value in feed.items():
        if isinstance(value, list):
            arrays.update(_arrays({f"{name}[{index}]": item for index, item in enumerate(value)}))
        elif isinstance(value, dict):
            arrays[name] = np.rec.fromarrays([[*value], [*value.values()]])
        elif isinstance(value, np.ndarray):
            arrays[name] = value
    return arrays


def _storable(array: np.ndarray) -> np.ndarray:
    """In a type that the format has."""
    if array.dtype.kind == "O":
        return array.astype(str)
    if array.dtype.type.__module__ == "ml_dtypes":
        return array.astype(np.float32)
    return array


def feed_bytes(feed: Values) -> int:
    return sum(array.nbytes for array in _arrays(feed).values())
