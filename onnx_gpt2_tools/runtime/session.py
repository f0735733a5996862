"""Runs snapshots in ONNX Runtime, which reads their weights from where they lie."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from .. import protos
from ..errors import InputError
from ..promise import Values
from ..storage.datafile import common_folder
from ..storage.snapshot import Snapshot, inline, once_per_snapshot, point_at
from . import process
from .memory import memory_cap
from .process import RunFailure

BASE_TIMEOUT = 30.0
TIMEOUT_PER_GB = 60.0
_MAX_SESSIONS = 4
_MAX_KEPT_BYTES = 2 << 30  # each session maps its weights anew, and that counts towards the limit on memory


class Session(NamedTuple):
    key: int
    timeout: float


class LoadFailure(RunFailure):
    """ONNX Runtime rejected the model itself, so no feed will help."""


def time_limit(weight_bytes: int) -> float:
    """Seconds for one run."""
    return BASE_TIMEOUT + TIMEOUT_PER_GB * weight_bytes / 1e9


@once_per_snapshot
def serialise(snapshot: Snapshot) -> tuple[bytes, str]:
    """The model's bytes, and the folder to which its weights' locations are relative."""
    if not snapshot.files:
        return snapshot.proto.SerializeToString(), os.curdir
    folder = common_folder(snapshot.files.values())
    proto = snapshot.copy().proto
    for tensor in protos.tensors(proto):
        if (stored := snapshot.range(tensor)) is None:
            continue
        if stored.file.path.is_relative_to(folder):
            point_at(tensor, stored.file.path.relative_to(folder).as_posix(), stored.offset, stored.length)
        else:  # on another drive
            inline(tensor, stored)
    return proto.SerializeToString(), str(folder)


class Runtime:
    """Loads a model when it is asked to run it, and keeps the few that ran last."""

    def __init__(self, libraries: Sequence[str | os.PathLike[str]] = (), timeout: float | None = None) -> None:
        self._libraries = [str(Path(library).resolve()) for library in libraries]
        self._fixed_timeout = timeout
        self._worker = process.borrow()
        self._loaded: dict[tuple[Snapshot, bool], Session] = {}  # the one that ran last is last
        self._used = 0  # sessions so far
        self._cancelled = False

    def __enter__(self) -> Runtime:
        try:
            if self._libraries:
                self._worker.call("check_libraries", self._libraries, timeout=BASE_TIMEOUT)
        except RunFailure as failure:
            raise InputError(f"A --custom-ops file is not a custom-op library: {failure}") from None
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(RunFailure):
            self.release()
        process.give_back(self._worker)

    def cancel(self) -> None:
        """From another thread: abort the current run, and refuse any later one."""
        self._cancelled = True
        self._worker.kill()

    def known_ops(self) -> set[tuple[str, str]]:
        """The domain and name of each op that ONNX Runtime has of its own."""
        self._revive()
        return self._worker.call("known_ops", timeout=BASE_TIMEOUT)

    def run(
        self, model: Snapshot, feed: Values, afresh: bool = False, optimise: bool = False, limit: float = math.inf
    ) -> Values:
        """`afresh` restarts the model's random generators. `limit` shortens the time that a run may take."""
        session = self.session(model, afresh, optimise)
        outputs = self._worker.call("run", session.key, packed(feed), timeout=min(session.timeout, limit))
        return {name: _unpack(value) for name, value in outputs.items()}

    def give_same_bits(self, runs: Sequence[tuple[Snapshot, Values]], limit: float = math.inf) -> bool:
        """Whether the first outputs of two runs are equal arrays. They never leave the worker, which is quicker."""
        sessions = [self.session(model) for model, _ in runs]
        jobs = [(session.key, packed(feed)) for session, (_, feed) in zip(sessions, runs)]
        return self._worker.call("give_same_bits", jobs, timeout=min(2 * sessions[0].timeout, limit))

    def session(self, model: Snapshot, afresh: bool = False, optimise: bool = False) -> Session:
        """The loaded model. Raises LoadFailure."""
        self._revive()
        session = self._loaded.pop((model, optimise), None)
        if session is None or afresh:
            session = self._load(model, optimise)
        self._loaded[model, optimise] = session
        return session

    def release(self) -> None:
        if self._used and self._worker.usable:
            self._loaded = {}
            self._worker.call("keep_only", [], timeout=BASE_TIMEOUT)

    def restart(self) -> None:
        """Give back the memory that ONNX Runtime's arena keeps. The next run starts a new process."""
        self._worker.stop()

    def _revive(self) -> None:
        if self._cancelled:
            raise CancelledError
        if not self._worker.usable:
            self._worker, self._loaded = process.borrow(), {}

    def _kept_bytes(self) -> int:
        return sum(model.weight_bytes() for model, _ in self._loaded)

    def _load(self, model: Snapshot, optimise: bool) -> Session:
        model.check_files_unchanged()
        while len(self._loaded) >= _MAX_SESSIONS or self._kept_bytes() > _MAX_KEPT_BYTES:
            del self._loaded[next(iter(self._loaded))]
        kept = [session.key for session in self._loaded.values()]
        size, self._used = model.weight_bytes(), self._used + 1
        session = Session(self._used, self._fixed_timeout or time_limit(size))
        limit = max(session.timeout, time_limit(size) + len(model.proto.graph.node) / 500)
        try:
            self._worker.call(
                "load",
                kept,
                session.key,
                *serialise(model),
                memory_cap(size + self._kept_bytes()),
                self._libraries,
                optimise,
                timeout=limit,
            )
        except RunFailure as failure:
            raise LoadFailure(str(failure)) from None
        return session


def packed(feed: Values) -> Values:
    return {name: _pack(value) for name, value in feed.items()}


def _pack(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.type.__module__ == "ml_dtypes":
        tensor = numpy_helper.from_array(value)
        return tensor.data_type, list(value.shape), tensor.raw_data
    return value


def _unpack(value: Any) -> Any:
    if isinstance(value, tuple):
        return numpy_helper.to_array(onnx.TensorProto(data_type=value[0], dims=value[1], raw_data=value[2]))
    return value
