"""Selections: which entries of one axis a Gather or a Slice keeps. A cut is a node that makes a selection.

A selection names no axis, since that changes as it moves up the graph. It always leaves the axis in place.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ....graph.dims import Dim
from ....graph.values import attribute, constant, input_at, is_op
from .building import Building
from .resizing import LAST_ENTRY, SLICE_INPUTS_OPSET, SliceBounds, is_an_end_of_any_axis, set_slice_bounds


@dataclass(frozen=True)
class Picks:
    """What a Gather keeps."""

    indices: tuple[int, ...]

    def count(self, length: Dim) -> int | None:
        """How many entries it keeps of an axis of this length. None if that depends on the feed."""
        return len(self.indices)

    @property
    def most(self) -> int | None:
        """How many it keeps at the most, of an axis of any length. None if it may keep none, or ever more."""
        return len(self.indices)

    @property
    def keeps_an_end(self) -> bool:
        """Then it also suits an axis of 1 that is broadcast: it keeps that entry, which still serves all."""
        return set(self.indices) <= {0, -1}

    def is_last_entry(self, length: Dim) -> bool:
        return self.indices in ((-1,), (length - 1,))

    def make(self, build: Building, value: ir.Value, axis: int) -> ir.Value:
        return build.op.Gather(value, list(self.indices), axis=axis)


@dataclass(frozen=True)
class Span:
    """What a Slice keeps, going forward. Its bounds are clamped to the axis. The methods are those of `Picks`."""

    start: int
    end: int
    step: int = 1

    def count(self, length: Dim) -> int | None:
        return len(self._kept_of(length)) if isinstance(length, int) else None

    @property
    def most(self) -> int | None:
        if self.step != 1:
            return None
        if self.start == 0 and self.end > 0 and not is_an_end_of_any_axis(self.end):
            return self.end
        if self.start < 0 < self.end and is_an_end_of_any_axis(self.end):
            return -self.start
        return None

    @property
    def keeps_an_end(self) -> bool:
        return self.most is not None

    def is_last_entry(self, length: Dim) -> bool:
        if isinstance(length, int):
            return list(self._kept_of(length)) == [length - 1]
        return self.start == -1 and self.keeps_an_end

    def make(self, build: Building, value: ir.Value, axis: int) -> ir.Value:
        if build.opset < SLICE_INPUTS_OPSET:
            return build.op.Slice(value, starts=[self.start], ends=[self.end], axes=[axis])
        steps = None if self.step == 1 else [self.step]
        return build.op.Slice(value, [self.start], [self.end], [axis], steps)

    def _kept_of(self, length: int) -> range:
        return range(length)[self.start : self.end : self.step]


@dataclass(frozen=True)
class LastOfText(Span):
    """The last entry of an axis that is taken never to be empty."""

    start: int = -1
    end: int = int(LAST_ENTRY.end)  # type: ignore[arg-type]

    def count(self, length: Dim) -> int | None:
        return 1


Selection = Picks | Span


def selections_of(node: ir.Node) -> dict[int, Selection]:
    """By axis, as the node counts it. Empty unless it is a Gather or a forward Slice whose settings are constants."""
    if is_op(node, "Gather"):
        indices = constant(input_at(node, 1))
        if indices is not None and indices.ndim <= 1 and indices.size:
            return {attribute(node, "axis", 0): Picks(tuple(indices.ravel().tolist()))}
    return dict(_spans_of(node)) if is_op(node, "Slice") else {}


def _spans_of(node: ir.Node) -> dict[int, Span]:
    starts = _constant_setting(node, "starts", 1)
    ends = _constant_setting(node, "ends", 2)
    axes = _constant_setting(node, "axes", 3)
    steps = _constant_setting(node, "steps", 4)
    if starts is None or ends is None or axes is None or steps is None or any(step < 1 for step in steps):
        return {}
    spans = map(Span, starts, ends, steps or [1] * len(starts))
    return dict(zip(axes or range(len(starts)), spans))


def _constant_setting(node: ir.Node, name: str, index: int) -> list[int] | None:
    """An attribute in old opsets, and an input in new ones. Empty if it is left out, and None if it is computed."""
    given = input_at(node, index)
    if given is None:
        return list(attribute(node, name, ()))
    array = constant(given)
    return None if array is None else array.ravel().tolist()


def drop_selection(build: Building, cut: ir.Node, axis: int, made: Selection) -> None:
    """Leave a cut only the rest of its work, now that its input holds only what was `made` along this axis."""
    build.node = cut
    if isinstance(made, Span):
        others = {other: span for other, span in _spans_of(cut).items() if other != axis}
        bounds = {other: SliceBounds(span.start, span.end, span.step) for other, span in others.items()}
        set_slice_bounds(build, cut, bounds)
    else:
        _pick_among(build, cut, made)
    if is_op(cut, "Identity"):
        build.editor.replace(cut, cut.inputs[0])


def _pick_among(build: Building, gather: ir.Node, made: Picks) -> None:
    """A Gather stays if it drops the axis, as a single index does, or takes only some of the picks."""
    indices = constant(gather.inputs[1])
    assert indices is not None
    if indices.tolist() == list(made.indices):
        build.become(gather, "Identity", gather.inputs[:1])
    else:
        places = [made.indices.index(index) for index in indices.flat]
        build.set_input(gather, 1, np.reshape(places, indices.shape).astype(np.int64))
