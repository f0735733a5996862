"""A matrix product and its bias."""

from __future__ import annotations

import onnx_ir as ir

from ....graph.values import is_dequantised, only_reader
from ....rewriting.rules import rule
from ....rewriting.site import Replacement, Site


@rule("Add", in_functions=False)
def fuse_gemm(site: Site) -> Replacement:
    """Add a bias to a product of two matrices in the same node.

    Add(MatMul(x, w), b)  ->  Gemm(x, w, b)
    """
    for product, bias in (site.inputs, site.inputs[::-1]):
        matmul = site.producer(product, "MatMul")
        if matmul is None or not bias.is_initializer() or only_reader(product) is None or site.opset < 7:
            continue
        if matmul.node.graph is not site.node.graph or any(is_dequantised(value) for value in matmul.inputs):
            continue
        are_matrices = all(site.shapes.rank(value) == 2 for value in matmul.inputs)
        is_float = site.has_type(product, ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
        dims, bias_dims = site.dims(product), site.dims(bias)
        if are_matrices and is_float and dims and bias_dims is not None and site.shapes.symbols.covers(dims, bias_dims):
            site.change = "MatMul and Add to Gemm"
            return site.op.Gemm(*matmul.inputs, bias)
    return None
