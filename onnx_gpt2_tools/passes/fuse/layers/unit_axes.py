"""Transposes that move no data. They are exact to remove, but show where the heads are until attention is fused."""

from __future__ import annotations

from ....graph.dims import reshape_target
from ....graph.values import RESHAPES, is_op, only_reader
from ....rewriting.rules import rule
from ....rewriting.site import Replacement, Site


@rule("Transpose", in_functions=False)
def fuse_unit_transposes(site: Site) -> Replacement:
    """Turn a Transpose that only moves axes of 1 into a Reshape, which then merges with the one beside it.

    Transpose(Reshape(x, [1, 1, 8]), [0, 2, 1])  ->  Reshape(x, [1, 8, 1])
    """
    [result] = site.node.outputs
    follows = site.producer(site.x, *RESHAPES) and only_reader(site.x)
    if not (follows or is_op(only_reader(result), *RESHAPES)):
        return None
    source, wanted, perm = site.dims(), site.dims(result), site.shapes.permutation(site.node)
    if source is None or wanted is None or perm is None:
        return None
    moved, target = [axis for axis in perm if source[axis] != 1], reshape_target(source, wanted)
    return site.op.Reshape(site.x, target) if moved == sorted(moved) and target is not None else None
