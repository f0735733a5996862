"""Layer normalisation, as PyTorch, Keras and Flax spell it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph.dims import Dims, all_fixed
from ...graph.shapes import Shapes
from ...graph.values import attribute, is_op, scalar
from ...rewriting.formulas import Formulas
from ...rewriting.rules import rule
from ...rewriting.site import Replacement, Site, require
from .target import require_op


@rule("ReduceMean", in_functions=False)
def fuse_layer_norm(site: Site) -> Replacement:
    """Replace the formula for layer normalisation by the op (opset 17).

    (x - mean(x)) / Sqrt(variance(x) + 1e-5) * g + b  ->  LayerNormalization(x, g, b, epsilon=1e-5)
    """
    data, shapes, axes = site.x, site.shapes, _axes(site.node, site.shapes)
    if axes is None:
        return None
    formulas = Formulas(data, shapes)
    x, mean = formulas.name(data), formulas.name(site.node.outputs[0])
    if (variance := _name_variance(formulas, x, mean, axes, shapes)) is None:
        return None
    inverse = formulas.new_symbol()
    epsilon = _name_deviation(formulas, variance, inverse)
    match = _longest_match(formulas, (x - mean) * inverse, site, axes)
    require(
        epsilon is not None and match, "nearly LayerNormalization, but it does not divide by Sqrt(variance + epsilon)"
    )
    require(axes == list(range(-len(axes), 0)), "nearly LayerNormalization, but not over the last axes")
    result, *weights = match
    require_op(site, "LayerNormalization", 17, shapes[data].dtype or next((value.dtype for value in weights), None))
    if not weights:
        covered: Any = (site.dims() or ())[axes[0] :]
        require(covered and all_fixed(covered), "LayerNormalization needs a scale, whose size is not known here")
        weights = [site.like(np.ones(covered))]
    site.change = "LayerNormalization fused"
    site.move_to(result)
    return site.op.LayerNormalization(data, *weights, axis=axes[0], epsilon=epsilon)


def _axes(mean: ir.Node, shapes: Shapes) -> list[int] | None:
    """Counted from the end, if the mean keeps its dims."""
    axes, rank = shapes.view(mean).integers("axes", 1), shapes.rank(mean.inputs[0])
    if not axes or not attribute(mean, "keepdims", 1) or (rank is None and max(axes) >= 0):
        return None
    return sorted(axis if axis < 0 else axis - (rank or 0) for axis in axes)


def _means_of(formulas: Formulas, wanted: Any, axes: list[int], shapes: Shapes) -> Iterator[ir.Value]:
    for value in formulas.find(wanted):
        yield from (
            node.outputs[0] for node in value.consumers() if is_op(node, "ReduceMean") and _axes(node, shapes) == axes
        )


def _name_deviation(formulas: Formulas, variance: Any, inverse: Any) -> float | None:
    """Find the root of variance + epsilon, and give its inverse the symbol `inverse`. Returns epsilon."""
    for value, found in list(formulas.of.items()):
        epsilon = found - variance
        for node in value.consumers() if isinstance(epsilon, int | float) and epsilon >= 0 else ():
            power = 0.5 if is_op(node, "Sqrt") else scalar(node.inputs[1]) if is_op(node, "Pow") else None
            if power == 0.5:
                formulas.name_inverse(node.outputs[0], inverse)
            elif power == -0.5:
                formulas.name(node.outputs[0], inverse)
            else:
                continue
            return float(epsilon)
    return None


def _name_variance(formulas: Formulas, x: Any, mean: Any, axes: list[int], shapes: Shapes) -> Any:
    if spread := next(_means_of(formulas, (x - mean) * (x - mean), axes, shapes), None):
        return formulas.name(spread)
    square = next(_means_of(formulas, x * x, axes, shapes), None)
    return square and formulas.name(square) - mean * mean


def _longest_match(formulas: Formulas, normalised: Any, site: Site, axes: list[int]) -> list[ir.Value]:
    """The result, then its scale and bias as far as it has them. Empty if there is none."""
    shapes, dims = site.shapes, site.dims()
    weights = {
        key: value
        for key, value in formulas.weights.items()
        if _spans(value, dims and dims[axes[0] :], len(axes), len(dims or axes), shapes)
        and shapes[site.x].dtype in (None, shapes[value].dtype)
    }
    options = [(normalised * g + b, [weights[g], weights[b]]) for g in weights for b in weights]
    options += [(normalised * g, [weights[g]]) for g in weights] + [(normalised, [])]
    return next(([found[0], *used] for formula, used in options if (found := formulas.results(formula))), [])


def _spans(weight: ir.Value, covered: Dims | None, count: int, rank: int, shapes: Shapes) -> bool:
    """Whether `weight` has one value for each position in the normalised dims."""
    dims = shapes.dims(weight)
    if dims is None or not count <= len(dims) <= rank or any(dim != 1 for dim in dims[:-count]):
        return False
    # Against a dynamic dim, any size but 1 has to be the dim's own.
    return all(
        ours == theirs or (ours != 1 and not isinstance(theirs, int))
        for ours, theirs in zip(dims[-count:], covered or [None] * count)
    )
