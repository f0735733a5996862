"""Keeps one process's sample of each model's feeds. Files are written at once, so they outlast a crash."""

from __future__ import annotations

import hashlib
import io
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..inputs.npz import feed_bytes, write_feed
from ..inputs.sampling import MAX_CALLERS, EvenSample
from ..promise import Values
from .ledger import Ledger

PRIVATE_FOLDER = 0o700
_PRIVATE_FILE = 0o600


class _Model:
    """The runs of one model, in however many sessions."""

    def __init__(self, folder: Path, model_id: str) -> None:
        self.folder = folder
        self.id = model_id
        self.sample = EvenSample[Path]()
        self.runs = 0
        self.recent: deque[tuple[Values, list[Any]]] = deque(maxlen=MAX_CALLERS)  # feeds, and what may be their states


class WatchedRun:
    """A run that is worth a look. Its feed is a copy, since a run may overwrite a bound input."""

    def __init__(self, model: _Model, place: int, feed: Values) -> None:
        self.model = model
        self.place = place
        self.feed = feed


class Recorder:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._max_bytes = ledger.max_bytes
        self._paths: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._pid = os.getpid()
        self._name = f"{time.time_ns() // 1_000_000}-{self._pid}"  # so that files sort in the order of their runs
        self._lock = threading.RLock()
        self._is_busy = False
        self._models: dict[str, _Model] = {}
        self._sessions: WeakKeyDictionary[Any, _Model] = WeakKeyDictionary()
        self._reported: set[str] = set()

    def loaded(self, session: Any) -> None:
        """The program may be in another folder by the time that it runs the session."""
        if path := getattr(session, "_model_path", None):
            self._paths[session] = os.path.realpath(path)

    def before(self, session: Any, read_feed: Callable[[], Values]) -> WatchedRun | None:
        """None if the sample has no use for this run."""
        if os.getpid() != self._pid:  # a forked child must not thin its parent's files
            self._start_afresh()
        with self._lock:
            if self._is_busy:  # a signal handler runs a model in the middle of our own work
                return None
            with self._harmless():
                model = self._model_of(session)
                place = model.runs
                model.runs += 1
                if model.sample.wants(place):
                    return WatchedRun(model, place, read_feed())
        return None

    def after(self, run: WatchedRun, read_outputs: Callable[[], list[Any]]) -> None:
        """Only for a run that succeeded."""
        with self._lock, self._harmless():
            self._keep(run)
            _watch_for_state(run, read_outputs)

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        """Whatever goes wrong here, such as a full disk, the program goes on."""
        self._is_busy = True
        try:
            yield
        except Exception as error:
            self._report(f"Some feeds were not recorded: {error}")
        finally:
            self._is_busy = False

    def _report(self, problem: str) -> None:
        if problem not in self._reported:
            self._reported.add(problem)
            with suppress(OSError):  # the recording may be over
                self._ledger.report(problem)

    def _model_of(self, session: Any) -> _Model:
        if session not in self._sessions:
            stem, model_id, source = _identify(session, self._paths.get(session))
            if model_id not in self._models:
                self._models[model_id] = _Model(self._ledger.claim_folder(stem, model_id, source), model_id)
            self._sessions[session] = self._models[model_id]
        return self._sessions[session]

    def _keep(self, run: WatchedRun) -> None:
        model = run.model
        content = io.BytesIO()
        write_feed(run.feed, content)
        size = content.getbuffer().nbytes
        if not self._make_room(run, size):
            self._declare_size()
            return
        path = model.folder / f"{model.id}-{self._name}-{run.place:09}.npz"
        _write_privately(path, content.getbuffer())
        _delete(model.sample.add(run.place, path, size))

    def _make_room(self, run: WatchedRun, size: int) -> bool:
        """At the limit, the largest sample is halved, so that the rest of the program still has its share."""
        if size > self._max_bytes:
            self._report(f"A feed for {run.model.folder.name} is larger than the size limit, and was not recorded.")
            return False
        while run.model.sample.wants(run.place):
            if self._declare_size(size) <= self._max_bytes:
                return True
            samples = [model.sample for model in self._models.values() if model.sample.can_halve]
            if not samples:
                self._report("The recording reached its size limit, so later feeds were not recorded.")
                break
            _delete(max(samples, key=lambda sample: sample.size).halve())
        return False

    def _declare_size(self, more: int = 0) -> int:
        kept = sum(model.sample.size for model in self._models.values())
        return self._ledger.declare_size(self._name, kept + more)


def _identify(session: Any, real_path: str | None) -> tuple[str, str, str]:
    """A name for the model's folder, an id that tells it from others of that name, and where it came from."""
    if path := getattr(session, "_model_path", None):
        source = os.fsdecode(path)
        model_id = _digest(os.fsencode(real_path or os.path.realpath(path)))
        return Path(source).stem.lstrip(".") or "model", model_id, source
    ports = str([port.name for port in session.get_inputs()]).encode()
    return "model", _digest(getattr(session, "_model_bytes", None) or ports), "a model in memory"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]


def _watch_for_state(run: WatchedRun, read_outputs: Callable[[], list[Any]]) -> None:
    model = run.model
    floats = {name: value for name, value in run.feed.items() if getattr(value, "dtype", np.dtype(int)).kind == "f"}
    if not (model.sample.may_keep_stretches and floats and len(run.feed) > 1):
        model.recent.clear()
        return
    for earlier_feed, earlier_outputs in model.recent:
        if any(_is_fed_back(value, earlier_feed.get(name), earlier_outputs) for name, value in floats.items()):
            model.sample.keep_stretches(feed_bytes(run.feed))
    shapes = {value.shape for value in floats.values()}
    model.recent.append((floats, [output for output in read_outputs() if getattr(output, "shape", None) in shapes]))


def _is_fed_back(value: np.ndarray, earlier_value: Any, earlier_outputs: list[Any]) -> bool:
    """A state keeps its shape. A decoder's cache grows, and each of its steps can be judged alone."""
    if value.shape != np.shape(earlier_value):
        return False
    is_an_output = any(np.array_equal(value, output) for output in earlier_outputs)
    return is_an_output and not np.array_equal(value, earlier_value)


def _write_privately(path: Path, content: memoryview) -> None:
    path.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, _PRIVATE_FILE)) as file:
            file.write(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _delete(paths: list[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
