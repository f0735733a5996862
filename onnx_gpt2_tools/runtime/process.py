"""The worker process, as its parent sees it."""

from __future__ import annotations

import atexit
import importlib
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from types import ModuleType
from typing import Any

from . import worker
from .builds import warn_of_clash
from .target import INSTALLED, Target

# ONNX Runtime's official builds otherwise report on each model they load. It reads this when it is imported.
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}
_PIPE_BYTES = 1 << 20  # the most that Linux grants by default
_MAX_MESSAGE = 600  # characters; some runtimes print the whole graph
_idle: dict[Target, list[Worker]] = defaultdict(list)


class RunFailure(Exception):
    """A runtime rejected a model or a feed."""


class Aborted(RunFailure):
    """A runtime crashed, or was stopped at the time limit."""

    def __init__(self, message: str, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out


class Worker:
    def __init__(self, target: Target = INSTALLED) -> None:
        warn_of_clash()
        self.target = target
        self._owner = os.getpid()
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", **NO_TELEMETRY}
        settings = {"source": target.source, "options": dict(target.options), "path": list(map(str, sys.path))}
        if target.python:  # it must see its own packages, and none of ours
            settings["path"] = []
            environment.pop("PYTHONPATH", None)
            environment.pop("PYTHONHOME", None)
        self._process = subprocess.Popen(
            [target.python or sys.executable, worker.__file__, json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the parent to handle
            env=environment,
        )
        _widen(self._process.stdin)
        _widen(self._process.stdout)

    @property
    def usable(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def call(self, method: str, *arguments: Any, timeout: float) -> Any:
        assert self._process.stdin and self._process.stdout
        start = time.monotonic()
        try:
            worker.send((method, arguments, timeout), self._process.stdin)
            succeeded, result = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.stop()
            if time.monotonic() - start >= timeout:
                problem = f"it did not end within the limit of {timeout:.4g} s (--timeout)"
                raise Aborted(problem, timed_out=True) from None
            runtime = "ONNX Runtime" if self.target == INSTALLED else self.target
            raise Aborted(f"it crashed {runtime} (exit status {self._process.returncode})") from None
        except BaseException:
            self.stop()
            raise
        if not succeeded:
            raise RunFailure(_without_source_lines(result))
        return result

    def kill(self) -> None:
        if sys.platform != "win32" and self._process.returncode is None:
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with what it started, such as Node
        self._process.kill()
        self._process.wait()

    def stop(self) -> None:
        if self._owner != os.getpid():
            return
        self.kill()
        for pipe in (self._process.stdin, self._process.stdout):
            with suppress(OSError):
                pipe.close()  # type: ignore[union-attr]


def _widen(pipe: Any) -> None:
    """Large tensors cross a wide pipe sooner. Only Linux has them, and only within the user's quota."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def import_here(module: str = "onnxruntime") -> ModuleType:
    """ONNX Runtime in this process, for what cannot go through a worker."""
    warn_of_clash()
    for name, value in NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
    return importlib.import_module(module)


def borrow(target: Target = INSTALLED) -> Worker:
    """Workers are kept between calls, since starting one costs more than verifying a small model."""
    with suppress(IndexError):
        while True:
            idle = _idle[target].pop()
            if idle.usable:
                return idle
    return Worker(target)


def give_back(borrowed: Worker) -> None:
    if borrowed.usable:
        _idle[borrowed.target].append(borrowed)


def warm_up() -> None:
    """Start a worker now, so that it imports ONNX Runtime while the caller does something else."""
    give_back(borrow())


@atexit.register
def _stop_idle_workers() -> None:
    for workers in _idle.values():
        while workers:
            workers.pop().stop()


def _without_source_lines(message: str) -> str:
    message = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", message)
    message = re.sub(r"Exception from \S+:\d+:|OpenCV\(\S+\) \S+:\d+: error:|(failed )?at \S+\.[ch]pp:\d+", "", message)
    message = re.sub(r"[^\s']*onnx-gpt2-\w+.model\.onnx", "model.onnx", message)  # a scratch copy, which is gone
    message = re.sub(r"\S+\.(cc|cpp|h):\d+ .*?\)( const)?( \[with .*?\])? (?=[^:)])", "", message)
    return " ".join(message.split())[:_MAX_MESSAGE]
