"""Moves Transposes through the ops between them until they cancel, as in a model that came from TensorFlow.

An op is moved by making it work on transposed tensors. `nodes` says which ops can be, and how. `regions` finds those
that hang together around a Transpose, and chooses the ones to move, with `minimum_cut`. `moving` edits the graph.
"""

from __future__ import annotations

import onnx_ir as ir

from .... import ops
from ....graph.values import describe
from ....rewriting.driver import Rewrite
from ....rewriting.workspace import Workspace
from .moving import move
from .nodes import Order, inverse
from .regions import LayoutRegion

_BOUND_TO_AXES = ("Attention", "LayerNormalization", "RMSNormalization", "RotaryEmbedding")


class FuseTransposes(Rewrite):
    """Let the ops between Transposes work in the other layout, where that leaves fewer Transposes and no more work.

    It covers elementwise ops, Pad, Concat, Slice, Split, reductions, and Softmax from opset 13, as in models from
    TensorFlow. Constants are transposed in the file. A norm or a rotation that a newer opset would fuse keeps its axes.

        Transpose(Relu(Transpose(x, [0, 2, 3, 1]) + bias[8]), [0, 3, 1, 2])  ->  Relu(x + bias[1, 8, 1, 1])
    """

    def rewrite(self, space: Workspace) -> None:
        if space.opset < ops.NUMPY_BROADCASTING_OPSET:
            return
        waiting = _waiting_for_an_opset(space)
        while _move_regions(space, waiting):  # it ends, since each move leaves fewer Transposes
            space.model.graph.sort()


def _waiting_for_an_opset(space: Workspace) -> set[ir.Node]:
    """The nodes at which another opset would fuse an op that needs its axes where they are."""
    log = space.log
    reasons = [reason for reason, wanted in log.wanted.items() if wanted.op_type in _BOUND_TO_AXES]
    described = {name for reason in reasons for name in log.refusals.get(reason, ())}
    return {node for node in space.nodes() if describe(node) in described} if described else set()


def _move_regions(space: Workspace, staying: set[ir.Node]) -> bool:
    """Try the region on either side of each Transpose. True if any was moved."""
    has_moved = False
    tried: set[tuple[ir.Value, Order]] = set()  # a region is the same from each of its Transposes
    for transpose in space.nodes("Transpose"):
        perm = tuple(space.shapes.permutation(transpose) or ())
        for start, order in ((transpose.outputs[0], inverse(perm)), (transpose.inputs[0], perm)):
            if start is None or not order or (start, order) in tried:
                continue
            region = LayoutRegion(space, start, order, staying)
            tried.update(region.orders.items())
            if chosen := region.worth_moving():
                move(space, chosen)
                space.log.changed("node moved past a Transpose", len(chosen))
                has_moved = True
                break
    return has_moved
