"""Python's work and ONNX Runtime's can go on at once, since the second is in another process."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

T = TypeVar("T")


class Background(Generic[T]):
    def __init__(self, job: Callable[[], T]) -> None:
        self._future: Future[T] = Future()
        # Never joined: an interrupt can leave this thread holding a lock that the other is waiting for.
        threading.Thread(target=self._run, args=[job], daemon=True).start()

    def _run(self, job: Callable[[], T]) -> None:
        try:
            self._future.set_result(job())
        except BaseException as error:
            self._future.set_exception(error)

    @property
    def is_done(self) -> bool:
        return self._future.done()

    def result(self) -> T:
        while not wait([self._future], timeout=0.1).done:  # a wait without end would miss a signal just before it
            pass
        return self._future.result()
