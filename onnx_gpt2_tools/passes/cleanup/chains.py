"""Runs of reshapes, Concats within Concats, and reshapes that a reduction can do itself."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from ... import ops
from ...graph.dims import reshape_target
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
    data = first.inputs[0]
    source = site.dims(data)
    wanted = site.dims(site.node.outputs[0])
    if source is not None and source == wanted:
        return data
    if only_reader(first.outputs[0]) is None:
        return None
    if first.op_type == site.node.op_type == "Unsqueeze" and wanted is not None:
        return site.op.Unsqueeze(data, axes=_axes_of_both(first, site.node, len(wanted), site.shapes))
    if wanted is not None and (target := reshape_target(source, wanted)) is not None:
        return site.op.Reshape(data, target)
    if site.node.op_type == "Reshape" and ignores_input_dims(site.node, site.shapes):
        return site.op.Reshape(data, site.node.inputs[1], **site.node.attributes)
    return None


def _axes_of_both(first: ir.Node, second: ir.Node, rank: int, shapes: Shapes) -> list[int]:
    """The axes that two Unsqueezes add, in a result of this rank."""
    added_last = [axis % rank for axis in _axes(second, shapes)]
    others = [axis for axis in range(rank) if axis not in added_last]
    added_first = [others[axis] for axis in _axes(first, shapes)]
    return sorted(added_first + added_last)


def _axes(node: ir.Node, shapes: Shapes) -> list[int]:
    """Empty if they are left out or not known."""
    return shapes.view(node).integers("axes", 1) or []


def ignores_input_dims(reshape: ir.Node, shapes: Shapes) -> bool:
    """Whether the target can hold no 0 that copies a dim of the input."""
    target = shapes.view(reshape).integers("shape", 1)
    return bool(attribute(reshape, "allowzero")) or (target is not None and 0 not in target)


@cleanup_rule("Concat")
def merge_concats(site: Site) -> None:
    """Join in one step what is joined in several along one axis, and leave out empty constants.

    Concat(Concat(a, b), c)  ->  Concat(a, b, c)
    """
    parts: list[ir.Value | None] = []
    for part in site.inputs:
        inner = _inner_concat(site, part)
        parts += inner.inputs if inner else [part]
    filled = [part for part in parts if not _is_empty_constant(site, part)]
    site.change = "Concats merged"
    site.set_inputs(*(filled or parts))


def _inner_concat(concat: Site, part: ir.Value) -> ir.Node | None:
    """The Concat that makes `part` along the same axis, if nothing else needs it."""
    inner = settled_producer(part, "Concat")
    axis = concat.attribute("axis")
    if inner is None or axis is None or use_count(part) != 1 or only_reader(part) is None:
        return None
    rank = concat.shapes.rank(concat.node.outputs[0]) or 0
    return inner if attribute(inner, "axis") in (axis, axis - rank, axis + rank) else None


def _is_empty_constant(concat: Site, part: ir.Value | None) -> bool:
    if part is None or concat.shapes.tensor(part) is None:
        return False
    return concat.dim(part, concat.attribute("axis", 0)) == 0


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
    reduced = _axes(reduction, site.shapes)
    axes = _axes(site.node, site.shapes)
    if not (rank and reduced and axes) or len(reduced) != len(axes):
        return None
    if {axis % rank for axis in reduced} != {axis % rank for axis in axes}:
        return None
    site.change = f"{site.node.op_type} merged into a reduction"
    changed: dict[str, Any] = {**reduction.attributes, "keepdims": int(keeps)}
    return site.add(reduction.op_type, reduction.inputs, **changed)
