"""Spellings of sums, products and other reductions."""

from __future__ import annotations

import numpy as np

from ...graph.dims import all_fixed
from ...ops.axes import REDUCTIONS
from ...rewriting.site import Replacement, Site
from .spelling import spelling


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
