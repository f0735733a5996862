"""Finds the ops that last computed an output, which tell what kind of thing it is.

Behind a product it may be scores, and behind a Sigmoid it is probabilities. Ops that only move, average or scale values
do not change that, so they are looked through.
"""

from __future__ import annotations

import onnx

from ... import ops, protos
from ...protos.functions import flattened

_POINTWISE_CONV = "pointwise Conv"  # one whose kernel is a single pixel, which makes it a product at each
PRODUCTS = ops.bare(ops.PRODUCTS) | {_POINTWISE_CONV}
LINEAR_LAYERS = PRODUCTS | ops.bare(ops.CONVOLUTIONS)

# They hand on the kind of their first input.
_MOVING = ops.RESHAPES | ops.CUTS | ops.GATHERS | ops.CASTS | ops.DROPOUTS | {"Identity", "Transpose"}
_AVERAGING = {"GlobalAveragePool", "ReduceMean", "Resize", "Upsample"}


class LastOps:
    def __init__(self, model: onnx.ModelProto) -> None:
        model = flattened(model)
        self._makers = protos.makers(model)
        self._constants = protos.constants(model)

    def of(self, output: str) -> set[str]:
        """There are several if the output is joined from pieces, or comes from the branches of an If."""
        found: set[str] = set()
        seen: set[str] = set()
        pending = [output]
        while pending:
            name = pending.pop()
            if name in seen or name not in self._makers:
                continue
            seen.add(name)
            node = self._makers[name]
            sources = self._handed_on_from(node, name)
            if sources is None:
                found.add(_POINTWISE_CONV if _is_pointwise_conv(node) else node.op_type)
            else:
                pending += sources
        return found

    def _handed_on_from(self, node: onnx.NodeProto, output: str) -> list[str] | None:
        """The values whose kind this output of the node has. None if the node gives it a kind of its own."""
        if node.op_type == "If":
            place = list(node.output).index(output)
            return [branch.output[place].name for branch in protos.subgraphs(node)]
        if node.op_type in _MOVING or node.op_type in _AVERAGING:
            return node.input[:1]
        computed = [operand for operand in node.input if operand not in self._constants]
        only_scales = node.op_type in ops.ARITHMETIC and len(computed) == 1
        if only_scales or node.op_type == "Concat":
            return computed
        return None


def _is_pointwise_conv(node: onnx.NodeProto) -> bool:
    return node.op_type == "Conv" and set(protos.attributes(node).get("kernel_shape", ())) == {1}
