"""Runs of ops that only rearrange a tensor."""

from __future__ import annotations

import onnx_ir as ir

from ...graph.dims import reshape_target
from ...graph.shapes import Shapes
from ...graph.values import attribute, only_reader, producer
from ...rewriting.rules import rule
from ...rewriting.site import Replacement, Site

_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


@rule(*_VIEWS, in_functions=False)
def merge_reshapes(site: Site) -> Replacement:
    """Do a run of Reshape, Flatten, Squeeze and Unsqueeze in one step, or in none.

    Unsqueeze(Unsqueeze(mask, [1]), [2])  ->  Unsqueeze(mask, [1, 2])
    """
    if (first := producer(site.x, *_VIEWS)) is None:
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


@rule("Reshape", "Transpose", in_functions=False)
def merge_transposes(site: Site) -> Replacement:
    """Do two Transposes in one step, or in none, and transpose a batch of matrices without flattening it.

    Transpose(Transpose(k, [0, 2, 1, 3]), [0, 1, 3, 2])  ->  Transpose(k, [0, 2, 3, 1])
    """
    if site.node.op_type == "Reshape":
        site.change = "Reshape-Transpose-Reshape to Transpose"
        return _swap_without_flattening(site)
    if (first := producer(site.x, "Transpose")) is None:
        return None
    inner, outer = site.shapes.permutation(first), site.shapes.permutation(site.node)
    if inner is None or outer is None or len(inner) != len(outer):
        return None
    site.change, perm = "transposes merged", [inner[axis] for axis in outer]
    return first.inputs[0] if perm == sorted(perm) else site.op.Transpose(first.inputs[0], perm=perm)


def _swap_without_flattening(site: Site) -> Replacement:
    """torch.export swaps the last two axes as [B, H, S, D] -> [B * H, S, D] -> [B * H, D, S] -> [B, H, D, S]."""
    transpose = producer(site.x, "Transpose")
    flatten = producer(transpose.inputs[0], "Reshape") if transpose else None
    if transpose is None or flatten is None or attribute(transpose, "perm") not in ([0, 2, 1], (0, 2, 1)):
        return None
    source, flat, wanted = map(site.dims, (flatten.inputs[0], *flatten.outputs, *site.node.outputs))
    flat = flat and site.shapes.symbols.unless_zero(flat)  # else the tensor is empty, and only `wanted` counts
    if not source or not flat or len(source) < 3 or source[-2:] != flat[1:] or wanted != (*source[:-2], *flat[:0:-1]):
        return None
    rank = len(source)
    return site.op.Transpose(flatten.inputs[0], perm=[*range(rank - 2), rank - 1, rank - 2])
