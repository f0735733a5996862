"""Which part of a function's result each output of its export stands for."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import onnx

from .. import protos
from ..errors import RefusedError
from ..promise import Values
from ..text import listing
from .pytorch import to_array

Path = tuple[str, ...]  # the keys and indices that lead to an array in a result


def as_outputs(result: Any, model: onnx.ModelProto) -> tuple[Values, list[str]]:
    """The result's arrays by the export's names and in its types, and the names of those that it has no output for.

    An output takes the array of its own name. The others take the rest in their order, as exporters flatten them.
    """
    arrays = dict(_arrays(result, ()))
    outputs = list(model.graph.output)
    if len(outputs) == 1 and outputs[0].type.HasField("sequence_type"):
        element = protos.innermost(outputs[0].type).tensor_type.elem_type
        return {outputs[0].name: [_in_type(array, element) for array in arrays.values()]}, []
    if len(arrays) < len(outputs):
        raise RefusedError(
            f"The export has the outputs {listing(repr(info.name) for info in outputs)}, and the reference's "
            f"{type(result).__name__} holds only {len(arrays)} array{'s' * (len(arrays) != 1)}. Give a function that "
            "returns one for each, as a tuple or as a dict by name."
        )
    by_name = {".".join(path): path for path in arrays}
    paths = {info.name: by_name[info.name] for info in outputs if info.name in by_name and not info.name.isdecimal()}
    left = [path for path in arrays if path not in paths.values()]
    unnamed = [info for info in outputs if info.name not in paths]
    for number, info in enumerate(unnamed):
        spare = len(left) - (len(unnamed) - number)  # so many may be passed over, as a loss before the logits is
        fitting = (path for path in left[: spare + 1] if _fits(arrays[path], info))
        paths[info.name] = next(fitting, left[0])
        left.remove(paths[info.name])
    values = {info.name: _in_type(arrays[paths[info.name]], info.type.tensor_type.elem_type) for info in outputs}
    return values, [".".join(path) for path in left]


def _arrays(value: Any, path: Path) -> Iterator[tuple[Path, np.ndarray]]:
    """Copies, since a function may write its next result into the same memory."""
    is_numbers = isinstance(value, list) and value and all(isinstance(item, Number) for item in value)
    if hasattr(value, "__array__") or isinstance(value, Number) or is_numbers:
        yield path, np.array(to_array(value))
        return
    for key, item in _items(value):
        yield from _arrays(item, (*path, str(key)))


def _items(value: Any) -> list[tuple[Any, Any]]:
    """None for what holds no arrays, or holds them in a way that no exporter reads."""
    if isinstance(value, Mapping):  # transformers' ModelOutput is one
        return list(value.items())
    if isinstance(value, tuple | list):
        return list(zip(getattr(value, "_fields", range(len(value))), value))
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    layers = getattr(value, "layers", None)  # transformers' Cache
    if isinstance(layers, list) and all(hasattr(layer, "keys") and hasattr(layer, "values") for layer in layers):
        return [(number, {"key": layer.keys, "value": layer.values}) for number, layer in enumerate(layers)]
    return []


def _fits(array: np.ndarray, info: onnx.ValueInfoProto) -> bool:
    dims = protos.dims(info.type)
    if dims is None:
        return True
    return len(dims) == array.ndim and all(dim == size for dim, size in zip(dims, array.shape) if isinstance(dim, int))


def _in_type(array: np.ndarray, element: int) -> np.ndarray:
    """NumPy computes in float64 and int64 unasked. Any other change of type is left for the comparison to find."""
    if element not in protos.BIT_WIDTHS:
        return array
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element)
    are_floats = "float" in array.dtype.name and "float" in dtype.name
    are_strings = array.dtype.kind == "U" and dtype.kind == "O"
    with np.errstate(all="ignore"):
        if are_floats or are_strings:
            return array.astype(dtype)
        if array.dtype.kind in "iu" and dtype.kind in "iu" and np.array_equal(array.astype(dtype), array):
            return array.astype(dtype)
    return array
