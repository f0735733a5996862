"""Bounds that a value stays within on every input, worked out node by node from the inputs' types and the weights.

Changed nodes are tried on made-up values, some of which could never reach them: nothing behind a Sigmoid sees a 2.
Bounds rule such values out. So one that is too wide costs only a false alarm, but one that is too narrow hides a fault,
and every rule here falls back to ANY. They say nothing of NaNs, of a division by zero or of a reduction over nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import ml_dtypes
import numpy as np

from ... import ops, protos
from ..circuit import Circuit, Node
from ..soundness import FIXED_BOUNDS, RISING, WITHIN_FIRST_INPUT, Interval
from ..subgraphs import first_turn

ANY = (-math.inf, math.inf)
_NOT_NEGATIVE = (0.0, math.inf)
_ZERO = (0.0, 0.0)
_ONE = (1.0, 1.0)
_USUAL_FLOATS = ("bfloat16", "float16", "float32", "float64")  # the smaller ones saturate, or lack a sign or a zero


class Bounds:
    """Those of one graph. Each is worked out when it is first needed."""

    def __init__(self, circuit: Circuit) -> None:
        self.circuit = circuit
        self._known: dict[str, Interval] = {}

    def of(self, name: str) -> Interval:
        if name in self._known:
            return self._known[name]
        if name not in self.circuit.maker:
            self._known[name] = self._of_input_or_weight(name)
            return self._known[name]
        # In the graph's order, so that each rule finds its inputs known, and a deep graph needs no deep recursion.
        for node in self.circuit.cone([name], stop=self._known):
            for index, output in enumerate(node.outputs):
                self._known[output] = self._of_output(node, index)
        return self._known[name]

    def of_operand(self, node: Node, index: int, default: Interval = ANY) -> Interval:
        """`default` stands for an input that is left out."""
        name = protos.input_at(node.proto, index)
        return self.of(name) if name else default

    def _of_input_or_weight(self, name: str) -> Interval:
        weight = self.circuit.constant(name)
        if weight is None or not weight.size or weight.dtype.kind not in "fiub":
            return _of_type(self.circuit.dtype_name(name))
        low = float(weight.min())
        high = float(weight.max())
        return ANY if math.isnan(low) else (low, high)

    def _of_output(self, node: Node, index: int) -> Interval:
        with np.errstate(all="ignore"):
            exact = _of_first_output(self, node) if index == 0 else _of_later_output(self, node)
            return _as_computed_in(self.circuit.dtype_name(node.outputs[index]), exact)


def _of_first_output(bounds: Bounds, node: Node) -> Interval:
    op = node.full_op
    if not node.inputs:
        return ANY
    if op in _RULES:
        return _RULES[op](bounds, node)
    if op in FIXED_BOUNDS:
        return FIXED_BOUNDS[op]
    if op in WITHIN_FIRST_INPUT:
        return bounds.of_operand(node, 0)
    if op in RISING:
        low, high = bounds.of_operand(node, 0)
        return float(RISING[op](low)), float(RISING[op](high))
    return ANY


def _of_later_output(bounds: Bounds, node: Node) -> Interval:
    match node.full_op:
        case "Split":
            return bounds.of_operand(node, 0)
        case "Dropout":
            return _ONE  # its mask: as the verifier runs it, it drops nothing
        case "TopK":
            return _indices(bounds, node)
    return ANY


# --- Types. The rules compute with real numbers, whereas floats round and integers wrap around. ---


def _of_type(dtype: str) -> Interval:
    if dtype == "bool":
        return 0.0, 1.0
    if "int" not in dtype or dtype.endswith("64"):  # a count that has no bound is not taken to get to 2^63
        return ANY
    limits = ml_dtypes.iinfo(dtype)
    return float(limits.min), float(limits.max)


def _as_computed_in(dtype: str, exact: Interval) -> Interval:
    low, high = exact
    if math.isnan(low) or math.isnan(high):  # as from infinity minus infinity
        return ANY
    if dtype in _USUAL_FLOATS:
        rounded = np.array(exact).astype(dtype)
        return _hull([exact, (float(rounded[0]), float(rounded[1]))])
    if "int" in dtype and _may_wrap_around(dtype, exact):
        return _of_type(dtype)
    return exact


def _may_wrap_around(dtype: str, exact: Interval) -> bool:
    low, high = exact
    limits = ml_dtypes.iinfo(dtype)
    if dtype.endswith("64"):
        is_too_low = low < limits.min and (math.isfinite(low) or limits.min == 0)
        is_too_high = math.isfinite(high) and high > float(limits.max)
        return is_too_low or is_too_high
    return low < limits.min or high > limits.max


# --- Arithmetic on intervals. ---


def _hull(intervals: Iterable[Interval]) -> Interval:
    """The smallest interval that holds them all."""
    lows, highs = zip(*intervals)
    return min(lows), max(highs)


def _plus(left: Interval, right: Interval) -> Interval:
    return left[0] + right[0], left[1] + right[1]


def _negated(interval: Interval) -> Interval:
    low, high = interval
    return -high, -low


def _magnitude(interval: Interval) -> Interval:
    low, high = interval
    return max(low, -high, 0.0), max(high, -low)


def _times(left: Interval, right: Interval) -> Interval:
    # An infinite end stands for finite values of any size, so zero times it is zero.
    corners = [x * y if x and y else 0.0 for x in left for y in right]
    return min(corners), max(corners)


def _squared(interval: Interval) -> Interval:
    return _times(_magnitude(interval), _magnitude(interval))


def _inverted(interval: Interval) -> Interval:
    low, high = interval
    if low < 0:
        return ANY
    return float(np.divide(1, abs(high))), float(np.divide(1, abs(low)))


# --- The rule of each op, for its first output. ---


def _operands(bounds: Bounds, node: Node) -> list[Interval]:
    return [bounds.of(name) for name in node.inputs]


def _result_type(bounds: Bounds, node: Node) -> str:
    return bounds.circuit.dtype_name(node.outputs[0])


def _sum(bounds: Bounds, node: Node) -> Interval:
    lows, highs = zip(*_operands(bounds, node))
    return sum(lows), sum(highs)


def _sub(bounds: Bounds, node: Node) -> Interval:
    return _plus(bounds.of_operand(node, 0), _negated(bounds.of_operand(node, 1)))


def _mul(bounds: Bounds, node: Node) -> Interval:
    if len(set(node.inputs)) == 1:
        return _squared(bounds.of_operand(node, 0))
    return _times(bounds.of_operand(node, 0), bounds.of_operand(node, 1))


def _div(bounds: Bounds, node: Node) -> Interval:
    dividend = bounds.of_operand(node, 0)
    divisor = bounds.of_operand(node, 1)
    dtype = _result_type(bounds, node)
    if "float" in dtype and divisor[0] >= 0:
        return _times(dividend, _inverted(divisor))
    if "int" in dtype and dividend[0] >= 0 and divisor[0] > 0:
        return 0.0, float(np.floor(dividend[1] / divisor[0]))
    return ANY


def _pow(bounds: Bounds, node: Node) -> Interval:
    is_square = bounds.of_operand(node, 1) == (2, 2)
    return _squared(bounds.of_operand(node, 0)) if is_square else ANY


def _mod(bounds: Bounds, node: Node) -> Interval:
    least_dividend, _ = bounds.of_operand(node, 0)
    least_divisor, greatest_divisor = bounds.of_operand(node, 1)
    if least_divisor <= 0:
        return ANY
    # A remainder is smaller than the divisor, and among integers by at least one.
    greatest = greatest_divisor - 1 if "int" in _result_type(bounds, node) else greatest_divisor
    # It has the divisor's sign, or with `fmod` the dividend's.
    may_be_negative = node.attributes.get("fmod") and least_dividend < 0
    least = -greatest if may_be_negative else 0.0
    return least, greatest


def _max_or_min(bounds: Bounds, node: Node) -> Interval:
    pick = max if node.op == "Max" else min
    lows, highs = zip(*_operands(bounds, node))
    return pick(lows), pick(highs)


def _clip(bounds: Bounds, node: Node) -> Interval:
    low, high = bounds.of_operand(node, 0)
    # Before opset 11, the floor and the ceiling are attributes.
    stated_floor = node.attributes.get("min", -math.inf)
    stated_ceiling = node.attributes.get("max", math.inf)
    floor = bounds.of_operand(node, 1, default=(stated_floor, stated_floor))
    ceiling = bounds.of_operand(node, 2, default=(stated_ceiling, stated_ceiling))
    return min(max(low, floor[0]), ceiling[0]), min(max(high, floor[1]), ceiling[1])


def _with_zeros(bounds: Bounds, node: Node) -> Interval:
    """For ops that put zeros among their input's values, unless they are told another filling."""
    has_other_filling = len(node.inputs) > 2 or node.attributes.get("value")
    return ANY if has_other_filling else _hull([bounds.of_operand(node, 0), _ZERO])


