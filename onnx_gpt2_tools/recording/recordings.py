"""The two ways to record: a block of this program, or another program whole."""

from __future__ import annotations

import math
import os
import signal
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..errors import InputError
from ..runtime.process import import_here
from ..text import byte_size
from . import DEFAULT_MAX_MB
from .hooks import Hooks
from .ledger import Ledger
from .recorder import PRIVATE_FOLDER, Recorder
from .startup import sitecustomize

_HANDED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_KILLED = 128  # plus the signal's number, as a shell gives it


@contextmanager
def record(folder: str | os.PathLike[str], max_mb: float = DEFAULT_MAX_MB) -> Iterator[None]:
    """Keep an even sample of what ONNX Runtime's sessions are fed in this block, in a folder for each model."""
    with _ledger(Path(folder), max_mb) as ledger:
        hooks = Hooks(Recorder(ledger))
        hooks.install(import_here(sitecustomize.COLLECTION))
        try:
            yield
        finally:
            hooks.remove()
        for problem in ledger.problems():
            warnings.warn(problem, stacklevel=3)


def record_program(command: Sequence[str], folder: Path, max_mb: float, tell: Callable[[str], None]) -> int:
    """Returns the program's exit status."""
    with _ledger(folder, max_mb) as ledger:
        search_path = filter(None, [sitecustomize.FOLDER, os.environ.get("PYTHONPATH")])
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(search_path),
            sitecustomize.LEDGER: str(ledger.folder),
        }
        status = _run(command, environment)
        for line in _summary(ledger, folder):
            tell(line)
    return status if status >= 0 else _KILLED - status


@contextmanager
def _ledger(folder: Path, max_mb: float) -> Iterator[Ledger]:
    if not 0 < max_mb < math.inf:
        raise InputError(f"The size limit must be a number of megabytes above 0, not {max_mb}.")
    try:
        folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot record into {folder}: {error.strerror}.") from error
    if not os.access(folder, os.W_OK):
        raise InputError(f"Cannot record into {folder}: it is read-only.")
    with tempfile.TemporaryDirectory(prefix="onnx-gpt2-", ignore_cleanup_errors=True) as scratch:
        ledger = Ledger(Path(scratch))
        ledger.begin(folder.resolve(), int(max_mb * 1e6))
        yield ledger


def _run(command: Sequence[str], environment: dict[str, str]) -> int:
    try:
        program = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise InputError(f"Cannot run {command[0]}: {error.strerror}.") from error

    def hand_on(number: int, frame: object) -> None:
        if number != signal.SIGINT or not _has_the_terminal():  # Ctrl-C reaches the program by itself
            program.send_signal(number)

    numbers = [getattr(signal, name) for name in _HANDED_ON if hasattr(signal, name)]
    handlers = {number: signal.signal(number, hand_on) for number in numbers}
    try:
        return program.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _has_the_terminal() -> bool:
    if os.name != "posix":
        return True
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _summary(ledger: Ledger, shown_as: Path) -> list[str]:
    lines = []
    for folder, source in ledger.folders().items():
        if sizes := [path.stat().st_size for path in folder.glob("*.npz")]:
            feeds = "1 feed" if len(sizes) == 1 else f"{len(sizes):,} feeds"
            lines.append(f"Recorded {source}: {shown_as / folder.name} holds {feeds}, {byte_size(sum(sizes))}.")
    return [*lines, *ledger.problems()] or [
        "Nothing was recorded: no ONNX Runtime session ran in a Python that reads PYTHONPATH (-E, -I and -S do not)."
    ]
