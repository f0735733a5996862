"""Runs snapshots in ONNX Runtime, which reads their weights from where they lie."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from .. import protos
from ..promise import Values
from ..storage.snapshot import Snapshot, point_at
from . import process
from .process import RunFailure

BASE_TIMEOUT = 30.0
TIMEOUT_PER_GB = 60.0


class LoadFailure(RunFailure):
    """ONNX Runtime rejected the model itself, so no feed will help."""


def time_limit(weight_bytes: int) -> float:
    """Seconds for one run."""
    return BASE_TIMEOUT + TIMEOUT_PER_GB * weight_bytes / 1e9


def serialise(snapshot: Snapshot) -> tuple[bytes, str]:
    """The model's bytes, and the folder to which its weights' locations are relative."""
    if not snapshot.files:
        return snapshot.proto.SerializeToString(), os.curdir
    folder = os.path.commonpath([file.path.parent for file in snapshot.files.values()])
    proto = snapshot.copy().proto
    for tensor in protos.tensors(proto):
        if (stored := snapshot.range(tensor)) is not None:
            point_at(tensor, stored.file.path.relative_to(folder).as_posix(), stored.offset, stored.length)
    return proto.SerializeToString(), folder


class Runtime:
    """Holds one model at a time, and loads another whenever it is asked to run one."""

    def __init__(self, libraries: Sequence[str | os.PathLike[str]] = (), timeout: float | None = None) -> None:
        self._libraries = [str(Path(library).resolve()) for library in libraries]
        self._fixed_timeout = timeout
        self._timeout = BASE_TIMEOUT
        self._worker = process.borrow()
        self._loaded: Snapshot | None = None
        self._cancelled = False

    def __enter__(self) -> Runtime:
        return self

    def __exit__(self, *_: object) -> None:
        if self._loaded is not None and self._worker.usable:
            with suppress(RunFailure):
                self._worker.call("release", timeout=BASE_TIMEOUT)
        process.give_back(self._worker)

    def cancel(self) -> None:
        """From another thread: abort the current run, and refuse any later one."""
        self._cancelled = True
        self._worker.kill()

    def run(self, model: Snapshot, feed: Values, afresh: bool = False) -> Values:
        """`afresh` restarts the model's random generators."""
        if afresh or model is not self._loaded or not self._worker.usable:
            self._load(model)
        outputs = self._worker.call("run", {name: _pack(each) for name, each in feed.items()}, timeout=self._timeout)
        return {name: _unpack(each) for name, each in outputs.items()}

    def _load(self, model: Snapshot) -> None:
        self._loaded = None
        if self._cancelled:
            raise CancelledError
        if not self._worker.usable:
            self._worker = process.borrow()
        model.check_files_unchanged()
        size = model.weight_bytes()
        self._timeout = self._fixed_timeout or time_limit(size)
        limit = max(self._timeout, BASE_TIMEOUT + len(model.proto.graph.node) / 500)
        try:
            self._worker.call("load", *serialise(model), size, self._libraries, timeout=limit)
        except RunFailure as failure:
            raise LoadFailure(str(failure)) from None
        self._loaded = model


def _pack(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.type.__module__ == "ml_dtypes":
        tensor = numpy_helper.from_array(value)
        return tensor.data_type, list(value.shape), tensor.raw_data
    return value


def _unpack(value: Any) -> Any:
    if isinstance(value, tuple):
        return numpy_helper.to_array(onnx.TensorProto(data_type=value[0], dims=value[1], raw_data=value[2]))
    return value
