"""A node together with a trace, which knows the dims and contents of every tensor on one feed.

ONNX states the same setting in several ways: as an attribute or an input, counted from the front or the back, or by
leaving it out. This reads each as plain numbers, with axes counted from the front.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from .... import ops
from ....graph.values import attribute, input_at
from .places import Sizes
from .trace import Trace


@dataclass(frozen=True)
class TracedNode:
    node: ir.Node
    trace: Trace

    def has_input(self, index: int) -> bool:
        return input_at(self.node, index) is not None

    def input(self, index: int = 0) -> ir.Value:
        """An input that the node must have."""
        value = self.node.inputs[index]
        assert value is not None
        return value

    def dims(self, index: int = 0) -> Sizes:
        """Of an input."""
        return self.trace.dims(input_at(self.node, index))

    def rank(self, index: int = 0) -> int:
        """Of an input."""
        return len(self.dims(index))

    @property
    def result_dims(self) -> Sizes:
        """Of the first output."""
        return self.trace.dims(self.node.outputs[0])

    @property
    def result_rank(self) -> int:
        return len(self.result_dims)

    # Settings

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def numbers(self, name: str, index: int) -> list[Any]:
        """The attribute `name` of old opsets, or the input at `index` of new ones. Empty if not given."""
        if (listed := self.attribute(name)) is not None:
            return list(listed)
        if not self.has_input(index):
            return []
        return self.trace.content(self.input(index)).ravel().tolist()

    def axis(self) -> int:
        """The axis of the first input that the attribute `axis` names, or that the op takes by default."""
        default = ops.default_axis(self.node.op_type, self.trace.opset) or 0
        return self.attribute("axis", default) % max(self.rank(), 1)

    def axes(self, index: int) -> list[int]:
        """The axes of the first input that the attribute `axes`, or the input at `index`, names."""
        return [axis % self.rank() for axis in self.numbers("axes", index)]

    def permutation(self) -> list[int]:
        """Of a Transpose, which by default reverses the axes."""
        return list(self.attribute("perm", reversed(range(self.rank()))))

    def reduced_axes(self) -> list[int]:
        """Of a reduction, an ArgMax or an ArgMin."""
        if self.node.op_type in ops.ARG_REDUCTIONS:
            return [self.axis()]
        if named := self.axes(1):
            return named
        return [] if self.attribute("noop_with_empty_axes") else list(range(self.rank()))

    def paddings(self) -> dict[int, tuple[int, int]]:
        """Of a Pad: what it adds at the front and at the back, for each axis that it changes."""
        axes = self.axes(3) or range(self.rank())
        pads = self.numbers("pads", 1)  # all the fronts, and then all the backs
        return {axis: (front, back) for axis, front, back in zip(axes, pads, pads[len(axes) :]) if front or back}

    def sliced_axes(self) -> list[int]:
        """Of a Slice. By default they are the first ones, as many as it has starts."""
        if named := self.axes(3):
            return named
        count = len(self.attribute("starts", ())) or self.dims(1)[0]
        return list(range(count))

    def slice_starts(self) -> dict[int, int]:
        """Of a Slice, by axis."""
        return dict(zip(self.sliced_axes(), self.numbers("starts", 1)))

    def slice_steps(self) -> dict[int, int]:
        """Of a Slice, by axis."""
        axes = self.sliced_axes()
        steps = self.numbers("steps", 4) or [1] * len(axes)
        return dict(zip(axes, steps))
