"""Reads and validates a model, leaving its large weights where they are."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path, PureWindowsPath

import onnx
from google.protobuf.message import DecodeError

from .. import protos
from ..errors import InputError, RefusedError
from ..protos.census import Census
from . import wire
from .datafile import DataFile, Range, Spill, spill
from .hub import blob_folders, fetch, is_hub_path
from .skeleton import skeleton_of
from .snapshot import LARGE_BYTES, Origin, Snapshot, belongs_on_disk, external_entries, inline, point_at, raw_bytes

MAX_SUBGRAPH_DEPTH = 24
MAX_TENSOR_VALUES = 2**40
MAX_RANK = 64
_LFS_POINTER = b"version https://git-lfs"
_LFS_ADVICE = "is a Git LFS pointer, not the file it stands for. Run `git lfs pull`."

PathLike = str | os.PathLike[str]


def load(source: PathLike, weights_in: Sequence[PathLike] = ()) -> Snapshot:
    """The model in a file or at `hf://OWNER/REPO[@REVISION]/PATH.onnx`, in topological order."""
    snapshot, problems = load_damaged(source, weights_in)
    if problems:
        raise InputError(problems[0])
    return _settle(snapshot, str(source))


def load_damaged(source: PathLike, weights_in: Sequence[PathLike] = ()) -> tuple[Snapshot, list[str]]:
    """The model as stored, and what is wrong with its tensors. Those at fault cannot be read.

    A data file that is not beside the model is looked for in the folders `weights_in`.
    """
    path = fetch(str(source)) if is_hub_path(source) else Path(source)
    file = open_file(path)
    proto, embedded = _parse(file, path)
    opened: dict[Path, DataFile] = {}
    external_names = set()

    @cache  # a file holds many tensors, and each look at the hub is a request
    def locate(location: str) -> DataFile | str:
        """The data file, or why it cannot be had."""
        try:
            if is_hub_path(source):
                fetch(str(source), sibling=location)
            models = (path, *(Path(folder, path.name) for folder in weights_in))
            places = [_data_path(beside, location) for beside in models]
            data_path = next(filter(Path.exists, places), places[0])
            if data_path not in opened:
                opened[data_path] = open_file(data_path, f"{path} keeps its weights in {location!r}, but ")
        except InputError as error:
            return str(error)
        return opened[data_path]

    def find(tensor: onnx.TensorProto) -> Range:
        entries = external_entries(tensor)
        location = entries.get("location", "")
        if location == embedded:
            return Range(file, int(entries["offset"]), int(entries["length"]))
        if isinstance(found := locate(location), str):
            raise InputError(found)
        external_names.add(tensor.name)
        return _external_range(tensor, found)

    unattached = Snapshot(proto)
    problems = list(dict.fromkeys(_attach(unattached.census, find, str(source))))
    files = {data_file.location: data_file for data_file in (file, *opened.values())}
    origin = Origin(path, frozenset(opened), frozenset(external_names), str(source) if is_hub_path(source) else None)
    return unattached.stored_in(files, origin), problems


def data_paths(model: Path) -> frozenset[Path]:
    """The data files of the model at this path; none if no model is there."""
    try:
        return load_damaged(model)[0].origin.data_paths
    except InputError:
        return frozenset()


def adopt(proto: onnx.ModelProto, folders: dict[str, Path] | None = None) -> Snapshot:
    """A snapshot of a caller's proto, which is left as it is. `folders` tells where each data file lies."""
    if not proto.HasField("graph"):
        raise InputError("The model has no graph.")
    opened: dict[str, DataFile] = {}
    moved = _unnameable_location()
    skeleton, spilt = skeleton_of(proto, moved)

    def find(tensor: onnx.TensorProto) -> Range:
        location = external_entries(tensor).get("location", "")
        if spilt and location == moved:
            return _external_range(tensor, spilt)
        if not folders or location not in folders:
            raise _without_folder(location)
        if location not in opened:
            opened[location] = open_file(_data_path(folders[location] / "model", location))
        return _external_range(tensor, opened[location])

    copy = Snapshot(skeleton)
    for problem in _attach(copy.census, find, "The model"):
        raise InputError(problem)
    origin = Origin(data_paths=frozenset(file.path for file in opened.values()))
    files = {file.location: file for file in (*opened.values(), spilt) if file}
    return _settle(copy.stored_in(files, origin), "The model")


