"""Bounds that a value stays within on every input, so that a region is not blamed for values that cannot reach it."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from ..circuit import Circuit, Node
from ..judges.rounding import COMPARISONS, MOVES
from ..subgraphs import first_turn

Range = tuple[float, float]
ANY, UNIT, POSITIVE = (-math.inf, math.inf), (0.0, 1.0), (0.0, math.inf)
_FIXED = dict.fromkeys(
    [*COMPARISONS, "And", "Or", "Not", "Xor", "IsNaN", "IsInf", "Softmax", "HardSigmoid", "Hardmax"], UNIT
)
_FIXED |= dict.fromkeys(["Sin", "Cos", "Sign", "Softsign", "LpNormalization"], (-1.0, 1.0))
_FIXED |= dict.fromkeys(
    ["Shape", "Size", "NonMaxSuppression", "NonZero", "ReduceL1", "ReduceL2", "ReduceSumSquare"], POSITIVE
)
_FIXED |= {
    "LogSoftmax": (-math.inf, 0.0),
    "HardSwish": (-0.375, math.inf),
    "Gelu": (-0.171, math.inf),
    "Mish": (-0.31, math.inf),
}
_RISING: dict[str, Callable[[float], float]] = {
    "Relu": lambda x: max(x, 0),
    "Tanh": math.tanh,
    "Erf": math.erf,
    "Sigmoid": lambda x: (1 + math.tanh(x / 2)) / 2,
    "Exp": lambda x: np.exp(x),
    "Log": lambda x: np.log(max(x, 0)),
    "Sqrt": lambda x: math.sqrt(max(x, 0)),
    "Softplus": lambda x: np.logaddexp(0, x),
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.round,
}
_WITHIN_FIRST = MOVES - {"Pad", "Concat", "Shape", "Size"}
_WITHIN_FIRST |= {
    "MaxPool",
    "GlobalMaxPool",
    "GlobalAveragePool",
    "ReduceMax",
    "ReduceMin",
    "ReduceMean",
    "Compress",
    "TopK",
}


class Bounds:
    def __init__(self, circuit: Circuit) -> None:
        self._circuit = circuit
        self._known: dict[str, Range] = {}

    def of(self, name: str) -> Range:
        for node in [] if name in self._known else self._circuit.cone([name], self._known):
            found = ANY
            with np.errstate(all="ignore"), suppress(IndexError):  # it lacks an input, and cannot run
                found = self._of_node(node) if not node.proto.domain else ANY
            found = ANY if math.isnan(found[0]) or math.isnan(found[1]) else found
            self._known |= dict.fromkeys(node.outputs, self._of_other_outputs(node, found))
            self._known[node.outputs[0]] = found
        return self._read(name)

    def _of_other_outputs(self, node: Node, first: Range) -> Range:
        match node.op:
            case "Split":
                return first
            case "Dropout":
                return 1.0, 1.0  # as it is run, it drops nothing
            case "TopK":
                return self._of_indices(node, default_axis=-1)
        return ANY

    def _of_indices(self, node: Node, default_axis: int) -> Range:
        dims = self._circuit.outline(node.inputs[0])[1]
        axis = node.attributes.get("axis", default_axis)
        size = dims[axis] if -len(dims) <= axis < len(dims) else None
        return (0.0, size - 1.0) if size else POSITIVE

    def _read(self, name: str) -> Range:
        if name not in self._known:
            array = self._circuit.constant(name) if name in self._circuit.constants else None
            is_numeric = array is not None and array.size and array.dtype.kind in "fiub"
            self._known[name] = (float(array.min()), float(array.max())) if array is not None and is_numeric else ANY
            if name in self._circuit.inputs:
                self._known[name] = {"bool": UNIT, "uint8": (0.0, 255.0), "int8": (-128.0, 127.0)}.get(
                    self._circuit.dtype_name(name), ANY
                )
        return self._known[name]

    def _of_node(self, node: Node) -> Range:
        if node.op in ("Less", "Greater"):
            left, right = map(self._read, node.inputs[:: 1 if node.op == "Less" else -1])
            return 0.0, float(
                left[0] < right[1] and node.inputs[0] != node.inputs[1]
            )  # never surely true, since either may be NaN
        if node.op == "If":
            low, high = self._read(node.inputs[0])
            possible = ["then_branch"] * (high > 0) + ["else_branch"] * (low < 1)
            branches = (first_turn(self._circuit, node, name) for name in possible)
            lows, highs = zip(*(Bounds(branch).of(branch.outputs[0]) for branch in branches))
            return min(lows), max(highs)
        if node.op == "Not":
            return 1 - min(1, self._read(node.inputs[0])[1]), 1.0
        if node.op in ("ArgMax", "ArgMin"):
            return self._of_indices(node, default_axis=0)
        if node.op in _FIXED:
            return _FIXED[node.op]
        if node.op in ("MatMul", "Conv", "Gemm"):
            return self._of_layer(node)
        low, high = self._read(node.inputs[0])
        if node.op in _RISING:
            return float(_RISING[node.op](low)), float(_RISING[node.op](high))
        if node.op in _WITHIN_FIRST or (node.op == "Resize" and node.attributes.get("mode") != b"cubic"):
            return low, high
        if node.op in ("Add", "Sum", "Sub", "Mul", "Div", "Pow", "Mod", "Neg", "Abs", "Reciprocal"):
            return self._of_arithmetic(node)
        return self._of_choice(node, low, high)

    def _of_choice(self, node: Node, low: float, high: float) -> Range:
        lows, highs = zip(*(self._read(name) for name in node.inputs[node.op == "Where" :] if name))
        match node.op:
            case "Concat" | "Where" | "Mean":
                return min(lows), max(highs)
            case "Max" | "Min":
                pick = max if node.op == "Max" else min
                return pick(lows), pick(highs)
            case "Clip":
                floor, ceiling = (self._limit(node, *where) for where in ((1, "min", -math.inf), (2, "max", math.inf)))
                return min(max(low, floor[0]), ceiling[0]), min(max(high, floor[1]), ceiling[1])
            case "AveragePool" | "Trilu" | "Pad" if len(node.inputs) < 3 and not node.attributes.get("value"):
                return min(low, 0), max(high, 0)
            case "ReduceSum" | "CumSum":
                return 0.0 if low >= 0 else -math.inf, 0.0 if high <= 0 else math.inf
            case "Cast" if "float" in self._circuit.dtype_name(node.outputs[0]):
                return low, high
            case "Cast" if 0 <= low <= high <= 127:  # to integers or bools
                return float(low >= 1), math.ceil(high)
            case "Cast" if self._circuit.dtype_name(node.outputs[0]) in ("int32", "int64") and max(-low, high) < 2**31:
                return math.floor(low), math.ceil(high)
        return ANY

    def _limit(self, clip: Node, index: int, name: str, default: float) -> Range:
        given = clip.inputs[index] if index < len(clip.inputs) else ""
        return self._read(given) if given else (clip.attributes.get(name, default),) * 2

    def _of_arithmetic(self, node: Node) -> Range:
        ranges = [self._read(name) for name in node.inputs]
        (a, b), (c, d) = ranges[0], ranges[-1]
        magnitude = max(a, -b, 0), max(b, -a)
        is_whole = "int" in self._circuit.dtype_name(node.outputs[0])
        match node.op:
            case "Add" | "Sum":
                return sum(low for low, _ in ranges), sum(high for _, high in ranges)
            case "Sub" | "Neg":
                return (a - d, b - c) if node.op == "Sub" else (-b, -a)
            case "Abs":
                return magnitude
            case "Mod" if c > 0:
                keeps_sign = node.attributes.get("fmod") and a < 0
                return -d if keeps_sign else 0.0, d - 1 if is_whole else d
            case "Div" if is_whole and a >= 0 and c > 0:
                return 0.0, np.floor(b / c)
            case "Mul":
                return _product(magnitude, magnitude) if node.inputs[0] == node.inputs[1] else _product((a, b), (c, d))
            case "Pow" if c == d == 2:
                return _product(magnitude, magnitude)
            case "Div" | "Reciprocal" if c >= 0 and "float" in self._circuit.dtype_name(node.outputs[0]):
                return _product(
                    (a, b) if node.op == "Div" else (1, 1), (1 / d if d else math.inf, 1 / c if c else math.inf)
                )
        return ANY

    def _of_layer(self, node: Node) -> Range:
        """By the sums of each output's positive and negative weights."""
        data, weight = self._read(node.inputs[0]), self._circuit.constant(node.inputs[1])
        if (
            weight is None
            or not weight.size
            or {"alpha", "beta"} & {name for name, value in node.attributes.items() if value != 1}
        ):
            return POSITIVE if node.op == "MatMul" and min(data[0], self._read(node.inputs[1])[0]) >= 0 else ANY
        by_output = node.op == "Conv" or node.attributes.get("transB")
        rows = (
            weight.reshape(len(weight), -1)
            if by_output
            else np.atleast_2d(weight.T if weight.ndim < 3 else weight.swapaxes(-1, -2))
        )
        data = min(data[0], 0), max(data[1], 0)  # a Conv pads with zeros
        up, down = (
            _product(data, (0, float(part.sum(-1, np.float64).max()))) for part in (rows.clip(0), -rows.clip(None, 0))
        )
        bias = self._read(node.inputs[2]) if node.inputs[2:] and node.inputs[2] else (0, 0)
        return up[0] - down[1] + bias[0], up[1] - down[0] + bias[1]


def _product(left: Range, right: Range) -> Range:
    corners = [x * y if x and y else 0.0 for x in left for y in right]
    return min(corners), max(corners)
