"""A Slice of a Slice."""

from __future__ import annotations

import onnx_ir as ir

from ...graph.shapes import Shapes
from ...graph.values import is_op
from ...rewriting.site import Replacement, Site
from ...rewriting.workspace import is_settled
from .functions import cleanup_rule, settled_producer

Cut = tuple[int, int, int]  # start, end and step
_BOUNDS_AS_INPUTS_OPSET = 10
_END = 2**63 - 1
_FAR = 2**31 - 1  # exporters write "to the end" as the largest int32 or int64


@cleanup_rule("Slice")
def merge_slices(site: Site) -> Replacement:
    """Do two Slices with constant bounds in one step.

    It leaves a first Slice that others need, and two cuts of one axis that compose only at some sizes.

        Slice(Slice(x, [0], [3], [1]), [1], [9], [2])  ->  Slice(x, [0, 1], [3, 9], [1, 2])
    """
    first = settled_producer(site.x, "Slice")
    if first is None or site.x.is_graph_output():
        return None
    cuts = _merged(first, site.node, site.shapes)
    if cuts is None:
        return None
    if any(_merged(first, reader, site.shapes) is None for reader in site.x.consumers()):
        return None  # the first would stay
    site.change = "Slices merged"
    axes = sorted(cuts)
    starts, ends, steps = (list(column) for column in zip(*(cuts[axis] for axis in axes)))
    if site.opset < _BOUNDS_AS_INPUTS_OPSET:
        return site.op.Slice(first.inputs[0], starts=starts, ends=ends, axes=axes)
    return site.op.Slice(first.inputs[0], starts, ends, axes, steps if set(steps) != {1} else None)


def _merged(first: ir.Node, second: ir.Node, shapes: Shapes) -> dict[int, Cut] | None:
    if not (is_op(second, "Slice") and is_settled(second) and second.inputs[0] is first.outputs[0]):
        return None
    inner = _cuts(first, shapes)
    outer = _cuts(second, shapes)
    if not inner or not outer or len({axis < 0 for axis in (*inner, *outer)}) > 1:
        return None  # without the rank, axes that count from either end may be the same
    dims = shapes.dims(first.inputs[0])
    cuts = inner | outer
    for axis in inner.keys() & outer.keys():
        size = dims[axis] if dims else None
        cut = _composed(inner[axis], outer[axis], size if isinstance(size, int) else None)
        if cut is None:
            return None
        cuts[axis] = cut
    return cuts


def _cuts(node: ir.Node, shapes: Shapes) -> dict[int, Cut] | None:
    """By axis, if all are constant."""
    view = shapes.view(node)
    rank = shapes.rank(node.inputs[0])
    starts = view.integers("starts", 1)
    ends = view.integers("ends", 2)
    axes = view.integers("axes", 3)
    steps = view.integers("steps", 4)
    if starts is None or ends is None or axes is None or steps is None:
        return None
    cuts = zip(axes or range(len(starts)), zip(starts, ends, steps or [1] * len(starts)))
    return {axis % rank if rank else axis: cut for axis, cut in cuts}


def _composed(inner: Cut, outer: Cut, size: int | None) -> Cut | None:
    """Two forward cuts of one axis as one, if that holds at every size that the axis may have."""
    start, end, step = inner
    second_start, second_end, second_step = outer
    if not (0 < step < _FAR and 0 < second_step < _FAR):
        return None
    if size is not None:
        kept = range(size)[slice(*inner)][slice(*outer)]
        return (kept.start, kept.stop, kept.step) if kept else (0, 0, 1)
    if not (0 <= start < _FAR and 0 <= second_start < _FAR):
        return None
    if 0 <= second_end < _FAR:
        if end < 0:
            return None
        end = min(end, start + second_end * step)
    elif second_end < 0:
        if step != 1 or 0 <= end < _FAR:
            return None
        end = max(-_END, min(end, 0) + second_end)
    return start + second_start * step, end, step * second_step
