"""Linear layers that flatten their input only because Gemm is two-dimensional."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ...graph.dims import reshape_target
from ...graph.values import attribute, input_at, is_op, only_reader, producer
from ..rewrite import Rewrite, Workspace
from .chains import ignores_input_dims


@dataclass(frozen=True)
class GemmToMatmul(Rewrite):
    """Apply a linear layer to its input as it is, without flattening and restoring it.

    Reshape(Gemm(Reshape(x, [-1, C]), w, b), [B, S, N])  ->  Add(MatMul(x, w), b)
    """

    def rewrite(self, space: Workspace) -> None:
        for node in space.nodes("Gemm", "MatMul"):
            flatten, restore = producer(node.inputs[0], "Reshape", "Flatten"), only_reader(node.outputs[0])
            if not (flatten and restore and is_op(restore, "Reshape") and restore.inputs[0] is node.outputs[0]):
                continue
            if (result := _unflattened(flatten, node, restore, space)) is not None:
                space.replace(restore, result, change=f"Reshape-{node.op_type}-Reshape to MatMul")


def _unflattened(flatten: ir.Node, linear: ir.Node, restore: ir.Node, space: Workspace) -> ir.Value | None:
    shapes, op = space.shapes, space.editor.before(restore)
    data, weight, bias = flatten.inputs[0], linear.inputs[1], input_at(linear, 2)
    source, flat, product, wanted = (
        shapes.dims(each) for each in (data, *flatten.outputs, *linear.outputs, *restore.outputs)
    )
    if not (source and flat and product and wanted) or len(flat) != 2 or shapes.rank(weight) != 2 or len(source) < 2:
        return None
    plain = not attribute(linear, "transA") and attribute(linear, "alpha", 1) == attribute(linear, "beta", 1) == 1
    bias_dims = () if bias is None else shapes.dims(bias)
    if not plain or bias_dims is None or bias_dims[:-1] not in ((), (1,)):
        return None

    natural = (*source[:-1], product[-1])
    reshape_after: list[object] = []
    if source[-1] != flat[-1]:
        target = reshape_target(source, (*wanted[:-1], flat[-1]))
        if target is None or wanted[-1] != product[-1] or len(wanted) < 2:
            return None
        data = op.Reshape(data, target)
    elif len(natural) != len(wanted) or not shapes.symbols.covers(natural, wanted):
        target = reshape_target(natural, wanted)
        if target is None and not ignores_input_dims(restore, shapes):
            return None
        reshape_after = [restore.inputs[1] if target is None else target]

    result = op.MatMul(data, op.Transpose(weight, perm=[1, 0]) if attribute(linear, "transB") else weight)
    space.editor.inherit(result, linear)
    result = result if bias is None else op.Add(result, bias)
    if reshape_after:
        return op.Reshape(result, *reshape_after, **(restore.attributes if target is None else {}))
    return result