def _resize(bounds: Bounds, node: Node) -> Interval:
    overshoots = node.attributes.get("mode") == b"cubic"
    extrapolates = node.attributes.get("coordinate_transformation_mode") == b"tf_crop_and_resize"
    return ANY if overshoots or extrapolates else bounds.of_operand(node, 0)


def _sum_of_entries(bounds: Bounds, node: Node) -> Interval:
    """There may be any number of them, so only the sign is known."""
    return _times(bounds.of_operand(node, 0), _NOT_NEGATIVE)


def _cast(bounds: Bounds, node: Node) -> Interval:
    low, high = bounds.of_operand(node, 0)
    dtype = _result_type(bounds, node)
    if dtype in _USUAL_FLOATS:
        return low, high
    if "int" in dtype and math.isfinite(low) and math.isfinite(high):
        return float(math.floor(low)), float(math.ceil(high))
    if dtype != "bool":
        return ANY
    if low == high == 0:
        return _ZERO
    return _ONE if low >= 1 else (0.0, 1.0)


def _less_or_greater(bounds: Bounds, node: Node) -> Interval:
    """It is never surely true, since either operand may be NaN."""
    smaller = bounds.of_operand(node, 0 if node.op == "Less" else 1)
    larger = bounds.of_operand(node, 1 if node.op == "Less" else 0)
    compares_with_itself = len(set(node.inputs)) == 1
    may_be_true = smaller[0] < larger[1] and not compares_with_itself
    return (0.0, 1.0) if may_be_true else _ZERO


