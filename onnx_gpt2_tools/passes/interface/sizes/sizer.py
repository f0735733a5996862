"""Adds the nodes that work out the size of an axis at run time, from the inputs' dims."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from ....promise import FreedDim
from ..flow.building import Building, Size
from ..flow.resizing import LAST_ENTRY
from .extents import Extent
from .makeups import Factor, Free, Makeup


class Sizer(Building):
    def __init__(self, model: ir.Model, sources: Mapping[str, tuple[ir.Value, int]]) -> None:
        """`sources` has an input and an axis for each freed dim."""
        super().__init__(model)
        self._sources = sources

    def size(self, makeup: Makeup) -> Size:
        return self.times(*map(self._size_of_factor, makeup))

    def extent(self, extent: Extent) -> ir.Value:
        size = self.dim(*self._sources[extent.dim])
        for times, plus, over in extent.scalings:
            if times != 1:
                size = self.op.Mul(size, [times])
            if plus:
                size = self.op.Add(size, [plus])
            if over != 1:
                size = self.op.Div(size, [over])
        return size

    def plus(self, *sizes: Size) -> Size:
        number = sum(size for size in sizes if isinstance(size, int))
        values = [size for size in sizes if not isinstance(size, int)]
        if not values:
            return number
        total = values[0]
        for value in values[1:]:
            total = self.op.Add(total, value)
        return self.op.Add(total, [number]) if number else total

    def guard(self, name: str, dim: FreedDim) -> None:
        """Make a run fail unless the dim is on one of its steps. The input passes a Slice whose end is looked up."""
        source, axis = self._sources[name]
        readers = [use for use in source.uses() if use.node.op_type != "Shape"]
        self.node = self.model.graph[0]
        off_step = self.op.Mod(self.op.Add(self.dim(source, axis), [-dim.traced % dim.step]), [dim.step])
        end = self.op.Gather([LAST_ENTRY.end], off_step)
        lookup = end.producer()
        lookup.name = self.editor.fresh_name(f"{name}_must_be_{dim.traced}_plus_a_multiple_of_{dim.step}")
        whole = self.op.Slice(source, [0], end, [axis])
        for reader, index in readers:
            reader.replace_input_with(index, whole)

    def _size_of_factor(self, factor: Factor) -> Size:
        if isinstance(factor, int):
            return factor
        if isinstance(factor, Free):
            return self.extent(factor.extent)
        return self.plus(*map(self.size, factor.parts))
