"""Seeded feeds that exercise a model without help from its user."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from .. import protos
from ..errors import RefusedError
from ..promise import Values
from ..protos.roles import Input, Role, describe_inputs, token_input
from ..storage.snapshot import Snapshot
from ..text import byte_size
from . import sizes
from .compare import is_float
from .sizes import Plan, Shapes

MAX_FEED_BYTES = 256 << 20
_LIGHT_WEIGHT_BYTES = 32 << 20  # below it a run costs next to nothing, so there are more and longer ones
_MAX_OVERRIDE_BYTES = 1 << 20
_FLOAT_SCALES = (1.0, 1.0, 1.0, 0.01, 4.0)  # small values show an epsilon, large ones a clip
_CACHE_SCALE = 0.1  # loud random keys put a trained model in states that amplify rounding
_EXTREME = 12
_WIDE_INTEGERS, _WIDE_SIZES = 70_000, 3_000  # past the range, and past the whole numbers, of float16


class CannotGenerate(RefusedError):
    """The inputs are of a type or a size for which no feed is made."""


class FeedMaker:
    def __init__(self, model: Snapshot) -> None:
        self.inputs = describe_inputs(model.proto)
        self._model = model
        self._light = model.weight_bytes() < _LIGHT_WEIGHT_BYTES
        self._tokens = token_input(self.inputs)
        self._switches = [
            each.name
            for each in self.inputs
            if each.type.tensor_type.elem_type == onnx.TensorProto.BOOL or each.type.HasField("optional_type")
        ]
        self._random = np.random.default_rng(0)

    def groups(self) -> Iterator[Iterator[Values]]:
        """Groups of alternatives. The first in each group that the model runs on is the one to keep."""
        plans = sizes.plans(long=(300 if self._tokens else 37) if self._light else 33)
        if self._tokens:
            plans = [replace(plan, rank=2) for plan in plans]
        self._check_size(sizes.resolve(self.inputs, Plan(1, (1,))))
        # With an odd number of plans, the second round gives each of them the other value of every bool.
        rounds = (2 if self._light or self._switches else 1) if self.inputs else 0
        for style, plan in enumerate(plans * rounds or plans[:2]):
            yield self._alternatives(sizes.fallbacks(plan), style)
        if self._tokens is None:
            for shapes in sizes.mislabelled(self.inputs, sizes.resolve(self.inputs, plans[1])):
                yield iter([self.make(shapes, style=0)] if self.fits(shapes) else [])

    def rescue_groups(self) -> Iterator[Iterator[Values]]:
        """For a model that ran on none of the usual sizes."""
        weights = self._model.proto.graph.initializer
        weight_dims = [dim for tensor in weights[:8] for dim in tensor.dims[:2] if 1 < dim <= 4096]
        plans = list(sizes.rescues(weight_dims))
        for style in range(3):
            yield self._alternatives(plans, style)

    def _alternatives(self, plans: Iterable[Plan], style: int) -> Iterator[Values]:
        tried: list[Shapes] = []
        for plan in plans:
            if (shapes := sizes.resolve(self.inputs, plan)) not in tried and self.fits(shapes):
                tried.append(shapes)
                yield self.make(shapes, style)
        for fill in (1, 0):  # it may be the values that the model rejects
            yield from (self.make(shapes, style, fill) for shapes in tried[:2])

    def _bytes(self, shapes: Shapes) -> int:
        widths = {each.name: protos.BIT_WIDTHS.get(each.type.tensor_type.elem_type, 64) for each in self.inputs}
        return sum(math.prod(filter(None, shape)) * max(widths[name], 32) // 8 for name, shape in shapes.items())

    def fits(self, shapes: Shapes) -> bool:
        return self._bytes(shapes) <= MAX_FEED_BYTES and all(len(shape) <= 32 for shape in shapes.values())

    def _check_size(self, smallest: Shapes) -> None:
        if not self.fits(smallest):
            raise CannotGenerate(
                f"The model cannot be verified: its smallest feed takes {byte_size(self._bytes(smallest))}, and "
                f"generated feeds are limited to {MAX_FEED_BYTES >> 20} MiB and 32 dims. "
                "Give a feed with --inputs FEED.npz, or skip verification with --no-verify."
            )

    def make(self, shapes: Shapes, style: int, fill: int | None = None) -> Values:
        """`style` varies the kind of values. `fill` stands in for the integers whose range is unknown."""
        past = sizes.past_length(self.inputs, shapes)
        feed = {}
        for each in self.inputs:
            # All off, then all on, then patterns in which any two switches differ at some point.
            switch = (
                each.name in self._switches and (style & 2 * self._switches.index(each.name) + 1).bit_count() % 2 == 1
            )
            kind, type_ = each.type.WhichOneof("value"), each.type
            if kind == "optional_type":
                if not switch:
                    continue
                type_ = type_.optional_type.elem_type
            count = None
            if type_.HasField("sequence_type"):
                type_, count = type_.sequence_type.elem_type, 2 + style % 2
            if type_.tensor_type.elem_type not in protos.BIT_WIDTHS:
                raise CannotGenerate(
                    f"The model cannot be verified: no feed can be made for {each.name!r}, which is "
                    f"{protos.describe_type(each.type)}. Give one from Python, or skip verification with --no-verify."
                )
            dtype = onnx.helper.tensor_dtype_to_np_dtype(type_.tensor_type.elem_type)
            arrays = [
                np.asarray(self._values(each, dtype, shapes[each.name], style, past, switch, fill)).astype(dtype)
                for _ in range(count or 1)
            ]
            feed[each.name] = arrays if count else arrays[0]
        return feed | (self._overrides(style) if style % 2 and fill is None else {})

    def _values(
        self,
        each: Input,
        dtype: np.dtype,
        shape: tuple[int, ...],
        style: int,
        past: int,
        switch: bool,
        fill: int | None,
    ) -> Any:
        random, count = self._random, math.prod(shape)
        only_guessed = "mask" not in str(each.name).lower()
        if each.role is Role.MASK and count and not (only_guessed and style % 5 == 3):
            return self._mask(shape, style) if fill is None else np.ones(shape)
        if each.role is Role.POSITIONS and count and not (style % 5 == 3 and each.limit):
            return np.broadcast_to((past + np.arange(shape[-1])) % (each.limit or 2**31), shape)
        if each.limit and fill != 0:
            ids = random.integers(0, each.limit, count)
            ids[random.permutation(count)[:2]] = [each.limit - 1, 0][:count] if count > 4 else ids[:2]
            return ids.reshape(shape)
        if dtype.kind == "b":
            return np.full(shape, switch) if count == 1 else random.random(shape) < 0.5
        if dtype.kind == "O":
            return random.integers(0, 10, shape).astype(str)
        if not is_float(dtype):
            if fill is not None:
                return np.full(shape, fill)
            # Not for a short vector of fixed length, which may well be a shape.
            if style % 5 == 1 and (len(shape) > 1 or dtype.itemsize == 1 or list(shape) != each.dims):
                bound, limits = _WIDE_INTEGERS if len(shape) > 1 else _WIDE_SIZES, ml_dtypes.iinfo(dtype)
                return random.integers(max(limits.min, -bound), min(limits.max, bound), shape, endpoint=True)
            signed = style % 5 == 4 and count > 4 and dtype.kind == "i" and each.role is Role.OTHER
            return random.integers(-8 if signed else 0 if count > 4 or style % 5 == 2 else 1, 8 if style else 4, shape)
        if fill is not None or (style % 5 == 1 and each.role is Role.OTHER) or (count == 1 and style % 5 == 3):
            return random.uniform(0.05, 0.95, shape)  # in the domain of logarithms, roots and ratios
        values = random.standard_normal(shape, np.float32 if dtype.itemsize <= 4 else np.float64)
        if each.role is Role.CACHE:
            return values * _CACHE_SCALE
        values = np.where(random.random(shape, np.float32) < 0.1, 0, values * _FLOAT_SCALES[style % 5])
        if count > 1 or (count and style % 5 == 2):
            values.flat[0] = 0
        if count > 4 and style % 5 == 4:
            values.flat[1:3] = _EXTREME, -_EXTREME
        return values

    def _mask(self, shape: tuple[int, ...], style: int) -> np.ndarray:
        """Each row is padded by another amount: on the right in some feeds, on the left in others."""
        rows, length = shape[0], shape[-1]
        padding = (1 + np.arange(rows) * max(1, length // (rows + 1)) + style // 5) % length
        if rows > 2:
            padding[-1] = 0
        if rows == 1:
            padding[0] = length // 4 if style % 5 != 2 else 0
        keep = np.arange(length) < length - padding[:, None]
        keep = keep[:, ::-1] if style % 2 else keep
        mask = np.broadcast_to(keep.reshape(rows, *[1] * (len(shape) - 2), length), shape)
        if len(shape) > 2 and style % 5 == 1:  # one row for each query
            mask = mask & np.tri(shape[-2], length, length - shape[-2], dtype=bool)
        return mask

    def _overrides(self, style: int) -> Values:
        """Other values for the initializers that are only defaults."""
        model = self._model.proto
        overridable = {info.name for info in protos.feedable_inputs(model)}
        feed, budget = {}, _MAX_OVERRIDE_BYTES
        for tensor in sorted(model.graph.initializer, key=protos.byte_count):
            budget -= protos.byte_count(tensor) if tensor.name in overridable else 0
            if tensor.name in overridable and budget >= 0 and tensor.data_type != onnx.TensorProto.STRING:
                default = self._model.array(tensor)
                if is_float(default.dtype):
                    default = (
                        default * self._random.uniform(0.8, 0.95, default.shape).astype(default.dtype)
                        + (default == 0) * 0.01
                    )
                elif default.dtype.kind == "b":
                    default = ~default
                elif style % 5 == 3:  # in few feeds, since a size or an axis may take no other value
                    default = default + 1
                feed[tensor.name] = np.asarray(default, onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
        return feed


def describe_feed(feed: Values) -> dict[str, str]:
    def describe(value: Any) -> str:
        if isinstance(value, np.ndarray):
            return str(value.item()) if value.ndim == 0 else f"{value.dtype.name}{list(value.shape)}"
        return f"sequence of {len(value)}" if isinstance(value, list) else type(value).__name__

    return {str(name): describe(value) for name, value in feed.items()}
