"""Runs models in one runtime for a parent process, which survives if this one hangs or crashes.

Started as a script, perhaps by another Python (3.8 or later), and imports nothing from the package. The pipes carry
pickles that the two processes write themselves; a model crosses them as plain bytes, or as a path.
"""

from __future__ import annotations

import faulthandler
import importlib.util
import json
import os
import pickle
import pkgutil
import queue
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import IO, Any

_LONGEST_TIMEOUT = 1e9  # seconds; faulthandler takes no infinity
_IDLE_POLLS = 100
_POLL_SECONDS = 0.005
_IDLE_SHARE = 0.1  # of a core


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """NumPy's own pickles name its private modules, which NumPy 1 and 2 do not share."""
        kind = type(value)
        if (kind.__module__, kind.__name__) != ("numpy", "ndarray") or value.dtype.type.__module__ != "numpy":
            return NotImplemented
        if not value.size:
            return kind, (value.shape, value.dtype.str)
        if value.dtype.kind in "OU":
            return sys.modules["numpy"].array, (value.tolist(), value.dtype.str)
        dense = value if value.flags.c_contiguous else value.copy()
        return kind, (value.shape, value.dtype.str, pickle.PickleBuffer(dense))


def send(message: Any, pipe: IO[bytes]) -> None:
    _Pickler(pipe, protocol=5).dump(message)
    pipe.flush()


def cap_memory(cap: int | None) -> None:
    if cap is not None:
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        with suppress(ValueError):  # macOS refuses a limit below what is mapped already
            resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))


def start_backend(source: str, options: dict[str, str]) -> Any:
    """`source` is a file of backends/, or the MODULE:CLASS of another package's entry point."""
    if source.endswith(".py"):
        spec: Any = importlib.util.spec_from_file_location("backend", source)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        kind = module.Backend
    else:
        kind = pkgutil.resolve_name(source)
    try:
        return kind(**options)
    except ImportError as error:
        raise ImportError(f"{kind.title} cannot be imported: {error}. {kind.install}") from None
    except TypeError as error:
        raise TypeError(f"{kind.title} does not take these options: {str(error).rpartition('() ')[2]}.") from None


class Server:
    """The parent calls these methods by name. Each loaded model has a number, its key."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._runners: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {}
        self._held: dict[str, Any] = {}

    def describe(self) -> tuple[str, str, str | None]:
        return self._backend.title, self._backend.version, getattr(self._backend, "provider", None)

    def remarks(self) -> list[str]:
        return list(getattr(self._backend, "remarks", ()))

    def ask(self, question: str, *arguments: Any) -> Any:
        """What only this backend can answer."""
        return getattr(self._backend, question)(*arguments)

    def keep_only(self, keys: list[int]) -> None:
        self._runners = {key: runner for key, runner in self._runners.items() if key in keys}

    def load(self, key: int, memory_cap: int | None, model: dict[str, Any]) -> float:
        """From a file, as users do, in place of all other models. Returns the seconds that it took."""
        self.keep_only([])
        cap_memory(memory_cap)
        start = time.perf_counter()
        self._runners[key] = self._backend.load(SimpleNamespace(**model))
        return time.perf_counter() - start

    def load_in_place(self, key: int, memory_cap: int | None, kept: list[int], *model: Any) -> None:
        self.keep_only(kept)
        cap_memory(memory_cap)
        self._runners[key] = self._backend.load_in_place(*model)

    def run(self, key: int, feed: dict[str, Any]) -> dict[str, Any]:
        return self._runners[key](feed)

    def give_same_bits(self, jobs: list[tuple[int, dict[str, Any]]]) -> bool:
        first, second = (next(iter(self.run(*job).values())) for job in jobs)
        if not (hasattr(first, "shape") and hasattr(second, "shape")):
            return False
        return (first.dtype, first.shape) == (second.dtype, second.shape) and bool((first == second).all())

    def hold(self, feed: dict[str, Any]) -> None:
        self._held = feed

    def time_runs(self, key: int, seconds: float, own_time: bool = False) -> list[float]:
        """Run the held feed for this long, and at least once. `own_time` counts only this thread's use of a core."""
        clock = time.thread_time if own_time and sys.platform != "win32" else time.perf_counter  # Windows ticks slowly
        runner = self._runners[key]
        times: list[float] = []
        end = time.perf_counter() + seconds
        while not times or time.perf_counter() < end:
            start = clock()
            runner(self._held)
            times.append(clock() - start)
        wait_until_idle()
        return times

    def reserved_bytes(self) -> int:
        """What counts towards the cap on memory. 0 on a system that does not say."""
        return status_bytes("VmData")

    def peak_bytes(self) -> int | None:
        """None on a system that does not say, such as Windows, and for a runtime in a process of its own."""
        if getattr(self._backend, "has_own_process", False):
            return None
        if peak := status_bytes("VmHWM"):  # on Linux, getrusage counts the parent's too
            return peak
        try:
            import resource
        except ImportError:
            return None
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def status_bytes(field: str) -> int:
    """One of Linux's figures on this process's memory, or 0."""
    with suppress(OSError), open("/proc/self/status") as status:
        return next((int(line.split()[1]) for line in status if line.startswith(field)), 0) * 1024
    return 0


def wait_until_idle() -> None:
    """A runtime's threads spin on after a run, and would take the cores from the model whose turn is next."""
    for _ in range(_IDLE_POLLS):
        before = time.process_time()
        time.sleep(_POLL_SECONDS)
        if time.process_time() - before < _IDLE_SHARE * _POLL_SECONDS:
            return


def listen(requests: queue.SimpleQueue[Any]) -> None:
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)  # the parent is gone, so stop even in the middle of a run


def attempt(job: Callable[..., Any], *arguments: Any) -> tuple[bool, Any]:
    """Whether it succeeded, and its result or its error's message."""
    try:
        return True, job(*arguments)
    except Exception as error:
        return False, str(error) or type(error).__name__


def serve(source: str, options: dict[str, str]) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a runtime or a custom op that prints must not garble the replies
    has_started, backend = attempt(start_backend, source, options)
    server = Server(backend)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=listen, args=[requests], daemon=True).start()
    while True:
        method, arguments, timeout = requests.get()
        faulthandler.dump_traceback_later(min(timeout, _LONGEST_TIMEOUT), exit=True)  # it needs no interpreter lock
        reply = attempt(getattr(server, method), *arguments) if has_started else (False, backend)
        faulthandler.cancel_dump_traceback_later()
        send(reply, replies)
        del reply, arguments


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    sys.path[:] = settings["path"] or [place for place in sys.path if place != os.path.dirname(__file__)]
    try:
        serve(settings["source"], settings["options"])
    except SystemExit as stop:
        os._exit(stop.code if isinstance(stop.code, int) else 1)  # the listening thread would hold up a clean exit