def _not(bounds: Bounds, node: Node) -> Interval:
    _, high = bounds.of_operand(node, 0)
    return _ONE if high == 0 else (0.0, 1.0)


def _if(bounds: Bounds, node: Node) -> Interval:
    low, high = bounds.of_operand(node, 0)
    possible = []
    if high > 0:
        possible.append("then_branch")
    if low < 1:
        possible.append("else_branch")
    branches = [first_turn(bounds.circuit, node, name) for name in possible]
    return _hull(Bounds(branch).of(branch.outputs[0]) for branch in branches)


def _indices(bounds: Bounds, node: Node) -> Interval:
    """Places along the node's axis."""
    dims = bounds.circuit.outline(protos.input_at(node.proto, 0)).dims
    axis = node.attributes.get("axis", -1 if node.op == "TopK" else 0)
    size = dims[axis] if -len(dims) <= axis < len(dims) else None
    return (0.0, size - 1.0) if size else _NOT_NEGATIVE


def _layer(bounds: Bounds, node: Node) -> Interval:
    """An output is largest where the data is at its top under positive weights, and at its bottom under the others."""
    data = bounds.of_operand(node, 0)
    rows = _weights_by_output(bounds.circuit, node)
    if rows is None:
        has_no_negatives = node.op == "MatMul" and data[0] >= 0 and bounds.of_operand(node, 1)[0] >= 0
        return _NOT_NEGATIVE if has_no_negatives else ANY
    most_positive = float(rows.clip(0, None).sum(-1, np.float64).max())
    most_negative = float(rows.clip(None, 0).sum(-1, np.float64).min())
    # These sums start at zero, which also allows for the weights that lie on a Conv's padding.
    product = _plus(_times(data, (0.0, most_positive)), _times(data, (most_negative, 0.0)))
    return _plus(product, bounds.of_operand(node, 2, default=_ZERO))


def _weights_by_output(circuit: Circuit, layer: Node) -> np.ndarray | None:
    """With all that goes into one output along the last axis. None unless the layer applies them as they are stored."""
    name = protos.input_at(layer.proto, 1)
    weight = circuit.constant(name)
    if weight is None or not weight.size:
        return None
    is_scaled = layer.attributes.get("alpha", 1) != 1 or layer.attributes.get("beta", 1) != 1
    casts = [node for node in circuit.cone([name]) if node.op in ops.CASTS]
    if is_scaled or any(circuit.dtype_name(cast.outputs[0]) not in _USUAL_FLOATS for cast in casts):
        return None
    if layer.op == "Conv" or layer.attributes.get("transB"):
        return weight.reshape(len(weight), -1)
    return weight if weight.ndim < 2 else weight.swapaxes(-1, -2)


_RULES: dict[str, Callable[[Bounds, Node], Interval]] = {
    "Abs": lambda bounds, node: _magnitude(bounds.of_operand(node, 0)),
    "Add": _sum,
    "ArgMax": _indices,
    "ArgMin": _indices,
    "AveragePool": _with_zeros,
    "Cast": _cast,
    "Clip": _clip,
    "Concat": lambda bounds, node: _hull(_operands(bounds, node)),
    "Conv": _layer,
    "CumSum": _sum_of_entries,
    "Div": _div,
    "Gemm": _layer,
    "Greater": _less_or_greater,
    "If": _if,
    "Less": _less_or_greater,
    "MatMul": _layer,
    "Max": _max_or_min,
    "Mean": lambda bounds, node: _hull(_operands(bounds, node)),
    "Min": _max_or_min,
    "Mod": _mod,
    "Mul": _mul,
    "Neg": lambda bounds, node: _negated(bounds.of_operand(node, 0)),
    "Not": _not,
    "Pad": _with_zeros,
    "Pow": _pow,
    "Reciprocal": lambda bounds, node: _inverted(bounds.of_operand(node, 0)),
    "ReduceSum": _sum_of_entries,
    "Resize": _resize,
    "Sub": _sub,
    "Sum": _sum,
    "Trilu": _with_zeros,
    "Where": lambda bounds, node: _hull([bounds.of_operand(node, 1), bounds.of_operand(node, 2)]),
}
