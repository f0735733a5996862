"""A matrix product and its bias."""

from __future__ import annotations

import onnx_ir as ir

from .... import ops
from ....graph.values import is_dequantised, only_reader
from ....rewriting.rules import rule
from ....rewriting.site import Replacement, Site
from .layer import LAYER_TYPES


@rule("Add", in_functions=False)
def fuse_gemm(site: Site) -> Replacement:
    """Add a bias to a product of two matrices in the same node.

    Add(MatMul(x, w), b)  ->  Gemm(x, w, b)
    """
    if site.opset < ops.NUMPY_BROADCASTING_OPSET:
        return None
    for product, bias in (site.inputs, site.inputs[::-1]):
        matmul = site.producer(product, "MatMul")
        if matmul and _is_bias_of(site, bias, product) and _can_be_gemm(site, matmul):
            site.change = "MatMul and Add to Gemm"
            return site.op.Gemm(*matmul.inputs, bias)
    return None


def _is_bias_of(site: Site, bias: ir.Value, product: ir.Value) -> bool:
    """Whether it is stored, and adding it leaves the product's dims as they are."""
    if not bias.is_initializer():
        return False
    dims = site.dims(product)
    bias_dims = site.dims(bias)
    return dims is not None and bias_dims is not None and site.shapes.symbols.covers(dims, bias_dims)


def _can_be_gemm(add: Site, matmul: Site) -> bool:
    [product] = matmul.node.outputs
    if only_reader(product) is None or matmul.node.graph is not add.node.graph:
        return False
    if any(is_dequantised(value) for value in matmul.inputs):  # a runtime might then round differently
        return False
    are_matrices = all(matmul.shapes.rank(value) == 2 for value in matmul.inputs)
    return are_matrices and matmul.has_type(product, *LAYER_TYPES)
