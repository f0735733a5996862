"""Finds passes by name, and reads pipelines such as `opset12,static-shapes:batch=1`."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import os
import re
import types
import typing
from collections.abc import Iterable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ..errors import InputError
from ..rewriting.base import Pass, options
from ..rewriting.rules import Rule
from ..storage import python_files
from ..text import listing, suggestion
from .foreign import ForeignPass, is_foreign
from .opset import Opset

ENTRY_POINT_GROUP = "onnx_gpt2_tools.passes"
OPSET_NAME = "opsetN"
Pipeline = Any  # text, a Pass, a rule, an onnx-ir pass, an onnxscript rewrite rule, or a list of those
Entry = type[Pass] | Pass  # a class takes options
Catalogue = dict[str, Entry]

_OPSET = re.compile(r"opset(\d{1,4})|opset-latest")
# Tensors' names hold colons too, as in `onnx::Add_1` and `input:0`. So a value ends only at a colon that a name and
# `=` follow, unless it is a size, which holds none.
_NAME = r"[^:=+]+(?:::[^:=+]+)*(?::\d+)?"
_SETTING = re.compile(rf"([^=]+)=(.*?)(?:(?<!:):(?={_NAME}=)|$)", re.DOTALL)
_SETTING_OF_A_SIZE = re.compile(r"([^=]+)=(.*?)(?::(?=[^=]+=)|$)", re.DOTALL)

# In the order of the listing. A module is imported when one of its passes is asked for, since all together take long.
_BUILT_IN = {
    "optimize": "optimize",
    OPSET_NAME: "opset",
    "dropout": "dropout",
    "strip-dropout": "dropout",
    "attention-mask": "interface.attention_mask",
    "dynamic-batch": "interface.batch",
    "dynamic-length": "interface.sizes.dynamic_length",
    "dynamic-size": "interface.sizes.dynamic_size",
    "add-cache": "interface.cache",
    "skip-padding": "interface.padding",
    "static-shapes": "interface.static_shapes",
    "cut": "interface.cut",
    "last-token": "interface.last_token",
    "pool": "interface.pool",
    "take-pixels": "interface.pixels",
    "rename": "interface.inputs",
    "rename-dims": "interface.dim_names",
    "int32-inputs": "interface.inputs",
    "freeze-weights": "interface.listed_weights",
    "float32": "float32",
    "float16": "precision.float16",
    "int8": "precision.integers",
    "int4": "precision.integers",
    "skip-unread": "unread",
    "spell-out": "spelling",
    "inline-functions": "inline_functions",
    "repair-shapes": "interface.repair_shapes",
    "cleanup": "cleanup",
    "fuse": "fuse",
}


@cache
def _built_in(name: str) -> Catalogue:
    """The pass of this name, and after a preset its members."""
    module = importlib.import_module(f".{_BUILT_IN[name]}", __package__)
    kind = Opset if name == OPSET_NAME else getattr(module, name.title().replace("-", ""))
    return {name: kind} | {member.name: member for member in getattr(module, "MEMBERS", ())}


def loaded(files: Iterable[str | os.PathLike[str]]) -> Catalogue:
    """The passes that these files define."""
    return _joined({}, ((kind.name, kind) for file in files for kind in _passes_in_file(Path(file))))


def catalogue(own: Catalogue | None = None, plugins: bool = True) -> Catalogue:
    """The built-in passes. Those of installed packages and the user's own take the place of built-in ones."""
    others = _joined(dict(own or {}), map(_installed, entry_points(group=ENTRY_POINT_GROUP) if plugins else ()))
    built_in = {name: kind for group in _BUILT_IN for name, kind in _built_in(group).items() if name not in others}
    return built_in | others


def _joined(known: Catalogue, more: Iterable[tuple[str, Entry]]) -> Catalogue:
    for name, kind in more:
        if known.setdefault(name, kind) is not kind:
            raise InputError(f"Two passes are named {name!r}: in {known[name].__module__} and in {kind.__module__}.")
    return known


def _installed(entry: EntryPoint) -> tuple[str, Entry]:
    try:
        kind = _as_entry(entry.load(), entry.name)
    except Exception as error:
        raise InputError(f"The installed pass {entry.name!r} cannot be loaded: {error}") from error
    if kind is None:
        raise InputError(f"The entry point {entry.name!r} ({entry.value}) is not a Pass class or a rule.")
    return entry.name, kind


def _as_entry(value: object, name: str) -> Entry | None:
    if isinstance(value, Pass):
        return value
    if not isinstance(value, type) or inspect.isabstract(value):
        return ForeignPass(value, name) if is_foreign(value) else None
    if issubclass(value, ir.passes.PassBase) and not _needs_arguments(value):
        return ForeignPass(value(), name)
    return value if issubclass(value, Pass) else None


def _needs_arguments(kind: type) -> bool:
    parameters = inspect.signature(kind).parameters.values()
    return any(p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)


