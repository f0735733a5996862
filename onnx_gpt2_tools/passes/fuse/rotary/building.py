"""Builds the RotaryEmbedding node for a rotation that matched, with tables that the layers share."""

from __future__ import annotations

from functools import partial

import onnx_ir as ir

from ....graph.editor import Builder
from ....rewriting.site import Site
from ..heads import Heads, cheapest
from ..layouts import HEADS_FIRST, JOINED, Layout
from .matching import AngleTable, Reading, Rotation


def build(site: Site, rotation: Rotation) -> ir.Value:
    """What stands for the rotation's result."""
    op = site.op
    given = Heads.of(site.shapes, _turned_channels(op, rotation), rotation.layout)
    layout = _layout_for_the_op(given)
    data = cheapest(given.behind(), layout).build(op, layout)

    batch = rotation.result.rows[0]
    tokens = rotation.result.rows[given.layout.index("t")]

    def shared(table: AngleTable) -> ir.Value:
        key = (table, given.layout, batch, tokens)
        [value] = site.once(key, partial(_per_token, site, table, given.layout, data))
        return value

    cosines = shared(rotation.cos)
    sines = shared(rotation.sin)
    if not site.shapes.symbols.covers((given.sizes["b"], given.sizes["t"]), (batch, tokens)):
        data = _expanded_to(site, data, layout, cosines)

    heads = given.sizes["h"]
    width = 2 * len(rotation.cos.columns)
    is_partial = width != given.sizes["d"]
    # ONNX Runtime 1.23 asks for the heads of any partial rotation.
    states_heads = layout == JOINED or (is_partial and isinstance(heads, int))
    fused = op.RotaryEmbedding(
        data,
        cosines,
        sines,
        interleaved=1 if rotation.turn.interleaved else None,
        num_heads=heads if states_heads else None,
        rotary_embedding_dim=width if is_partial else None,
    )
    turned = given.resized(b=batch, t=tokens).restore(op, fused, layout)
    return _unflattened(op, turned, rotation.result)


def _turned_channels(op: Builder, rotation: Rotation) -> ir.Value:
    """Queries, keys and values may lie side by side in the data."""
    whole = _flattened(op, rotation.data)
    if rotation.result.width == rotation.data.width:
        return whole
    start = rotation.turn.start
    return op.Slice(whole, [start], [start + rotation.result.width], [-1])


def _layout_for_the_op(given: Heads) -> Layout:
    """With the heads side by side, if they can be counted and that adds one node at most."""
    if isinstance(given.sizes["h"], int) and cheapest(given.behind(), JOINED).cost(JOINED) <= 1:
        return JOINED
    return HEADS_FIRST


def _expanded_to(site: Site, data: ir.Value, layout: Layout, table: ir.Value) -> ir.Value:
    """With as many rows and tokens as the table. The original's Mul broadcast them, and the kernel does not."""
    sizes = {"b": site.size(table, 0), "t": site.size(table, 1)}
    target = [sizes.get(letters, [1]) for letters in layout]
    return site.op.Expand(data, site.op.Concat(*target, axis=0))


def _per_token(site: Site, table: AngleTable, layout: Layout, data: ir.Value) -> list[ir.Value]:
    """The table as [batch, tokens, pairs], with a row for each of the op's input `data`."""
    op = site.op
    value = _flattened(op, table.source)
    if table.columns != tuple(range(table.source.width)):
        value = op.Gather(value, list(table.columns), axis=-1)
    if "h" in layout:
        heads_axis = layout.index("h") - len(layout)
        rank = len(table.source.rows) + 1
        if heads_axis >= -rank:
            value = op.Squeeze(value, [heads_axis])
    if table.is_negated:
        value = op.Neg(value)
    data_dims = site.dims(data) or ()
    table_rows = (site.dims(value) or ())[:-1]
    if site.shapes.symbols.covers(table_rows, (data_dims[0], data_dims[-2])):
        return [value]
    return [op.Expand(value, op.Concat(site.size(data, 0), site.size(data, -2), [1], axis=0))]


def _flattened(op: Builder, reading: Reading) -> ir.Value:
    """Its value, with the channels on one axis."""
    if len(reading.shape) == 1:
        return reading.value
    return op.Reshape(reading.value, [0] * len(reading.rows) + [reading.width])


def _unflattened(op: Builder, value: ir.Value, like: Reading) -> ir.Value:
    if len(like.shape) == 1:
        return value
    return op.Reshape(value, [0] * len(like.rows) + [*like.shape])
