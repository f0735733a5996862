"""One model in a process of its own, under ONNX Runtime's default settings, to be timed."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError
from ..promise import Values
from ..text import listing
from .memory import memory_cap
from .process import RunFailure, Worker
from .session import BASE_TIMEOUT, packed, time_limit

_SUFFIX = "ExecutionProvider"
_WEIGHT_COPIES = 3  # as read, as optimised and as prepacked
_LOAD_FACTOR = 4  # optimising and prepacking take longer than a run


class Stopwatch:
    """Its worker is never a borrowed one, whose peak memory would be another model's. Methods raise RunFailure."""

    def __init__(self, weight_bytes: int, provider: str, timeout: float | None) -> None:
        self.provider, self.version, self.load_seconds, self.has_failed = provider, "", 0.0, False
        self._weight_bytes, self._timeout = weight_bytes, timeout or time_limit(weight_bytes)
        self._worker = Worker()

    def close(self) -> None:
        self._worker.stop()

    def wait_for_start(self) -> None:
        """Learns ONNX Runtime's version, and the full name of a provider such as "cuda"."""
        self.version, available = self._worker.call("describe", timeout=BASE_TIMEOUT)
        names = {form.lower(): name for name in available for form in (name, name.removesuffix(_SUFFIX))}
        if self.provider.lower() not in names:
            raise InputError(
                f"The installed ONNX Runtime has no provider {self.provider!r}, only {listing(available, 20)}."
            )
        self.provider = names[self.provider.lower()]

    def load(self, path: Path, threads: int, libraries: Sequence[str | os.PathLike[str]]) -> None:
        resolved = [str(Path(library).resolve()) for library in libraries]
        limit = max(self._timeout, _LOAD_FACTOR * time_limit(self._weight_bytes))
        arguments = str(path), memory_cap(_WEIGHT_COPIES * self._weight_bytes), resolved, self.provider, threads
        self.load_seconds = self._worker.call("load_as_users_do", *arguments, timeout=limit)

    def hold(self, feed: Values) -> None:
        """The feed stays in the worker, so that sending it is never timed."""
        self._worker.call("hold", packed(feed), timeout=BASE_TIMEOUT)

    def time_runs(self, seconds: float) -> list[float]:
        """The time of each run, for this long and at least once."""
        try:
            return self._worker.call("time_runs", seconds, timeout=self._timeout + seconds)
        except RunFailure:
            self.has_failed = True
            raise

    def peak_bytes(self) -> int | None:
        return self._worker.call("peak_bytes", timeout=BASE_TIMEOUT)
