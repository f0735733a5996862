"""Runs snapshots in a target as its users would: from a file, under the runtime's own optimiser."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self

from ..errors import InputError
from ..promise import Values
from ..storage import reading, writing
from ..storage.snapshot import Snapshot
from .memory import memory_cap
from .process import Aborted, RunFailure, Worker
from .session import BASE_TIMEOUT, Libraries, Runtime, Session, packed
from .target import Target

_WEIGHT_COPIES = 3  # as read, as optimised and as prepacked
_LOAD_FACTOR = 4  # optimising and prepacking take longer than a plain load


class About(NamedTuple):
    title: str
    version: str
    provider: str | None  # ONNX Runtime's, in full

    def __str__(self) -> str:
        is_on_device = self.provider not in (None, "CPUExecutionProvider")
        return f"{self.title} {self.version}" + (f" on {self.provider}" if is_on_device else "")


def describe(worker: Worker) -> About:
    """Raises InputError if its runtime cannot be started."""
    try:
        return About(*worker.call("describe", timeout=BASE_TIMEOUT))
    except RunFailure as failure:
        worker.stop()  # so that it is not lent again once the runtime has been installed
        cause = "it ended as it started." if isinstance(failure, Aborted) else failure
        raise InputError(f"Cannot run models in {worker.target}: {cause}") from None


def load_file(
    worker: Worker, key: int, model: Snapshot, path: Path, libraries: Libraries, limit: float, threads: int = 0
) -> float:
    """Load `model` from its file at `path`. Returns the seconds that it took. Raises RunFailure."""
    # A GPU's driver reserves far more than it uses.
    cap = memory_cap(_WEIGHT_COPIES * model.weight_bytes()) if worker.target.is_on_cpu else None
    folder = path.resolve().parent
    data_paths = [data for data in reading.data_paths(path) if folder in data.parents]
    weights = {tensor.name for tensor in model.proto.graph.initializer}
    description = {
        "path": str(path),
        "data_files": [data.relative_to(folder).as_posix() for data in data_paths],
        "outputs": [info.name for info in model.proto.graph.output],
        "defaults": [info.name for info in model.proto.graph.input if info.name in weights],
        "threads": threads,
        "libraries": [str(Path(library).resolve()) for library in libraries],
    }
    return worker.call("load", key, cap, description, timeout=_LOAD_FACTOR * limit)


class Deployment(Runtime):
    """`external_data` is how the user's file will be written, since not every runtime reads both forms."""

    _max_sessions = 1

    def __init__(
        self, target: Target, libraries: Libraries = (), timeout: float | None = None, external_data: bool | None = None
    ) -> None:
        self.target = target
        self._external_data = external_data
        super().__init__(libraries, timeout)

    def __enter__(self) -> Self:
        self.title = str(describe(self._worker))
        return self

    def session(self, model: Snapshot, afresh: bool = False, optimise: bool = False) -> Session:
        return super().session(model, afresh, optimise=True)

    def remarks(self) -> list[str]:
        """What the user should know about the last model that ran."""
        return self._worker.call("remarks", timeout=BASE_TIMEOUT)

    def time_runs(self, model: Snapshot, feed: Values, seconds: float) -> list[float]:
        session = self.session(model)
        self._worker.call("hold", packed(feed), timeout=BASE_TIMEOUT)
        return self._worker.call("time_runs", session.key, seconds, timeout=session.timeout + seconds)

    def _load(self, key: int, model: Snapshot, optimise: bool, limit: float) -> None:
        with tempfile.TemporaryDirectory(prefix="onnx-gpt2-", ignore_cleanup_errors=True) as folder:
            path = Path(folder, "model.onnx")
            writing.save(model, path, self._external_data)
            load_file(self._worker, key, model, path, self.libraries, limit)


def start_targets(
    targets: Sequence[Target],
    stack: ExitStack,
    libraries: Libraries = (),
    timeout: float | None = None,
    external_data: bool | None = None,
) -> list[Deployment]:
    """They start side by side, and last as long as `stack`. Raises InputError for one that is missing."""
    starting = [Deployment(target, libraries, timeout, external_data) for target in targets]
    return [stack.enter_context(deployment) for deployment in starting]
