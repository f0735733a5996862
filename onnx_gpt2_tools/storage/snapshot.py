"""A model at one moment: a small proto whose large tensors point into files."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import onnx
from onnx import numpy_helper

from .. import protos
from ..protos.census import Census
from .datafile import DataFile, Range, spill

T = TypeVar("T")
Key = TypeVar("Key")
LARGE_BYTES = 4096
_PARKED_BYTES = 1 << 16
_MAX_INDEX_VALUES = 8192
_INDEX_TYPES = (onnx.TensorProto.INT64, onnx.TensorProto.INT32)
DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "uint64_data", "double_data")


@dataclass(frozen=True)
class Origin:
    """How a model was stored, which decides how it is written and what must not be overwritten."""

    path: Path | None = None
    data_paths: frozenset[Path] = frozenset()
    external_names: frozenset[str] = frozenset()
    address: str | None = None  # on the hub, of which `path` is then the cached copy
    other_paths: frozenset[Path] = frozenset()  # of models that were joined to it

    @property
    def paths(self) -> list[Path]:
        """Every file that it was read from."""
        return [path for path in (self.path, *self.other_paths, *self.data_paths) if path]

    def joined(self, other: Origin) -> Origin:
        return replace(
            self,
            data_paths=self.data_paths | other.data_paths,
            external_names=self.external_names | other.external_names,
            other_paths=self.other_paths | (frozenset(other.paths) - other.data_paths),
        )


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Never edited: whoever wants a change works on a copy."""

    proto: onnx.ModelProto
    files: Mapping[str, DataFile] = field(default_factory=dict)  # by location
    origin: Origin = Origin()

    def copy(self) -> Snapshot:
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        return replace(self, proto=proto)

    @cached_property
    def census(self) -> Census:
        return Census(self.proto)

    def stored_in(self, files: Mapping[str, DataFile], origin: Origin) -> Snapshot:
        """The same proto, once its tensors point into these files."""
        result = Snapshot(self.proto, files, origin)
        vars(result)["census"] = self.census
        return result

    def sorted(self) -> Snapshot:
        """In topological order. Raises ValueError if there is a cycle."""
        if self.census.is_sorted:
            return self
        result = self.copy()
        protos.sort(result.proto)
        return result

    def range(self, tensor: onnx.TensorProto) -> Range | None:
        """Where a tensor's bytes lie, unless the proto holds them."""
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return None
        entries = external_entries(tensor)
        return Range(self.files[entries["location"]], int(entries["offset"]), int(entries["length"]))

    def array(self, tensor: onnx.TensorProto) -> np.ndarray:
        """A tensor's values, read-only and without a copy where they lie on disk."""
        stored = self.range(tensor)
        return numpy_helper.to_array(tensor) if stored is None else as_array(stored, tensor.data_type, [*tensor.dims])

    def weight_bytes(self) -> int:
        return self._weight_bytes

    @cached_property
    def _weight_bytes(self) -> int:
        return sum(protos.byte_count(tensor) for tensor in self.census.tensors)

    def check_files_unchanged(self) -> None:
        for file in self.files.values():
            file.check_unchanged()

    def to_proto(self) -> onnx.ModelProto:
        """A self-contained ModelProto, with every weight in memory."""
        self.check_files_unchanged()
        proto = self.copy().proto
        for tensor in protos.tensors(proto):
            if (stored := self.range(tensor)) is not None:
                inline(tensor, stored)
        return proto


def once_per_snapshot(find: Callable[[Snapshot], T]) -> Callable[[Snapshot], T]:
    """Remember a result for as long as its snapshot lives."""
    known: WeakKeyDictionary[Snapshot, T] = WeakKeyDictionary()

    @wraps(find)
    def cached(snapshot: Snapshot) -> T:
        if snapshot not in known:
            known[snapshot] = find(snapshot)
        return known[snapshot]

    return cached


def as_array(stored: Range, data_type: int, shape: list[int]) -> np.ndarray:
    if protos.BIT_WIDTHS[data_type] < 8:
        return numpy_helper.to_array(onnx.TensorProto(data_type=data_type, dims=shape, raw_data=bytes(stored.view())))
    return np.frombuffer(stored.view(), onnx.helper.tensor_dtype_to_np_dtype(data_type)).reshape(shape)


def parked(values: Mapping[Key, Any]) -> dict[Key, Any]:
    """The same values. Large arrays are read-only views of a temporary file, and take no memory of their own."""
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    large = {name: array for name, array in arrays.items() if array.dtype.kind == "f" and array.nbytes >= _PARKED_BYTES}
    ranges = spill(np.ascontiguousarray(array).data for array in large.values()) if large else []
    views = (
        np.frombuffer(stored.view(), array.dtype).reshape(array.shape) for stored, array in zip(ranges, large.values())
    )
    return dict(values) | dict(zip(large, views))


def external_entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def may_hold_dims(data_type: int, shape: list[int]) -> bool:
    """Shape inference reads the values of such tensors (sizes, axes, scales), and cannot do so from a file."""
    return len(shape) <= 1 and math.prod(shape) <= (_MAX_INDEX_VALUES if data_type in _INDEX_TYPES else 16)


def belongs_on_disk(data_type: int, shape: list[int]) -> bool:
    large = math.prod(shape) * protos.BIT_WIDTHS.get(data_type, 0) >= 8 * LARGE_BYTES
    return large and data_type != onnx.TensorProto.STRING and not may_hold_dims(data_type, shape)


def raw_bytes(tensor: onnx.TensorProto) -> bytes:
    return (tensor if tensor.HasField("raw_data") else numpy_helper.from_array(numpy_helper.to_array(tensor))).raw_data


def point_at(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    for name in (*DATA_FIELDS, "external_data"):
        tensor.ClearField(name)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def inline(tensor: onnx.TensorProto, stored: Range) -> None:
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    tensor.raw_data = bytes(stored.view())
