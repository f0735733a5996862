"""Layer normalisation, as PyTorch, Keras and Flax spell it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph.dims import Dims
from ...graph.values import attribute, is_op, scalar
from ...rewriting.formulas import Formulas, is_available
from ..rewrite import Rewrite, Workspace


@dataclass(frozen=True)
class FuseLayerNorm(Rewrite):
    """Replace the formula for layer normalisation by the op (opset 17).

    (x - mean(x)) / Sqrt(variance(x) + 1e-5) * g + b  ->  LayerNormalization(x, g, b, epsilon=1e-5)
    """

    def rewrite(self, space: Workspace) -> None:
        for node in space.nodes("ReduceMean"):
            _fuse(node, space)


def _axes(mean: ir.Node, space: Workspace) -> list[int] | None:
    """Counted from the end, if the mean keeps its dims."""
    axes, rank = space.shapes.integers(mean, "axes", 1), space.shapes.rank(mean.inputs[0])
    if not axes or not attribute(mean, "keepdims", 1) or (rank is None and max(axes) >= 0):
        return None
    return sorted(axis if axis < 0 else axis - (rank or 0) for axis in axes)


def _means_of(formulas: Formulas, wanted: Any, axes: list[int], space: Workspace) -> Iterator[ir.Value]:
    for value in formulas.find(wanted):
        yield from (
            node.outputs[0] for node in value.consumers() if is_op(node, "ReduceMean") and _axes(node, space) == axes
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


def _fuse(mean_node: ir.Node, space: Workspace) -> None:
    data, axes = mean_node.inputs[0], _axes(mean_node, space)
    if data is None or axes is None:
        return
    formulas = Formulas(data, space)
    x, mean = formulas.name(data), formulas.name(mean_node.outputs[0])
    if spread := next(_means_of(formulas, (x - mean) * (x - mean), axes, space), None):
        variance = formulas.name(spread)
    elif square := next(_means_of(formulas, x * x, axes, space), None):
        variance = formulas.name(square) - mean * mean
    else:
        return
    inverse = formulas.new_symbol()
    epsilon = _name_deviation(formulas, variance, inverse)
    normalised = (x - mean) * inverse
    dims = space.shapes.dims(data)
    covered = None if dims is None else dims[axes[0] :]
    weights = {
        key: value
        for key, value in formulas.weights.items()
        if _spans(value, covered, len(axes), len(dims or axes), space)
        and space.shapes[data].dtype in (None, space.shapes[value].dtype)
    }
    # The longest formula first: with scale and bias, with the scale alone, then bare.
    options = [(normalised * g + b, [weights[g], weights[b]]) for g in weights for b in weights]
    options += [(normalised * g, [weights[g]]) for g in weights] + [(normalised, [])]
    result, operands = next(
        ((found[0], used) for formula, used in options if (found := formulas.results(formula))), (None, [])
    )

    if epsilon is None or result is None:
        return space.log.declined(
            mean_node, "nearly LayerNormalization, but it does not divide by Sqrt(variance + epsilon)"
        )
    if axes != list(range(-len(axes), 0)):
        return space.log.declined(mean_node, "nearly LayerNormalization, but not over the last axes")
    dtype = space.shapes[data].dtype or next((each.dtype for each in operands), None)
    if not is_available(mean_node, "LayerNormalization", 17, dtype, space):
        return
    if not operands and not (covered and all(isinstance(dim, int) for dim in covered)):
        return space.log.declined(mean_node, "LayerNormalization needs a scale, whose size is not known here")
    last = result.producer()
    assert last is not None and dtype is not None
    scale_and_bias: Any = operands or [np.ones([dim for dim in covered or () if isinstance(dim, int)], dtype.numpy())]
    fused = space.editor.before(last).LayerNormalization(data, *scale_and_bias, axis=axes[0], epsilon=epsilon)
    space.replace(last, fused, change="LayerNormalization fused")


def _spans(weight: ir.Value, covered: Dims | None, count: int, rank: int, space: Workspace) -> bool:
    """Whether `weight` has one value for each position in the normalised dims."""
    dims = space.shapes.dims(weight)
    if dims is None or not count <= len(dims) <= rank or any(dim != 1 for dim in dims[:-count]):
        return False
    # Against a dynamic dim, any size but 1 has to be the dim's own.
    return all(
        ours == theirs or (ours != 1 and not isinstance(theirs, int))
        for ours, theirs in zip(dims[-count:], covered or [None] * count)
    )
