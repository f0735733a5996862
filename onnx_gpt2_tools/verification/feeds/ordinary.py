"""Ordinary values for one input, by its role."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np
import onnx

from ...signature.roles import Input, Role
from ..judges.compare import is_float

_CACHE_SCALE = 0.1  # loud random keys put a trained model in states that amplify rounding
_EXTREME = 12
_WIDE_INTEGERS, _WIDE_SIZES = 70_000, 3_000  # past the range, and past the whole numbers, of float16
Padding = Literal["none", "right", "left", "holes"]


@dataclass(frozen=True)
class Style:
    floats: Literal["normal", "positive", "small", "large"] = "normal"
    integers: Literal["tame", "small", "wide", "signed", "ones", "zeros"] = "small"  # where their range is unknown
    padding: Padding = "right"
    positions: Literal["counted", "restarting", "random"] = "counted"
    landmarks: bool = False  # use the integers that the graph compares an input with
    overrides: bool = False  # give other values for the inputs that have defaults


STYLES = [
    Style(integers="tame", landmarks=True),
    Style("positive", "wide", "left", overrides=True),
    Style(padding="none", landmarks=True),
    Style("small", padding="left", positions="random", overrides=True),
    Style("large", "signed", "holes", "restarting", landmarks=True),
]
TAME_STYLES = [Style("positive", "ones", "none"), Style("positive", "zeros", "none")]


@dataclass(frozen=True)
class Ordinary:
    style: Style
    random: np.random.Generator
    past: int  # the length of the cache

    def values(self, port: Input, dtype: np.dtype, shape: tuple[int, ...], named: Sequence[Any]) -> Any:
        """`named` holds the words or numbers that the graph looks for in this input."""
        count, style = math.prod(shape), self.style
        only_guessed = "mask" not in str(port.name).lower() and style.positions == "random"
        if port.role is Role.MASK and count and not only_guessed:
            return mask(shape, style.padding)
        if port.role is Role.POSITIONS and count and not (style.positions == "random" and port.limit):
            return self._positions(shape) % (port.limit or 2**31)
        if port.limit and style.integers != "zeros":
            ids = self.random.integers(0, port.limit, count)
            ids[self.random.permutation(count)[:2]] = [port.limit - 1, 0] if count > 4 else ids[:2]
            return ids.reshape(shape)
        return self._by_type(port, dtype, shape, named)

    def mapping(self, type_: onnx.TypeProto.Map, words: Sequence[Any]) -> dict[Any, Any]:
        """Every key that the graph knows, or else half of them and one that it does not."""
        kind = str if type_.key_type == onnx.TensorProto.STRING else int
        keys = [word for word in words if isinstance(word, kind)]
        if not keys or self.style.padding == "left":
            keys = [key for key in keys if self.random.random() < 0.5] + [kind(7919)]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(type_.value_type.tensor_type.elem_type or onnx.TensorProto.FLOAT)
        values = self._floats(dtype, (len(keys),), False) if is_float(dtype) else self.random.integers(0, 9, len(keys))
        return dict(zip(keys, values.astype(str if dtype.kind == "O" else dtype).tolist()))

    def _by_type(self, port: Input, dtype: np.dtype, shape: tuple[int, ...], named: Sequence[Any]) -> Any:
        if dtype.kind == "b":
            return self.random.random(shape) < 0.5
        if dtype.kind == "O":
            return self.random.choice(named, shape) if named else self.random.integers(0, 10, shape).astype(str)
        if is_float(dtype):
            return self._floats(dtype, shape, port.role is Role.CACHE)
        if named and self.style.landmarks:
            return self.random.choice(named, shape)
        return self._integers(dtype, shape, may_be_a_shape=len(shape) <= 1 and list(shape) == port.dims)

    def _positions(self, shape: tuple[int, ...]) -> np.ndarray:
        length = shape[-1] if shape else 1
        counted = self.past + np.arange(length)
        if self.style.positions == "restarting" and length > 2:  # as where texts are packed into one row
            counted[length // 2 :] = np.arange(length - length // 2)
        return np.resize(counted, shape)

    def _integers(self, dtype: np.dtype, shape: tuple[int, ...], may_be_a_shape: bool) -> np.ndarray:
        kind, many = self.style.integers, math.prod(shape) > 4
        if kind in ("ones", "zeros"):
            return np.full(shape, int(kind == "ones"))
        if kind == "wide" and (dtype.itemsize == 1 or not may_be_a_shape):
            bound, limits = _WIDE_INTEGERS if len(shape) > 1 else _WIDE_SIZES, ml_dtypes.iinfo(dtype)
            return self.random.integers(max(limits.min, -bound), min(limits.max, bound), shape, endpoint=True)
        if kind == "signed" and many and dtype.kind == "i":
            return self.random.integers(-8, 8, shape)
        return self.random.integers(0 if many or self.style.padding == "none" else 1, 4 if kind == "tame" else 8, shape)

    def _floats(self, dtype: np.dtype, shape: tuple[int, ...], is_cache: bool) -> np.ndarray:
        kind, count = self.style.floats, math.prod(shape)
        if not is_cache and (kind == "positive" or (count == 1 and kind == "small")):
            return self.random.uniform(0.05, 0.95, shape)  # in the domain of logarithms, roots and ratios
        values: Any = np.asarray(self.random.standard_normal(shape, np.float32 if dtype.itemsize <= 4 else np.float64))
        if is_cache:
            return values * _CACHE_SCALE
        scale = {"small": 0.01, "large": 4.0}.get(kind, 1.0)  # small values show an epsilon, large ones a clip
        values = np.where(self.random.random(shape, np.float32) < 0.1, 0, values * scale)
        if count > 1 or (count and self.style.padding == "none"):
            values.flat[0] = 0
        if count > 4 and kind == "large":
            values.flat[1:3] = _EXTREME, -_EXTREME
        return values


def mask(shape: tuple[int, ...], padding: Padding) -> np.ndarray:
    """Each row is padded by another amount, and keeps at least one token."""
    rows, length = shape[0], shape[-1]
    lost = (1 + np.arange(rows) * max(1, length // (rows + 1))) % length if rows > 1 else np.array([length // 4])
    if rows > 2:
        lost[-1] = 0
    keep = np.arange(length) < length - lost[:, None] * (padding != "none")
    if padding == "holes" and length > 3:
        keep[0, length // 3] = False
    keep = keep[:, ::-1] if padding == "left" else keep
    full = np.broadcast_to(keep.reshape(rows, *[1] * (len(shape) - 2), length), shape)
    if len(shape) > 2 and padding == "left":  # one row for each query
        return full & np.tri(shape[-2], length, length - shape[-2], dtype=bool)
    return full
