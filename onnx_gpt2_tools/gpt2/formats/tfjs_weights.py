"""TensorFlow.js's weights manifest, and the shards that it describes."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ...errors import InputError, RefusedError
from ...storage import atomic
from ...storage.bits import blocks
from ...storage.manifests import brief, checked_shape, sibling

SHARD_BYTES = 4 << 20
SHARD_NAMES = r"group1-shard\d+of\d+\.bin"
MAX_SHARDS = 100_000
_TYPES = {"float32": ir.DataType.FLOAT, "int32": ir.DataType.INT32, "bool": ir.DataType.BOOL}


def write(folder: Path, entries: list[dict[str, Any]], arrays: Iterable[np.ndarray]) -> list[dict[str, Any]]:
    """Write the shards, and return the manifest. Every value takes four bytes."""
    count = -(-4 * sum(math.prod(entry["shape"]) for entry in entries) // SHARD_BYTES)
    paths = [f"group1-shard{number}of{count}.bin" for number in range(1, count + 1)]
    pieces = (block.data for array in arrays for block in blocks(array))
    pending = bytearray()
    for name in paths:
        while len(pending) < SHARD_BYTES and (piece := next(pieces, None)) is not None:
            pending += piece
        atomic.write_durably(folder / name, pending[:SHARD_BYTES])
        del pending[:SHARD_BYTES]
    return [{"paths": paths, "weights": entries}]


def read(path: Path, manifest: object) -> dict[str, ir.TensorProtocol]:
    """The tensors that the manifest in `path` describes. Each is read from its shards when asked for."""
    if not isinstance(manifest, list):
        raise InputError(f"{path} is damaged: its weightsManifest is not a list.")
    tensors: dict[str, ir.TensorProtocol] = {}
    for group in manifest:
        match group:
            case {"paths": list(names), "weights": list(entries)} if len(names) <= MAX_SHARDS:
                shards = _Shards(path, names)
            case _:
                raise InputError(f"{path} is damaged: a group lacks weights, or a list of at most 100,000 paths.")
        offset = 0
        for entry in entries:
            name, dtype, shape = _declaration(entry, path)
            if name in tensors:
                raise InputError(f"{path} is damaged: it lists {brief(name)} twice.")
            tensors[name] = ir.LazyTensor(partial(shards.tensor, offset, dtype, shape), dtype, ir.Shape(shape))
            offset += tensors[name].nbytes
        if offset != shards.starts[-1]:
            raise InputError(
                f"{path} describes {offset:,} bytes of weights, but its shards hold {shards.starts[-1]:,}: "
                "one is truncated, or belongs to another model."
            )
    return tensors


def _declaration(entry: object, path: Path) -> tuple[str, ir.DataType, tuple[int, ...]]:
    match entry:
        case {"name": str(name), "quantization": _}:
            raise RefusedError(f"{path} is quantised: {brief(name)} is not stored as float32.")
        case {"name": str(name), "dtype": str(dtype), "shape": shape} if dtype in _TYPES:
            return name, _TYPES[dtype], checked_shape(shape, f"{path}: weight {brief(name)}")
    raise InputError(f"{path} is damaged: a weight lacks a name, a shape or a known dtype: {brief(entry)}.")


class _Shards:
    """Files read as one. None is kept open: gpt2-xl has more shards than a process may have open files."""

    def __init__(self, manifest: Path, names: list[Any]) -> None:
        self.paths, sizes = [], []
        for name in names:
            file = sibling(manifest, name)
            self.paths.append(manifest.parent / name)
            sizes.append(file.size)
        if len(set(self.paths)) < len(self.paths):
            raise InputError(f"{manifest} is damaged: it lists a shard twice.")
        self.starts = [0, *itertools.accumulate(sizes)]

    def tensor(self, offset: int, dtype: ir.DataType, shape: tuple[int, ...]) -> ir.Tensor:
        array = np.empty(shape, dtype.numpy())
        unfilled = array.reshape(-1).view(np.uint8).data
        while unfilled:
            index = bisect.bisect(self.starts, offset) - 1
            with self.paths[index].open("rb") as file:
                file.seek(offset - self.starts[index])
                if not (count := file.readinto(unfilled)):
                    raise InputError(f"{self.paths[index]} was cut short after it was opened.")
            unfilled, offset = unfilled[count:], offset + count
        return ir.Tensor(array)
