"""Names a runtime, as `--for` does: NAME[:key=value]..."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from ..errors import InputError
from ..text import listing, suggestion

ENTRY_POINTS = "onnx_gpt2_tools.targets"
_BACKENDS = Path(__file__).with_name("backends")


@dataclass(frozen=True)
class Target:
    name: str
    source: str  # a file of backends/, or an entry point's MODULE:CLASS
    options: tuple[tuple[str, str], ...] = ()  # for the backend
    python: str | None = None  # the interpreter of another environment

    def __str__(self) -> str:
        python = [f"python={self.python}"] if self.python else []
        return ":".join([self.name, *python, *(f"{key}={value}" for key, value in self.options)])

    @property
    def is_on_cpu(self) -> bool:
        return dict(self.options).get("provider", "cpu").lower().startswith("cpu")


INSTALLED = Target("onnxruntime", str(_BACKENDS / "onnxruntime.py"))


def parse_targets(texts: str | Iterable[str]) -> tuple[Target, ...]:
    texts = [texts] if isinstance(texts, str) else texts
    return tuple(dict.fromkeys(map(parse_target, texts)))


def parse_target(text: str) -> Target:
    if not isinstance(text, str):
        raise InputError(f"A target is named by a string, such as 'tract', not by {text!r}.")
    name, *settings = re.split(r":(?![\\/])", text.strip())  # the colon of a drive, as in C:\, parts nothing
    options = {}
    for setting in settings:
        key, _, value = setting.partition("=")
        if not value:
            raise InputError(f"--for {text}: an option is KEY=VALUE, as in onnxruntime:provider=CUDA, not {setting!r}.")
        options[key] = value
    python = options.pop("python", None)
    return Target(name.lower(), _source(name.lower()), tuple(options.items()), python and _interpreter(python))


def built_in_names() -> list[str]:
    return sorted(path.stem for path in _BACKENDS.glob("[!_]*.py"))


def _source(name: str) -> str:
    if name in built_in_names():
        return str(_BACKENDS / f"{name}.py")
    added = {entry.name.lower(): entry.value for entry in metadata.entry_points(group=ENTRY_POINTS)}
    if name not in added:
        names = [*built_in_names(), *added]
        raise InputError(f"There is no target {name!r}.{suggestion(name, names)} There are {listing(names, 20)}.")
    return added[name]


def _interpreter(path: str) -> str:
    """From the path of a Python, or of its environment. Links stay, since a virtual environment's Python is one."""
    path = os.path.expanduser(path)
    for candidate in (path, os.path.join(path, "bin", "python"), os.path.join(path, "Scripts", "python.exe")):
        if found := shutil.which(candidate):
            return os.path.abspath(found)
    raise InputError(f"python={path} is neither a Python nor an environment that holds one.")
