"""Spellings of sums, products and other reductions."""

from __future__ import annotations

from functools import reduce

import numpy as np
import onnx_ir as ir

from ...graph.dims import all_fixed
from ...ops.axes import REDUCTIONS
from ...rewriting.site import Replacement, Site
from .axes import fixed_length
from .spelling import spelling

_MAX_DET = 3  # rows. The terms grow as their factorial, and cancel ever more.


@spelling("a reduction of nothing as a constant", *sorted(REDUCTIONS), form="empty-reductions")
def of_nothing(site: Site) -> Replacement:
    """An input with fixed dims and no entries is as good as a constant, so the node folds."""
    dims = site.dims()
    if dims is None or not all_fixed(dims) or 0 not in dims or site.constant(site.x) is not None:
        return None
    return site.copy([np.zeros(dims, site.dtype().numpy()), *site.inputs[1:]])


@spelling("MatMul of matrices, not vectors", "MatMul", form="vector-products")
def matrices_only(site: Site) -> Replacement:
    """A vector on the left is one row, and on the right one column."""
    a, b = site.inputs
    added = []
    if site.shapes.rank(a) == 1:
        a = site.op.Unsqueeze(a, axes=[0])
        added.append(-2)
    if site.shapes.rank(b) == 1:
        b = site.op.Unsqueeze(b, axes=[1])
        added.append(-1)
    if not added:
        return None
    product = site.op.MatMul(a, b)
    return site.op.Squeeze(product, axes=[axis + site.rank(product) for axis in added])


@spelling("LpNormalization as a division by the norm", "LpNormalization", writes_out=True)
def lp_normalization(site: Site) -> Replacement:
    """A vector whose norm is 0 becomes zeros."""
    axes = [site.attribute("axis")]
    if site.attribute("p") == 1:
        norm = site.op.ReduceSum(site.op.Abs(site.x), axes=axes)
    else:
        norm = site.op.Sqrt(site.op.ReduceSum(site.op.Mul(site.x, site.x), axes=axes))
    return site.op.Where(site.op.Equal(norm, site.like(0)), site.like(0), site.op.Div(site.x, norm))


@spelling("a small Det as a sum of products", "Det")
def determinant(site: Site) -> Replacement:
    """It is expanded along the first row, and so is each minor."""
    row_axis = site.rank() - 2
    size = fixed_length(site, site.x, row_axis)
    site.require(0 < size <= _MAX_DET, f"only matrices of 1 to {_MAX_DET} rows are written out")
    rows = [site.op.Gather(site.x, row, axis=row_axis) for row in range(size)]
    entries = [[site.op.Gather(row, column, axis=row_axis) for column in range(size)] for row in rows]

    def minor(row: int, columns: list[int]) -> ir.Value:
        if len(columns) == 1:
            return entries[row][columns[0]]
        terms = []
        for place, column in enumerate(columns):
            term = site.op.Mul(entries[row][column], minor(row + 1, columns[:place] + columns[place + 1 :]))
            terms.append(site.op.Neg(term) if place % 2 else term)
        return reduce(site.op.Add, terms)

    return minor(0, list(range(size)))


@spelling("LogSoftmax as Sub and ReduceLogSumExp", "LogSoftmax", writes_out=True)
def log_softmax(site: Site) -> Replacement:
    """A kernel that takes the logarithm of a Softmax gives -inf far below the maximum.

    ONNX's definition does not, but a runtime may know it and fuse it back into that kernel.
    """
    axis = site.attribute("axis")
    site.require(site.source >= 13 or axis in (-1, site.rank() - 1), "before opset 13 it works on several axes at once")
    shifted = site.op.Sub(site.x, site.op.ReduceMax(site.x, axes=[axis]))
    return site.op.Sub(shifted, site.op.ReduceLogSumExp(shifted, axes=[axis]))
