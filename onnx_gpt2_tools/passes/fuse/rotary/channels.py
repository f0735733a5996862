"""Says what each channel of a tensor is, in terms of the channels of tensors further back.

A channel is one place on the last axis, or the last few; the axes before those are the rows. Each channel gets a
formula, a polynomial. One that cannot be traced further gets a symbol of its own. Slices and Concats move formulas
about, and Neg changes their sign. Two channels with the same formula are equal in every row.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from .... import ops
from ....graph.dims import all_fixed
from ....graph.polynomial import Polynomial, symbol, terms
from ....graph.shapes import Shapes
from ....graph.values import attribute, constant, is_op, producer, scalar
from ....storage.bits import digest
from .picks import MAX_CHANNELS, PICKING, taken_by

REARRANGING = PICKING | ops.RESHAPES | {"Concat"}
FOLLOWED = REARRANGING | ops.ARITHMETIC | {"Neg", "Cast", "Cos", "Sin"}
_MAX_DEPTH = 24  # in nodes: the tracing is recursive, and a graph may be deeper than the stack


class ChannelFormulas:
    """In each method, `axes` is how many of the last axes hold the channels."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        self._symbols: dict[Hashable, Polynomial] = {}
        self._known: dict[tuple[ir.Value, int, bool], np.ndarray] = {}
        self._depth = 0

    def of(self, value: ir.Value | None, axes: int = 1, sums: bool = False) -> np.ndarray | None:
        """The formulas, if the channels' dims are fixed. With `sums`, a sum of products of tensors is read too."""
        dims = self._shapes.dims(value) or ()
        if value is None or len(dims) < axes:
            return None
        shape: Any = dims[len(dims) - axes :]
        if not all_fixed(shape) or math.prod(shape) > MAX_CHANNELS:
            return None
        key = (value, axes, sums)
        if key not in self._known:
            self._known[key] = self._work_out(value, shape, sums)
        return self._known[key]

    def _work_out(self, value: ir.Value, shape: Sequence[int], sums: bool) -> np.ndarray:
        self._depth += 1
        found = self._follow(value, len(shape), sums) if self._depth < _MAX_DEPTH else None
        self._depth -= 1
        if found is None and sums:
            found = self.of(value, len(shape))
        if found is None:
            return self._named(value, _column_labels(value, shape))
        return np.broadcast_to(found, shape)

    def _named(self, origin: Hashable, labels: np.ndarray) -> np.ndarray:
        """A symbol for each label, which is the same for the same origin and label."""
        names = []
        for label in labels.flat:
            if (origin, label) not in self._symbols:
                self._symbols[origin, label] = symbol(len(self._symbols))
            names.append(self._symbols[origin, label])
        return np.array(names, object).reshape(labels.shape)

    def _follow(self, value: ir.Value, axes: int, sums: bool) -> np.ndarray | None:
        """From the formulas of the inputs of the node that makes `value`."""
        node = producer(value, *FOLLOWED)
        if node is None:
            return None
        if node.op_type in ops.RESHAPES:
            return self._reshaped(node, axes, sums)
        if node.op_type == "Concat":
            return self._concatenated(node, axes, sums)
        if node.op_type in PICKING:
            return self._picked(node, value, axes)
        tensors = [source for source in node.inputs if scalar(source) is None]
        if len(tensors) == 1:
            return self._mapped(node, self.of(tensors[0], axes))
        if sums and len(tensors) == 2 and node.op_type != "Div":
            return self._combined(node, axes)
        return None

    def _combined(self, node: ir.Node, axes: int) -> np.ndarray | None:
        """Of Add, Sub or Mul. The factors of a product are not multiplied out."""
        is_product = is_op(node, "Mul")
        left = self.of(node.inputs[0], axes, sums=not is_product)
        right = self.of(node.inputs[1], axes, sums=not is_product)
        if left is None or right is None:
            return None
        if is_product:
            return left * right
        return left + right if is_op(node, "Add") else left - right

    def _mapped(self, node: ir.Node, source: np.ndarray | None) -> np.ndarray | None:
        """Of an op that treats each entry alike: channels that were equal stay equal."""
        if source is None:
            return None
        if is_op(node, "Neg"):
            return -source
        if is_op(node, "Cast") and ir.DataType(attribute(node, "to")).is_floating_point():
            # Rounding is the same before a Neg as after it, so the sign is taken out of the formula and put back.
            signs = np.array([sum(terms(formula).values()) for formula in source.flat], object).reshape(source.shape)
            return self._named(attribute(node, "to"), source * signs) * signs
        return self._named(node, source)

    def _reshaped(self, node: ir.Node, axes: int, sums: bool) -> np.ndarray | None:
        before = self._shapes.dims(node.inputs[0]) or ()
        after = self._shapes.dims(node.outputs[0]) or ()
        rows = after[:-axes]
        shape: Any = after[-axes:]
        # The ways to find the same channels on the input's last axes. Axes of 1 make for several.
        options = [count for count in range(1, len(before) + 1) if math.prod(before[-count:]) == math.prod(shape)]
        if not options:
            return None
        for count in options:
            if self._shapes.symbols.agree(before[:-count], rows):
                source = self.of(node.inputs[0], count, sums)
                return None if source is None else source.reshape(shape)
        # The rows are others now, so only which channels are equal carries over.
        source = self.of(node.inputs[0], options[0])
        return None if source is None else self._named(node, source).reshape(shape)

    def _concatenated(self, node: ir.Node, axes: int, sums: bool) -> np.ndarray | None:
        rank = self._shapes.rank(node.inputs[0])
        if not rank:
            return None
        axis = attribute(node, "axis") % rank - rank
        if axis < -axes:  # it joins rows
            return None
        parts: list[Any] = [self.of(part, axes, sums) for part in node.inputs]
        return None if any(part is None for part in parts) else np.concatenate(parts, axis)

    def _picked(self, node: ir.Node, output: ir.Value, axes: int) -> np.ndarray | None:
        if not self._shapes.rank(node.inputs[0]):
            return None
        picks = taken_by(node, output, self._shapes)
        if picks is None:
            return None
        # A Gather of one index drops its axis. If that lies among the channels or next to them, it held channels too.
        dropped = [axis for axis, indices in picks.items() if indices is not None and np.ndim(indices) == 0]
        source_axes = axes + len([axis for axis in dropped if axis >= -axes - 1])
        formulas = self.of(node.inputs[0], source_axes)
        if formulas is None:
            return None
        picks_rows = False
        for axis, indices in sorted(picks.items()):
            if axis < -source_axes:
                picks_rows = True
            elif indices is None:
                return None
            else:
                formulas = formulas.take(indices, axis)
        return self._named(output, formulas) if picks_rows else formulas


def _column_labels(value: ir.Value, shape: Sequence[int]) -> np.ndarray:
    """A label for each channel. Only the equal columns of a stored table get equal ones."""
    table = constant(value)
    if table is None or not table.size:
        return np.arange(math.prod(shape)).reshape(shape)
    columns = table.reshape(-1, math.prod(shape)).T
    return np.array([digest(np.ascontiguousarray(column)) for column in columns], object).reshape(shape)
