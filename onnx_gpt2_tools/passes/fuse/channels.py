"""Says what each channel of a tensor is, in terms of the channels of tensors further back.

A channel is one place on the last axes. Two channels with the same formula are equal in every row.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph.dims import all_fixed
from ...graph.polynomial import Polynomial, symbol, terms
from ...graph.shapes import Shapes
from ...graph.values import RESHAPES, attribute, constant, is_op, producer, scalar
from ...storage.bits import digest
from .picks import MAX_CHANNELS, PICKING, taken_by

FOLLOWED = (*PICKING, *RESHAPES, "Neg", "Cast", "Cos", "Sin", "Add", "Sub", "Mul", "Div")
_MAX_DEPTH = 24


class Channels:
    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        self._symbols: dict[Hashable, Polynomial] = defaultdict(map(symbol, itertools.count()).__next__)
        self._known: dict[tuple[ir.Value, int, bool], np.ndarray] = {}
        self._depth = 0

    def of(self, value: ir.Value | None, count: int = 1, sums: bool = False) -> np.ndarray | None:
        """The formulas on the last `count` axes, if those are fixed. With `sums`, a sum of products is read too."""
        dims = self._shapes.dims(value) or ()
        shape: Any = dims[len(dims) - count :]
        if value is None or len(dims) < count or not all_fixed(shape) or math.prod(shape) > MAX_CHANNELS:
            return None
        if (value, count, sums) not in self._known:
            self._depth += 1
            found = self._follow(value, count, sums) if self._depth < _MAX_DEPTH else None
            self._depth -= 1
            if found is None and sums:
                found = self.of(value, count)
            self._known[value, count, sums] = (
                self._named(value, self._twins(value, shape)) if found is None else np.broadcast_to(found, shape)
            )
        return self._known[value, count, sums]

    def _named(self, key: Hashable, labels: np.ndarray) -> np.ndarray:
        """New symbols, which are equal where the labels are."""
        names = [self._symbols[key, label] for label in labels.flat]
        return np.array(names, object).reshape(labels.shape)

    def _twins(self, value: ir.Value, shape: Sequence[int]) -> np.ndarray:
        """Equal labels for the equal columns of a stored table."""
        if (table := constant(value)) is None or not table.size:
            return np.arange(math.prod(shape)).reshape(shape)
        columns = table.reshape(-1, math.prod(shape)).T
        return np.array([digest(np.ascontiguousarray(column)) for column in columns], object).reshape(shape)

    def _follow(self, value: ir.Value, count: int, sums: bool) -> np.ndarray | None:
        if (node := producer(value, *FOLLOWED)) is None:
            return None
        if is_op(node, *RESHAPES):
            return self._reshaped(node, count, sums)
        if is_op(node, *PICKING):
            return self._picked(node, value, count, sums)
        variables = [source for source in node.inputs if scalar(source) is None]
        if len(variables) == 1:
            return self._mapped(node, self.of(variables[0], count))
        if not sums or is_op(node, "Div") or len(variables) != 2:
            return None
        left, right = (self.of(source, count, sums=not is_op(node, "Mul")) for source in variables)
        if left is None or right is None:
            return None
        return left * right if is_op(node, "Mul") else left + right if is_op(node, "Add") else left - right

    def _mapped(self, node: ir.Node, source: np.ndarray | None) -> np.ndarray | None:
        """Of an op that treats each entry alike."""
        if source is None or is_op(node, "Neg"):
            return None if source is None else -source
        if not (is_op(node, "Cast") and ir.DataType(attribute(node, "to")).is_floating_point()):
            return self._named(node, source)
        signs = np.array([sum(terms(formula).values()) for formula in source.flat], object).reshape(source.shape)
        return self._named(attribute(node, "to"), source * signs) * signs  # the same before a Neg as after it

    def _reshaped(self, node: ir.Node, count: int, sums: bool) -> np.ndarray | None:
        before, after = (self._shapes.dims(value) or () for value in (node.inputs[0], node.outputs[0]))
        rows, shape = after[:-count], after[-count:]
        counts = [own for own in range(1, len(before) + 1) if math.prod(before[-own:]) == math.prod(shape)]
        same_rows = [own for own in counts if self._shapes.symbols.agree(before[:-own], rows)]
        source = self.of(node.inputs[0], (same_rows or counts)[0], sums and bool(same_rows)) if counts else None
        if source is None:
            return None
        return (source if same_rows else self._named(node, source)).reshape(shape)  # type: ignore[arg-type]

    def _picked(self, node: ir.Node, output: ir.Value, count: int, sums: bool) -> np.ndarray | None:
        rank = self._shapes.rank(node.inputs[0])
        if not rank:
            return None
        if is_op(node, "Concat"):
            axis = attribute(node, "axis") % rank - rank
            parts: list[Any] = [self.of(part, count, sums) for part in node.inputs] if axis >= -count else [None]
            return None if any(part is None for part in parts) else np.concatenate(parts, axis)
        indices = taken_by(node, output, self._shapes)
        if indices is None:
            return None
        dropped = [axis for axis, index in indices.items() if index is not None and np.ndim(index) == 0]
        own = count + sum(axis >= -count - 1 for axis in dropped)  # by a Gather of one channel
        if (source := self.of(node.inputs[0], own)) is None:
            return None
        for axis, index in sorted(indices.items()):
            if axis >= -own and index is None:
                return None
            source = source.take(index, axis) if axis >= -own else source
        return self._named(output, source) if min(indices, default=0) < -own else source
