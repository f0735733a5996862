"""Reads JSON Lines of weights. A line can be most of a gigabyte, so its numbers are parsed a few rows at a time."""

from __future__ import annotations

import codecs
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
import orjson

from .. import protos
from ..errors import InputError
from ..storage.manifests import brief, checked_shape, parse_object
from ..storage.reading import open_file
from .arrays import cast, is_integer, shape_of

_PIECE_BYTES = 1 << 20
_WORDS = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_TYPES = {ir.DataType(code).numpy().name: ir.DataType(code) for code in protos.BIT_WIDTHS} | {
    "string": ir.DataType.STRING
}
_BLANK = re.compile(rb"\s*")
_VALUE_START = re.compile(rb'"value"\s*:\s*((?:\[\s*)+)')
_VALUE_END = re.compile(rb'\](?=\s*(?:\}|,\s*"))')


def read(path: Path, expected: Mapping[str, ir.TensorProtocol]) -> Iterator[tuple[str, ir.TensorProtocol]]:
    """A line with no dtype takes that of the tensor of its name in `expected`."""
    data = open_file(path).data
    start = len(codecs.BOM_UTF8) if data[:3] == codecs.BOM_UTF8 else 0
    if b"\0" in data[:4]:
        raise InputError(f"{path} is not UTF-8 text: it begins with {data[:12]!r}. Save it as UTF-8.")
    number = 0
    while start < len(data):
        end = found if (found := data.find(b"\n", start)) >= 0 else len(data)
        line, start, number = memoryview(data)[start:end], end + 1, number + 1
        if not _BLANK.fullmatch(line):
            where = f"{path}, line {number}"
            try:
                yield _tensor(*_split(line, where), expected, where)
            except (ValueError, OverflowError, RecursionError) as error:
                raise InputError(f"{where}: {error}.") from error


def _split(line: memoryview, where: str) -> tuple[dict[str, Any], Iterator[Any]]:
    """The line's fields, and its value in pieces to be joined along the first axis."""
    opening = _VALUE_START.search(line) if len(line) > _PIECE_BYTES else None
    closing = opening and _VALUE_END.search(line, opening.end())
    if opening and closing:
        first, last = opening.start(1), closing.end()
        fields = parse_object(b"".join((line[:first], b"[]", line[last:])), where)
        if fields.get("value") == [] and fields.get("dtype") != "string":
            return fields, _rows(line[first + 1 : last - 1], opening[1].count(b"["))
    fields = parse_object(line, where)
    return fields, iter([fields.get("value")])


def _rows(text: memoryview, rank: int) -> Iterator[Any]:
    between_rows = re.compile(rb"\]\s*" * min(rank - 1, 64) + b",")
    start = 0
    while start <= len(text):
        cut = between_rows.search(text, start + _PIECE_BYTES)
        end = cut.end() - 1 if cut else len(text)
        piece = b"".join((b"[", text[start:end], b"]"))
        try:
            rows = orjson.loads(piece)
        except orjson.JSONDecodeError:  # Python's json writes a bare NaN, which only it reads
            rows = json.loads(piece)
        if not rows and (start or cut):
            raise ValueError("its value has a comma with nothing beside it")
        yield rows
        start = end + 1


def _tensor(
    fields: dict[str, Any], pieces: Iterator[Any], expected: Mapping[str, ir.TensorProtocol], where: str
) -> tuple[str, ir.TensorProtocol]:
    name = fields.get("key")
    if not isinstance(name, str) or "value" not in fields:
        raise ValueError(f'it needs a name under "key" and a "value", but has {brief([*fields])}')
    if name not in expected:
        return name, ir.Tensor(np.empty(0))  # all that will be said of it is its name
    declared = fields.get("dtype")
    dtype = expected[name].dtype if declared is None else _TYPES.get(str(declared))
    if dtype is None or dtype.numpy().kind == "c":
        raise ValueError(f"{brief(declared)} is not a dtype that JSON Lines can hold")
    parts = [_array(piece, dtype.numpy()) for piece in pieces]
    array = parts[0] if len(parts) == 1 else np.concatenate(parts)
    shape = shape_of(expected[name]) if fields.get("shape") is None else checked_shape(fields["shape"], where)
    if 0 in shape and array.shape == shape[: shape.index(0) + 1]:  # nested lists lose the sizes after a zero
        array = array.reshape(shape)
    if fields.get("shape") is not None and array.shape != shape:
        raise ValueError(f"it declares the shape {[*shape]}, but its value has the shape {[*array.shape]}")
    if "nan_bits" in fields:
        _restore_nans(array, fields["nan_bits"])
    return name, ir.StringTensor(array) if dtype == ir.DataType.STRING else ir.Tensor(array)


def _array(value: Any, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "O":
        return _converted(value, _string, object)
    try:
        numbers = np.array(value)
    except ValueError:
        raise ValueError("its lists differ in length, or are nested more than 64 deep") from None
    if is_integer(dtype):
        if numbers.dtype.kind not in "bi":
            numbers = _converted(value, _whole_number, object)
        low, high = (0, 1) if dtype.kind == "b" else (ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max)
        unfit = (numbers < low) | (numbers > high)
        result = cast(np.where(unfit, 0, numbers), np.uint64 if dtype.kind == "u" else np.int64).astype(dtype)
    else:
        numbers = cast(numbers, np.float64) if numbers.dtype.kind in "iuf" else _converted(value, _number, np.float64)
        result = cast(numbers, dtype)
        unfit = ~np.isfinite(result) != ~np.isfinite(numbers)
    if np.any(unfit):
        raise ValueError(f"{numbers[unfit].flat[0]} does not fit in {dtype.name}")
    return result


def _converted(value: Any, convert: Any, dtype: type) -> np.ndarray:
    items = np.array(value, object)
    return np.array([convert(item) for item in items.reshape(-1)], dtype).reshape(items.shape)


def _string(item: object) -> bytes:
    if not isinstance(item, str):
        raise ValueError(f"{brief(item)} is not a string")
    return item.encode()


def _number(item: Any) -> float:
    if isinstance(item, str) and item in _WORDS:
        return _WORDS[item]
    if type(item) not in (int, float):
        raise ValueError(f"{brief(item)} is not a number")
    return float(item)


def _whole_number(item: Any) -> int:
    # Past 2^53, a number with a decimal point has already lost its last digits.
    if not isinstance(item, int) and not (isinstance(item, float) and item.is_integer() and abs(item) <= 2**53):
        raise ValueError(f"{brief(item)} is not an exact whole number")
    return int(item)


def _restore_nans(array: np.ndarray, patterns: object) -> None:
    places = np.asarray(array != array)
    if not isinstance(patterns, list) or len(patterns) not in (1, places.sum()) or array.dtype.kind == "O":
        raise ValueError('"nan_bits" should have one entry, or one for each NaN')
    bits = np.array([int(str(pattern), 16) for pattern in patterns], f"u{array.itemsize}")
    with np.errstate(invalid="ignore"):
        if not np.isnan(bits.view(array.dtype)).all():
            raise ValueError('"nan_bits" has an entry that is not a NaN')
    array.view(bits.dtype)[places] = bits
