"""HardSigmoid and HardSwish, which older exporters spell with a Clip.

HardSigmoid(x) is the line alpha * x + beta, kept between 0 and 1. A line that is kept between 0 and some other top, and
then divided by that top, is one too. HardSwish(x) is x * HardSigmoid(x), with an alpha of 1/6 and a beta of 0.5.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import onnx_ir as ir

from .... import ops
from ....graph.polynomial import terms
from ....graph.values import constant_tensor, producer
from ....rewriting.formulas import FORMULA_OPS, Formulas
from ....rewriting.rules import rule
from ....rewriting.site import Replacement, Site, require
from ..target import FIRST_OPSET, FUSED_TYPES, objection_to

_BOUNDING = ("Clip", "Min", "Max", "Relu")
_SWISH_ALPHA = 1 / 6
_SWISH_BETA = 0.5
_MAX_STEPS = 4  # from x to the line
_MAX_TOP = 1e4  # a higher one is no gate's; Clip's default, for one, is the largest float


class _Clipped(NamedTuple):
    data: ir.Value
    low: float
    high: float


@rule("Clip", "Min", "Max", "HardSigmoid", in_functions=False)
def fuse_hard_swish(site: Site) -> Replacement:
    """Replace a clipped line by HardSigmoid, and x times that by HardSwish (opset 14).

    It matches any arrangement. Other constants give HardSigmoid and Mul.

        x * Clip(x + 3, 0, 6) / 6  ->  HardSwish(x), or x * HardSigmoid(x) below opset 14
        Clip(x + 3, 0, 6) / 6      ->  HardSigmoid(x)
    """
    line = _clipped(site)
    if line is None or line.low != 0 or not 0 < line.high < _MAX_TOP:
        return None
    if not site.has_type(site.node.outputs[0], *FUSED_TYPES):
        return None
    sources = _sources(line.data)
    for data in sources:
        if fused := _fused(site, data, line, times_x=True):
            return fused
    for data in reversed(sources):  # the farthest takes in the most nodes
        if fused := _fused(site, data, line, times_x=False):
            return fused
    return None


def _clipped(site: Site) -> _Clipped | None:
    """What the node keeps between constant bounds. If it sets only one, the node before it may set the other."""
    if site.node.op_type == "HardSigmoid":
        return _Clipped(site.x, 0, 1)
    outer = _bounds(site)
    if outer is None or (math.isfinite(outer.low) and math.isfinite(outer.high)):
        return outer
    before = site.producer(outer.data, *_BOUNDING)
    inner = _bounds(before) if before else None
    if inner is None or inner.low > outer.high or inner.high < outer.low:
        return None
    return _Clipped(inner.data, max(outer.low, inner.low), min(outer.high, inner.high))


def _bounds(site: Site) -> _Clipped | None:
    """Those that one node sets, if they are constant."""
    if site.node.op_type == "Relu":
        return _Clipped(site.x, 0, math.inf)
    if site.node.op_type == "Clip":
        low = site.attribute("min", -math.inf) if site.input(1) is None else site.scalar(site.input(1))
        high = site.attribute("max", math.inf) if site.input(2) is None else site.scalar(site.input(2))
        return None if low is None or high is None else _Clipped(site.x, low, high)
    if len(site.inputs) != 2:
        return None
    for data, other in (site.inputs, site.inputs[::-1]):
        bound = site.scalar(other)
        if bound is not None:
            return _Clipped(data, bound, math.inf) if site.node.op_type == "Max" else _Clipped(data, -math.inf, bound)
    return None


def _sources(value: ir.Value) -> list[ir.Value]:
    """`value`, and those that it comes from by arithmetic with constants, nearest first."""
    found = [value]
    for _ in range(_MAX_STEPS):
        node = producer(found[-1], *ops.ARITHMETIC)
        if node is None:
            break
        variables = [operand for operand in node.inputs if operand and constant_tensor(operand) is None]
        if len(variables) != 1:
            break
        found += variables
    return found


def _fused(site: Site, data: ir.Value, line: _Clipped, times_x: bool) -> ir.Value | None:
    """The fused ops, if `data` is the x of a formula around the node and they are fewer than what they replace."""
    formulas = Formulas(data, site.shapes)
    x = formulas.name(data)
    coefficients = _alpha_and_beta(site, formulas.of.get(line.data), x, line.high)
    if coefficients is None:
        return None
    alpha, beta = coefficients
    gate = formulas.name(site.node.outputs[0]) * (1 / line.high)
    results = formulas.results(x * gate if times_x else gate)
    if not results:
        return None
    result = results[0]

    is_swish_gate = formulas.matches(alpha * x + beta, _SWISH_ALPHA * x + _SWISH_BETA)
    if is_swish_gate:  # without the exporter's rounding
        alpha = _SWISH_ALPHA
        beta = _SWISH_BETA
    is_hard_swish = times_x and is_swish_gate and not objection_to(site, "HardSwish")
    since = FIRST_OPSET["HardSwish"]
    needs_mul = times_x and not (is_hard_swish and site.opset >= since)
    new_nodes = 2 if needs_mul else 1
    replaced = _nodes_between(data, result)
    if len(replaced) <= new_nodes:
        require(not is_hard_swish, f"HardSwish needs opset {since}; put opset{since} before fuse")
        return None
    if _is_read_elsewhere(replaced, result):
        has_nearer_source = not times_x and data is not line.data
        require(has_nearer_source, "a step of its formula is read elsewhere too")
        return None

    site.move_to(result)
    if times_x and not needs_mul:
        site.change = "HardSwish fused"
        return site.op.HardSwish(data)
    site.change = "HardSigmoid fused"
    sigmoid = site.op.HardSigmoid(data, alpha=alpha, beta=beta)
    return site.op.Mul(data, sigmoid) if needs_mul else sigmoid


def _alpha_and_beta(site: Site, line: Any, x: Any, top: float) -> tuple[float, float] | None:
    """Those of the HardSigmoid of x that the node computes, up to the factor `top`. None unless `line` is one in x."""
    if line is None:
        return None
    [linear] = terms(x)
    coefficients = terms(line)
    if coefficients.keys() - {()} != {linear}:
        return None
    slope = site.attribute("alpha", 1 / top)  # only a HardSigmoid has these two
    offset = site.attribute("beta", 0.0)
    return coefficients[linear] * slope, coefficients.get((), 0) * slope + offset


def _is_read_elsewhere(nodes: set[ir.Node], result: ir.Value) -> bool:
    inner = (value for node in nodes for value in node.outputs if value is not result)
    return any(value.is_graph_output() or not nodes.issuperset(value.consumers()) for value in inner)


def _nodes_between(data: ir.Value, result: ir.Value) -> set[ir.Node]:
    nodes: set[ir.Node] = set()
    pending: list[ir.Value | None] = [result]
    for value in pending:
        node = producer(value, *FORMULA_OPS, *_BOUNDING, "HardSigmoid")
        if value is not data and node is not None and node not in nodes:
            nodes.add(node)
            pending += node.inputs
    return nodes
