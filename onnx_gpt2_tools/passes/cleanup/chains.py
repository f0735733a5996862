"""Runs of ops that only rearrange a tensor."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from ... import ops
from ...graph.dims import Dims, reshape_target
from ...graph.shapes import Shapes
from ...graph.values import attribute, only_reader, use_count
from ...rewriting.site import Replacement, Site
from .functions import cleanup_rule, settled_producer


@cleanup_rule(*ops.RESHAPES)
def merge_reshapes(site: Site) -> Replacement:
    """Do a run of Reshape, Flatten, Squeeze and Unsqueeze in one step, or in none.

    Unsqueeze(Unsqueeze(mask, [1]), [2])  ->  Unsqueeze(mask, [1, 2])
    """
    if (first := settled_producer(site.x, *ops.RESHAPES)) is None:
        return None
    site.change = "reshapes merged"
    shapes, op, second, data = site.shapes, site.op, site.node, first.inputs[0]
    source, wanted = shapes.dims(data), shapes.dims(second.outputs[0])
    if source is not None and source == wanted:
        return data
    if only_reader(first.outputs[0]) is None:
        return None
    if first.op_type == second.op_type == "Unsqueeze" and wanted is not None:
        inner, outer = shapes.view(first).integers("axes", 1) or [], shapes.view(second).integers("axes", 1) or []
        outer = [axis % len(wanted) for axis in outer]
        kept = [axis for axis in range(len(wanted)) if axis not in outer]
        return op.Unsqueeze(data, axes=sorted(outer + [kept[axis] for axis in inner]))
    if wanted is not None and (target := reshape_target(source, wanted)) is not None:
        return op.Reshape(data, target)
    if second.op_type == "Reshape" and ignores_input_dims(second, shapes):
        return op.Reshape(data, second.inputs[1], **second.attributes)
    return None


def ignores_input_dims(reshape: ir.Node, shapes: Shapes) -> bool:
    """Whether the target can hold no 0 that copies a dim of the input."""
    target = shapes.view(reshape).integers("shape", 1)
    return bool(attribute(reshape, "allowzero")) or (target is not None and 0 not in target)


@cleanup_rule("Reshape", "Transpose")
def merge_transposes(site: Site) -> Replacement:
    """Do two Transposes in one step, or in none, and transpose a batch of matrices without flattening it.

    Transpose(Transpose(k, [0, 2, 1, 3]), [0, 1, 3, 2])  ->  Transpose(k, [0, 2, 3, 1])
    """
    if site.node.op_type == "Reshape":
        site.change = "Reshape-Transpose-Reshape to Transpose"
        return _swap_without_flattening(site)
    if (first := settled_producer(site.x, "Transpose")) is None:
        site.change = "transposes merged across a reshape"
        return _across_view(site)
    inner, outer = site.shapes.permutation(first), site.shapes.permutation(site.node)
    if inner is None or outer is None or len(inner) != len(outer):
        return None
    site.change, perm = "transposes merged", [inner[axis] for axis in outer]
    return first.inputs[0] if perm == sorted(perm) else site.op.Transpose(first.inputs[0], perm=perm)


def _swap_without_flattening(site: Site) -> Replacement:
    """torch.export swaps the last two axes as [B, H, S, D] -> [B * H, S, D] -> [B * H, D, S] -> [B, H, D, S]."""
    transpose = settled_producer(site.x, "Transpose")
    flatten = settled_producer(transpose.inputs[0], "Reshape") if transpose else None
    if transpose is None or flatten is None or attribute(transpose, "perm") not in ([0, 2, 1], (0, 2, 1)):
        return None
    source, flat, wanted = map(site.dims, (flatten.inputs[0], *flatten.outputs, *site.node.outputs))
    flat = flat and site.shapes.symbols.unless_zero(flat)  # else the tensor is empty, and only `wanted` counts
    if not source or not flat or len(source) < 3 or source[-2:] != flat[1:] or wanted != (*source[:-2], *flat[:0:-1]):
        return None
    rank = len(source)
    return site.op.Transpose(flatten.inputs[0], perm=[*range(rank - 2), rank - 1, rank - 2])


def _across_view(site: Site) -> Replacement:
    """A view that only splits axes, or adds and drops axes of 1, can come before the first of two Transposes."""
    view = settled_producer(site.x, *ops.RESHAPES)
    first = settled_producer(view.inputs[0], "Transpose") if view else None
    if view is None or first is None or only_reader(site.x) is None or only_reader(first.outputs[0]) is None:
        return None
    source, before, after = map(site.dims, (first.inputs[0], first.outputs[0], site.x))
    inner, outer = site.shapes.permutation(first), site.shapes.permutation(site.node)
    if not (source and before and after and inner and outer) or (parts := _parts(before, after)) is None:
        return None
    order = [axis for old in range(len(inner)) for axis in parts[inner.index(old)]]
    if (
        len(outer) != len(order)
        or (data := _viewed(site, first.inputs[0], source, tuple(after[axis] for axis in order))) is None
    ):
        return None
    return site.op.Transpose(data, perm=[order.index(axis) for axis in outer])


def _parts(before: Dims, after: Dims) -> list[list[int]] | None:
    """For each axis of `before`, the axes of `after` that it is split into."""
    parts, left = list[list[int]](), list(range(len(after)))
    for dim in before:
        parts.append([])
        while math.prod(after[axis] for axis in parts[-1]) != dim:
            if not left:
                return None
            parts[-1].append(left.pop(0))
    parts[-1] += left
    return parts if 0 not in before and all(after[axis] == 1 for axis in left) else None


def _viewed(site: Site, data: ir.Value | None, source: Dims, wanted: Dims) -> ir.Value | None:
    """`data` under other dims, if one node with constant operands can do that."""
    if (target := reshape_target(source, wanted)) is not None:
        return site.op.Reshape(data, target)
    grows = len(wanted) > len(source)
    longer, kept = (wanted, list(source)) if grows else (source, list(wanted))
    axes = []
    for axis, dim in enumerate(longer):
        if kept[:1] == [dim]:
            kept.pop(0)
        else:
            axes.append(axis)
    if kept or not axes or any(longer[axis] != 1 for axis in axes):
        return None
    return (site.op.Unsqueeze if grows else site.op.Squeeze)(data, axes=axes)


@cleanup_rule("Concat")
def merge_concats(site: Site) -> None:
    """Join in one step what is joined in several along one axis, and leave out empty constants.

    Concat(Concat(a, b), c)  ->  Concat(a, b, c)
    """
    rank, axis = len(site.dims(site.node.outputs[0]) or ()), site.attribute("axis")
    parts: list[Any] = []
    for part in site.inputs:
        inner = settled_producer(part, "Concat")
        same_axis = inner and axis is not None and attribute(inner, "axis") in (axis, axis - rank, axis + rank)
        parts += inner.inputs if inner and same_axis and use_count(part) == 1 and only_reader(part) else [part]
    filled = [part for part in parts if not (site.shapes.tensor(part) is not None and site.dim(part, axis or 0) == 0)]
    site.change = "Concats merged"
    site.set_inputs(*(filled or parts))


@cleanup_rule("Unsqueeze", "Squeeze")
def merge_reductions(site: Site) -> Replacement:
    """Let a reduction keep or drop its axes itself.

    Unsqueeze(ReduceSum<keepdims=0>(x, [1]), [1])  ->  ReduceSum<keepdims=1>(x, [1])
    """
    reduction = settled_producer(site.x, *ops.REDUCTIONS)
    keeps = site.node.op_type == "Unsqueeze"
    if reduction is None or only_reader(site.x) is None or bool(attribute(reduction, "keepdims", 1)) == keeps:
        return None
    rank = site.shapes.rank(reduction.inputs[0])
    reduced, axes = (site.shapes.view(node).integers("axes", 1) for node in (reduction, site.node))
    if not (rank and reduced and axes) or len(reduced) != len(axes):
        return None
    if {axis % rank for axis in reduced} != {axis % rank for axis in axes}:
        return None
    site.change = f"{site.node.op_type} merged into a reduction"
    changed: dict[str, Any] = {**reduction.attributes, "keepdims": int(keeps)}
    return site.add(reduction.op_type, reduction.inputs, **changed)
