"""A progress bar on standard error."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..text import printable
from . import terminal

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[..., None]]:
    """Yields `update(done, total, note="")`. Away from a terminal, it prints a line now and then, and at the end."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False),
    )
    bar = progress.Progress(*columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False)
    task = bar.add_task(printable(label), note="")
    printed, finished = time.monotonic(), False

    def update(done: int, total: int, note: str = "") -> None:
        nonlocal printed, finished
        if console.is_terminal:
            bar.update(task, completed=done, total=total, note=note)
            bar.start()
        elif not finished and (done == total or time.monotonic() - printed > _SECONDS_BETWEEN_LINES):
            terminal.progress(f"{label}: {done / total if total else 1:.0%} {note}".rstrip())
            printed, finished = time.monotonic(), done == total

    try:
        yield update
    finally:
        if console.is_terminal:
            bar.stop()
