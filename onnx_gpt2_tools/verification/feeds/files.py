"""Feeds that users give, as dicts or .npz files.

In a file, a sequence's items are `NAME[0]`, `NAME[1]` and so on, and a map is an array of (key, value) records.
"""

from __future__ import annotations

import os
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ... import protos
from ...errors import InputError
from ...promise import Values
from ...text import listing, suggestion
from ..judges.compare import is_float

FeedSource = Mapping[str, Any] | str | os.PathLike[str]


def read_feed(source: FeedSource, model: onnx.ModelProto, label: str) -> Values:
    """A feed with the model's own dtypes."""
    if not isinstance(source, Mapping | str | os.PathLike):
        raise InputError(f"{label} is a {type(source).__name__}. A feed is a dict of arrays by input name, or a path.")
    given = source if isinstance(source, Mapping) else _read_npz(Path(source))
    types = {info.name: info.type for info in protos.feedable_inputs(model)}
    feed: Values = {}
    for name, value in given.items():
        item = re.fullmatch(r"(.*)\[\d+\]", name)
        if name not in types and item and item[1] in types:
            feed.setdefault(item[1], []).append(value)
        elif name not in types:
            raise InputError(
                f"{label}: the model has no input {name!r}, only {listing(types)}.{suggestion(name, types)}"
            )
        else:
            feed[name] = value
    required = [info.name for info in protos.required_inputs(model) if not info.type.HasField("optional_type")]
    if missing := [name for name in required if name not in feed]:
        raise InputError(f"{label} has no value for {listing(missing)}.")
    return {name: _convert(value, types[name], f"{label}: {name!r}") for name, value in feed.items()}


def _read_npz(path: Path) -> Values:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return dict(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} cannot be read as a .npz file of plain arrays (see numpy.savez): {error}") from error


def _convert(value: Any, type_: onnx.TypeProto, label: str) -> Any:
    if value is not None and type_.HasField("optional_type"):
        return _convert(value, type_.optional_type.elem_type, label)
    if value is not None and type_.HasField("sequence_type"):
        return [_convert(item, type_.sequence_type.elem_type, label) for item in value]
    if isinstance(value, np.ndarray) and type_.HasField("map_type"):
        if value.ndim != 1 or len(value.dtype.names or ()) != 2:
            raise InputError(f"{label} is a map: give a dict, or an array of (key, value) records.")
        return dict(value.tolist())
    if value is None or type_.tensor_type.elem_type not in protos.BIT_WIDTHS:
        return value
    dtype = onnx.helper.tensor_dtype_to_np_dtype(type_.tensor_type.elem_type)
    try:
        array = np.asarray(value)
        converted = array.astype(dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{label} cannot be read as {dtype.name}: {error}") from error
    if not (is_float(dtype) or dtype.kind == "O" or np.array_equal(converted, array)):
        raise InputError(f"{label} holds {array.dtype.name} values that {dtype.name} cannot represent.")
    return converted


def write_feed(feed: Values, path: Path) -> None:
    arrays: dict[str, np.ndarray] = {}
    for name, value in feed.items():
        items = (
            {f"{name}[{index}]": item for index, item in enumerate(value)} if isinstance(value, list) else {name: value}
        )
        arrays |= {
            key: np.rec.fromarrays([[*item], [*item.values()]]) for key, item in items.items() if isinstance(item, dict)
        }
        arrays |= {key: item for key, item in items.items() if isinstance(item, np.ndarray)}
    with zipfile.ZipFile(path, "w") as archive:  # numpy.savez cannot take an input named "file"
        for name, array in arrays.items():
            plain = (
                str if array.dtype.kind == "O" else np.float32 if array.dtype.type.__module__ == "ml_dtypes" else None
            )
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array.astype(plain or array.dtype), allow_pickle=False)
