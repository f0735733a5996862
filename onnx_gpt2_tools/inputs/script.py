"""A Python file that defines `feeds()`."""

from __future__ import annotations

import runpy
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from ..errors import InputError
from .fitting import is_array


def feeds_of(path: Path) -> Iterator[Any]:
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)  # so that it can import its neighbours, as it could if it were run
    try:
        with redirect_stdout(sys.stderr):  # what it prints is no result of ours
            yield from _run(path)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{_place(path, error)} raised {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)


def _run(path: Path) -> Iterator[Any]:
    function = runpy.run_path(str(path)).get("feeds")
    if not callable(function):
        raise InputError(f"{path} defines no feeds(). It should be a function that yields feeds, or returns them.")
    feeds = function()
    if isinstance(feeds, Mapping) or is_array(feeds):
        yield feeds
    elif feeds is not None:
        yield from feeds


def _place(path: Path, error: BaseException) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return f"{path}, line {lines[-1]}," if lines else str(path)
