"""Reads elementwise arithmetic as polynomials, so that a formula matches however an exporter arranged it.

A rule gives a symbol to the value that its formula is about (the subject), and to each result that is no arithmetic,
such as a Tanh's or a mean's. The values that are computed from those then get formulas, among which it seeks its own.
"""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from .. import ops
from ..graph.polynomial import Polynomial, is_small, symbol, terms
from ..graph.shapes import Shapes
from ..graph.values import attribute, constant_tensor, is_op, number_in, producer, upstream

FORMULA_OPS = ops.ARITHMETIC | {"Pow", "Neg", "Reciprocal", "Cast"}
# These end the searches, which would otherwise follow a residual stream through the whole model.
_MAX_VALUES = 48
_MAX_SUBJECTS = 16
_WIDER: dict[ir.DataType | None, tuple[ir.DataType, ...]] = {
    ir.DataType.FLOAT16: (ir.DataType.FLOAT, ir.DataType.DOUBLE),
    ir.DataType.FLOAT: (ir.DataType.DOUBLE,),
}


def subjects(value: ir.Value) -> list[ir.Value]:
    """What a formula that leads to `value` may be about, nearest first."""
    return [source for source in upstream(value, FORMULA_OPS, _MAX_SUBJECTS) if not _is_weight(source)]


def _is_weight(value: ir.Value | None, depth: int = 3) -> bool:
    """Stored, or a step or two from that, as `1 + weight` is where it may not be folded."""
    if value is None:
        return False
    if value.is_initializer() or producer(value, "Constant"):
        return True
    node = producer(value, *FORMULA_OPS)
    return node is not None and depth > 0 and all(_is_weight(source, depth - 1) for source in node.inputs)


class Formulas:
    """What each value near `subject` computes, in terms of the values that were given a symbol."""

    def __init__(self, subject: ir.Value, shapes: Shapes) -> None:
        self.of: dict[ir.Value, Any] = {}
        self.weights: dict[Polynomial, ir.Value] = {}  # tensors that the formulas read, by their symbols
        self._inverses: dict[Polynomial, Polynomial] = {}
        self._rank = shapes.rank(subject) or 0
        self._shapes = shapes
        self._dtype = shapes[subject].dtype
        self._symbols = 0
        # Exporters round constants to the model's precision, and some write only six digits.
        self._precision = 2e-3 if self._dtype == ir.DataType.FLOAT16 else 3e-6

    def new_symbol(self) -> Polynomial:
        self._symbols += 1
        return symbol(self._symbols)

    def name(self, value: ir.Value, formula: Any = None) -> Any:
        """Give `value` a symbol, or a formula, and follow the arithmetic that reads it."""
        self.of[value] = self.new_symbol() if formula is None else formula
        pending = [value]
        while pending and len(self.of) < _MAX_VALUES:
            for node in pending.pop(0).consumers():
                if not is_op(node, *FORMULA_OPS) or node.outputs[0] in self.of:
                    continue
                found = self._evaluate(node)
                if isinstance(found, Polynomial) and is_small(found):
                    self.of[node.outputs[0]] = found
                    pending.append(node.outputs[0])
        return self.of[value]

    def name_inverse(self, value: ir.Value, inverse: Polynomial) -> None:
        """Dividing by `value` is multiplying by `inverse`."""
        forward = self.new_symbol()
        self._inverses[forward] = inverse
        self.name(value, forward)

    def matches(self, found: Any, wanted: Any) -> bool:
        ours = terms(found)
        theirs = terms(wanted)
        return ours.keys() == theirs.keys() and all(
            math.isclose(ours[key], theirs[key], rel_tol=self._precision) for key in ours
        )

    def find(self, wanted: Any) -> list[ir.Value]:
        return [value for value, found in self.of.items() if self.matches(found, wanted)]

    def results(self, wanted: Any) -> list[ir.Value]:
        """Values that an op on the subject could replace: they have its dtype."""
        return [value for value in self.find(wanted) if self._shapes[value].dtype == self._dtype or not self._dtype]

    def _operand(self, value: ir.Value | None) -> Any:
        """A formula, a number, or None if the value has nothing to do with the subject."""
        if value is None:
            return None
        if value in self.of:
            return self.of[value]
        tensor = constant_tensor(value)
        if tensor is not None and (number := number_in(tensor)) is not None:
            adds_axes = len(tensor.shape) > self._rank
            return number if math.isfinite(number) and not adds_axes else None
        if not _is_weight(value):
            return None
        weight = self.new_symbol()
        self.of[value] = weight
        self.weights[weight] = value
        return weight

    def _evaluate(self, node: ir.Node) -> Any:
        operands = [self._operand(value) for value in node.inputs]
        if None in operands:
            return None
        left = operands[0]
        right = operands[-1]
        match node.op_type:
            case "Add":
                return left + right
            case "Sub":
                return left - right
            case "Mul":
                return left * right
            case "Neg":
                return -left
            case "Cast":  # half-precision exports widen, then come back
                dtype = ir.DataType(attribute(node, "to"))
                return left if dtype == self._dtype or dtype in _WIDER.get(self._dtype, ()) else None
            case "Pow":
                return math.prod([left] * int(right)) if right in (1, 2, 3) else None
            case "Div":
                inverse = self._inverse(right)
                return None if inverse is None else left * inverse
            case "Reciprocal":
                return self._inverse(left)
        return None

    def _inverse(self, divisor: Any) -> Any:
        if isinstance(divisor, Polynomial):
            return self._inverses.get(divisor)
        return 1 / divisor if divisor else None
