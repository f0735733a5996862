"""Sizes for a run that is fed one piece of a text, with the earlier pieces in a cache.

A `Size` is a number, or a tensor that computes one at run time. A tensor's `Marks` say which of its axes holds the new
tokens, and which the whole text so far. A decoder that was exported for one fixed length goes on building its masks
and positions at that length, so there the whole text is only the start of those.
"""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from ....errors import RefusedError
from ....graph.values import input_at, is_op
from ..flow.building import Building, Size
from ..flow.operands import stated_sizes
from ..flow.resizing import resize, set_slice_bounds, slice_bounds
from ..flow.traced_node import TracedNode
from .marks import UNMARKED, Marks, TokenSpan
from .measures import Measures
from .text import LENGTH

TOKEN_AXIS_OF_CACHE = 2  # in [batch, heads, tokens, features]


class Pieces:
    def __init__(self, measures: Measures, build: Building, cache: ir.Value) -> None:
        """`cache` is any of the new inputs for the past."""
        self._measures = measures
        self._build = build
        text = measures.text
        values = measures.trace.tracer.values

        # The size of each free dim of the inputs, as the old model would have had it for the whole text.
        self.symbols: dict[Hashable, Size] = dict(measures.sizes)
        for symbol in measures.varied:
            name, axis = measures.sources[symbol]
            self.symbols[symbol] = build.dim(values[name], axis)
        # How many tokens there are.
        self.past = build.dim(cache, TOKEN_AXIS_OF_CACHE)
        self.new = build.dim(values[text.tokens.name], text.token_axis)
        self.total = build.op.Add(self.past, self.new)
        self.symbols[LENGTH] = text.fixed_length or self.total

    def indices(self, span: TokenSpan) -> ir.Value:
        """Those of the span's tokens in the whole text."""
        if span is TokenSpan.WHOLE:
            return self._build.arange(self.total)
        return self._build.op.Add(self._build.arange(self.new), self.past)

    # Dims

    def dims(self, value: ir.Value, marks: Marks = UNMARKED) -> list[Size] | None:
        """A traced tensor's dims as for the whole text, but with its span on each marked axis. None if not known."""
        products = self._measures.dims_as_products(value)
        if products is None:
            return None
        fixed_length = self._measures.text.fixed_length
        sizes = []
        for axis, product in enumerate(products):
            factor = product.factor
            symbols = list(product.symbols)
            spans = [span for span, place in marks.places().items() if place.axis == axis]
            for _ in spans:  # each takes the place of the text's length
                if fixed_length:
                    factor //= fixed_length
                elif LENGTH in symbols:
                    symbols.remove(LENGTH)
                else:
                    return None
            lengths = [self.new if span is TokenSpan.NEW else self.total for span in spans]
            sizes.append(self._build.times(factor, *(self.symbols[symbol] for symbol in symbols), *lengths))
        return sizes

    def required_dims(self, value: ir.Value, marks: Marks = UNMARKED) -> list[Size]:
        """Likewise, but the model is refused if they are not known."""
        dims = self.dims(value, marks)
        if dims is None:
            raise RefusedError(
                f"the dims of {value.name!r} are not plain multiples of its inputs', so a cache cannot be fitted."
            )
        return dims

    def fit(self, node: ir.Node, traced: TracedNode, source: Marks, result: Marks) -> None:
        """Give `node`, the traced one or a copy, the settings for a first input and a result with these marks."""
        build = self._build
        squeezes_every_one = is_op(node, "Squeeze") and not traced.axes(1)  # and so would a piece of one token
        if stated_sizes(node) is not None or squeezes_every_one:
            result_dims = self.required_dims(traced.node.outputs[0], result)
            resize(build, node, result_dims, self.dims(traced.input(), source) or ())
        elif is_op(node, "Slice") and set(result.axes()) & set(traced.sliced_axes()):  # it keeps all the tokens
            bounds = slice_bounds(build, traced)
            set_slice_bounds(build, node, {axis: bounds[axis] for axis in bounds if axis not in result.axes()})
        elif is_op(node, "Trilu") and result.new and result.new.axis >= traced.rank() - 2:
            # Its matrix now lacks the first rows or columns, and the diagonal moves by as many.
            lacks_rows = result.new.axis == traced.rank() - 2
            shift = build.op.Add if lacks_rows else build.op.Sub
            diagonal = input_at(node, 1) or 0
            build.set_input(node, 1, shift(diagonal, build.op.Squeeze(self.past, axes=[0])))

    # Inputs, as the old model would have been fed them

    def whole_mask(self, mask: ir.Value) -> ir.Value:
        """A mask of the tokens so far, filled out to the fixed length with its last entry. No token sees that part."""
        indices = self._clamped(self._build.arange(self.symbols[LENGTH]), self.total)
        return self._build.op.Gather(mask, indices, axis=-1)

    def whole_positions(self, positions: ir.Value, axis: int) -> ir.Value:
        """Only the new ones are fed. The past ones are taken to count up to the first of them, from 0 at the least."""
        op = self._build.op
        offsets = op.Sub(self._build.arange(self.symbols[LENGTH]), self.past)  # of each token from the first new one
        nearest_new = self._clamped(offsets, self.new)
        of_nearest = op.Cast(op.Gather(positions, nearest_new, axis=axis), to=int(ir.DataType.INT64))
        ones_for_later_axes = [1] * (len(self._measures.trace.dims(positions)) - 1 - axis)
        distances = op.Reshape(op.Sub(offsets, nearest_new), [-1, *ones_for_later_axes])
        counted = op.Add(of_nearest, distances)
        assert positions.dtype is not None
        return op.Cast(op.Where(op.Less(counted, 0), 0, counted), to=int(positions.dtype))

    def _clamped(self, indices: ir.Value, size: ir.Value) -> ir.Value:
        """From 0 to size - 1. Clip, Min and Max take no integers before opset 12."""
        op = self._build.op
        is_negative = op.Less(indices, 0)
        below_size = op.Where(op.Less(indices, size), indices, op.Sub(size, 1))
        return op.Where(is_negative, 0, below_size)
