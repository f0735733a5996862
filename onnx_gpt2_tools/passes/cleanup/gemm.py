"""Linear layers that flatten their input only because Gemm is two-dimensional."""

from __future__ import annotations

import onnx_ir as ir

from ...graph.dims import Dims, reshape_target
from ...graph.shapes import Shapes
from ...graph.values import attribute, input_at, only_reader
from ...rewriting.site import Replacement, Site
from .chains import ignores_input_dims
from .functions import cleanup_rule, settled_producer


@cleanup_rule("Reshape")
def gemm_to_matmul(site: Site) -> Replacement:
    """Apply a linear layer to its input as it is, without flattening and restoring it.

    Reshape(Gemm(Reshape(x, [-1, C]), w, b), [B, S, N])  ->  Add(MatMul(x, w), b)
    """
    linear = settled_producer(site.x, "Gemm", "MatMul")
    if linear is None or only_reader(site.x) is None:
        return None
    flatten = settled_producer(linear.inputs[0], "Reshape", "Flatten")
    if flatten is None or not _is_product_and_bias(linear, site.shapes):
        return None
    data = flatten.inputs[0]
    source = site.dims(data)
    flat = site.dims(flatten.outputs[0])
    product = site.dims(site.x)
    wanted = site.dims(site.node.outputs[0])
    if not (source and flat and product and wanted) or len(flat) != 2 or len(source) < 2:
        return None

    site.change = f"Reshape-{linear.op_type}-Reshape to MatMul"
    if source[-1] == flat[-1]:
        return _restored(site, _layer(site, linear, data), (*source[:-1], product[-1]), wanted)
    # The flattening also joins axes, as it does heads.
    target = reshape_target(source, (*wanted[:-1], flat[-1]))
    if target is None or wanted[-1] != product[-1] or len(wanted) < 2:
        return None
    return _layer(site, linear, site.op.Reshape(data, target))


def _is_product_and_bias(linear: ir.Node, shapes: Shapes) -> bool:
    """Whether it computes x @ w + b, with a matrix w and the same b for every row."""
    bias = input_at(linear, 2)
    bias_dims = () if bias is None else shapes.dims(bias)
    unscaled = not attribute(linear, "transA") and attribute(linear, "alpha", 1) == attribute(linear, "beta", 1) == 1
    return unscaled and shapes.rank(linear.inputs[1]) == 2 and bias_dims is not None and bias_dims[:-1] in ((), (1,))


def _layer(site: Site, linear: ir.Node, data: ir.Value | None) -> ir.Value:
    weight = linear.inputs[1]
    bias = input_at(linear, 2)
    if attribute(linear, "transB"):
        weight = site.op.Transpose(weight, perm=[1, 0])
    result = site.op.MatMul(data, weight)
    site.space.editor.inherit(result, linear)
    return result if bias is None else site.op.Add(result, bias)


def _restored(site: Site, result: ir.Value, natural: Dims, wanted: Dims) -> Replacement:
    """`result`, whose dims are `natural`, in the dims that the last Reshape gave."""
    if site.shapes.symbols.is_no_smaller(natural, wanted):
        return result
    if (target := reshape_target(natural, wanted)) is not None:
        return site.op.Reshape(result, target)
    return site.copy([result, site.input(1)]) if ignores_input_dims(site.node, site.shapes) else None
