"""Fits one feed to a model: its names, and its types."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from .. import protos
from ..adapters.pytorch import to_array
from ..errors import InputError
from ..promise import Values
from ..text import listing, suggestion


def by_name(item: Any, model: onnx.ModelProto, label: str) -> Mapping[str, Any]:
    """An array is the only input. A tuple's arrays are the inputs in their order, and any more, such as labels."""
    if isinstance(item, Mapping):
        return item
    arrays = list(item) if isinstance(item, list | tuple) else [item]
    if arrays and isinstance(arrays[0], Mapping):  # a data loader's (inputs, labels)
        return arrays[0]
    if arrays and isinstance(arrays[0], list | tuple) and len(protos.required_inputs(model)) > 1:
        arrays = list(arrays[0])  # likewise
    if not (arrays and is_array(arrays[0])):
        raise InputError(
            f"{label} is a {type(item).__name__}. A feed is a dict of arrays by input name, an array, a tuple of "
            "arrays, or a path."
        )
    names = [info.name for info in protos.required_inputs(model)]
    names += [f"item {number}" for number in range(len(names) + 1, len(arrays) + 1)]
    return dict(zip(names, arrays))


def with_own_names(given: Mapping[str, Any], aliases: Mapping[str, str], model: onnx.ModelProto) -> Mapping[str, Any]:
    """A loader goes by the names in a module's `forward`, and its export may have others."""
    own = {info.name for info in model.graph.input}
    renamed = {alias: name for alias, name in aliases.items() if alias not in own and name not in given}
    return {renamed.get(key, key): value for key, value in given.items()}


def is_array(value: object) -> bool:
    """NumPy's, or any framework's tensor."""
    return hasattr(value, "__array__") and hasattr(value, "dtype")


def fit_feed(given: Mapping[str, Any], model: onnx.ModelProto, label: str) -> Values:
    """A copy in the model's own dtypes, without what the model has no input for."""
    types = {info.name: info.type for info in protos.feedable_inputs(model)}
    feed: Values = {}
    for name, value in given.items():
        if name in types:
            feed[name] = value
        elif (sequence := sequence_of(name)) in types:
            feed.setdefault(sequence, []).append(value)
    if given and not feed:
        first = str(next(iter(given)))
        raise InputError(f"{label}: the model has no input {first!r}, only {listing(types)}.{suggestion(first, types)}")
    required = [info.name for info in protos.required_inputs(model) if not info.type.HasField("optional_type")]
    if missing := [name for name in required if name not in feed]:
        hints = (suggestion(name, missing) for name in spare_names(given, feed))
        hint = next(filter(None, hints), "")
        raise InputError(f"{label} has no value for {listing(missing)}. It holds {listing(given) or 'nothing'}.{hint}")
    return {name: _convert(value, types[name], f"{label}: {name!r}") for name, value in feed.items()}


def accepts(model: onnx.ModelProto, feed: Values) -> bool:
    """Whether the feed has the sizes that the model's inputs fix."""
    for info in model.graph.input:
        dims, value = protos.dims(info.type), feed.get(info.name)
        if dims is not None and isinstance(value, np.ndarray):
            wanted = [dim if isinstance(dim, int) else size for dim, size in zip(dims, value.shape)]
            if len(dims) != value.ndim or wanted != list(value.shape):
                return False
    return True


def spare_names(given: Mapping[str, Any], feed: Values) -> list[str]:
    """Those that fitting left out."""
    return [str(name) for name in given if name not in feed and sequence_of(name) not in feed]


def sequence_of(name: object) -> str:
    """NAME, of `NAME[3]`."""
    item = re.fullmatch(r"(.*)\[\d+\]", str(name))
    return item[1] if item else ""


def _convert(value: Any, type_: onnx.TypeProto, label: str) -> Any:
    if value is not None and type_.HasField("optional_type"):
        return _convert(value, type_.optional_type.elem_type, label)
    if value is not None and type_.HasField("sequence_type"):
        return [_convert(item, type_.sequence_type.elem_type, label) for item in value]
    if isinstance(value, np.ndarray) and type_.HasField("map_type"):
        if value.ndim != 1 or len(value.dtype.names or ()) != 2:
            raise InputError(f"{label} is a map: give a dict, or an array of (key, value) records.")
        return dict(value.tolist())
    element = type_.tensor_type.elem_type
    if value is None or element not in protos.BIT_WIDTHS:
        return value
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element)
    try:
        array = to_array(value)
        converted = array.astype(dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{label} cannot be read as {dtype.name}: {error}") from error
    is_whole = re.search("int|bool", protos.dtype_name(element))
    if is_whole and not np.array_equal(converted, array):
        raise InputError(f"{label} holds {array.dtype.name} values that {dtype.name} cannot represent.")
    return converted
