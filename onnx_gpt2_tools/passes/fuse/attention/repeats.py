"""Sees through the repeating of key and value heads, by which exporters spell grouped-query attention.

The op takes the few heads as they are. They are repeated by a Gather, by an Expand or a Tile of a single head, or by
expanding a new axis beside the heads and merging it into them. That axis gets the letter g, for a group.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from .... import ops
from ....graph.dims import Dim
from ....graph.editor import Builder
from ....graph.values import attribute, constant, is_op, producer
from ..heads import Heads


def first_unrepeated(views: Iterable[Heads], batch: Dim) -> Heads | None:
    """The view before each head was repeated for a group of queries, whose rows are `batch`, if one of these was."""
    for view in views:
        if source := _unrepeated(view, batch):
            return source
    return None


def repeat_heads(op: Builder, value: ir.Value, few_heads: int, heads: int) -> ir.Value:
    """`value` has its heads on axis 1."""
    return op.Gather(value, np.arange(few_heads, dtype=np.int64).repeat(heads // few_heads), axis=1)


def _unrepeated(view: Heads, batch: Dim) -> Heads | None:
    heads = view.sizes["h"]
    node = view.value.producer()
    if node is None or not isinstance(heads, int):
        return None
    if is_op(node, "Gather"):
        return _ungathered(view, node, heads)
    if is_op(node, *ops.REPEATS):
        return _unexpanded(view, "h", batch)
    if is_op(node, *ops.RESHAPES):
        return _unmerged(view, node, heads, batch)
    return None


def _ungathered(view: Heads, gather: ir.Node, heads: int) -> Heads | None:
    source = view.at(gather.inputs[0], view.layout)
    indices = constant(gather.inputs[1])
    axis = attribute(gather, "axis", 0)
    if source is None or indices is None or view.layout[axis] != "h":
        return None
    few = source.dims[axis]
    if not isinstance(few, int) or few == 0:
        return None
    each_in_turn = np.arange(few).repeat(heads // few)
    return source.resized(h=few) if np.array_equal(indices, each_in_turn) else None


def _unmerged(view: Heads, reshape: ir.Node, heads: int, batch: Dim) -> Heads | None:
    """Try each size that a group may have."""
    with_groups = replace(view, layout=tuple(letters.replace("h", "hg") for letters in view.layout))
    for group in range(2, heads + 1):
        if heads % group:
            continue
        expanded = with_groups.resized(h=heads // group, g=group).reshaped_as(reshape.inputs[0])
        if expanded and (source := _unexpanded(expanded, "g", batch)):
            return source
    return None


def _unexpanded(view: Heads, repeated: str, batch: Dim) -> Heads | None:
    """The view before an Expand or a Tile that stretched the axis of the letter `repeated` from 1, and no other."""
    node = producer(view.value, *ops.REPEATS)
    source = view.at(node.inputs[0], view.layout) if node else None
    if source is None or repeated not in view.layout:
        return None
    before = dict(zip(view.layout, source.dims))
    after = dict(zip(view.layout, view.dims))
    if before[repeated] != 1:
        return None
    source = source.resized(**{letters: dim for letters, dim in before.items() if len(letters) == 1})

    symbols = view.shapes.symbols
    must_stay = {letters: dim for letters, dim in before.items() if letters != repeated}
    if is_op(node, "Expand"):
        must_stay["b"] = symbols.broadcast(must_stay.get("b", 1), batch)  # Attention is given as many rows anyway
        if any(earlier.cache_parts() for earlier in source.behind()):  # the caches of all layers are of one length
            must_stay.pop("t", None)
    stays = all(symbols.covers([dim], [after.get(letters, 1)]) for letters, dim in must_stay.items())
    return source if stays else None
