"""Which entries of its input an op takes, axis by axis."""

from __future__ import annotations

from typing import Any, TypeGuard

import numpy as np
import onnx_ir as ir

from ...graph.dims import Dim, Dims, all_fixed
from ...graph.shapes import Shapes
from ...graph.values import attribute, constant

PICKING = ("Slice", "Split", "Gather", "GatherND", "Concat", "Expand", "Tile", "Transpose")
MAX_CHANNELS = 2048
Picks = dict[int, Any]  # by axis, counted from the end: the indices, or None where they are unknown


def taken_by(node: ir.Node, output: ir.Value, shapes: Shapes) -> Picks | None:
    """For each axis of its first input that the node changes. None if even the axes are unknown."""
    before, after = shapes.dims(node.inputs[0]) or (), shapes.dims(output) or ()
    rank = len(before)
    places = {axis: np.arange(dim) for axis, dim in enumerate(before, -rank) if _is_few(dim)}
    axis = attribute(node, "axis", 0) % rank - rank
    match node.op_type:
        case "Slice":
            bounds = shapes.view(node).slice_bounds()
            return bounds and {at - rank: _sliced(places.get(at - rank), cut) for at, cut in bounds.items()}
        case "Split":
            sizes = [(shapes.dims(part) or before)[axis] for part in node.outputs]
            index = node.outputs.index(output)
            return {axis: _sliced(places.get(axis), (sum(sizes[:index]), sum(sizes[: index + 1]), 1))}
        case "Gather":
            return {axis: _gathered(places.get(axis), constant(node.inputs[1]))}
        case "GatherND":
            depth = (shapes.dims(node.inputs[1]) or [None])[-1]
            reach = depth + attribute(node, "batch_dims", 0) if isinstance(depth, int) else rank
            return dict.fromkeys(range(-rank, reach - rank))
        case "Transpose":
            return {at - rank: None for at, old in enumerate(shapes.permutation(node) or []) if at != old}
    return _repeated(places, before, after)


def _is_few(dim: Dim) -> TypeGuard[int]:
    return isinstance(dim, int) and dim <= MAX_CHANNELS


def _sliced(places: np.ndarray | None, cut: Dims) -> np.ndarray | None:
    return places[slice(*cut)] if places is not None and all_fixed(cut) and cut[2] > 0 else None


def _gathered(places: np.ndarray | None, indices: np.ndarray | None) -> np.ndarray | None:
    if places is None or indices is None or indices.ndim > 1:
        return None
    return indices if np.isin(indices, [places, ~places]).all() else None


def _repeated(places: Picks, before: Dims, after: Dims) -> Picks:
    """By Expand or Tile."""
    grown = {at: after[at] for at in range(-len(after), 0) if at < -len(before) or after[at] != before[at]}
    return {at: np.resize(places[at], dim) if at in places and _is_few(dim) else None for at, dim in grown.items()}
