"""Symbolic dims. Two are equal only if the graph's arithmetic makes them so, never because they share a name."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from itertools import zip_longest
from typing import TypeGuard

from .polynomial import Polynomial, divide_exactly, is_small, symbol, terms

Dim = int | Polynomial  # every symbol stands for a size, so none is negative
Dims = tuple[Dim, ...]
_END = 2**31 - 1  # exporters write "to the end" as the largest int32 or int64
_MAX_BROADCAST_PARTS = 16


def all_fixed(dims: Iterable[object]) -> TypeGuard[Sequence[int]]:
    return all(isinstance(dim, int) for dim in dims)


def never_negative(dim: Dim) -> bool:
    return all(factor >= 0 for factor in terms(dim).values())


def surely_equal(left: Dim, right: Dim) -> bool | None:
    """None if it depends on the sizes."""
    if left == right:
        return True
    return False if never_negative(left - right - 1) or never_negative(right - left - 1) else None


class Symbols:
    """Hands out one symbol for each size that no polynomial describes."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, Polynomial] = {}
        self._vanishing: set[int] = set()
        self._parts: dict[Dim, frozenset[Dim]] = {}  # a broadcast -> the dims that met in it
        self._uncut_lengths: dict[Dim, Dim] = {}  # a slice's length -> what it would be if the data did not run out

    def may_vanish(self, dim: Hashable) -> bool:
        """Whether a slice can make `dim` 0 although no input is empty."""
        if isinstance(dim, frozenset):
            return any(map(self.may_vanish, dim))
        return isinstance(dim, Polynomial) and all(not self._vanishing.isdisjoint(key) for key in dim.terms)

    def of(self, *key: Hashable) -> Polynomial:
        if key not in self._by_key:
            if key[0] == "slice" or any(map(self.may_vanish, key)):
                self._vanishing.add(len(self._by_key))
            self._by_key[key] = symbol(len(self._by_key))
        return self._by_key[key]

    def product(self, dims: Sequence[Dim]) -> Dim:
        result: Dim = math.prod(dims)
        return result if is_small(result) else self.of("product", *dims)

    def quotient(self, dividends: Sequence[Dim], divisors: Sequence[Dim]) -> Dim:
        """One product over another, rounded down."""
        above, below = list(dividends), []
        for dim in divisors:
            if dim in above:
                above.remove(dim)
            else:
                below.append(dim)
        dividend, divisor = self.product(above), self.product(below)
        exact = divide_exactly(dividend, divisor)
        return self.of("quotient", dividend, divisor) if exact is None else exact

    def divide(self, left: Dim, right: Dim) -> Dim | None:
        """What an integer Div gives, unless it may round up or fail."""
        if not (never_negative(left) and never_negative(right)) or right == 0:
            return None
        return left // right if isinstance(left, int) and isinstance(right, int) else self.quotient([left], [right])

    def broadcast_shapes(self, *shapes: Dims | None) -> Dims | None:
        known = [dims[::-1] for dims in shapes if dims is not None]
        if len(known) < len(shapes):
            return None
        return tuple(self.broadcast(*column) for column in zip_longest(*known, fillvalue=1))[::-1]

    def broadcast(self, *dims: Dim) -> Dim:
        if all(dim == dims[0] for dim in dims):
            return dims[0]
        for dim in dims:
            if isinstance(dim, int) and dim != 1:
                return dim
        parts = {part for dim in dims if dim != 1 for part in self._parts.get(dim, [dim])}
        # A slice that was cut short broadcasts against the length it was asked for only by being 1.
        key = frozenset(part for part in parts if not self._is_asked_for(part, parts))
        if len(key) == 1:
            return next(iter(key))
        result = self.of("broadcast", key)
        if len(key) <= _MAX_BROADCAST_PARTS:
            self._parts[result] = key
        return result

    def _is_asked_for(self, dim: Dim, among: set[Dim]) -> bool:
        asked = self._uncut_lengths.get(dim)
        return asked is not None and all(part in among for part in self._parts.get(asked, [asked]))

    def covers(self, wide: Sequence[Dim], narrow: Sequence[Dim]) -> bool:
        """Whether broadcasting `narrow` into `wide` is sure to leave it as it is."""
        return len(narrow) <= len(wide) and all(
            ours == theirs or theirs == 1 or (not isinstance(ours, int) and self.broadcast(ours, theirs) == ours)
            for ours, theirs in zip(reversed(wide), reversed(narrow))
        )

    def as_reshaped(self, source: Dims, wanted: Dims) -> Dims:
        """`source`, in the terms of what it is reshaped to. If no leading dim can grow, none can shrink either."""
        count = max((axis + 1 for axis, dim in enumerate(source) if not isinstance(dim, int)), default=0)
        same_rest = len(wanted) >= count and self.product(source[count:]) == self.product(wanted[count:])
        return (
            (*wanted[:count], *source[count:]) if same_rest and self.covers(source[:count], wanted[:count]) else source
        )

    def sliced(self, size: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
        if all_fixed(numbers := (size, start, end, step)) and never_negative(step - 1):
            return len(range(numbers[0])[slice(*numbers[1:])])
        if step == 1 and start == 0 and isinstance(end, int) and end >= _END:
            return size
        if step == 1 and never_negative(start) and never_negative(end - start):
            if never_negative(size - end):
                return end - start
            if isinstance(size, int) and size:  # a table of positions or a causal mask
                length = self.of("rows", size, start, end)
                self._uncut_lengths[length] = end - start
                return length
        return self.of("slice", size, start, end, step)


def reshape_target(source: Dims | None, wanted: Dims) -> list[int] | None:
    """A constant shape that reshapes `source` to `wanted` at every size, empty ones included; None if there is none."""
    if 0 in wanted:
        return None
    target = [
        dim if isinstance(dim, int) else 0 if source and axis < len(source) and source[axis] == dim else -1
        for axis, dim in enumerate(wanted)
    ]
    # Beside a copied dim that is 0, a -1 cannot be worked out.
    return target if -1 not in target or (target.count(-1) == 1 and 0 not in target) else None
