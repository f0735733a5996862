"""Loads a Python file that the user names, such as one with passes or feeds, as a module."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from ..errors import InputError


def new_module(path: Path, name: str) -> ModuleType:
    """An empty module for the file, in `sys.modules`, where dataclasses and worker processes look for it."""
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None:
        raise InputError(f"{path} is not a Python file.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    return module


def execute(module: ModuleType) -> None:
    """Run its file, which may raise anything."""
    assert module.__spec__ is not None and module.__spec__.loader is not None
    module.__spec__.loader.exec_module(module)
