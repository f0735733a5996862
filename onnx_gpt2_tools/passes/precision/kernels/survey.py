"""What real feeds show of the values in a region: how far each channel reaches, and what each convolution reads.

A patch is all that one result of a convolution is computed from, as a row. So a convolution is the product of its
patches with its weight, and its rounding can be fitted like that of any product.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from ....adapters import bridge
from ....graph.editor import Builder
from ....graph.values import attribute, defined_values, is_op, only_reader
from ....storage.snapshot import parked
from ..gauge import Gauge
from ..taps import WHOLE, Tap, View, observe
from ..weights import Weight
from .ranges import QuantisedRange
from .region import absorbed_clip, bounds, keeps_range, lowest_that_matters, operands, region, results

Name = str | None

_VALUES_AT_ONCE = 1 << 26  # that one run hands out; a model with more is run several times
_PATCHES = 4096  # of each convolution, from all feeds together

# Other feeds will reach further than these did, and the more so the more these differ. To clip costs far more than a
# coarser step does, so a range is extended by this share of how far the loudest feed lies beyond the mean one.
_HEADROOM = 0.5
# The channels of a coarse map, deep in a net, wake only for their own subjects, which the feeds may not have shown.
_COARSE = 512  # times fewer places than the finest map has
_WIDENING = 0.3  # the further share by which its range is extended


class ValueExtent(NamedTuple):
    """How far a value reaches, as [feeds, channels]."""

    low: np.ndarray
    high: np.ndarray


class Survey:
    """It goes by the values' names, so it holds for every copy of the model."""

    def __init__(self, model: ir.Model, weights: list[Weight], gauge: Gauge) -> None:
        """`weights` are the convolutions'."""
        self._model = model
        self._weights = weights
        self._gauge = gauge
        self._region = region(model.graph, {use.node for weight in weights for use in weight.uses})
        self._values = {value.name: value for node in self._region for value in (*operands(node), *results(node))}
        self.extents: dict[Name, ValueExtent] = {}
        self.patches: dict[int, list[np.ndarray]] = defaultdict(list)  # by the weight's number

        counts = list(self._observe(list(self._values), _count))
        self._feed_count = len(counts)
        self.sizes = {name: max(int(seen[name]) for seen in counts) for name in self._values}

    def look(self, with_patches: bool) -> None:
        """At the model as it now is."""
        by_feed: dict[Name, list[ValueExtent]] = defaultdict(list)
        random = np.random.default_rng(0)
        for names in self._batches():
            for seen in self._observe(names):
                for name, array in seen.items():
                    by_feed[name].append(_extent(array))
                if with_patches:
                    self._keep_patches(seen, random)
                del seen  # before the next feed is run, or two feeds' values would be in memory
        seen_extents = {name: _stacked(extents) for name, extents in by_feed.items()}
        self.extents = {name: _that_matters(value, seen_extents) for name, value in self._values.items()}

    def ranges(self) -> dict[Name, QuantisedRange]:
        ranges = {}
        for name, value in self._values.items():
            widening = 1 + _WIDENING * self.coarseness(name)
            ranges[name] = _range(value, self.extents[name], widening)
        for node in filter(keeps_range, self._region):
            [source] = operands(node)
            ranges.update({result.name: ranges[source.name] for result in results(node)})
        return ranges

    def coarseness(self, name: Name) -> float:
        """From near 0 for the finest map, to 1 for one with so few places that it tells what a picture shows."""
        finest = max(map(self._places, self._values))
        return min(finest / self._places(name) / _COARSE, 1)

    def _places(self, name: Name) -> float:
        channels = self.extents[name].low.shape[1]
        return max(1, self.sizes[name] / max(1, channels))

    def _batches(self) -> Iterator[list[Name]]:
        names: list[Name] = []
        held = 0
        for name, size in self.sizes.items():
            if names and held + size > _VALUES_AT_ONCE:
                yield names
                names = []
                held = 0
            names.append(name)
            held += size
        yield names

    def _observe(self, names: list[Name], view: View | None = None) -> Iterator[dict[Name, np.ndarray]]:
        choose = partial(_taps, names=names, view=view)
        return observe(bridge.from_ir(self._model), choose, self._gauge, widely=True)

    def _keep_patches(self, seen: dict[Name, np.ndarray], random: np.random.Generator) -> None:
        found = {}
        for weight in self._weights:
            count = math.ceil(_PATCHES / self._feed_count / len(weight.uses))
            for index, use in enumerate(weight.uses):
                x = seen.get(operands(use.node)[0].name)
                if x is not None and x.size:
                    found[weight.number, index] = _patches(x, use.node, weight.shape[2:], count, random)
        for (number, _), rows in parked(found).items():
            self.patches[number].append(rows)


