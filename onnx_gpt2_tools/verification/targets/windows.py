"""Tells the feeds on which a pool's window is larger than its input. The standard gives those no result.

ONNX Runtime makes one up, some runtimes make up another, and the rest fail.
"""

from __future__ import annotations

import onnx

from ... import ops
from ...promise import Values
from ...runtime.process import RunFailure
from ..circuit import Node
from ..program import Program, tap

_SHAPE = "onnx_gpt2_tools.shape."  # how the names of the pools' input shapes begin


class Windows:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._pools = [node for node in program.circuit.nodes if node.op in ops.WINDOW_POOLS]
        shapes = [onnx.helper.make_node("Shape", pool.inputs[:1], [_shape_name(pool)]) for pool in self._pools]
        self._shapes = tap(program.circuit, map(_shape_name, self._pools), program.runtime, shapes)

    def fit(self, feed: Values) -> bool:
        try:
            shapes = self._shapes(feed)
        except RunFailure:
            return False
        return all(_fits(pool, shapes[_shape_name(pool)][2:]) for pool in self._pools)

    def answer(self, feed: Values) -> Values:
        """Raises RunFailure, also for a feed that is too small."""
        outputs = self._program.run(feed)
        if not self.fit(feed):
            raise RunFailure("it is smaller than a pool's window")
        return outputs


def _shape_name(pool: Node) -> str:
    return f"{_SHAPE}{pool.index}"


def _fits(pool: Node, sizes: list[int]) -> bool:
    if pool.attributes.get("auto_pad") in (b"SAME_UPPER", b"SAME_LOWER"):
        return True
    rank = len(sizes)
    pads = pool.attributes.get("pads") or [0] * 2 * rank
    dilations = pool.attributes.get("dilations") or [1] * rank
    for axis, kernel in enumerate(pool.attributes.get("kernel_shape", ())):
        span = (kernel - 1) * dilations[axis] + 1
        if span > pads[axis] + sizes[axis] + pads[axis + rank]:
            return False
    return True
