"""Follows an axis through a Gather, GatherND or ScatterND whose indices name the row: mask[arange(batch), column].

Such a node indexes along the followed axis, so by its type alone it could hand one row's data to another. It does not
if each row's indices point into that same row, which their contents on a traced feed show.

"Row" stands for one entry of the followed axis, which may as well be a token, and `size` is how many there are.
A `Place` says on which axis of a tensor the rows lie, and with what they are merged there.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

import numpy as np

from ....graph.values import is_op
from .places import EXTRA_AXIS, Place, followed_axis_first
from .traced_node import TracedNode

_DATA, _INDICES, _UPDATES = range(3)  # the inputs; only a ScatterND has updates


class OwnRows(NamedTuple):
    """Where a node's inputs, by index, and its output must have the rows for each row to index only itself."""

    inputs: dict[int, Place]
    output: Place


def own_rows(traced: TracedNode, known: Mapping[int, Place], size: int) -> OwnRows | None:
    """None for other ops, and if indices leave their row. `known` has the inputs that are known to hold rows."""
    node = traced.node
    if not is_op(node, "Gather", "GatherND", "ScatterND") or traced.attribute("batch_dims"):
        return None
    axes_before_indices = traced.axis() if node.op_type == "Gather" else 0  # in the output
    data_places = _data_places(traced, known.get(_DATA), size)
    index_places = _index_places(traced, known, size)
    for in_data, in_indices in product(data_places, index_places):
        if in_indices.axis < 0 and axes_before_indices:  # the rows would need a new axis in the middle of the output
            continue
        if size > 1 and not _stay_in_their_rows(traced, in_data, in_indices, size):
            continue
        inputs = {_DATA: in_data, _INDICES: in_indices}
        if node.op_type == "ScatterND":
            return OwnRows(inputs | {_UPDATES: in_indices}, in_data)
        return OwnRows(inputs, in_indices.on(in_indices.axis + axes_before_indices))
    return None


def row_stride(traced: TracedNode, in_data: Place) -> np.ndarray:
    """What an index gains from one row to the next.

    The ND ops take a list of coordinates for an index. Of those, only the one for the rows' axis gains anything.
    """
    if traced.node.op_type == "Gather":
        return np.array(in_data.inner)
    stride = np.zeros(traced.dims(_INDICES)[-1], np.int64)
    stride[in_data.axis] = in_data.inner
    return stride


def _data_places(traced: TracedNode, known: Place | None, size: int) -> list[Place]:
    """Where the data may have the rows: first on an indexed axis, or the indices would depend on their number."""
    is_gather = traced.node.op_type == "Gather"
    indexed_axes = [traced.axis()] if is_gather else range(traced.dims(_INDICES)[-1])
    dims = traced.dims(_DATA)
    possible = [Place(axis, 1, dims[axis] // size) for axis in indexed_axes if dims[axis] % size == 0]
    if known in possible:
        return [known]
    is_free = known is None or size == 1  # a single row can be moved to any place
    return possible if is_free else []


def _index_places(traced: TracedNode, known: Mapping[int, Place], size: int) -> list[Place]:
    """Where the indices may have the rows. A ScatterND's updates have them at the same place."""
    dims = traced.dims(_INDICES)
    if traced.node.op_type != "Gather":
        dims = dims[:-1]  # the last axis holds the coordinates
    given = list(dict.fromkeys(place for index, place in known.items() if index != _DATA))
    usable = [place for place in given if 0 <= place.axis < len(dims)]
    if size == 1:
        in_front = Place(0, 1, dims[0]) if dims else Place(EXTRA_AXIS)
        return [*usable, in_front]
    if given:
        return usable if len(given) == 1 else []
    possible = []
    for axis, dim in enumerate(dims):
        if dim % size == 0:
            possible += [Place(axis, 1, dim // size), Place(axis, dim // size, 1)]
    return possible


def _stay_in_their_rows(traced: TracedNode, in_data: Place, in_indices: Place, size: int) -> bool:
    """Whether the first row's indices lie inside it, and each other row has the same ones but for its offset."""
    rows = followed_axis_first(traced.trace.content(traced.input(_INDICES)), in_indices, size)
    stride = row_stride(traced, in_data)
    first = rows[0]
    is_on_another_axis = stride == 0
    is_inside = (first >= 0) & (first < stride)
    if not np.all(is_on_another_axis | is_inside):
        return False
    return all(np.array_equal(row, first + number * stride) for number, row in enumerate(rows))
