"""Writes a model, copying its large weights straight from the files they lie in."""

from __future__ import annotations

import filecmp
import itertools
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import onnx

from .. import protos
from ..errors import InputError, RefusedError
from . import atomic, wire
from .datafile import ALIGNMENT, Range, common_folder
from .reading import PathLike, data_paths
from .snapshot import Origin, Snapshot, external_entries, may_hold_dims, point_at, raw_bytes

MAX_SINGLE_FILE_BYTES = 2**31 - 1
_EXTERNAL_FROM_BYTES = 1024  # as onnx.save
_PAGE = 4096
Commit = Callable[[], None]


def check_target(target: Path, *origins: Origin) -> None:
    atomic.check_writable(target)
    for origin in origins:
        if any(atomic.same_file(target, path) for path in origin.paths):
            raise InputError(f"Cannot write {target}: it is part of the input, which is never changed.")


def save(snapshot: Snapshot, path: PathLike, external_data: bool | None = None) -> None:
    """Write atomically. By default, weights go to a file of their own if the input's did, or past 2 GB."""
    with ExitStack() as drafts:
        draft(snapshot, Path(path), external_data, drafts)()


def draft(snapshot: Snapshot, target: Path, external_data: bool | None, drafts: ExitStack) -> Commit:
    """Write under hidden names, which `drafts` removes. The function returned gives the files their real ones."""
    check_target(target, snapshot.origin)
    snapshot.check_files_unchanged()
    if external_data or (external_data is None and snapshot.origin.data_paths):
        return _draft_with_data_file(snapshot, target, drafts)
    chunks = _single_file(snapshot)
    if sum(map(len, chunks)) > MAX_SINGLE_FILE_BYTES:
        if external_data is None:
            return _draft_with_data_file(snapshot, target, drafts)
        raise RefusedError("A single ONNX file holds at most 2 GB. This model needs external data.")
    path = drafts.enter_context(atomic.staged(target))
    with atomic.durable(path) as file:
        _write(chunks, file)
    return lambda: atomic.commit(path, target)


def save_without_weights(models: Mapping[Path, Snapshot]) -> Path | None:
    """Write models that point into the files they were read from. Returns the folder under which those lie."""
    copies = {target: snapshot.copy() for target, snapshot in models.items()}
    found = [
        (tensor, _in_lasting_file(copy, tensor)) for copy in copies.values() for tensor in protos.tensors(copy.proto)
    ]
    files = {stored.file for _, stored in found if stored}
    # One level up, so that no location is a bare name, which one of the targets might have too.
    root = common_folder(files).parent if files else None
    for tensor, stored in found:
        if stored and root and stored.file.path.is_relative_to(root):
            point_at(tensor, stored.file.path.relative_to(root).as_posix(), stored.offset, stored.length)
    for target, copy in copies.items():
        with atomic.writing(target) as file:
            _write(_single_file(copy), file)
    return root


def bytes_in_no_file(snapshot: Snapshot) -> int:
    """What `save_without_weights` has to copy: weights that were made or handed over in memory."""
    return sum(
        protos.byte_count(tensor) for tensor in protos.tensors(snapshot.proto) if not _in_lasting_file(snapshot, tensor)
    )


def _in_lasting_file(snapshot: Snapshot, tensor: onnx.TensorProto) -> Range | None:
    stored = snapshot.range(tensor)
    return stored if stored and stored.file.path in map(Path.resolve, snapshot.origin.paths) else None


def _write(chunks: Iterable[wire.Chunk], file: BinaryIO) -> None:
    for chunk in chunks:
        if isinstance(chunk, Range):
            chunk.copy_to(file)
        else:
            file.write(chunk)  # type: ignore[call-overload]


