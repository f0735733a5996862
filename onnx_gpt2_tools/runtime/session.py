"""Runs snapshots in the installed ONNX Runtime, which reads their weights from where they lie."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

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
from .target import INSTALLED, Target
from .tied_heads import with_transposes_in_matmul

BASE_TIMEOUT = 30.0
TIMEOUT_PER_GB = 60.0
_NODES_LOADED_A_SECOND = 500  # at the least: loading takes longer by the node as a graph grows
_MAX_KEPT_BYTES = 2 << 30  # each session maps its weights anew, and that counts towards the limit on memory
Libraries = Sequence[str | os.PathLike[str]]


class Session(NamedTuple):
    key: int
    timeout: float


class LoadFailure(RunFailure):
    """The runtime rejected the model itself, so no feed will help."""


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


@once_per_snapshot
def _serialise_for_checks(snapshot: Snapshot) -> tuple[bytes, str]:
    return serialise(with_transposes_in_matmul(snapshot))


class Runtime:
    """Loads a model when it is asked to run it, and keeps the few that ran last."""

    title = "ONNX Runtime"
    target: Target = INSTALLED
    _max_sessions = 4  # two models, and a part of each

    def __init__(self, libraries: Libraries = (), timeout: float | None = None) -> None:
        self.libraries = [str(Path(library).resolve()) for library in libraries]
        self._fixed_timeout = timeout
        self._worker = process.borrow(self.target)
        self._loaded: dict[tuple[Snapshot, bool], Session] = {}  # the one that ran last is last
        self._used = 0  # sessions so far
        self._cancelled = False

    def __enter__(self) -> Self:
        try:
            if self.libraries:
                self._worker.call("ask", "check_libraries", self.libraries, timeout=BASE_TIMEOUT)
        except RunFailure as failure:
            raise InputError(f"A --custom-ops file is not a custom-op library: {failure}") from None
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(RunFailure):
            self.release()
            # The arena keeps its largest run's memory, which would leave the next call too little under its cap.
            if self._used and self._worker.usable and self._reserved_bytes() > _MAX_KEPT_BYTES:
                self.restart()
        process.give_back(self._worker)

    def cancel(self) -> None:
        """From another thread: abort the current run, and refuse any later one."""
        self._cancelled = True
        self._worker.kill()

    def known_ops(self) -> set[tuple[str, str]]:
        """The domain and name of each op that ONNX Runtime has of its own."""
        self._revive()
        return self._worker.call("ask", "known_ops", timeout=BASE_TIMEOUT)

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
            session = self._new_session(model, optimise)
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
            self._worker = process.borrow(self.target)
            self._loaded = {}

    def _reserved_bytes(self) -> int:
        return self._worker.call("reserved_bytes", timeout=BASE_TIMEOUT)

    def _kept_bytes(self) -> int:
        return sum(model.weight_bytes() for model, _ in self._loaded)

    def _new_session(self, model: Snapshot, optimise: bool) -> Session:
        model.check_files_unchanged()
        while len(self._loaded) >= self._max_sessions or self._kept_bytes() > _MAX_KEPT_BYTES:
            oldest = next(iter(self._loaded))
            del self._loaded[oldest]
        self._used += 1
        usual_limit = time_limit(model.weight_bytes())
        session = Session(self._used, self._fixed_timeout or usual_limit)
        load_limit = max(session.timeout, usual_limit + len(model.proto.graph.node) / _NODES_LOADED_A_SECOND)
        try:
            self._load(session.key, model, optimise, load_limit)
        except RunFailure as failure:
            raise LoadFailure(str(failure)) from None
        return session

    def _load(self, key: int, model: Snapshot, optimise: bool, limit: float) -> None:
        kept = [session.key for session in self._loaded.values()]
        cap = memory_cap(model.weight_bytes() + self._kept_bytes())
        data, folder = _serialise_for_checks(model)
        self._worker.call("load_in_place", key, cap, kept, data, folder, self.libraries, optimise, timeout=limit)


def packed(feed: Values) -> Values:
    """A tensor of a type that NumPy lacks crosses the pipe as (ONNX type, shape, bytes)."""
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
