"""Gelu, in its exact form and its tanh approximation."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from ...graph.polynomial import terms
from ...graph.values import producer
from ...rewriting.formulas import ARITHMETIC, Formulas, is_available
from ..rewrite import Rewrite, Workspace

_MAX_CANDIDATES = 16


@dataclass(frozen=True)
class FuseGelu(Rewrite):
    """Replace either formula for Gelu by the op (opset 20).

    0.5 * x * (1 + Tanh(0.79788 * (x + 0.044715 * x^3)))  ->  Gelu(x, approximate="tanh")
    0.5 * x * (1 + Erf(x / 1.41421))                      ->  Gelu(x)
    """

    def rewrite(self, space: Workspace) -> None:
        for node in space.nodes("Tanh", "Erf"):
            for data in _upstream(node.inputs[0]):
                if _fuse(node, data, space):
                    break


def _upstream(value: ir.Value | None) -> list[ir.Value]:
    """The values that `value` is computed from by arithmetic, nearest first."""
    found = [value]
    for each in found:
        if (node := producer(each, *ARITHMETIC)) and len(found) < _MAX_CANDIDATES:
            found += [source for source in node.inputs if source not in found]
    return [each for each in found if each and not each.is_initializer() and not producer(each, "Constant")]


def _fuse(node: ir.Node, data: ir.Value, space: Workspace) -> bool:
    """True if `data` is the x of a Gelu around `node`, fused or not."""
    formulas = Formulas(data, space)
    x = formulas.name(data)
    inner = formulas.of.get(node.inputs[0])  # type: ignore[arg-type]
    if inner is None:
        return False
    curve = formulas.name(node.outputs[0])
    results = formulas.results(0.5 * x * (1 + curve))
    if not results:
        return False
    tanh = node.op_type == "Tanh"
    wanted = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x) if tanh else math.sqrt(0.5) * x
    if not formulas.matches(inner, wanted):
        found, usual = (
            ", ".join(f"{factor:.7g}" for _, factor in sorted(terms(each).items())) for each in (inner, wanted)
        )
        space.log.declined(node, f"nearly Gelu, but the coefficients inside are {found} instead of {usual}")
    elif is_available(node, "Gelu", 20, space.shapes[data].dtype, space):
        last = results[0].producer()
        assert last is not None
        space.replace(
            last, space.editor.before(last).Gelu(data, approximate="tanh" if tanh else None), change="Gelu fused"
        )
    return True
