"""A Python file that defines `feeds()`."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..storage import python_files


@contextmanager
def feeds_of(path: Path) -> Iterator[Any]:
    """What `feeds()` returns, to be drawn from in the block. The file runs as a module, with no arguments."""
    file = path.resolve()
    with ExitStack() as stack:
        stack.enter_context(chdir(os.getcwd()))  # it may leave for another folder
        stack.enter_context(redirect_stdout(sys.stderr))  # what it prints is no result of ours
        stack.callback(setattr, sys, "argv", sys.argv)
        sys.argv = [str(path)]
        sys.path.insert(0, str(file.parent))  # so that it can import its neighbours
        stack.callback(sys.path.remove, str(file.parent))
        try:
            yield _function(file, stack)()
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
            place = f"{path}, line {lines[-1]}," if lines else path
            raise InputError(f"{place} raised {type(error).__name__}: {error}") from error


def _function(file: Path, stack: ExitStack) -> Callable[[], Any]:
    """The module is known by its own name meanwhile, since worker processes find its functions by that."""
    name = file.stem if file.stem not in sys.modules else f"{file.stem}_feeds"
    module = python_files.new_module(file, name)
    stack.callback(sys.modules.pop, name, None)
    python_files.execute(module)
    if not callable(getattr(module, "feeds", None)):
        raise InputError(f"{file.name} defines no feeds(). It should be a function that yields feeds, or returns them.")
    return module.feeds