def _single_file(snapshot: Snapshot) -> list[wire.Chunk]:
    data = snapshot.proto.SerializeToString()

    def embed(field: wire.Field) -> list[wire.Chunk]:
        tensor = onnx.TensorProto.FromString(data[field.payload : field.end])
        if external_entries(tensor).get("location") not in snapshot.files or (stored := snapshot.range(tensor)) is None:
            return [data[field.payload : field.end]]
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        return [
            tensor.SerializeToString(),
            wire.delimited_header(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, len(stored)),
            stored,
        ]

    return wire.replace_tensors(data, lambda field: data.find(b"location", field.payload, field.end) >= 0, embed)


def _draft_with_data_file(snapshot: Snapshot, target: Path, drafts: ExitStack) -> Commit:
    result = snapshot.copy()
    initializers = [tensor for graph in protos.graphs(result.proto) for tensor in graph.initializer]
    moved = [tensor for tensor in protos.tensors(result.proto) if snapshot.range(tensor) is not None]
    moved += [tensor for tensor in initializers if snapshot.range(tensor) is None and _moves(tensor, snapshot.origin)]
    data_draft, model_draft = (drafts.enter_context(atomic.staged(target)) for _ in range(2))
    places = []
    with atomic.durable(data_draft) as file:
        for tensor in moved:
            data = snapshot.range(tensor) or raw_bytes(tensor)
            file.write(bytes(-file.tell() % (_PAGE if len(data) >= 16 * _PAGE else ALIGNMENT)))
            places.append((file.tell(), len(data)))
            _write([data], file)

    def commit() -> None:
        data_path = _choose_data_path(target, data_draft, snapshot.origin)
        for tensor, place in zip(moved, places):
            point_at(tensor, data_path.name, *place)
        atomic.write_durably(model_draft, result.proto.SerializeToString())
        if moved:
            # Two files cannot be swapped at once. With the old model gone first, no moment pairs it with new weights.
            target.unlink(missing_ok=True)
            atomic.commit(data_draft, data_path)
        atomic.commit(model_draft, target)

    return commit


def _moves(tensor: onnx.TensorProto, origin: Origin) -> bool:
    size = protos.byte_count(tensor)
    if not size or tensor.data_type == onnx.TensorProto.STRING or may_hold_dims(tensor.data_type, [*tensor.dims]):
        return False
    return size >= _EXTERNAL_FROM_BYTES or tensor.name in origin.external_names


def _choose_data_path(target: Path, draft: Path, origin: Origin) -> Path:
    """`TARGET.data`, unless that may hold another model's weights, as it does after the last output was renamed."""
    replaceable = data_paths(target)

    def usable(path: Path) -> bool:
        if not path.exists():
            return True
        if not path.is_file() or path.resolve() in origin.data_paths:
            return False
        return path.resolve() in replaceable or filecmp.cmp(path, draft, shallow=False)

    suffixes = itertools.chain(["data"], (f"{number}.data" for number in itertools.count(1)))
    return next(filter(usable, (target.with_name(f"{target.name}.{suffix}") for suffix in suffixes)))


class Output:
    """A file that is written while its model is still being checked, and appears only on `commit`."""

    def __init__(self, target: Path, external_data: bool | None) -> None:
        self._target, self._external_data = target, external_data
        self._drafts, self._writer = ExitStack(), ThreadPoolExecutor(1)
        self._begun: dict[Snapshot, Future[Commit]] = {}

    def __enter__(self) -> Output:
        return self

    def __exit__(self, *error: Any) -> None:
        try:
            self._writer.shutdown(cancel_futures=True)
        finally:
            self._drafts.__exit__(*error)

    def begin(self, snapshot: Snapshot) -> Future[Commit]:
        if snapshot not in self._begun:
            self._begun[snapshot] = self._writer.submit(
                draft, snapshot, self._target, self._external_data, self._drafts
            )
        return self._begun[snapshot]

    def commit(self, snapshot: Snapshot) -> None:
        commit = self.begin(snapshot).result()
        snapshot.check_files_unchanged()
        commit()
