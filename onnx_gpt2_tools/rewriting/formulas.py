"""Reads elementwise arithmetic as polynomials, so that a formula matches however an exporter arranged it."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from ..graph.polynomial import Polynomial, is_small, symbol, terms
from ..graph.shapes import Shapes
from ..graph.values import attribute, constant_tensor, is_op, number_in, producer, upstream

ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Reciprocal", "Cast")
_MAX_VALUES = 48
_MAX_SUBJECTS = 16
_WIDER: dict[ir.DataType | None, tuple[ir.DataType, ...]] = {
    ir.DataType.FLOAT16: (ir.DataType.FLOAT, ir.DataType.DOUBLE),
    ir.DataType.FLOAT: (ir.DataType.DOUBLE,),
}


def subjects(value: ir.Value) -> list[ir.Value]:
    """What a formula that leads to `value` may be about, nearest first."""
    return [source for source in upstream(value, ARITHMETIC, _MAX_SUBJECTS) if not _is_weight(source)]


def _is_weight(value: ir.Value | None, depth: int = 3) -> bool:
    """Stored, or a step or two from that, as `1 + weight` is where it may not be folded."""
    if value is None or value.is_initializer() or producer(value, "Constant"):
        return value is not None
    node = producer(value, *ARITHMETIC)
    return node is not None and depth > 0 and all(_is_weight(source, depth - 1) for source in node.inputs)


class Formulas:
    """What each value near `subject` computes, in terms of the values that were given a symbol."""

    def __init__(self, subject: ir.Value, shapes: Shapes) -> None:
        self.of: dict[ir.Value, Any] = {}
        self.weights: dict[Polynomial, ir.Value] = {}  # tensors that the formulas read, by their symbols
        self._inverses: dict[Polynomial, Polynomial] = {}
        self._rank = shapes.rank(subject) or 0
        self._shapes, self._dtype = shapes, shapes[subject].dtype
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
                is_new = is_op(node, *ARITHMETIC) and node.outputs[0] not in self.of
                if is_new and (found := self._evaluate(node)) is not None:
                    self.of[node.outputs[0]] = found
                    pending.append(node.outputs[0])
        return self.of[value]

    def name_inverse(self, value: ir.Value, inverse: Polynomial) -> None:
        """Dividing by `value` is multiplying by `inverse`."""
        self._inverses[forward := self.new_symbol()] = inverse
        self.name(value, forward)

    def matches(self, found: Any, wanted: Any) -> bool:
        ours, theirs = terms(found), terms(wanted)
        return ours.keys() == theirs.keys() and all(
            math.isclose(ours[key], theirs[key], rel_tol=self._precision) for key in ours
        )

    def find(self, wanted: Any) -> list[ir.Value]:
        return [value for value, found in self.of.items() if self.matches(found, wanted)]

    def results(self, wanted: Any) -> list[ir.Value]:
        """Values that an op on the subject could replace: they have its dtype."""
        return [value for value in self.find(wanted) if self._shapes[value].dtype == self._dtype or not self._dtype]

    def _operand(self, value: ir.Value | None) -> Any:
        if value is None or value in self.of:
            return self.of.get(value)  # type: ignore[arg-type]
        tensor = constant_tensor(value)
        if tensor is not None and (number := number_in(tensor)) is not None:
            return number if len(tensor.shape) <= self._rank and math.isfinite(number) else None
        if not _is_weight(value):
            return None
        self.of[value] = weight = self.new_symbol()
        self.weights[weight] = value
        return weight

    def _evaluate(self, node: ir.Node) -> Any:
        operands = [self._operand(value) for value in node.inputs]
        if None in operands:
            return None
        left, right = operands[0], operands[-1]
        match node.op_type:
            case "Add":
                result = left + right
            case "Sub":
                result = left - right
            case "Mul":
                result = left * right
            case "Cast":  # half-precision exports widen, then come back
                dtype = ir.DataType(attribute(node, "to"))
                result = left if dtype == self._dtype or dtype in _WIDER.get(self._dtype, ()) else None
            case "Neg":
                result = -left
            case "Pow":
                result = math.prod([left] * int(right)) if right in (1, 2, 3) else None
            case _:
                inverse = self._inverses.get(right) if isinstance(right, Polynomial) else 1 / right if right else None
                result = None if inverse is None else inverse * (left if node.op_type == "Div" else 1)
        return result if isinstance(result, Polynomial) and is_small(result) else None
