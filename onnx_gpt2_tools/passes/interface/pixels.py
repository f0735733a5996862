"""A picture as its bytes, which the graph then scales and lays out."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...errors import InputError, RefusedError
from ...graph.editor import Builder, Editor
from ...graph.values import describe_type, is_op, opset
from ...promise import TakesPixels
from ...rewriting.base import Log, Pass
from ...signature.names import suggests_channel_dim, suggests_mask
from ...text import listing, suggestion

_BRIGHTEST = 255
_COLOURS = 3
_CHANNEL_COUNTS = (_COLOURS, 1, 4)  # colour, grey, and colour with alpha, the likeliest first
_BATCH_RANK = 4  # with fewer dims, an input may be one picture without a batch
_BROADCASTING_OPSET = 7


@dataclass(frozen=True)
class TakePixels(Pass):
    """Take pictures as uint8, under the same name, and compute (pixel / 255 - mean) / std in the graph.

    `mean` and `std`, the deviation, are one number or one for each channel, in the model's order of channels. If they
    are above 1 they count in pixels, and nothing is divided by 255. `divide-by` sets that number: 1 for a model that
    takes 0 to 255. With channels-last=true the pictures come as [batch, height, width, channels], and with false the
    channels come first. With bgr=true they come in the reverse of the model's order, as OpenCV gives them.
    `input` and `channel-axis` say which input of the model, and which of its axes, if these cannot be told.

        take-pixels:mean=0.485+0.456+0.406:std=0.229+0.224+0.225:channels-last=true
        float32[batch, 3, 224, 224]  ->  uint8[batch, 224, 224, 3]
    """

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    divide_by: float | None = None
    channels_last: bool | None = None
    bgr: bool = False
    input: str | None = None
    channel_axis: int | None = None

    def __post_init__(self) -> None:
        for option in ("mean", "std"):  # from Python, a number or a list will do too
            object.__setattr__(self, option, tuple(np.array(getattr(self, option), float).ravel().tolist()))
        if not (self.mean and np.isfinite(self.mean).all()):
            raise InputError("take-pixels: mean must be finite numbers, as in mean=0.485+0.456+0.406.")
        for option, numbers in (("std", self.std), ("divide-by", [self._divisor])):
            if not (numbers and all(0 < number < np.inf for number in numbers)):
                raise InputError(f"take-pixels: {option} must be finite and above 0.")
        if len({len(self.mean), len(self.std)} - {1}) > 1:
            raise InputError(f"take-pixels: mean has {len(self.mean)} values, but std has {len(self.std)}.")
        is_any_fraction = any(0 < max(numbers) < 1 for numbers in (self.mean, self.std))
        if self.divide_by is None and self._counts_in_pixels and is_any_fraction:
            raise InputError(
                "take-pixels: one of mean and std is for values from 0 to 1, and the other for 0 to 255. "
                "If that is meant, add divide-by=255 or divide-by=1."
            )

    @property
    def _counts_in_pixels(self) -> bool:
        """No values from 0 to 1 have such a mean or deviation."""
        return max(*self.mean, *self.std) > 1

    @property
    def _divisor(self) -> float:
        if self.divide_by is not None:
            return self.divide_by
        return 1 if self._counts_in_pixels else _BRIGHTEST

    def apply(self, model: ir.Model, log: Log) -> TakesPixels:
        if opset(model) < _BROADCASTING_OPSET:
            raise RefusedError("it needs opset 7 or later; put opset12 first.")
        old = self._picture(model.graph)
        assert old.dtype is not None and old.shape is not None
        conversion = self._conversion(old)
        dims = list(old.shape)
        if conversion.reversed_axis is not None:
            dims[conversion.reversed_axis] = _COLOURS
        for numbers in (conversion.mean, conversion.std):
            dims = [size if size > 1 else dim for dim, size in zip(dims, numbers.shape)]
        name = str(old.name)
        shape = ir.Shape([dims[axis] for axis in conversion.order])
        pixels = ir.Value(name=name, type=ir.TensorType(ir.DataType.UINT8), shape=shape, doc_string=old.doc_string)
        pixels.metadata_props.update(old.metadata_props)

        graph = model.graph
        floats = conversion.build(Editor(model).before(graph[0]), pixels)
        floats.type = old.type
        floats.shape = old.shape
        old.replace_all_uses_with(floats)
        graph.inputs[graph.inputs.index(old)] = pixels
        log.changed(f"{name} to {describe_type(pixels)}")
        log.note(f"The graph computes (pixel / {self._divisor:g} - {_spelt(self.mean)}) / {_spelt(self.std)}.")
        return TakesPixels(
            feed=lambda feed: feed | {name: conversion.nearest_pixels(feed[name])},
            old_feed=lambda feed: feed | {name: conversion.floats(feed[name])},
            input=name,
        )

    def _picture(self, graph: ir.Graph) -> ir.Value:
        inputs = {str(value.name): value for value in graph.inputs if not value.is_initializer()}
        if self.input is not None and self.input not in inputs:
            hint = suggestion(self.input, inputs)
            raise InputError(f"take-pixels: the model has no input {self.input!r}, only {listing(inputs)}.{hint}")
        names = [self.input] if self.input else [name for name, value in inputs.items() if _may_be_picture(value)]
        if not names:
            described = listing(f"{name}: {describe_type(value)}" for name, value in inputs.items())
            raise RefusedError(
                f"none of its inputs ({described}) is a float picture. If one is, name it with take-pixels:input=NAME."
            )
        if len(names) > 1:
            raise RefusedError(f"{listing(names)} could each be the picture. Name one with take-pixels:input=NAME.")
        picture = inputs[names[0]]
        if not _is_float_tensor(picture) or picture.shape is None:
            raise RefusedError(
                f"its input {picture.name!r} is {describe_type(picture)}, not floats of a declared rank."
            )
        if picture.is_graph_output():
            raise RefusedError(f"its input {picture.name!r} is an output too, which would change its type.")
        return picture

    def _conversion(self, picture: ir.Value) -> _Conversion:
        assert picture.dtype is not None and picture.shape is not None
        rank = len(picture.shape)
        order = list(range(rank))
        along_channels = [1] * rank
        axis = None
        needs_channels = self.bgr or self.channels_last is not None or len(self.mean) > 1 or len(self.std) > 1
        if needs_channels or self.channel_axis is not None:
            axis = self._channel_axis(picture)
            along_channels[axis] = -1
            is_last = axis == rank - 1
            if self.channels_last:
                order.append(order.pop(axis))
            elif self.channels_last is False and is_last:
                order.insert(-2, order.pop())
        dtype = picture.dtype.numpy()
        working = np.float64 if dtype == np.float64 else np.float32
        mean, std = (np.array(numbers, working).reshape(along_channels) for numbers in (self.mean, self.std))
        return _Conversion(order, axis if self.bgr else None, np.array(self._divisor, working), mean, std, dtype)

    def _channel_axis(self, picture: ir.Value) -> int:
        assert picture.shape is not None
        rank = len(picture.shape)
        about = f"{picture.name!r}, {describe_type(picture)}"
        axis = _find_channel_axis(picture) if self.channel_axis is None else self.channel_axis
        if axis is None:
            raise RefusedError(f"nothing shows where the channels of {about}, lie. Add channel-axis=N.")
        if not -rank <= axis < rank:
            raise InputError(f"take-pixels: {about}, has no axis {axis}.")
        count = picture.shape[axis]
        needs = [("bgr", _COLOURS if self.bgr else 1), ("mean", len(self.mean)), ("std", len(self.std))]
        for option, needed in needs:
            if needed > 1 and isinstance(count, int) and count != needed:
                raise InputError(f"take-pixels: {option} is for {needed} channels, but {about}, has {count}.")
            count = needed if needed > 1 else count
        return axis % rank


@dataclass(frozen=True)
class _Conversion:
    """From pixels to the model's floats. The steps are torchvision's, in its order, and so round as they do there."""

    order: list[int]  # the model's axes, as the pixels have them
    reversed_axis: int | None  # of the model's
    divisor: np.ndarray
    mean: np.ndarray  # in dims that broadcast, like `std`
    std: np.ndarray
    dtype: np.dtype

    def build(self, op: Builder, pixels: ir.Value) -> ir.Value:
        value = pixels
        if self.order != sorted(self.order):  # bytes are quicker to move than floats
            value = op.Transpose(value, perm=np.argsort(self.order).tolist())
        if self.reversed_axis is not None:
            value = op.Gather(value, [2, 1, 0], axis=self.reversed_axis)
        value = op.Cast(value, to=int(ir.DataType.from_numpy(self.mean.dtype)))
        if self.divisor != 1:
            value = op.Div(value, self.divisor)
        if (self.mean != 0).any():
            value = op.Sub(value, self.mean)
        if (self.std != 1).any():
            value = op.Div(value, self.std)
        if self.dtype != self.mean.dtype:
            value = op.Cast(value, to=int(ir.DataType.from_numpy(self.dtype)))
        return value

    def floats(self, pixels: np.ndarray) -> np.ndarray:
        """The same in NumPy, for the verifier."""
        values = self._flipped(np.moveaxis(pixels, range(pixels.ndim), self.order)).astype(self.mean.dtype)
        return np.ascontiguousarray((values / self.divisor - self.mean) / self.std, self.dtype)

    def nearest_pixels(self, floats: np.ndarray) -> np.ndarray:
        values = np.nan_to_num((floats.astype(self.mean.dtype) * self.std + self.mean) * self.divisor)
        pixels = np.rint(values.clip(0, _BRIGHTEST)).astype(np.uint8)
        return np.ascontiguousarray(self._flipped(pixels).transpose(self.order))

    def _flipped(self, array: np.ndarray) -> np.ndarray:
        return array if self.reversed_axis is None else np.flip(array, self.reversed_axis)


def _is_float_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()


def _may_be_picture(value: ir.Value) -> bool:
    if not _is_float_tensor(value) or value.shape is None or suggests_mask(value.name):
        return False
    axis = _find_channel_axis(value)
    if len(value.shape) < _BATCH_RANK:  # mostly a sound or a text, whose batch or channel may be 1 too
        return len(value.shape) == 3 and axis is not None and value.shape[axis] == _COLOURS
    sizes = [dim for dim in value.shape[1:] if isinstance(dim, int)]
    return axis is not None or not sizes or any(size in _CHANNEL_COUNTS for size in sizes)


def _find_channel_axis(picture: ir.Value) -> int | None:
    """By the layer that reads it, else by its sizes, else by its dims' names."""
    dims = list(picture.shape or ())
    axes = range(1 if len(dims) >= _BATCH_RANK else 0, len(dims))
    if any(is_op(node, "Conv") and index == 0 for node, index in picture.uses()):
        axes = range(1, 2)
        if not isinstance(dims[1], int):
            return 1
    clues = [[axis for axis in axes if dims[axis] == count] for count in _CHANNEL_COUNTS]
    clues.append([axis for axis in axes if suggests_channel_dim(dims[axis])])
    best = next(filter(None, clues), [])
    return best[0] if len(best) == 1 else None


def _spelt(numbers: tuple[float, ...]) -> str:
    text = ", ".join(f"{number:g}" for number in numbers)
    return text if len(numbers) == 1 else f"[{text}]"
