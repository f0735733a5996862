"""How large the integers in a tensor can be, if they come from constants, sizes and masks.

A *bound* is a polynomial in the free dims that no entry exceeds in absolute value. Since a free dim has no limit of its
own, one is assumed: see MAX_SIZE.
"""

from __future__ import annotations

import math

import onnx_ir as ir
from onnx_ir import DataType as T

from ...graph.dims import Dim
from ...graph.polynomial import symbol, terms
from ...graph.values import is_op
from ...ops.moving import MOVES_OF_FIRST_INPUT
from ...rewriting.site import Site

MAX_SIZE = 2**24  # of a free dim, or a product of some. It leaves a factor of 128 for the arithmetic on them.
_INT32_LIMIT = 2**31
_MAX_DEPTH = 32  # of nodes to look back, so that Python's stack holds
_SIZE = symbol(0)  # any free dim, or product of them
# No result of these is larger than the sum of the inputs.
_AT_MOST_THE_SUM = ("Abs", "Add", "Cast", "Clip", "Concat", "Div", "Max", "Min", "Mod", "Neg", "Range", "Sub", "Where")


def fits_int32(site: Site, value: ir.Value) -> bool:
    bound = _bound(site, value, _MAX_DEPTH)
    if bound is None:
        return False
    largest = sum(factor * MAX_SIZE if dims else factor for dims, factor in terms(bound).items())
    return largest < _INT32_LIMIT


def _bound(site: Site, value: ir.Value, depth: int) -> Dim | None:
    """None if nothing is known. Each is worked out once, however many paths lead to its value."""
    key = ("bound", value)
    if key not in site.space.shared:
        site.space.shared[key] = [_new_bound(site, value, depth)]
    return site.space.shared[key][0]


def _new_bound(site: Site, value: ir.Value, depth: int) -> Dim | None:
    if site.has_type(value, T.BOOL):
        return 1
    if not site.is_integer(value):
        return None
    if (array := site.constant(value)) is not None:
        return max(int(array.max(initial=0)), -int(array.min(initial=0)))
    if (content := site.shapes[value].content) is not None:
        return sum(_absolute(entry) for entry in content.flat)
    if (width := site.dtype(value).bitwidth) < 32:
        return 2**width

    node = value.producer()
    if node is None or not depth:
        return None
    if is_op(node, "CumSum", "ReduceSum"):
        return _bound_of_total(site, node.inputs[0], depth - 1)
    if not is_op(node, "Mul", *_AT_MOST_THE_SUM, *MOVES_OF_FIRST_INPUT):
        return None
    sources = node.inputs[:1] if node.op_type in MOVES_OF_FIRST_INPUT else node.inputs
    bounds = []
    for source in filter(None, sources):
        if (bound := _bound(site, source, depth - 1)) is None:
            return None
        bounds.append(bound)
    return _absolute(math.prod(bounds) if node.op_type == "Mul" else sum(bounds))


def _bound_of_total(site: Site, summed: ir.Value | None, depth: int) -> Dim | None:
    """Of a sum of any of its entries, such as a count of a mask's tokens."""
    assert summed is not None
    bound = _bound(site, summed, depth)
    dims = site.dims(summed)
    if bound is None or dims is None:
        return None
    return _absolute(bound * math.prod(dims))


def _absolute(dim: Dim) -> Dim:
    return sum(abs(factor) * _SIZE if dims else abs(factor) for dims, factor in terms(dim).items())
