"""Works back from a wanted inner value to the input that gives it. It is a guess, which only a run can confirm.

Each op on the way is undone in turn. The wanted values are mostly thresholds: the constants that a gate, which is a
comparison or a bound, holds a value to. A landmark is a threshold that has been worked back to an input.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress

import numpy as np

from ... import ops, protos
from ..circuit import Circuit, Node

# Bounds on the work and the memory of one guess.
_MAX_STEPS = 200
_MAX_WEIGHT_VALUES = 1 << 18  # of a matrix that is inverted
_MAX_SCORES = 1 << 22
_MAX_LANDMARKS = 64  # for one input, and in one constant

_STANDING_OUT = 100.0  # far more than a layer's bias
# Past these, a constant stands for "no bound".
_MAX_FLOAT_LANDMARK = 1e7
_MAX_INTEGER_LANDMARK = 2**62

GATES = ops.COMPARISONS | {"Clip", "Min", "Max"}
# To get a value from one of these, if it can give that value at all, give it that very value.
_UNDONE_BY_NOTHING = (
    ops.MOVES
    | ops.CASTS
    | ops.named("Abs Ceil Clip Dropout Floor Max Min Mod Relu Round Where")
    | ops.named("ArrayFeatureExtractor ReduceMax ReduceMean ReduceMin")
)
_BOUND_ATTRIBUTES = {
    "Clip": ["min", "max"],
    "Binarizer": ["threshold"],
    "Shrink": ["lambd"],
    "ThresholdedRelu": ["alpha"],
}
# The operand, from the result. That is first brought into the range that the op has.
_UNARY_INVERSES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Neg": np.negative,
    "Exp": lambda y: np.log(np.maximum(y, 1e-30)),
    "Log": lambda y: np.exp(np.minimum(y, 60)),
    "Sqrt": np.square,
    "Reciprocal": np.reciprocal,
    "Tanh": lambda y: np.arctanh(np.clip(y, -0.999, 0.999)),
    "Sigmoid": lambda y: 2 * np.arctanh(np.clip(2 * y - 1, -0.999999, 0.999999)),
}
# By the op and the position of the unknown operand: that operand, from the result and the constant.
_BINARY_INVERSES: dict[tuple[str, int], Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    ("Add", 0): np.subtract,
    ("Add", 1): np.subtract,
    ("Sub", 0): np.add,
    ("Sub", 1): lambda y, k: k - y,
    ("Mul", 0): np.divide,
    ("Mul", 1): np.divide,
    ("Div", 0): np.multiply,
    ("Div", 1): lambda y, k: k / y,
    ("Pow", 0): lambda y, k: np.abs(y) ** (1 / k),
}


def pull_back(
    circuit: Circuit, name: str, wanted: np.ndarray, stop: Container[str], exact: bool = False
) -> tuple[str, np.ndarray] | None:
    """A value in `stop`, and what it should hold. Unless `exact`, an op with no inverse is taken to change nothing."""
    for _ in range(_MAX_STEPS):
        if name in stop:
            return name, wanted
        node = circuit.maker.get(name)
        source = _varying_operand(circuit, node) if node else None
        if node is None or source is None:
            return None
        with np.errstate(all="ignore"):
            undone = _undo(circuit, node, source, wanted, exact)
        if undone is not None:
            wanted = undone
        elif exact:
            return None
        name = source
    return None


def _varying_operand(circuit: Circuit, node: Node) -> str | None:
    """The first that depends on the model's inputs, and whose values reach the result."""
    operands = node.value_reads[1:] if node.op == "Where" else node.value_reads  # a condition only chooses
    source = next((name for name in operands if name in circuit.varying), None)
    if node.op == "Gather" and source != node.inputs[0]:  # and so do indices
        return None
    return source


