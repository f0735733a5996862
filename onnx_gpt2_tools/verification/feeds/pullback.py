"""Works back from a wanted inner value to the input that gives it. It is a guess, which only a run can confirm."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress

import numpy as np

from ... import protos
from ..circuit import Circuit, Node
from ..judges.rounding import COMPARISONS, MOVES

_MAX_STEPS = 200
_MAX_WEIGHT_VALUES = 1 << 18
_MAX_SCORES = 1 << 22
_STANDING_OUT = 100.0  # far more than a layer's bias
_MAX_LANDMARKS = 64
_MAX_LANDMARK = 1e7  # past it, a float stands for infinity
_KEEP_VALUES = (MOVES - {"Shape", "Size"}) | {"Cast", "CastLike", "Mod", "Abs", "Relu", "Clip", "Min", "Max", "Where"}
_KEEP_VALUES |= {"Round", "Floor", "Ceil", "ReduceMax", "ReduceMin", "ReduceMean", "Dropout", "ArrayFeatureExtractor"}
GATES = COMPARISONS | {"Clip", "Min", "Max"}
_BOUND_ATTRIBUTES = {
    "Clip": ["min", "max"],
    "Binarizer": ["threshold"],
    "Shrink": ["lambd"],
    "ThresholdedRelu": ["alpha"],
}
_UNARY: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Neg": np.negative,
    "Exp": lambda y: np.log(np.maximum(y, 1e-30)),
    "Log": lambda y: np.exp(np.minimum(y, 60)),
    "Sqrt": np.square,
    "Reciprocal": np.reciprocal,
    "Tanh": lambda y: np.arctanh(np.clip(y, -0.999, 0.999)),
    "Sigmoid": lambda y: 2 * np.arctanh(np.clip(2 * y - 1, -0.999999, 0.999999)),
}
# By the op and the position of the unknown operand: that operand, from the result and the constant.
_BINARY: dict[tuple[str, int], Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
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
        sources = (
            [source for source in node.value_reads[node.op == "Where" :] if source in circuit.varying] if node else []
        )
        if node is None or not sources or (node.op == "Gather" and sources[0] != node.inputs[0]):
            return None
        name = sources[0]
        with np.errstate(all="ignore"):
            undone = _undo(circuit, node, name, wanted, exact)
        if undone is None and exact:
            return None
        wanted = wanted if undone is None else undone
    return None


def _undo(circuit: Circuit, node: Node, source: str, result: np.ndarray, exact: bool) -> np.ndarray | None:
    if node.op == "Transpose" and len(order := node.attributes.get("perm", ())) == result.ndim > 0:
        return result.transpose(np.argsort(order))
    if node.op in _KEEP_VALUES or result.dtype.kind in "OU":
        return result
    result = result.astype(np.float64)
    if node.op in _UNARY:
        return _UNARY[node.op](result)
    position = node.inputs.index(source) if source in node.inputs else 0
    known = (
        circuit.constant(node.inputs[1 - position], _MAX_WEIGHT_VALUES) if position < 2 <= len(node.inputs) else None
    )
    with suppress(ValueError, np.linalg.LinAlgError):  # the dims do not fit, since a Reshape was passed over
        if node.op == "Scaler":
            return result / node.attributes.get("scale", 1) + node.attributes.get("offset", 0)
        if node.op == "BatchNormalization":
            return _undo_batch_norm(circuit, node, result)
        if known is not None and (node.op, position) in _BINARY:
            return _BINARY[node.op, position](result, known.astype(np.float64))
        if known is not None and node.op in ("MatMul", "Gemm") and position == 0 and not exact:
            return _undo_product(circuit, node, known, result)
        if node.op in ("ArgMax", "ArgMin") and not exact:
            return _undo_pick(circuit, node, result)
    return None


def _undo_product(circuit: Circuit, node: Node, weight: np.ndarray, result: np.ndarray) -> np.ndarray:
    matrix = weight.reshape(len(weight), -1).astype(np.float64) * node.attributes.get("alpha", 1)
    matrix = matrix.T if node.attributes.get("transB") else matrix
    rows = np.resize(result, (max(1, result.size // matrix.shape[1]), matrix.shape[1]))
    bias = circuit.constant(protos.input_at(node.proto, 2), _MAX_WEIGHT_VALUES)
    if bias is not None:
        rows = rows - bias.astype(np.float64) * node.attributes.get("beta", 1)
    return rows @ np.linalg.pinv(matrix)


def _undo_pick(circuit: Circuit, node: Node, result: np.ndarray) -> np.ndarray | None:
    """Scores in which the wanted labels stand out."""
    dims = circuit.outline(node.inputs[0])[1]
    axis = node.attributes.get("axis", 0)
    if not dims or (depth := dims[axis]) is None or depth * result.size > _MAX_SCORES:
        return None
    has_axis = result.ndim == len(dims) or not result.ndim
    labels = result if has_axis else np.expand_dims(result, axis)
    places = np.arange(depth).reshape(-1, *[1] * (len(dims) - 1 - axis % len(dims)))
    return np.where(labels == places, _STANDING_OUT if node.op == "ArgMax" else -_STANDING_OUT, 0.0)


def _undo_batch_norm(circuit: Circuit, node: Node, result: np.ndarray) -> np.ndarray | None:
    known = [array for name in node.inputs[1:5] if (array := circuit.constant(name)) is not None]
    if len(known) < 4:
        return None
    gain, bias, mean, variance = (array.reshape(-1, *[1] * (result.ndim - 2)) for array in known)
    return (result - bias) / gain * np.sqrt(variance + 1e-12) + mean


def thresholds(circuit: Circuit, nodes: Iterable[Node]) -> Iterator[tuple[Node, str, np.ndarray]]:
    """Each comparison or bound among these nodes, the value that it looks at, and the constant that it holds it to."""
    for node in nodes:
        is_gate = node.op in GATES or node.op in _BOUND_ATTRIBUTES
        constants = {name: circuit.constant(name, _MAX_LANDMARKS) for name in node.inputs if name and is_gate}
        subject = next((name for name, array in constants.items() if array is None), None)
        limits = [array for array in constants.values() if array is not None]
        limits += [
            np.array(node.attributes[name]) for name in _BOUND_ATTRIBUTES.get(node.op, ()) if name in node.attributes
        ]
        yield from ((node, subject, limit) for limit in limits if subject is not None and limit.size)


def landmarks(circuit: Circuit, nodes: Iterable[Node], inputs: Container[str]) -> dict[str, list[float]]:
    """For each input, the values at which one of these nodes changes its answer."""
    found: dict[str, dict[float, None]] = defaultdict(dict)
    for _, subject, limit in thresholds(circuit, nodes):
        if limit.dtype.kind not in "OUb" and (reached := pull_back(circuit, subject, limit, inputs, exact=True)):
            bound = 2**62 if limit.dtype.kind in "iu" else _MAX_LANDMARK
            found[reached[0]] |= dict.fromkeys(float(value) for value in reached[1].flat if abs(float(value)) < bound)
    return {name: list(values)[:_MAX_LANDMARKS] for name, values in found.items()}
