"""Gelu, in its exact form and its tanh approximation."""

from __future__ import annotations

import math

import onnx_ir as ir

from ...graph.polynomial import terms
from ...rewriting.formulas import Formulas, subjects
from ...rewriting.rules import rule
from ...rewriting.site import Replacement, Site, decline
from .sharing import require_unshared
from .target import require_op


@rule("Tanh", "Erf", in_functions=False)
def fuse_gelu(site: Site) -> Replacement:
    """Replace either formula for Gelu by the op (opset 20).

    It matches any arrangement, with coefficients that are right to about six digits.

        0.5 * x * (1 + Tanh(0.79788 * (x + 0.044715 * x^3)))  ->  Gelu(x, approximate="tanh")
        0.5 * x * (1 + Erf(x / 1.41421))                      ->  Gelu(x)
    """
    site.change = "Gelu fused"
    return next(filter(None, (_gelu_of(data, site) for data in subjects(site.x))), None)


def _gelu_of(data: ir.Value, site: Site) -> ir.Value | None:
    """The fused op, if `data` is the x of a Gelu around the node."""
    formulas = Formulas(data, site.shapes)
    x = formulas.name(data)
    if (inner := formulas.of.get(site.x)) is None:
        return None
    curve = formulas.name(site.node.outputs[0])
    if not (results := formulas.results(0.5 * x * (1 + curve))):
        return None
    tanh = site.node.op_type == "Tanh"
    wanted = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x) if tanh else math.sqrt(0.5) * x
    if not formulas.matches(inner, wanted):
        decline(
            f"nearly Gelu, but the coefficients inside are {_coefficients(inner)} instead of {_coefficients(wanted)}"
        )
    require_unshared("Gelu", data, results[0])
    require_op(site, "Gelu", site.shapes[data].dtype)
    site.move_to(results[0])
    return site.op.Gelu(data, approximate="tanh" if tanh else None)


def _coefficients(formula: object) -> str:
    return ", ".join(f"{factor:.7g}" for _, factor in sorted(terms(formula).items()))
