"""Ordinary values for one input, by its role: like those that a model meets in use, in one of a few styles.

A landmark is a value at which the graph changes its answer, such as a number that it compares an input with.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import ml_dtypes
import numpy as np
import onnx

from ...signature.feeds import counted_positions
from ...signature.roles import Input, Role
from ...signature.sizes import Shape
from ..judges.compare import is_float

_FEW_VALUES = 4  # so few are likely sizes or settings, and leave no room for special values among ordinary ones
_CACHE_SCALE = 0.1  # loud random keys put a trained model in states that amplify rounding
_FLOAT_SCALES = {"small": 0.01, "large": 4.0}  # small values show an epsilon, large ones a clip
_EXTREME = 12  # three deviations of the large style, which a short input would seldom reach by chance
_SHARE_OF_ZEROS = 0.1  # a normal draw never gives the 0 at which > and >= differ
_WIDE_INTEGERS = 70_000  # past the range of float16
_WIDE_SIZES = 3_000  # past the whole numbers of float16, and still affordable if the input is a size
_UNKNOWN_KEY = 7919  # any that a vocabulary is unlikely to hold

Padding = Literal["none", "right", "left", "holes"]


@dataclass(frozen=True)
class Style:
    floats: Literal["normal", "positive", "small", "large"] = "normal"
    integers: Literal["tame", "small", "wide", "signed", "ones", "zeros"] = "small"  # where their range is unknown
    padding: Padding = "right"
    positions: Literal["counted", "restarting", "random"] = "counted"
    landmarks: bool = False  # use the integers that the graph compares an input with
    overrides: bool = False  # give other values for the inputs that have defaults

    # A few more choices must be made one way in some feeds and the other way in the rest. Each follows a field above.

    @property
    def is_daring(self) -> bool:
        """Whether to try what many models reject: any values in what only looks like a mask, and other defaults."""
        return self.positions == "random"

    @property
    def zeroes_settings(self) -> bool:
        """Whether an input of very few values may hold a 0. Such a one is often a size or a divisor."""
        return self.padding == "none"

    @property
    def lacks_keys(self) -> bool:
        """Whether a map leaves out some keys that the graph knows."""
        return self.padding == "left"


_STYLES = [
    Style(integers="tame", landmarks=True),
    Style(floats="positive", integers="wide", padding="left", overrides=True),
    Style(padding="none", landmarks=True),
    Style(floats="small", padding="left", positions="random", overrides=True),
    Style(floats="large", integers="signed", padding="holes", positions="restarting", landmarks=True),
]
UNPADDED_STYLE = replace(_STYLES[0], padding="none")
TAME_STYLES = [  # for a model that rejects the others
    Style(floats="positive", integers="ones", padding="none"),
    Style(floats="positive", integers="zeros", padding="none"),
]


def style_of_turn(turn: int) -> Style:
    """For the feed with this number in a series."""
    return _STYLES[turn % len(_STYLES)]


@dataclass(frozen=True)
class Ordinary:
    """Draws the values of one feed."""

    style: Style
    random: np.random.Generator
    past: int  # the length of the cache

    def values(self, port: Input, dtype: np.dtype, shape: Shape, sought: Sequence[Any]) -> Any:
        """`sought` holds the words or numbers that the graph looks for in this input. The caller casts the result."""
        is_empty = math.prod(shape) == 0
        if port.role is Role.MASK and not is_empty:
            is_doubted = self.style.is_daring and port.is_guessed_mask
            if not is_doubted:
                return mask(shape, self.style.padding)
        if port.role is Role.POSITIONS and not is_empty:
            are_random_rows = self.style.positions == "random" and port.limit
            if not are_random_rows:
                positions = self._positions(shape)
                return positions % port.limit if port.limit else positions
        if port.limit and self.style.integers != "zeros":
            return self._ids(port.limit, shape)
        return self._by_type(port, dtype, shape, sought)

    def mapping(self, type_: onnx.TypeProto.Map, known: Sequence[Any]) -> dict[Any, Any]:
        """Every key that the graph knows, or else half of them and one that it does not."""
        key_type = str if type_.key_type == onnx.TensorProto.STRING else int
        keys = [key for key in known if isinstance(key, key_type)]
        if not keys or self.style.lacks_keys:
            keys = [key for key in keys if self.random.random() < 0.5]
            keys.append(key_type(_UNKNOWN_KEY))
        dtype = onnx.helper.tensor_dtype_to_np_dtype(type_.value_type.tensor_type.elem_type or onnx.TensorProto.FLOAT)
        values = self._floats(dtype, (len(keys),)) if is_float(dtype) else self.random.integers(0, 9, len(keys))
        return dict(zip(keys, values.astype(str if dtype.kind == "O" else dtype).tolist()))

    def other_than(self, default: np.ndarray) -> np.ndarray:
        """A value for an input that has this default. Floats keep their sign and shrink, so as to stay valid."""
        if is_float(default.dtype):
            factors = self.random.uniform(0.8, 0.95, default.shape).astype(default.dtype)
            return default * factors + np.where(default == 0, 0.01, 0.0)
        if default.dtype.kind == "b":
            return ~default
        return default + 1 if self.style.is_daring else default  # a size or an axis may take no other value

    def _ids(self, limit: int, shape: Shape) -> np.ndarray:
        """Rows of a table, with its last and its first among them if there is room."""
        count = math.prod(shape)
        ids = self.random.integers(0, limit, count)
        places = self.random.permutation(count)[:2]
        ids[places] = [limit - 1, 0] if count > _FEW_VALUES else ids[:2]
        return ids.reshape(shape)

    def _positions(self, shape: Shape) -> np.ndarray:
        positions = counted_positions(shape, first=self.past)
        length = shape[-1] if shape else 1
        if self.style.positions == "restarting" and length > 2:  # as where texts are packed into one row
            middle = length // 2
            positions[..., middle:] = np.arange(length - middle)
        return positions

    def _by_type(self, port: Input, dtype: np.dtype, shape: Shape, sought: Sequence[Any]) -> Any:
        if dtype.kind == "b":
            return self.random.random(shape) < 0.5
        if dtype.kind == "O":
            return self.random.choice(sought, shape) if sought else self.random.integers(0, 10, shape).astype(str)
        if is_float(dtype) and port.role is Role.CACHE:
            return self._normal(dtype, shape) * _CACHE_SCALE
        if is_float(dtype):
            return self._floats(dtype, shape)
        if sought and self.style.landmarks:
            return self.random.choice(sought, shape)
        is_fixed_list = len(shape) <= 1 and list(shape) == port.dims
        return self._integers(dtype, shape, may_be_a_shape=is_fixed_list and dtype.itemsize > 1)

    def _integers(self, dtype: np.dtype, shape: Shape, may_be_a_shape: bool) -> np.ndarray:
        kind = self.style.integers
        are_many = math.prod(shape) > _FEW_VALUES
        if kind == "ones":
            return np.ones(shape, int)
        if kind == "zeros":
            return np.zeros(shape, int)
        if kind == "wide" and not may_be_a_shape:
            bound = _WIDE_INTEGERS if len(shape) > 1 else _WIDE_SIZES
            limits = ml_dtypes.iinfo(dtype)
            return self.random.integers(max(limits.min, -bound), min(limits.max, bound), shape, endpoint=True)
        if kind == "signed" and are_many and dtype.kind == "i":
            return self.random.integers(-8, 8, shape)
        lowest = 0 if are_many or self.style.zeroes_settings else 1
        end = 4 if kind == "tame" else 8
        return self.random.integers(lowest, end, shape)

    def _floats(self, dtype: np.dtype, shape: Shape) -> np.ndarray:
        kind = self.style.floats
        count = math.prod(shape)
        if kind == "positive" or (kind == "small" and count == 1):
            return self.random.uniform(0.05, 0.95, shape)  # in the domain of logarithms, roots and ratios
        scaled = self._normal(dtype, shape) * _FLOAT_SCALES.get(kind, 1.0)
        is_zero = self.random.random(shape, np.float32) < _SHARE_OF_ZEROS
        values: Any = np.where(is_zero, 0, scaled)
        if count > 1 or (count == 1 and self.style.zeroes_settings):
            values.flat[0] = 0
        if kind == "large" and count > _FEW_VALUES:
            values.flat[1:3] = _EXTREME, -_EXTREME
        return values

    def _normal(self, dtype: np.dtype, shape: Shape) -> np.ndarray:
        return np.asarray(self.random.standard_normal(shape, np.float32 if dtype.itemsize <= 4 else np.float64))


def mask(shape: Shape, padding: Padding) -> np.ndarray:
    """True at the real tokens, of which every row keeps at least one. Past rank 2, it has a row for each query."""
    rows = shape[0]
    length = shape[-1]
    padded = np.zeros(rows, int) if padding == "none" else _padded_counts(rows, length)
    is_real = np.arange(length) < length - padded[:, None]
    if padding == "holes" and length > 3:
        is_real[0, length // 3] = False
    if padding == "left":
        is_real = is_real[:, ::-1]
    inner_dims = [1] * (len(shape) - 2)
    full = np.broadcast_to(is_real.reshape(rows, *inner_dims, length), shape)
    if inner_dims and padding == "left":
        queries = shape[-2]
        is_causal = np.tri(queries, length, length - queries, dtype=bool)
        return full & is_causal
    return full


def _padded_counts(rows: int, length: int) -> np.ndarray:
    """Another amount for each row, so that one row's mask cannot pass for another's."""
    if rows <= 1:
        return np.array([length // 4])
    step = max(1, length // (rows + 1))
    counts = (1 + step * np.arange(rows)) % length
    if rows > 2:
        counts[-1] = 0  # as for the longest text of a real batch
    return counts