def _passes_in_file(path: Path) -> list[Entry]:
    module = python_files.new_module(path, f"onnx_gpt2_loaded.{path.stem}")
    try:
        python_files.execute(module)
        own = {
            name: value
            for name, value in vars(module).items()
            if is_foreign(value) or (isinstance(value, type | Rule) and value.__module__ == module.__name__)
        }
        found = [entry for name, value in own.items() if (entry := _as_entry(value, name)) is not None]
    except Exception as error:
        raise InputError(f"{path} cannot be loaded: {type(error).__name__}: {error}") from error
    if not found:
        raise InputError(f"{path} defines no pass: no @rule, and no subclass of Pass with its `apply` method.")
    return found


def parse(pipeline: Pipeline, own: Catalogue | None = None) -> list[Pass]:
    passes: list[Pass] = []
    is_list = isinstance(pipeline, Iterable) and not (isinstance(pipeline, str) or is_foreign(pipeline))
    for item in pipeline if is_list else [pipeline]:
        if isinstance(item, str):
            passes += [_parse_one(text.strip(), own or {}) for text in item.split(",") if text.strip()]
        elif isinstance(item, Pass):
            passes.append(item)
        elif is_foreign(item):
            passes.append(ForeignPass(item))
        else:
            raise InputError(f"{item!r} is neither a pass's name, a rule nor an instance of a Pass.")
    if not passes:
        raise InputError("No pass was named. `onnx-gpt2 passes` lists them.")
    return passes


def find(name: str, own: Catalogue) -> tuple[str, Entry]:
    """A pass, and its name in the catalogue. No more passes are imported than it takes to find it."""
    if _OPSET.fullmatch(name):
        name = OPSET_NAME
    if re.match(r"-?\.?\d", name):
        raise InputError(
            f"There is no pass {name!r}. A comma starts the next pass; a list is written as in mean=1+2+3."
        )
    installed = _joined({}, map(_installed, entry_points(group=ENTRY_POINT_GROUP, name=name)))
    known = (_built_in(name) if name in _BUILT_IN else catalogue(plugins=False)) | installed | own
    if name not in known:
        known = catalogue() | known
    if name not in known:
        numbered = "opset" + (re.sub(r"\D", "", name) or "12")
        names = [*(other for other in known if other != OPSET_NAME), "opset-latest", numbered]
        raise InputError(f"There is no pass {name!r}.{suggestion(name, names)} `onnx-gpt2 passes` lists them.")
    return name, known[name]


def _parse_one(text: str, own: Catalogue) -> Pass:
    name, colon, settings = text.partition(":")
    if version := _OPSET.fullmatch(text):
        return Opset(int(version[1]) if version[1] else None)
    if colon and (not re.match("[^=]+=", settings) or name.startswith("opset")):
        raise InputError(f"Cannot read {text!r}. Options are written PASS:NAME=VALUE, and opset passes take none.")
    if name == OPSET_NAME:
        raise InputError(f"There is no pass {name!r}. Put a number for the N, as in 'opset12'.")
    _, kind = find(name, own)
    pairs = (_SETTING_OF_A_SIZE if name in ("static-shapes", "rename-dims") else _SETTING).findall(settings)
    if len(dict(pairs)) < len(pairs):
        raise InputError(f"{text!r} gives an option twice.")
    return _build(kind, dict(pairs))


def _build(kind: Entry, settings: dict[str, str]) -> Pass:
    """A field that is a dict takes every option that names no other field."""
    hints = typing.get_type_hints(kind) if options(kind) else {}
    fields = {field.name: hints[field.name] for field in options(kind)}
    rest = next((name for name, hint in fields.items() if typing.get_origin(hint) is dict), None)
    values: dict[str, Any] = {}
    for key, text in settings.items():
        field = key.replace("-", "_")
        try:
            if field in fields and field != rest:
                values[field] = _convert(text, fields[field])
            elif rest:
                values.setdefault(rest, {})[key] = _convert(text, typing.get_args(fields[rest])[1])
            else:
                offered = f"Its options: {listing(fields)}.{suggestion(key, fields)}" if fields else "It takes none."
                raise InputError(f"{kind.name} has no option {key!r}. {offered}")
        except ValueError as error:
            raise InputError(f"{kind.name}: {key}={text} is not {error}.") from None
    unset = dataclasses.MISSING
    if missing := [f.name for f in options(kind) if f.name not in values and f.default is f.default_factory is unset]:
        raise InputError(f"{kind.name} needs the option {listing(missing)}, as in {kind.name}:{missing[0]}=VALUE.")
    try:
        return kind if isinstance(kind, Pass) else kind(**values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{kind.name}: {error}") from error


def _convert(text: str, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return _convert(text, arguments[0])
    if origin in (tuple, list):
        return origin(_convert(part, arguments[0]) for part in text.split("+"))
    choices = {"true": True, "false": False} if hint is bool else {}
    if choices := choices or ({str(choice): choice for choice in arguments} if origin is typing.Literal else {}):
        if (word := text.lower() if hint is bool else text) not in choices:
            raise ValueError(f"one of {listing(choices)}")
        return choices[word]
    try:
        return hint(text) if hint in (int, float, Path) else text
    except ValueError:
        raise ValueError("a whole number" if hint is int else "a number") from None
