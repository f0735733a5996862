"""Transposes that move no data. They are exact to remove, but show where the heads are until attention is fused."""

from __future__ import annotations

from .... import ops
from ....graph.dims import reshape_target
from ....graph.values import is_op, only_reader
from ....rewriting.rules import rule
from ....rewriting.site import Replacement, Site


@rule("Transpose", in_functions=False)
def fuse_unit_transposes(site: Site) -> Replacement:
    """Turn a Transpose that only moves axes of 1 into a Reshape, which then merges with the one beside it.

    Transpose(Reshape(x, [1, 1, 8]), [0, 2, 1])  ->  Reshape(x, [1, 8, 1])
    """
    [result] = site.node.outputs
    follows_reshape = site.producer(site.x, *ops.RESHAPES) and only_reader(site.x)
    leads_to_reshape = is_op(only_reader(result), *ops.RESHAPES)
    if not (follows_reshape or leads_to_reshape):
        return None
    source = site.dims()
    wanted = site.dims(result)
    perm = site.shapes.permutation(site.node)
    if source is None or wanted is None or perm is None:
        return None
    longer_axes = [axis for axis in perm if source[axis] != 1]
    if longer_axes != sorted(longer_axes):
        return None
    target = reshape_target(source, wanted)
    return None if target is None else site.op.Reshape(site.x, target)
