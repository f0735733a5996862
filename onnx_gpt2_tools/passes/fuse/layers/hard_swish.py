"""HardSigmoid and HardSwish, which older exporters spell with a Clip."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from ....graph.polynomial import terms
from ....graph.values import constant_tensor, producer
from ....rewriting.formulas import ARITHMETIC, Formulas
from ....rewriting.rules import rule
from ....rewriting.site import Replacement, Site, require

_SINCE = 14  # the opset of HardSwish
_MAX_STEPS = 4


@rule("Clip", "Min", "Max", "HardSigmoid", in_functions=False)
def fuse_hard_swish(site: Site) -> Replacement:
    """Replace a clipped line by HardSigmoid, and x times that by HardSwish (opset 14).

    x * Clip(x + 3, 0, 6) / 6  ->  HardSwish(x), or x * HardSigmoid(x) below opset 14
    Clip(x + 3, 0, 6) / 6      ->  HardSigmoid(x)
    """
    if (clipped := _clipped(site)) is None or not site.has_type(
        site.node.outputs[0], ir.DataType.FLOAT, ir.DataType.FLOAT16
    ):
        return None
    sources = _sources(clipped[0])
    for is_swish in (True, False):
        for data in sources if is_swish else reversed(sources):  # the farthest takes in the most nodes
            if fused := _fused(site, data, *clipped, is_swish):
                return fused
    return None


def _clipped(site: Site) -> tuple[ir.Value, float] | None:
    """What the node keeps between 0 and a top, and that top."""
    if site.node.op_type == "HardSigmoid":
        return site.x, 1.0
    data, low, high = _bounds(site)
    if not (math.isfinite(low) and math.isfinite(high)) and (
        inner := site.producer(data, "Clip", "Min", "Max", "Relu")
    ):
        data, inner_low, inner_high = _bounds(inner)
        if inner_low > high or inner_high < low:
            return None
        low, high = max(low, inner_low), min(high, inner_high)
    return (data, high) if low == 0 and 0 < high < 1e4 else None


def _bounds(site: Site) -> tuple[ir.Value, float, float]:
    """A node's data, and the bounds that it puts on that. They cross if they are not constant."""
    unknown = site.x, math.inf, -math.inf
    if site.node.op_type == "Relu":
        return site.x, 0, math.inf
    if site.node.op_type == "Clip":
        low = site.attribute("min", -math.inf) if site.input(1) is None else site.scalar(site.input(1))
        high = site.attribute("max", math.inf) if site.input(2) is None else site.scalar(site.input(2))
        return unknown if low is None or high is None else (site.x, low, high)
    for data, other in (site.inputs, site.inputs[::-1]) if len(site.inputs) == 2 else ():
        if (bound := site.scalar(other)) is not None:
            return (data, bound, math.inf) if site.node.op_type == "Max" else (data, -math.inf, bound)
    return unknown


def _sources(value: ir.Value) -> list[ir.Value]:
    """`value`, and those that it comes from by arithmetic with constants, nearest first."""
    found = [value]
    while len(found) <= _MAX_STEPS and (node := producer(found[-1], "Add", "Sub", "Mul", "Div")):
        variables = [operand for operand in node.inputs if operand and constant_tensor(operand) is None]
        if len(variables) != 1:
            break
        found += variables
    return found


def _fused(site: Site, data: ir.Value, line: ir.Value, top: float, is_swish: bool) -> ir.Value | None:
    """The fused ops, if `data` is the x of a formula around the node and they are fewer than what they replace."""
    formulas = Formulas(data, site.shapes)
    x = formulas.name(data)
    if (coefficients := _alpha_and_beta(site, formulas.of.get(line), x, top)) is None:
        return None
    alpha, beta = coefficients
    gate = formulas.name(site.node.outputs[0]) * (1 / top)
    if not (results := formulas.results(x * gate if is_swish else gate)):
        return None
    if is_standard := formulas.matches(alpha * x + beta, x * (1 / 6) + 0.5):
        alpha, beta = 1 / 6, 0.5
    is_hard_swish = is_swish and is_standard
    needs_mul = is_swish and not (is_hard_swish and site.opset >= _SINCE)
    replaced = _nodes_between(data, results[0])
    if len(replaced) <= 1 + needs_mul:
        require(not is_hard_swish, f"HardSwish needs opset {_SINCE}; put opset{_SINCE} before fuse")
        return None
    if _is_read_elsewhere(replaced, results[0]):
        require(not is_swish and data is not line, "a step of its formula is read elsewhere too")
        return None  # a nearer source may do
    site.move_to(results[0])
    if is_swish and not needs_mul:
        site.change = "HardSwish fused"
        return site.op.HardSwish(data)
    site.change, sigmoid = "HardSigmoid fused", site.op.HardSigmoid(data, alpha=alpha, beta=beta)
    return site.op.Mul(data, sigmoid) if needs_mul else sigmoid


def _alpha_and_beta(site: Site, line: Any, x: Any, top: float) -> tuple[float, float] | None:
    """Those of the HardSigmoid of x that the node computes, up to the factor `top`."""
    [key], found = terms(x), terms(line) if line is not None else {}
    if key not in found or not found.keys() <= {key, ()}:
        return None
    slope, offset = site.attribute("alpha", 1 / top), site.attribute("beta", 0.0)
    return found[key] * slope, found.get((), 0) * slope + offset


def _is_read_elsewhere(nodes: set[ir.Node], result: ir.Value) -> bool:
    inner = (value for node in nodes for value in node.outputs if value is not result)
    return any(value.is_graph_output() or not nodes.issuperset(value.consumers()) for value in inner)


def _nodes_between(data: ir.Value, result: ir.Value) -> set[ir.Node]:
    nodes: set[ir.Node] = set()
    pending: list[ir.Value | None] = [result]
    for value in pending:
        node = producer(value, *ARITHMETIC, "Clip", "Min", "Max", "Relu", "HardSigmoid")
        if value is not data and node is not None and node not in nodes:
            nodes.add(node)
            pending += node.inputs
    return nodes
