"""Gives new sizes to the nodes that state them: the dims of a Reshape and its like, and the bounds of a Slice.

A `Size` is a number, or a tensor that computes one at run time. `build` adds the nodes that such tensors need.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from .... import ops
from ....errors import RefusedError
from ....graph.dims import all_fixed
from ....graph.values import attribute, constant
from .building import Building, Size
from .traced_node import TracedNode

SLICE_INPUTS_OPSET = 10  # before it, a Slice's bounds are attributes
_FAR_BOUND = 2**31 - 1  # "to the end" is written as the largest int32 or int64


class SliceBounds(NamedTuple):
    """On one axis."""

    start: Size
    end: Size
    step: int = 1


LAST_ENTRY = SliceBounds(-1, 2**63 - 1)


def is_an_end_of_any_axis(bound: int) -> bool:
    """Whether a Slice's bound means the very start or the very end, however long the axis is."""
    return bound == 0 or abs(bound) >= _FAR_BOUND


def resize(build: Building, node: ir.Node, sizes: Sequence[Size], source: Sequence[Size] = ()) -> None:
    """Make a node give an output of these sizes. `source` has the dims of its input, if they are known.

    The node must either state its output's dims, as an Expand does, or only reshape. Then it becomes a Reshape.
    """
    if node.op_type in ops.RESULT_DIMS_INPUT and node.op_type != "Reshape":
        axes = attribute(node, "axes", range(len(sizes)))  # a Resize may state only some
        build.set_input(node, ops.RESULT_DIMS_INPUT[node.op_type], build.vector([sizes[axis] for axis in axes]))
    elif 0 in sizes:  # the node keeps its `allowzero`, which says what a 0 means
        build.set_input(node, 1, build.vector(sizes))
    else:
        build.become(node, "Reshape", [node.inputs[0], build.reshape_target(sizes, source)])


def slice_bounds(build: Building, traced: TracedNode) -> dict[int, SliceBounds]:
    """By axis, for each that a Slice names."""
    axes = traced.sliced_axes()
    if "starts" in traced.node.attributes:
        listed = zip(axes, traced.attribute("starts"), traced.attribute("ends"))
        return {axis: SliceBounds(start, end) for axis, start, end in listed}
    starts = _as_int64(build, traced, 1)
    ends = _as_int64(build, traced, 2)
    steps = traced.slice_steps()
    return {
        axis: SliceBounds(build.entry(starts, index), build.entry(ends, index), steps[axis])
        for index, axis in enumerate(axes)
    }


def _as_int64(build: Building, traced: TracedNode, index: int) -> ir.Value:
    """Computed bounds may be int32, which cannot be joined with other sizes. Constant ones are read as numbers."""
    value = traced.input(index)
    if constant(value) is not None or traced.trace.content(value).dtype == np.int64:
        return value
    return build.op.Cast(value, to=int(ir.DataType.INT64))


def set_slice_bounds(build: Building, node: ir.Node, bounds: Mapping[int, SliceBounds]) -> None:
    """Make a Slice cut these axes, and no others."""
    if not bounds:
        build.become(node, "Identity", node.inputs[:1])
        return
    axes = list(bounds)
    starts, ends, steps = zip(*bounds.values())
    if build.opset >= SLICE_INPUTS_OPSET:
        settings = [build.vector(numbers) for numbers in (starts, ends, axes, steps)]
        build.become(node, "Slice", [node.inputs[0], *settings])
    elif all_fixed([*starts, *ends]):
        for name, numbers in {"starts": starts, "ends": ends, "axes": axes}.items():
            node.attributes[name] = ir.AttrInt64s(name, numbers)
    else:
        raise RefusedError(
            f"it would need a Slice with computed bounds, which opset {build.opset} lacks. Put opset11 first."
        )
