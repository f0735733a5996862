"""Layer and RMS normalisation, as PyTorch, Keras and Flax spell them.

Each rule starts at a mean. It gives symbols to x and to the statistics, lets `Formulas` work out what the arithmetic
around them computes, and looks among that for the normalised x, with or without a scale and a bias.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph.dims import all_fixed
from ...graph.polynomial import terms
from ...graph.shapes import Shapes
from ...graph.values import attribute, is_op, producer, scalar
from ...rewriting.driver import apply_and_log
from ...rewriting.formulas import Formulas, subjects
from ...rewriting.rules import rule
from ...rewriting.site import Replacement, Site, decline, require
from .sharing import require_unshared, shared_step
from .target import require_float, require_op


class _Ending(NamedTuple):
    """A value that the op could replace."""

    result: ir.Value
    weights: list[ir.Value]  # the scale and the bias, as far as it has them


@dataclass(frozen=True)
class _Norm:
    data: ir.Value
    axes: list[int]  # counted from the end
    epsilon: float
    # Norms of one tensor, with scales of their own, share all their other steps once the graph is cleaned.
    endings: list[_Ending]

    @property
    def weight_count(self) -> int:
        """It is the same for every ending, and -1 if there is none."""
        return len(self.endings[0].weights) if self.endings else -1


@rule("ReduceMean", in_functions=False)
def fuse_layer_norm(site: Site) -> Replacement:
    """Replace the formula for layer normalisation by the op (opset 17).

    It matches any arrangement of the formula, with or without scale and bias.

        (x - mean(x)) / Sqrt(variance(x) + 1e-5) * g + b  ->  LayerNormalization(x, g, b, epsilon=1e-5)
    """
    data = site.x
    axes = _reduced_axes(site.node, site.shapes)
    if axes is None:
        return None
    formulas = Formulas(data, site.shapes)
    x = formulas.name(data)
    mean = formulas.name(site.node.outputs[0])
    variance = _name_variance(formulas, x, mean, axes, site.shapes)
    if variance is None:
        return None
    inverse_deviation = formulas.new_symbol()
    epsilon = _name_deviation(formulas, variance, inverse_deviation)
    endings = _longest_endings(formulas, (x - mean) * inverse_deviation, data, axes, site.shapes, with_bias=True)
    if epsilon is None or not endings:
        decline("nearly LayerNormalization, but it does not divide by Sqrt(variance + epsilon)")
    return _replace_all(site, "LayerNormalization", _Norm(data, axes, epsilon, endings))


@rule("ReduceMean", "ReduceSum", in_functions=False)
def fuse_rms_norm(site: Site) -> Replacement:
    """Replace the formula for RMS normalisation by the op (opset 23), with the casts around it.

    It matches any arrangement of the formula, a mean written as a sum, and a scale of 1 + weight.

        x / Sqrt(mean(x^2) + 1e-6) * g  ->  RMSNormalization(x, g, epsilon=1e-6)
    """
    axes = _reduced_axes(site.node, site.shapes)
    if axes is None or not producer(site.x, "Pow", "Mul", "Cast"):
        return None
    candidates = subjects(site.x)[1:]  # the first is the square itself
    norms = [_as_rms_norm(site, data, axes) for data in candidates]
    farthest_first = [norm for norm in reversed(norms) if norm]
    if not farthest_first:
        return None
    # Of x and its widened copy, take x unless only the copy has the type of the scale.
    norm = max(farthest_first, key=lambda norm: norm.weight_count)
    require(norm.endings, "nearly RMSNormalization, but it does not divide by Sqrt(mean square + epsilon)")
    return _replace_all(site, "RMSNormalization", norm)


def _as_rms_norm(site: Site, data: ir.Value, axes: list[int]) -> _Norm | None:
    """The norm of `data`, if the root of its mean square is taken."""
    formulas = Formulas(data, site.shapes)
    x = formulas.name(data)
    if not formulas.matches(formulas.of.get(site.x), x * x) or _is_centred(data, axes, site.shapes):
        return None
    summed: Any = [site.dim(data, axis) for axis in axes] if is_op(site.node, "ReduceSum") else []
    if not all_fixed(summed):
        return None
    mean_square = formulas.new_symbol()
    inverse_root = formulas.new_symbol()
    formulas.name(site.node.outputs[0], mean_square * math.prod(summed))  # a sum is so many times the mean
    epsilon = _name_deviation(formulas, mean_square, inverse_root)
    if epsilon is None:
        return None
    endings = _longest_endings(formulas, x * inverse_root, data, axes, site.shapes, with_bias=False)
    return _Norm(data, axes, epsilon, endings)


# The statistics


def _reduced_axes(reduction: ir.Node, shapes: Shapes) -> list[int] | None:
    """Counted from the end, if the reduction keeps its dims."""
    axes = shapes.view(reduction).integers("axes", 1)
    if not axes or not attribute(reduction, "keepdims", 1):
        return None
    rank = shapes.rank(reduction.inputs[0])
    if rank is None:
        return sorted(axes) if max(axes) < 0 else None
    return sorted(axis if axis < 0 else axis - rank for axis in axes)


def _is_centred(data: ir.Value, axes: list[int], shapes: Shapes) -> bool:
    """Whether it is x - mean(x). Then it is part of a layer norm, which was left for a reason of its own."""
    cast = producer(data, "Cast")
    difference = producer(cast.inputs[0] if cast else data, "Sub")
    if difference is None:
        return False
    mean = producer(difference.inputs[1], "ReduceMean")
    return mean is not None and mean.inputs[0] is difference.inputs[0] and _reduced_axes(mean, shapes) == axes


def _name_variance(formulas: Formulas, x: Any, mean: Any, axes: list[int], shapes: Shapes) -> Any:
    """Its formula, as mean((x - mean)^2) or as mean(x^2) - mean^2. None if neither is computed."""
    if variance := _mean_of(formulas, (x - mean) * (x - mean), axes, shapes):
        return formulas.name(variance)
    if mean_square := _mean_of(formulas, x * x, axes, shapes):
        return formulas.name(mean_square) - mean * mean
    return None


def _mean_of(formulas: Formulas, wanted: Any, axes: list[int], shapes: Shapes) -> ir.Value | None:
    for value in formulas.find(wanted):
        for node in value.consumers():
            if is_op(node, "ReduceMean") and _reduced_axes(node, shapes) == axes:
                return node.outputs[0]
    return None


def _name_deviation(formulas: Formulas, variance: Any, inverse: Any) -> float | None:
    """Find the root of variance + epsilon, and give its inverse the symbol `inverse`. Returns epsilon."""
    for value, formula in list(formulas.of.items()):
        epsilon = terms(formula).get((), 0)
        if not (epsilon >= 0 and formulas.matches(formula - epsilon, variance)):
            continue
        for node in value.consumers():
            exponent = _exponent(node)
            if exponent == 0.5:
                formulas.name_inverse(node.outputs[0], inverse)
                return float(epsilon)
            if exponent == -0.5:
                formulas.name(node.outputs[0], inverse)
                return float(epsilon)
    return None


def _exponent(node: ir.Node) -> float | None:
    if is_op(node, "Sqrt"):
        return 0.5
    return scalar(node.inputs[1]) if is_op(node, "Pow") else None


# The scale and the bias


def _longest_endings(
    formulas: Formulas, normalised: Any, data: ir.Value, axes: list[int], shapes: Shapes, with_bias: bool
) -> list[_Ending]:
    """Those that take in the most, and leave no step that something else needs. Else the shortest, if there is one."""
    weights = {symbol: value for symbol, value in formulas.weights.items() if _fits(value, data, axes, shapes)}
    biases = weights if with_bias else {}
    scaled_and_shifted = [(normalised * g + b, [weights[g], biases[b]]) for g in weights for b in biases]
    scaled = [(normalised * g, [weights[g]]) for g in weights]
    bare: list[tuple[Any, list[ir.Value]]] = [(normalised, [])]

    shortest: list[_Ending] = []
    for forms in (scaled_and_shifted, scaled, bare):
        endings = []
        for formula, used in forms:
            if results := formulas.results(formula):
                endings.append(_Ending(results[0], used))
        if endings and not shared_step(data, *(ending.result for ending in endings)):
            return endings
        shortest = endings or shortest
    return shortest


def _fits(weight: ir.Value, data: ir.Value, axes: list[int], shapes: Shapes) -> bool:
    """Whether `weight` has the type of `data`, and one value for each position on the normalised axes."""
    if shapes[data].dtype not in (None, shapes[weight].dtype):
        return False
    count = len(axes)
    dims = shapes.dims(weight)
    data_dims = shapes.dims(data) or (None,) * count
    if dims is None or not count <= len(dims) <= len(data_dims):
        return False
    if any(dim != 1 for dim in dims[:-count]):
        return False
    # Against a dynamic dim, any size but 1 has to be the dim's own.
    return all(
        ours == theirs or (ours != 1 and not isinstance(theirs, int))
        for ours, theirs in zip(dims[-count:], data_dims[axes[0] :] or (None,) * count)
    )


# Building


def _replace_all(site: Site, op_type: str, norm: _Norm) -> ir.Value:
    first, *others = norm.endings
    require(norm.axes == list(range(-len(norm.axes), 0)), f"nearly {op_type}, but not over the last axes")
    require_unshared(op_type, norm.data, *(ending.result for ending in norm.endings))
    dtype = site.shapes[norm.data].dtype
    if dtype is None and first.weights:
        dtype = first.weights[0].dtype
    dtype = require_float(op_type, dtype)
    normalised_dims: Any = (site.dims(norm.data) or ())[norm.axes[0] :]
    can_make_scale = normalised_dims and all_fixed(normalised_dims)
    require(first.weights or can_make_scale, f"{op_type} needs a scale, whose size is not known here")
    require_op(site, op_type, dtype)

    def build(ending: _Ending, site: Site) -> ir.Value:
        site.change = f"{op_type} fused"
        site.move_to(ending.result)
        weights: list[Any] = list(ending.weights)
        if not weights:
            weights.append(np.ones(normalised_dims, dtype.numpy()))
        return site.add(op_type, [norm.data, *weights], axis=norm.axes[0], epsilon=norm.epsilon)[0]

    for ending in others:
        apply_and_log(partial(build, ending), site.space, site.node)
    return build(first, site)
