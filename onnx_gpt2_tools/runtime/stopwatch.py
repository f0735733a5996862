"""One model in a process of its own, under its runtime's default settings, to be timed."""

from __future__ import annotations

from pathlib import Path

from ..promise import Values
from ..storage.snapshot import Snapshot
from .deployment import About, describe, load_file
from .process import RunFailure, Worker
from .session import BASE_TIMEOUT, Libraries, packed, time_limit
from .target import Target

_KEY = 0  # of its only model


class Stopwatch:
    """Its worker is never a borrowed one, whose peak memory would be another model's. Methods raise RunFailure."""

    def __init__(self, model: Snapshot, target: Target, timeout: float | None) -> None:
        self.load_seconds = 0.0
        self.has_failed = False
        self._model = model
        self._timeout = timeout or time_limit(model.weight_bytes())
        self._worker = Worker(target)

    def close(self) -> None:
        self._worker.stop()

    def describe(self) -> About:
        """It waits for the runtime to start."""
        return describe(self._worker)

    def load(self, path: Path, threads: int, libraries: Libraries) -> None:
        limit = max(self._timeout, time_limit(self._model.weight_bytes()))
        self.load_seconds = load_file(self._worker, _KEY, self._model, path, libraries, limit, threads)

    def hold(self, feed: Values) -> None:
        """The feed stays in the worker, so that sending it is never timed."""
        self._worker.call("hold", packed(feed), timeout=BASE_TIMEOUT)

    def time_runs(self, seconds: float, own_time: bool = False) -> list[float]:
        """The time of each run, for this long and at least once. `own_time` leaves out the waits for a core."""
        try:
            return self._worker.call("time_runs", _KEY, seconds, own_time, timeout=self._timeout + seconds)
        except RunFailure:
            self.has_failed = True
            raise

    def remarks(self) -> list[str]:
        return self._worker.call("remarks", timeout=BASE_TIMEOUT)

    def peak_bytes(self) -> int | None:
        return self._worker.call("peak_bytes", timeout=BASE_TIMEOUT)