def _extent(array: np.ndarray) -> ValueExtent:
    """On one feed. It includes 0, as every range does."""
    if not np.isfinite(array.sum()):  # no range holds a NaN or an infinity; the trials will show what that costs
        array = np.nan_to_num(array, posinf=0, neginf=0)
    other_axes = tuple(axis for axis in range(array.ndim) if axis != 1)
    low = array.min(axis=other_axes, initial=0)
    high = array.max(axis=other_axes, initial=0)
    return ValueExtent(np.reshape(low, (1, -1)), np.reshape(high, (1, -1)))


def _stacked(extents: list[ValueExtent]) -> ValueExtent:
    if len({extent.low.shape for extent in extents}) > 1:  # its second axis varies, and so holds no channels
        extents = list(map(_over_all_channels, extents))
    return ValueExtent(*map(np.concatenate, zip(*extents)))


def _over_all_channels(extent: ValueExtent) -> ValueExtent:
    return ValueExtent(
        extent.low.min(axis=1, keepdims=True, initial=0), extent.high.max(axis=1, keepdims=True, initial=0)
    )


def _that_matters(value: ir.Value, extents: dict[Name, ValueExtent]) -> ValueExtent:
    """Before a sum and a Relu, all values that the other term cannot lift above 0 give the same result."""
    own = extents[value.name]
    reader = only_reader(value)
    if reader is None or not is_op(reader, "Add") or not is_op(absorbed_clip(reader), "Relu"):
        return own
    others = [extents.get(term.name) for term in operands(reader) if term is not value]
    if len(others) != 1 or others[0] is None:
        return own
    other = others[0]
    if other.high.shape != own.low.shape:  # the sum broadcasts
        other = _over_all_channels(other)
    return ValueExtent(np.maximum(own.low, -other.high), own.high)


def _range(value: ir.Value, extent: ValueExtent, widening: float) -> QuantisedRange:
    lows, highs = _over_all_channels(extent)
    low = widening * (lows.min() + _HEADROOM * (lows.min() - lows.mean()))
    high = widening * (highs.max() + _HEADROOM * (highs.max() - highs.mean()))
    least, most = bounds(value.producer())  # the range may have to do that node's clipping
    return QuantisedRange.between(max(low, least, lowest_that_matters(value)), min(high, most))


def _count(op: Builder, value: ir.Value) -> ir.Value:
    return op.Size(value)


def _taps(model: ir.Model, names: list[Name], view: View | None) -> list[Tap]:
    values = {value.name: value for value in defined_values(model.graph)}
    return [Tap(name, model.graph[0], values[name], WHOLE, view) for name in names]


def _patches(
    x: np.ndarray, node: ir.Node, kernel: tuple[int, ...], count: int, random: np.random.Generator
) -> np.ndarray:
    """At most `count`, as [patches, channels * the kernel's size]. Those that a stride skips are as good as any."""
    dilations = attribute(node, "dilations", [1] * len(kernel))
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations)]
    padded = np.pad(x, [(0, 0), (0, 0), *_padding(node, spans)])
    windows = sliding_window_view(padded, spans, axis=tuple(range(2, x.ndim)))
    dilated: Any = (..., *(slice(None, None, dilation) for dilation in dilations))
    windows = windows[dilated]
    windows = np.moveaxis(windows, 1, x.ndim - 1)  # [batch, *places, channels, *kernel]
    places = windows.shape[: x.ndim - 1]
    total = int(np.prod(places))
    chosen = random.choice(total, min(count, total), replace=False)
    return windows[np.unravel_index(chosen, places)].reshape(len(chosen), -1)


def _padding(node: ir.Node, spans: list[int]) -> list[tuple[int, int]]:
    if attribute(node, "auto_pad", "").startswith("SAME"):
        return [(span // 2, span // 2) for span in spans]
    pads = attribute(node, "pads", [0] * 2 * len(spans))
    return list(zip(pads[: len(spans)], pads[len(spans) :]))
