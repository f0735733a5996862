"""Layer and RMS normalisation, as PyTorch, Keras and Flax spell them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph.dims import Dims, all_fixed
from ...graph.polynomial import terms
from ...graph.shapes import Shapes
from ...graph.values import attribute, is_op, producer, scalar
from ...rewriting.driver import apply_and_log
from ...rewriting.formulas import Formulas, subjects
from ...rewriting.rules import rule
from ...rewriting.site import Replacement, Site, decline, require
from .target import require_float, require_op, require_unshared, shared_step

Match = list[ir.Value]  # the result, then its scale and bias as far as it has them
_SINCE = {"LayerNormalization": 17, "RMSNormalization": 23}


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
    matches = _longest_matches(formulas, (x - mean) * inverse, data, axes, shapes, with_bias=True)
    if epsilon is None or not matches:
        decline("nearly LayerNormalization, but it does not divide by Sqrt(variance + epsilon)")
    return _replace_all(site, "LayerNormalization", data, matches, axes, epsilon)


@rule("ReduceMean", "ReduceSum", in_functions=False)
def fuse_rms_norm(site: Site) -> Replacement:
    """Replace the formula for RMS normalisation by the op (opset 23), with the casts around it.

    x / Sqrt(mean(x^2) + 1e-6) * g  ->  RMSNormalization(x, g, epsilon=1e-6)
    """
    if (axes := _axes(site.node, site.shapes)) is None or not producer(site.x, "Pow", "Mul", "Cast"):
        return None
    readings = [reading for data in subjects(site.x)[1:] if (reading := _as_rms_norm(site, data, axes))]
    if not readings:
        return None
    # Of x and its widened copy, take x unless only the copy has the type of the scale.
    data, matches, epsilon = max(reversed(readings), key=lambda reading: max(map(len, reading[1]), default=0))
    require(matches, "nearly RMSNormalization, but it does not divide by Sqrt(mean square + epsilon)")
    return _replace_all(site, "RMSNormalization", data, matches, axes, epsilon)


def _as_rms_norm(site: Site, data: ir.Value, axes: list[int]) -> tuple[ir.Value, list[Match], float] | None:
    """The subject, its longest matches and epsilon, if the root of its mean square is taken."""
    formulas = Formulas(data, site.shapes)
    x = formulas.name(data)
    if not formulas.matches(formulas.of.get(site.x), x * x) or _is_centred(data, axes, site.shapes):
        return None
    sizes: Any = [site.dim(data, axis) for axis in axes] if is_op(site.node, "ReduceSum") else []
    if not all_fixed(sizes):
        return None
    mean_square, inverse = formulas.new_symbol(), formulas.new_symbol()
    formulas.name(site.node.outputs[0], mean_square * math.prod(sizes))
    if (epsilon := _name_deviation(formulas, mean_square, inverse)) is None:
        return None
    return data, _longest_matches(formulas, x * inverse, data, axes, site.shapes, with_bias=False), epsilon


def _is_centred(data: ir.Value, axes: list[int], shapes: Shapes) -> bool:
    """Then it is part of a layer norm, which was left for a reason of its own."""
    node = producer(data, "Cast")
    difference = producer(node.inputs[0] if node else data, "Sub")
    mean = producer(difference.inputs[1], "ReduceMean") if difference else None
    return bool(difference and mean and mean.inputs[0] is difference.inputs[0] and _axes(mean, shapes) == axes)


def _replace_all(
    site: Site, op_type: str, data: ir.Value, matches: list[Match], axes: list[int], epsilon: float
) -> ir.Value:
    """Norms of one tensor, with scales of their own, share all their other steps once the graph is cleaned."""
    require(axes == list(range(-len(axes), 0)), f"nearly {op_type}, but not over the last axes")
    require_unshared(op_type, data, *(match[0] for match in matches))
    dtype = require_float(op_type, site.shapes[data].dtype or next((value.dtype for value in matches[0][1:]), None))
    covered: Any = (site.dims(data) or ())[axes[0] :]
    has_size = len(matches[0]) > 1 or (covered and all_fixed(covered))
    require(has_size, f"{op_type} needs a scale, whose size is not known here")
    require_op(site, op_type, _SINCE[op_type], dtype)

    def build(match: Match, site: Site) -> ir.Value:
        site.change = f"{op_type} fused"
        site.move_to(match[0])
        weights: list[Any] = [*match[1:]] or [np.ones(covered, dtype.numpy())]
        return site.add(op_type, [data, *weights], axis=axes[0], epsilon=epsilon)[0]

    for match in matches[1:]:
        apply_and_log(partial(build, match), site.space, site.node)
    return build(matches[0], site)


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
        epsilon = terms(found).get((), 0)
        for node in value.consumers() if epsilon >= 0 and formulas.matches(found - epsilon, variance) else ():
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


def _longest_matches(
    formulas: Formulas, normalised: Any, data: ir.Value, axes: list[int], shapes: Shapes, with_bias: bool
) -> list[Match]:
    """Those that take in the most, and leave no step that something else needs. Else the shortest, if there is one."""
    dims = shapes.dims(data)
    weights = {
        key: value
        for key, value in formulas.weights.items()
        if _spans(value, dims and dims[axes[0] :], len(axes), len(dims or axes), shapes)
        and shapes[data].dtype in (None, shapes[value].dtype)
    }
    tiers: list[list[tuple[Any, list[ir.Value]]]] = [
        [(normalised * g + b, [weights[g], weights[b]]) for g in weights for b in weights if with_bias],
        [(normalised * g, [weights[g]]) for g in weights],
        [(normalised, [])],
    ]
    shortest: list[Match] = []
    for options in tiers:
        matches = [[found[0], *used] for formula, used in options if (found := formulas.results(formula))]
        if matches and not shared_step(data, *(match[0] for match in matches)):
            return matches
        shortest = matches or shortest
    return shortest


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
