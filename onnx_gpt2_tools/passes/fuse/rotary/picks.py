"""Which entries of its input an op takes, axis by axis."""

from __future__ import annotations

from typing import Any, TypeGuard

import numpy as np
import onnx_ir as ir

from .... import ops
from ....graph.dims import Dim, Dims, all_fixed
from ....graph.shapes import Shapes
from ....graph.values import attribute, constant

PICKING = ops.CUTS | ops.REPEATS | {"Gather", "GatherND", "Transpose"}  # those that `taken_by` knows
MAX_CHANNELS = 2048  # each gets a formula of its own, so longer axes are not followed
Picks = dict[int, Any]  # by axis, counted from the end: the indices, or None where they are unknown


def taken_by(node: ir.Node, output: ir.Value, shapes: Shapes) -> Picks | None:
    """For each axis of its first input that the node changes. None if even the axes are unknown."""
    before = shapes.dims(node.inputs[0]) or ()
    rank = len(before)
    places = {axis: np.arange(dim) for axis, dim in enumerate(before, -rank) if _is_few(dim)}
    axis = attribute(node, "axis", 0) % rank - rank
    match node.op_type:
        case "Slice":
            bounds = shapes.view(node).slice_bounds()
            if bounds is None:
                return None
            return {at - rank: _sliced(places.get(at - rank), cut) for at, cut in bounds.items()}
        case "Split":
            sizes = [(shapes.dims(part) or before)[axis] for part in node.outputs]
            index = node.outputs.index(output)
            start = sum(sizes[:index])
            return {axis: _sliced(places.get(axis), (start, start + sizes[index], 1))}
        case "Gather":
            return {axis: _gathered(places.get(axis), constant(node.inputs[1]))}
        case "GatherND":
            index_dims = shapes.dims(node.inputs[1])
            indexed_axes = rank
            if index_dims and isinstance(index_dims[-1], int):
                indexed_axes = attribute(node, "batch_dims", 0) + index_dims[-1]
            return dict.fromkeys(range(-rank, indexed_axes - rank))
        case "Transpose":
            perm = shapes.permutation(node) or []
            return {at - rank: None for at, old in enumerate(perm) if at != old}
    return _repeated(places, before, shapes.dims(output) or ())


def _is_few(dim: Dim) -> TypeGuard[int]:
    return isinstance(dim, int) and dim <= MAX_CHANNELS


def _sliced(places: np.ndarray | None, cut: Dims) -> np.ndarray | None:
    """`cut` is a start, an end and a step."""
    if places is None or not all_fixed(cut) or cut[2] <= 0:
        return None
    return places[slice(*cut)]


def _gathered(places: np.ndarray | None, indices: np.ndarray | None) -> np.ndarray | None:
    if places is None or indices is None or indices.ndim > 1:
        return None
    is_inside = (-len(places) <= indices) & (indices < len(places))
    return indices if is_inside.all() else None


def _repeated(places: Picks, before: Dims, after: Dims) -> Picks:
    """By Expand or Tile."""
    picks: Picks = {}
    for axis, dim in enumerate(after, -len(after)):
        is_new = axis < -len(before)
        if is_new or dim != before[axis]:
            picks[axis] = np.resize(places[axis], dim) if axis in places and _is_few(dim) else None
    return picks