def adopt_bytes(data: bytes | bytearray | memoryview) -> Snapshot:
    """A snapshot of a serialised model, whose weights are copied once, to a temporary file."""
    label = "The model in memory"
    file = spill([memoryview(data)])[0].file
    if file.data[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise InputError(f"{label} {_LFS_ADVICE}")
    proto, embedded = _parse(file, label)

    def find(tensor: onnx.TensorProto) -> Range:
        location = external_entries(tensor).get("location", "")
        if location != embedded:
            raise _without_folder(location)
        return _external_range(tensor, file)

    snapshot = Snapshot(proto)
    for problem in _attach(snapshot.census, find, label):
        raise InputError(problem)
    return _settle(snapshot.stored_in({file.location: file}, Origin()), label)


def _unnameable_location() -> str:
    """One that no model can hold already."""
    return os.urandom(8).hex()


def _without_folder(location: str) -> InputError:
    return InputError(
        f"The model's weights are in {location!r}, and a model in memory does not say in which folder. "
        "Pass the model's path, or load it with its external data."
    )


def open_file(path: Path, context: str = "") -> DataFile:
    try:
        if not path.exists():
            raise InputError(f"{context}{path} does not exist.")
        if not path.is_file():
            raise InputError(f"{context}{path} is {'a folder' if path.is_dir() else 'not a regular file'}.")
        file = DataFile(path)
        head = file.data[: len(_LFS_POINTER)]
    except OSError as error:
        raise InputError(f"{context}{path} cannot be read: {error.strerror}.") from error
    if head == _LFS_POINTER:
        raise InputError(f"{context}{path} {_LFS_ADVICE}")
    return file


def _parse(file: DataFile, path: Path | str) -> tuple[onnx.ModelProto, str]:
    """The proto without its large tensors' data, and the location under which those point into the file."""
    data = file.data
    if not file.size:
        raise InputError(f"{path} is empty.")
    embedded = _unnameable_location()

    def refer(tensor: wire.Field) -> list[wire.Chunk]:
        parts = list(wire.fields(data, tensor.payload, tensor.end))
        raw = [
            part
            for part in parts
            if (part.number, part.wire_type) == (onnx.TensorProto.RAW_DATA_FIELD_NUMBER, wire.DELIMITED)
        ]
        if len(raw) == 1:
            header = onnx.TensorProto.FromString(data[tensor.payload : raw[0].start] + data[raw[0].end : tensor.end])
            if header.data_location != onnx.TensorProto.EXTERNAL:
                point_at(header, embedded, raw[0].payload, raw[0].end - raw[0].payload)
                return [header.SerializeToString()]
        return [data[tensor.payload : tensor.end]]

    try:
        chunks = wire.replace_tensors(data, lambda field: field.end - field.payload >= LARGE_BYTES, refer)
        proto = onnx.ModelProto.FromString(b"".join(chunks))  # type: ignore[arg-type]
    except (wire.WireError, DecodeError) as error:
        if data[:1] != b"\x08":  # every writer begins with ir_version
            raise InputError(f"{path} is not an ONNX model: it begins with {data[:12]!r}.") from error
        if isinstance(error, wire.TruncatedError):
            raise InputError(f"{path} is truncated: {error}. Copy or download it again.") from error
        raise InputError(
            f"{path} is damaged, not an ONNX model, or nested over {MAX_SUBGRAPH_DEPTH} deep: {error}."
        ) from error
    if not proto.HasField("graph") or not proto.ir_version:
        raise InputError(f"{path} is not an ONNX model, or is truncated: it has no graph or no IR version.")
    if not proto.opset_import:
        raise InputError(f"{path} is truncated or incomplete: it imports no opset.")
    return proto, embedded


def _data_path(model: Path, location: str) -> Path:
    """The real path of a data file, which must lie in the model's folder.

    When the model is itself a link, the folder it points into counts too. So do the blobs of a Hugging Face cache
    that the model lies in.
    """
    if not isinstance(location, str) or not location or "\0" in location:
        raise InputError(f"{model} has external data with no usable location.")
    written = PureWindowsPath(location)  # reads either kind of slash
    folders = [model.parent.resolve(), model.resolve().parent]
    candidates = [Path(os.path.realpath(folder.joinpath(*written.parts))) for folder in folders]
    found = next((path for path in candidates if os.path.exists(path)), candidates[0])
    allowed = [*folders, *blob_folders(folders[0])]
    if written.anchor or ".." in written.parts or not any(map(found.is_relative_to, allowed)):
        raise InputError(f"{model} points at external data outside its own folder: {location!r}. It was not read.")
    return found


def _external_range(tensor: onnx.TensorProto, file: DataFile) -> Range:
    entries = external_entries(tensor)
    numbers = [entries.get("offset") or "0", entries.get("length") or str(protos.byte_count(tensor))]
    if not all(number.isascii() and number.isdigit() and len(number) < 20 for number in numbers):
        raise InputError(f"Tensor {tensor.name!r} has a bad offset or length in {file.path}: {numbers}.")
    offset, length = map(int, numbers)
    if offset + length > file.size:
        raise InputError(
            f"The data file {file.path} is too short: it has {file.size:,} bytes, "
            f"and tensor {tensor.name!r} ends at {offset + length:,}."
        )
    return Range(file, offset, length)


def _attach(census: Census, find: Callable[[onnx.TensorProto], Range], label: str) -> Iterator[str]:
    """Point each external tensor at its open file, or bring it in if small. Yields each fault."""
    sparse = [tensor for graph in census.graphs for tensor in graph.sparse_initializer]
    sparse_parts = [(part, False) for tensor in sparse for part in (tensor.values, tensor.indices)]
    for tensor, may_stay in [*((tensor, True) for tensor in census.tensors), *sparse_parts]:
        try:
            _check_declaration(tensor, label)
            stored = find(tensor) if tensor.data_location == onnx.TensorProto.EXTERNAL else None
            _check_size(tensor, stored, label)
        except InputError as error:
            yield str(error)
            continue
        if stored is not None and may_stay and belongs_on_disk(tensor.data_type, [*tensor.dims]):
            point_at(tensor, stored.file.location, stored.offset, stored.length)
        elif stored is not None:
            inline(tensor, stored)


def _check_declaration(tensor: onnx.TensorProto, label: str) -> None:
    shape = [*tensor.dims]
    if isinstance(tensor.name, bytes):  # as protobuf hands over a string that is not UTF-8
        raise InputError(f"{label}: the tensor name {tensor.name!r} is not UTF-8.")
    if tensor.data_type not in protos.BIT_WIDTHS:
        raise InputError(f"{label}: tensor {tensor.name!r} has the unknown data type {tensor.data_type}.")
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or math.prod(filter(None, shape)) > MAX_TENSOR_VALUES:
        raise InputError(
            f"{label}: tensor {tensor.name!r} declares the shape {shape[:MAX_RANK]}, which is negative "
            f"or past the limit of {MAX_RANK} dims and 2^40 values."
        )


def _check_size(tensor: onnx.TensorProto, stored: Range | None, label: str) -> None:
    if tensor.data_type == onnx.TensorProto.STRING:
        held, needed, unit = len(tensor.string_data), math.prod(tensor.dims), "strings"
    elif stored is not None or tensor.HasField("raw_data"):
        held, needed, unit = len(tensor.raw_data if stored is None else stored), protos.byte_count(tensor), "bytes"
    else:
        held, unit = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type))), "values"
        packed = protos.BIT_WIDTHS[tensor.data_type] in (2, 4)
        needed = protos.byte_count(tensor) if packed else math.prod(tensor.dims)
        needed *= 2 if "complex" in protos.dtype_name(tensor.data_type) else 1
    if held != needed:
        raise InputError(
            f"{label}: tensor {tensor.name!r} declares the shape {[*tensor.dims]}, "
            f"which takes {needed:,} {unit}, but holds {held:,}."
        )


def _settle(snapshot: Snapshot, label: str) -> Snapshot:
    """Sort the graph, and move to disk the large tensors that the proto still holds."""
    if snapshot.census.depth > MAX_SUBGRAPH_DEPTH:
        raise RefusedError(f"{label} nests subgraphs past the limit of {MAX_SUBGRAPH_DEPTH} levels.")
    try:
        snapshot = snapshot.sorted()
    except ValueError as error:
        raise InputError(f"{label} is not a valid model: {error}.") from error
    held = [
        tensor
        for tensor in snapshot.census.tensors
        if tensor.data_location != onnx.TensorProto.EXTERNAL and belongs_on_disk(tensor.data_type, [*tensor.dims])
    ]
    if not held:
        return snapshot
    writer = Spill()
    places = [writer.append(raw_bytes(tensor)) for tensor in held]
    file = writer.finish()
    for tensor, place in zip(held, places):
        point_at(tensor, file.location, *place)
    # A proto frees memory only as a whole, hence the copy.
    return replace(snapshot, files={**snapshot.files, file.location: file}).copy()
