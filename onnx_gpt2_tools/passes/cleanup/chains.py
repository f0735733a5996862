"""Runs of ops that only rearrange a tensor."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ...graph.dims import reshape_target
from ...graph.shapes import Shapes
from ...graph.values import attribute, only_reader, producer
from ..rewrite import Rewrite, Workspace

_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class MergeReshapes(Rewrite):
    """Do a run of Reshape, Flatten, Squeeze and Unsqueeze in one step, or in none.

    Unsqueeze(Unsqueeze(mask, [1]), [2])  ->  Unsqueeze(mask, [1, 2])
    """

    def rewrite(self, space: Workspace) -> None:
        for node in space.nodes(*_VIEWS):
            first = producer(node.inputs[0], *_VIEWS)
            if first is not None and (merged := _merged_view(first, node, space)) is not None:
                space.replace(node, merged, change="reshapes merged")


def _merged_view(first: ir.Node, second: ir.Node, space: Workspace) -> ir.Value | None:
    shapes, op, data = space.shapes, space.editor.before(second), first.inputs[0]
    source, wanted = shapes.dims(data), shapes.dims(second.outputs[0])
    if source is not None and source == wanted:
        return data
    if only_reader(first.outputs[0]) is None:
        return None
    if first.op_type == second.op_type == "Unsqueeze" and wanted is not None:
        inner, outer = shapes.integers(first, "axes", 1) or [], shapes.integers(second, "axes", 1) or []
        outer = [axis % len(wanted) for axis in outer]
        kept = [axis for axis in range(len(wanted)) if axis not in outer]
        axes = sorted(outer + [kept[axis] for axis in inner])
        return op.Unsqueeze(data, axes) if space.opset >= 13 else op.Unsqueeze(data, axes=axes)
    if wanted is not None and (target := reshape_target(source, wanted)) is not None:
        return op.Reshape(data, target)
    if second.op_type == "Reshape" and ignores_input_dims(second, shapes):
        return op.Reshape(data, second.inputs[1], **second.attributes)
    return None


def ignores_input_dims(reshape: ir.Node, shapes: Shapes) -> bool:
    """Whether the target can hold no 0 that copies a dim of the input."""
    target = shapes.integers(reshape, "shape", 1)
    return bool(attribute(reshape, "allowzero")) or (target is not None and 0 not in target)


@dataclass(frozen=True)
class MergeTransposes(Rewrite):
    """Do two Transposes in one step, or in none, and transpose a batch of matrices without flattening it.

    Transpose(Transpose(k, [0, 2, 1, 3]), [0, 1, 3, 2])  ->  Transpose(k, [0, 2, 3, 1])
    """

    def rewrite(self, space: Workspace) -> None:
        for node in space.nodes("Reshape"):
            if (swapped := _swap_without_flattening(node, space)) is not None:
                space.replace(node, swapped, change="Reshape-Transpose-Reshape to Transpose")
        for node in space.nodes("Transpose"):
            first = producer(node.inputs[0], "Transpose")
            if first is None:
                continue
            inner, outer = permutation(first, space.shapes), permutation(node, space.shapes)
            if inner is None or outer is None or len(inner) != len(outer):
                continue
            perm, data = [inner[axis] for axis in outer], first.inputs[0]
            merged = data if perm == sorted(perm) else space.editor.before(node).Transpose(data, perm=perm)
            space.replace(node, merged, change="transposes merged")


def _swap_without_flattening(restore: ir.Node, space: Workspace) -> ir.Value | None:
    """torch.export swaps the last two axes as [B, H, S, D] -> [B * H, S, D] -> [B * H, D, S] -> [B, H, D, S]."""
    transpose = producer(restore.inputs[0], "Transpose")
    flatten = producer(transpose.inputs[0], "Reshape") if transpose else None
    if transpose is None or flatten is None or attribute(transpose, "perm") not in ([0, 2, 1], (0, 2, 1)):
        return None
    source, flat, wanted = (space.shapes.dims(each) for each in (flatten.inputs[0], *flatten.outputs, *restore.outputs))
    if not source or not flat or len(source) < 3 or source[-2:] != flat[1:] or wanted != (*source[:-2], *flat[:0:-1]):
        return None
    rank = len(source)
    return space.editor.before(restore).Transpose(flatten.inputs[0], perm=[*range(rank - 2), rank - 1, rank - 2])


def permutation(transpose: ir.Node, shapes: Shapes) -> list[int] | None:
    if (perm := attribute(transpose, "perm")) is not None:
        return list(perm)
    rank = shapes.rank(transpose.inputs[0])
    return None if rank is None else list(reversed(range(rank)))
