"""Makes the chosen nodes work on packed tensors, which hold the kept tokens of all rows in one list.

Packing is one Gather, of the kept tokens. Spreading out is one Gather too: a skipped token gets a copy of a kept one
of its own row. That is cheaper than zeros, and a row's NaN cannot get into another. So each row keeps at least one
token, and no packed tensor is empty.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from .... import ops
from ....graph.values import is_op
from ....promise import TokenAxes
from ..flow.building import Building, Size
from ..flow.resizing import LAST_ENTRY
from .keeping import Keeping, is_empty
from .packing import Layout, PackedNode, Packing
from .probes import Probes

_INT64 = int(ir.DataType.INT64)
_KEPT_DIM = "kept_tokens"


def rewrite(probes: Probes, packing: Packing, keeping: Keeping, zeroed: Mapping[ir.Value, TokenAxes]) -> None:
    rewriter = _Rewriter(probes, packing, keeping)
    for node in list(probes.trace.tracer.model.graph):
        rewriter.visit(node)
    for output, axes in zeroed.items():
        rewriter.zero(output, axes)
    rewriter.finish()


class _Indices:
    """The tensors that say where each token goes. They are made once for a run, from the mask."""

    def __init__(self, build: Building, probes: Probes, keeping: Keeping) -> None:
        op = build.op
        self.batch = build.dim(probes.tokens, 0)
        self.length = build.dim(probes.tokens, 1)
        self.is_real = op.Cast(probes.mask, to=int(ir.DataType.BOOL))  # of past tokens too
        self.is_new_and_real = self.is_real
        if probes.has_cache:
            self.is_new_and_real = op.Slice(self.is_real, op.Neg(self.length), [LAST_ENTRY.end], [1])
        dims = build.vector([self.batch, self.length])
        real = op.Expand(op.Cast(self.is_new_and_real, to=_INT64), dims)  # one row of a mask may serve all

        is_kept = op.Equal(real, 1)
        if keeping.of_value:
            is_kept = op.Or(is_kept, keeping.of_value(op, real))
        else:  # the other rules keep an empty row whole
            is_first = op.Equal(build.arange(self.length), 0)
            is_kept = op.Or(is_kept, op.And(is_empty(op, real), is_first))
        kept = op.Cast(is_kept, to=_INT64)
        self.sources = op.NonZero(op.Reshape(is_kept, [-1]))  # [1, kept]: each one's place in [batch * tokens]

        kept_before = op.CumSum(kept, 1, exclusive=1)
        is_behind_a_kept_one = op.And(op.Not(is_kept), op.Greater(kept_before, 0))
        within_row = op.Sub(kept_before, op.Cast(is_behind_a_kept_one, to=_INT64))
        row_starts = op.CumSum(op.ReduceSum(kept, axes=[1]), 0, exclusive=1)
        # [batch, tokens]: each one's place in the list. The Reshape tells a shape analysis that these are the dims.
        self.places = op.Reshape(op.Add(row_starts, within_row), dims)


class _Rewriter:
    """A packed node is a copy. The old one's results are replaced for the readers that are not packed."""

    def __init__(self, probes: Probes, packing: Packing, keeping: Keeping) -> None:
        model = probes.trace.tracer.model
        self._probes = probes
        self._trace = probes.trace
        self._packing = packing
        self._build = Building(model)
        self._op = self._build.op
        self._indices = _Indices(self._build, probes, keeping)
        self._packed: dict[ir.Value, ir.Value] = {}  # by the old value
        self._outputs: dict[ir.Value, ir.Value] = {}  # likewise, what is to take an output's place

    def visit(self, node: ir.Node) -> None:
        self._build.node = node
        measured = node.inputs[0] if is_op(node, *ops.MEASURES) else None
        if node in self._packing:
            self._pack_node(node, self._packing[node])
        elif measured is not None and (layout := self._layout(measured)):
            self._build.state_shape(node, self._old_dims(measured, layout))

    def _layout(self, value: ir.Value) -> Layout | None:
        """Of a packed node's result."""
        node = value.producer()
        return self._packing[node].layout if node in self._packing else None

    def _widths(self, value: ir.Value, layout: Layout) -> list[int]:
        return list(self._trace.dims(value)[layout.axis_count :])

    def _old_dims(self, value: ir.Value, layout: Layout) -> list[Size]:
        leading: list[Size] = [self._indices.batch, self._indices.length]
        if layout.is_merged:
            leading = [self._build.times(*leading)]
        elif layout.tokens_first:
            leading.reverse()
        return [*leading, *self._widths(value, layout)]

    # Packing

    def _pack_node(self, node: ir.Node, packed: PackedNode) -> None:
        inputs = {index: self._pack(node.inputs[index], layout) for index, layout in packed.inputs.items()}
        copy = self._build.copy(node)
        for index, value in inputs.items():
            self._build.set_input(copy, index, value)
        if is_op(node, "Reshape", "Flatten"):
            self._build.become(copy, "Reshape", [inputs[0], self._packed_dims(node.outputs[0], packed.layout, -1)])
        self._build.editor.inherit(copy.outputs[0], node)
        for old, new in zip(node.outputs, copy.outputs):
            if old.name:
                self._declare(new, old, packed.layout)
                self._packed[old] = new

    def _packed_dims(self, old: ir.Value, layout: Layout, kept: int | str) -> list[int | str]:
        leading = [kept] if layout.is_merged else [1, kept]
        return [*leading, *self._widths(old, layout)]

    def _declare(self, new: ir.Value, old: ir.Value, layout: Layout) -> None:
        """Where the old dims were declared. By them ONNX Runtime decides whether to fuse an Add into a norm."""
        if old.dtype is not None and old.shape is not None:
            new.dtype = old.dtype
            new.shape = ir.Shape(self._packed_dims(old, layout, _KEPT_DIM))

    def _pack(self, value: ir.Value | None, layout: Layout) -> ir.Value:
        assert value is not None
        if value in self._packed:
            return self._packed[value]
        op = self._op
        indices = self._indices
        sources = indices.sources
        if layout.tokens_first:
            row = op.Div(sources, indices.length)
            position = op.Sub(sources, op.Mul(row, indices.length))
            sources = op.Add(op.Mul(position, indices.batch), row)
        if layout.is_merged:
            packed = op.Gather(value, op.Reshape(sources, [-1]))
        else:
            packed = op.Gather(op.Reshape(value, [-1, *self._widths(value, layout)]), sources)
        self._declare(packed, value, layout)
        return packed

    # Spreading out

    def _spread(self, value: ir.Value, layout: Layout, with_zeros: bool = False) -> ir.Value:
        op = self._op
        tokens = self._packed[value]
        if not layout.is_merged:
            tokens = op.Squeeze(tokens, axes=[0])
        places = self._indices.places
        if with_zeros:  # the padded tokens point at a further entry of the list
            tokens = op.Concat(tokens, self._zeros(value, [1, *self._widths(value, layout)]), axis=0)
            places = op.Where(self._indices.is_new_and_real, places, -1)
        if layout.tokens_first:
            places = op.Transpose(places, perm=[1, 0])
        if layout.is_merged:
            places = op.Reshape(places, [-1])
        return op.Gather(tokens, places)

    def _zeros(self, like: ir.Value, dims: list[int]) -> np.ndarray:
        dtype = like.dtype or self._trace.dtype(like)
        assert dtype is not None
        return np.zeros(dims, dtype.numpy())

    def zero(self, output: ir.Value, axes: TokenAxes) -> None:
        """Make an output 0 at padded tokens."""
        layout = self._layout(output)
        if layout and {axes.batch, axes.tokens} == {0, 1} and not layout.is_merged:
            self._outputs[output] = self._spread(output, layout, with_zeros=True)
            return
        op = self._op
        dims = self._trace.dims(output)
        covers_the_past = dims[axes.tokens] == self._trace.dims(self._probes.mask)[1]
        is_real = self._indices.is_real if covers_the_past else self._indices.is_new_and_real
        if axes.tokens < axes.batch:
            is_real = op.Transpose(is_real, perm=[1, 0])
        if other_axes := [axis for axis in range(len(dims)) if axis not in (axes.batch, axes.tokens)]:
            is_real = op.Unsqueeze(is_real, axes=other_axes)
        zero = self._zeros(output, [])
        self._outputs[output] = op.And(is_real, output) if zero.dtype == bool else op.Where(is_real, output, zero)

    def finish(self) -> None:
        """Give the other readers their tensors, and the outputs their names."""
        graph = self._build.model.graph
        for old, new in self._outputs.items():
            for index, value in enumerate(graph.outputs):
                if value is old:
                    graph.outputs[index] = new
            name = old.name
            old.name = self._build.editor.fresh_name(f"{name}_with_padding")
            new.name = name
            new.type = old.type
            new.shape = old.shape
            new.doc_string = old.doc_string
            new.metadata_props.update(old.metadata_props)
        for node, packed in self._packing.items():
            self._build.node = node
            for old in node.outputs:
                readers = [use for use in old.uses() if use.node not in self._packing]
                for reader, index in readers:
                    reader.replace_input_with(index, self._spread(old, packed.layout))
        self._build.finish(*self._packed)
