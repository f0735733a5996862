"""Polynomials over numbered symbols. A constant is a plain number, so equal expressions always compare equal."""

from __future__ import annotations

from collections import Counter
from typing import Any

Monomial = tuple[int, ...]  # sorted symbols, repeated for powers


class Polynomial:
    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, Any]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __repr__(self) -> str:
        products = ([str(factor), *(f"s{number}" for number in key)] for key, factor in self.terms.items())
        return " + ".join(map("*".join, products))

    def __add__(self, other: Any) -> Any:
        total = dict(self.terms)
        for key, factor in terms(other).items():
            total[key] = total.get(key, 0) + factor
        return _simplest(total)

    def __mul__(self, other: Any) -> Any:
        product: dict[Monomial, Any] = {}
        for ours, factor in self.terms.items():
            for theirs, other_factor in terms(other).items():
                key = tuple(sorted(ours + theirs))
                product[key] = product.get(key, 0) + factor * other_factor
        return _simplest(product)

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__


def symbol(number: int) -> Polynomial:
    return Polynomial({(number,): 1})


def terms(value: Any) -> dict[Monomial, Any]:
    return value.terms if isinstance(value, Polynomial) else {(): value}


def _simplest(found: dict[Monomial, Any]) -> Any:
    found = {key: factor for key, factor in found.items() if factor}
    return Polynomial(found) if any(found) else found.get((), 0)


def is_small(value: Any) -> bool:
    """Repeated products grow without bound; callers give up on one that is not small."""
    return len(terms(value)) <= 12 and all(len(key) <= 8 for key in terms(value))


def divide_exactly(dividend: Any, divisor: Any) -> Any:
    """The quotient of polynomials with whole coefficients, if the divisor is one term that divides each; else None."""
    if divisor == 0 or len(terms(divisor)) > 1:
        return 1 if dividend == divisor != 0 else None
    [(symbols, scale)] = terms(divisor).items()
    needed = Counter(symbols)
    quotient = {}
    for key, factor in terms(dividend).items():
        if factor % scale or not needed <= Counter(key):
            return None
        quotient[tuple(sorted((Counter(key) - needed).elements()))] = factor // scale
    return _simplest(quotient)
