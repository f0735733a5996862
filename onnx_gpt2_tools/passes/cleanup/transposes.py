"""Transposes that follow one another, directly or with a view between them.

A view is a Reshape, Flatten, Squeeze or Unsqueeze: it gives the same entries in the same order, under other dims.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from ... import ops
from ...graph.dims import Dims, reshape_target
from ...graph.values import attribute, only_reader
from ...rewriting.site import Replacement, Site
from .functions import cleanup_rule, settled_producer


@cleanup_rule("Reshape", "Transpose")
def merge_transposes(site: Site) -> Replacement:
    """Do two Transposes in one step, or in none, and transpose a batch of matrices without flattening it.

    The two may have a reshape between them that only splits axes.

        Transpose(Transpose(k, [0, 2, 1, 3]), [0, 1, 3, 2])  ->  Transpose(k, [0, 2, 3, 1])
    """
    if site.node.op_type == "Reshape":
        site.change = "Reshape-Transpose-Reshape to Transpose"
        return _swap_without_flattening(site)
    first = settled_producer(site.x, "Transpose")
    if first is None:
        site.change = "transposes merged across a reshape"
        return _across_view(site)
    inner = site.shapes.permutation(first)
    outer = site.shapes.permutation(site.node)
    if inner is None or outer is None or len(inner) != len(outer):
        return None
    site.change = "transposes merged"
    perm = [inner[axis] for axis in outer]
    return first.inputs[0] if perm == sorted(perm) else site.op.Transpose(first.inputs[0], perm=perm)


def _swap_without_flattening(site: Site) -> Replacement:
    """torch.export swaps the last two axes as [B, H, S, D] -> [B * H, S, D] -> [B * H, D, S] -> [B, H, D, S]."""
    transpose = settled_producer(site.x, "Transpose")
    if transpose is None or tuple(attribute(transpose, "perm", ())) != (0, 2, 1):
        return None
    flatten = settled_producer(transpose.inputs[0], "Reshape")
    if flatten is None:
        return None
    source = site.dims(flatten.inputs[0])
    flat = site.dims(flatten.outputs[0])
    if not source or not flat or len(source) < 3:
        return None
    flat = site.shapes.symbols.unless_zero(flat)  # else the tensor is empty, and only the result's dims count
    *leading, rows, columns = source
    if flat[1:] != (rows, columns) or site.dims(site.node.outputs[0]) != (*leading, columns, rows):
        return None
    rank = len(source)
    return site.op.Transpose(flatten.inputs[0], perm=[*range(rank - 2), rank - 1, rank - 2])


def _across_view(site: Site) -> Replacement:
    """A view that only splits axes, or adds and drops axes of 1, can come before the first of two Transposes."""
    view = settled_producer(site.x, *ops.RESHAPES)
    first = settled_producer(view.inputs[0], "Transpose") if view else None
    if first is None or only_reader(site.x) is None or only_reader(first.outputs[0]) is None:
        return None
    source = site.dims(first.inputs[0])
    before_view = site.dims(first.outputs[0])
    after_view = site.dims(site.x)
    inner = site.shapes.permutation(first)
    outer = site.shapes.permutation(site.node)
    if not (source and before_view and after_view and inner and outer):
        return None
    parts = _parts(before_view, after_view)
    if parts is None:
        return None

    # The view's axes, in the order that they have without the first Transpose.
    order = [axis for source_axis in range(len(inner)) for axis in parts[inner.index(source_axis)]]
    if len(outer) != len(order):
        return None
    data = _viewed(site, first.inputs[0], source, tuple(after_view[axis] for axis in order))
    return None if data is None else site.op.Transpose(data, perm=[order.index(axis) for axis in outer])


def _parts(before: Dims, after: Dims) -> list[list[int]] | None:
    """For each axis of `before`, the axes of `after` that it is split into."""
    if 0 in before:
        return None
    parts = []
    unplaced = list(range(len(after)))
    for dim in before:
        part: list[int] = []
        while math.prod(after[axis] for axis in part) != dim:
            if not unplaced:
                return None
            part.append(unplaced.pop(0))
        parts.append(part)
    if any(after[axis] != 1 for axis in unplaced):
        return None
    parts[-1] += unplaced
    return parts


def _viewed(site: Site, data: ir.Value | None, source: Dims, wanted: Dims) -> ir.Value | None:
    """`data` under other dims, if one node with constant operands can do that."""
    if (target := reshape_target(source, wanted)) is not None:
        return site.op.Reshape(data, target)
    if axes := _added_unit_axes(source, wanted):
        return site.op.Unsqueeze(data, axes=axes)
    if axes := _added_unit_axes(wanted, source):
        return site.op.Squeeze(data, axes=axes)
    return None


def _added_unit_axes(shorter: Dims, longer: Dims) -> list[int]:
    """The axes of 1 that make `longer` of `shorter`. Empty if the two differ in any other way."""
    unmatched = list(shorter)
    added = []
    for axis, dim in enumerate(longer):
        if unmatched[:1] == [dim]:
            unmatched.pop(0)
        elif dim == 1:
            added.append(axis)
        else:
            return []
    return [] if unmatched else added
