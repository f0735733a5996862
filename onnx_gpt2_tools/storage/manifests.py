"""What the readers of weight files share: opening, JSON, and the limits on what a file may declare."""

from __future__ import annotations

import importlib
import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..text import listing
from .datafile import DataFile
from .reading import MAX_RANK, MAX_TENSOR_VALUES, open_file

MAX_MANIFEST_BYTES = 64 << 20


def optional(module: str, extra: str) -> Any:
    """A library that comes with one of our extras."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {module.partition('.')[0]}. In the project's folder, run: pip install '.[{extra}]'"
        ) from error


def sibling(manifest: Path, name: object) -> DataFile:
    """The file that a manifest names, which must lie in or below its folder."""
    if not isinstance(name, str) or not name or not name.isprintable():
        raise InputError(f"{manifest} is damaged: {brief(name)} is not a file name.")
    if Path(name).anchor or ".." in Path(name).parts:
        raise InputError(f"{manifest} points outside its own folder: {brief(name)}. It was not read.")
    return open_file(manifest.parent / name)


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        repeated = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]
        raise ValueError(f"it gives {listing(map(brief, repeated))} more than once")
    return found


def parse_json(data: bytes | memoryview, where: object) -> Any:
    """`where` names it in an error."""
    if len(data) > MAX_MANIFEST_BYTES:
        raise InputError(f"{where} holds {len(data):,} bytes of JSON, past the limit of 64 MiB.")
    try:
        return json.loads(bytes(data), object_pairs_hook=_without_repeats)
    except RecursionError:
        raise InputError(f"{where} nests its JSON too deeply.") from None
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in error.doc.strip() else ""
        found = brief(error.doc[error.pos : error.pos + 20]) if error.doc[error.pos :].strip() else "its end"
        raise InputError(f"{where} is not valid JSON: {error.msg} ({line}column {error.colno}, at {found}).") from error
    except ValueError as error:
        raise InputError(f"{where} is not valid JSON: {error}.") from error


def parse_object(data: bytes | memoryview, where: object) -> dict[str, Any]:
    return checked_object(parse_json(data, where), where)


def checked_object(found: object, where: object) -> dict[str, Any]:
    if not isinstance(found, dict):
        raise InputError(f"{where} should hold a JSON object, but holds {brief(found)}.")
    return found


def read_object(path: Path) -> dict[str, Any]:
    return parse_object(memoryview(open_file(path).data), path)


def is_count(value: Any) -> bool:
    """Some JSON writers put a point after every number."""
    return type(value) in (int, float) and value >= 0 and value % 1 == 0


def checked_shape(shape: object, where: object) -> tuple[int, ...]:
    if not isinstance(shape, list | tuple) or not all(map(is_count, shape)):
        raise InputError(f"{where} has the shape {brief(shape)}, which is not a list of sizes.")
    if len(shape) > MAX_RANK or math.prod(filter(None, shape)) > MAX_TENSOR_VALUES:
        raise InputError(f"{where} has the shape {brief(shape)}, past the limit of {MAX_RANK} dims and 2^40 values.")
    return tuple(map(int, shape))