def _undo(circuit: Circuit, node: Node, source: str, result: np.ndarray, exact: bool) -> np.ndarray | None:
    """What `source` should hold for the node to give `result`. None if that is not known."""
    if node.op == "Transpose":
        order = node.attributes.get("perm", ())
        if order and len(order) == result.ndim:
            return result.transpose(np.argsort(order))
    if node.op in _UNDONE_BY_NOTHING or result.dtype.kind in "OU":
        return result
    result = result.astype(np.float64)
    if node.op in _UNARY_INVERSES:
        return _UNARY_INVERSES[node.op](result)
    position = node.inputs.index(source) if source in node.inputs else 0
    has_other_operand = position < 2 and len(node.inputs) >= 2
    other = circuit.constant(node.inputs[1 - position], _MAX_WEIGHT_VALUES) if has_other_operand else None
    with suppress(ValueError, np.linalg.LinAlgError):  # the dims do not fit, since a Reshape was passed over
        if node.op == "Scaler":
            return result / node.attributes.get("scale", 1) + node.attributes.get("offset", 0)
        if node.op == "BatchNormalization":
            return _undo_batch_norm(circuit, node, result)
        if other is not None and (node.op, position) in _BINARY_INVERSES:
            return _BINARY_INVERSES[node.op, position](result, other.astype(np.float64))
        if exact:  # the rest are guesses
            return None
        if other is not None and node.op in ("MatMul", "Gemm") and position == 0:
            return _undo_product(circuit, node, other, result)
        if node.op in ops.ARG_REDUCTIONS:
            return _undo_pick(circuit, node, result)
    return None


def _undo_product(circuit: Circuit, node: Node, weight: np.ndarray, result: np.ndarray) -> np.ndarray:
    """The operand that comes nearest, by least squares."""
    matrix = weight.reshape(len(weight), -1).astype(np.float64) * node.attributes.get("alpha", 1)
    if node.attributes.get("transB"):
        matrix = matrix.T
    width = matrix.shape[1]
    rows = np.resize(result, (max(1, result.size // width), width))
    bias = circuit.constant(protos.input_at(node.proto, 2), _MAX_WEIGHT_VALUES)
    if bias is not None:
        rows = rows - bias.astype(np.float64) * node.attributes.get("beta", 1)
    return rows @ np.linalg.pinv(matrix)


def _undo_pick(circuit: Circuit, node: Node, result: np.ndarray) -> np.ndarray | None:
    """Scores in which the wanted labels stand out."""
    dims = circuit.outline(node.inputs[0])[1]
    axis = node.attributes.get("axis", 0)
    if not dims:
        return None
    classes = dims[axis]
    if classes is None or classes * result.size > _MAX_SCORES:
        return None
    has_axis = result.ndim == len(dims) or not result.ndim
    labels = result if has_axis else np.expand_dims(result, axis)
    axes_after = len(dims) - 1 - axis % len(dims)
    places = np.arange(classes).reshape(-1, *[1] * axes_after)
    return np.where(labels == places, _STANDING_OUT if node.op == "ArgMax" else -_STANDING_OUT, 0.0)


def _undo_batch_norm(circuit: Circuit, node: Node, result: np.ndarray) -> np.ndarray | None:
    constants = (circuit.constant(name) for name in node.inputs[1:5])
    known = [array for array in constants if array is not None]
    if len(known) < 4:
        return None
    by_channel = (-1, *[1] * (result.ndim - 2))
    gain, bias, mean, variance = (array.reshape(by_channel) for array in known)
    return (result - bias) / gain * np.sqrt(variance + 1e-12) + mean


def thresholds(circuit: Circuit, nodes: Iterable[Node]) -> Iterator[tuple[Node, str, np.ndarray]]:
    """Each comparison or bound among these nodes, the value that it looks at, and the constant that it holds it to."""
    for node in nodes:
        if node.op not in GATES and node.op not in _BOUND_ATTRIBUTES:
            continue
        operands = {name: circuit.constant(name, _MAX_LANDMARKS) for name in node.inputs if name}
        subject = next((name for name, array in operands.items() if array is None), None)
        if subject is None:
            continue
        limits = [array for array in operands.values() if array is not None]
        for name in _BOUND_ATTRIBUTES.get(node.op, ()):
            if name in node.attributes:
                limits.append(np.array(node.attributes[name]))
        yield from ((node, subject, limit) for limit in limits if limit.size)


def landmarks(circuit: Circuit, nodes: Iterable[Node], inputs: Container[str]) -> dict[str, list[float]]:
    """For each input, the values at which one of these nodes changes its answer."""
    found: dict[str, list[float]] = defaultdict(list)
    for _, subject, limit in thresholds(circuit, nodes):
        is_number = limit.dtype.kind not in "OUb"
        reached = pull_back(circuit, subject, limit, inputs, exact=True) if is_number else None
        if reached is None:
            continue
        name, values = reached
        bound = _MAX_INTEGER_LANDMARK if limit.dtype.kind in "iu" else _MAX_FLOAT_LANDMARK
        found[name] += [value for value in map(float, values.flat) if abs(value) < bound]
    return {name: list(dict.fromkeys(values))[:_MAX_LANDMARKS] for name, values in found.items()}
