"""Symbolic dims. Two are equal only if the graph's arithmetic makes them so, never because they share a name.

A dim is a whole number, or a polynomial in symbols. Each dynamic dim of the model's inputs has a symbol, and so has
each size that no polynomial describes, such as a broadcast of two dims or a slice that may be cut short. A table is a
tensor of fixed length, as of positions or a causal mask, of which the model slices as much as it needs.
"""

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


def vanishes_with(dim: Dim, other: Dim) -> bool:
    """Whether `other` is 0 whenever `dim` is."""
    return all(any(set(ours) <= set(theirs) for ours in terms(dim)) for theirs in terms(other))


def _factored(dim: Dim) -> tuple[int, Dim]:
    """The largest whole number that always divides it, and what is left."""
    factor = math.gcd(*terms(dim).values())
    return factor, divide_exactly(dim, factor) if factor else 0


class Symbols:
    """Hands out one symbol for each size that no polynomial describes."""

    def __init__(self, is_trusting: bool = False) -> None:
        self._by_key: dict[Hashable, Polynomial] = {}
        self._vanishing: set[int] = set()
        self._parts: dict[Dim, frozenset[Dim]] = {}  # a broadcast -> the dims that met in it
        self._table_slices: dict[Dim, tuple[int, Dim, Dim]] = {}  # a slice's length -> the table's size, start and end
        self._unless_zero: dict[Dim, Dim] = {}
        self._broadcasts: dict[Hashable, Dims] = {}
        self._solved: dict[Dim, Dim] = {}
        self.names: dict[Dim, str] = {}  # as the model's inputs declare them
        self.is_trusting = is_trusting  # see `Shapes.trusting`
        self.quotients: dict[Dim, tuple[Dim, Dim]] = {}  # the -1 of a Reshape -> its dividend and divisor

    def may_vanish(self, *dims: Dim) -> bool:
        """Whether one of `dims` can be 0 although no input of the model is empty."""
        return any(dim == 0 or all(not self._vanishing.isdisjoint(key) for key in terms(dim)) for dim in dims)

    def of(self, *key: Hashable, may_vanish: bool = True) -> Dim:
        """The symbol for `key`, or what it has been solved as."""
        if key not in self._by_key:
            if may_vanish:
                self._vanishing.add(len(self._by_key))
            self._by_key[key] = symbol(len(self._by_key))
        dim: Dim = self._by_key[key]
        while dim in self._solved:
            dim = self._solved[dim]
        return dim

    def is_free(self, dim: Dim) -> bool:
        """Whether `dim` is a lone symbol, of which nothing is known that solving it would lose."""
        is_lone = [(len(key), factor) for key, factor in terms(dim).items()] == [(1, 1)]
        return is_lone and not any(
            dim in known for known in (self._solved, self._parts, self._table_slices, self._unless_zero)
        )

    def name(self, dim: Dim) -> str | None:
        """That of the inputs' dims that it stands for, if they have just one."""
        names = {self.names.get(part) for part in self._parts.get(dim, [dim])}
        return names.pop() if len(names) == 1 else None

    def solve(self, dim: Dim, equal: Dim) -> bool:
        """Hand out `equal` in place of `dim` from now on, if that is free."""
        is_circular = dim in (equal, *self._parts.get(equal, ())) or equal in self._solved
        if is_circular or not self.is_free(dim):
            return False
        self._solved[dim] = equal
        self._broadcasts.clear()
        return True

    def product(self, dims: Sequence[Dim]) -> Dim:
        result: Dim = math.prod(dims)
        return result if is_small(result) else self.of("product", *dims, may_vanish=self.may_vanish(*dims))

    def quotient(self, dividends: Sequence[Dim], divisors: Sequence[Dim], rounds: bool = False) -> Dim:
        """One product over another. Unless it `rounds` down, the model fails where that leaves a remainder."""
        above = list(dividends)
        below = []
        for dim in divisors:
            if dim in above:
                above.remove(dim)
            else:
                below.append(dim)
        dividend = self.product(above)
        divisor = self.product(below)
        if (exact := divide_exactly(dividend, divisor)) is not None:
            return exact
        dim = self.of("quotient", dividend, divisor, rounds, may_vanish=rounds or self.may_vanish(dividend))
        if not rounds and self.is_free(dim):
            self.quotients.setdefault(dim, (dividend, divisor))
        return dim

    def size_or_copy(self, size: Dim, copied: Dim) -> Dim:
        """What an entry of a Reshape's target gives, if it may be 0."""
        if self.is_trusting and not self.may_vanish(size):
            return size
        dim = self.of("size or copy", size, copied, may_vanish=self.may_vanish(size) and self.may_vanish(copied))
        self._unless_zero[dim] = size
        return dim

    def unless_zero(self, dims: Dims) -> Dims:
        """`dims`, as they are when no 0 in a Reshape's target has copied one."""
        return tuple(self._unless_zero.get(dim, dim) for dim in dims)

    def divide(self, left: Dim, right: Dim) -> Dim | None:
        """What an integer Div gives, unless it may round up or fail."""
        if not (never_negative(left) and never_negative(right)) or right == 0:
            return None
        if isinstance(left, int) and isinstance(right, int):
            return left // right
        return self.quotient([left], [right], rounds=True)

    def broadcast_shapes(self, *shapes: Dims | None) -> Dims | None:
        known = [dims for dims in shapes if dims is not None]
        if len(known) < len(shapes):
            return None
        if shapes not in self._broadcasts:  # layer after layer asks the same
            self._broadcasts[shapes] = self._broadcast_shapes(known)
        return self._broadcasts[shapes]

    def _broadcast_shapes(self, shapes: list[Dims]) -> Dims:
        columns = list(zip_longest(*map(reversed, shapes), fillvalue=1))[::-1]
        limits = dict(filter(None, (self._limit(dim, column) for column in columns for dim in column)))
        return tuple(self.broadcast(*(self._uncut(dim, limits) for dim in column)) for column in columns)

    def _limit(self, dim: Dim, column: Dims) -> tuple[Dim, int] | None:
        """`table[:end]` broadcasts against `end` only if the table is that long."""
        size, start, end = self._table_slices.get(dim, (0, 0, 0))
        meets_end = size > 1 and start == 0 and any(end in (other, *self._parts.get(other, ())) for other in column)
        return (end, size) if meets_end else None

    def _uncut(self, dim: Dim, limits: dict[Dim, int]) -> Dim:
        """The columns of a causal mask show in this way that its rows lie inside the table too."""
        size, start, end = self._table_slices.get(dim, (0, 0, 0))
        return end - start if end in limits and limits[end] <= size else dim

    def broadcast(self, *dims: Dim) -> Dim:
        if dims.count(dims[0]) == len(dims):
            return dims[0]
        for dim in dims:
            if isinstance(dim, int) and dim != 1:
                return dim
        for dim in dims:
            if math.gcd(*terms(dim).values()) > 1:  # it is never 1
                return dim
        parts = {part for dim in dims if dim != 1 for part in self._parts.get(dim, [dim])}
        key = frozenset(part for part in parts if not self._is_asked_for(part, parts))
        if len(key) == 1:
            return next(iter(key))
        result = self.of("broadcast", key, may_vanish=self.may_vanish(*key))
        if len(key) <= _MAX_BROADCAST_PARTS:
            self._parts[result] = key
        return result

    def _is_asked_for(self, dim: Dim, among: set[Dim]) -> bool:
        """A slice that starts inside its table, and is cut short, broadcasts against the full length only as 1."""
        size, start, end = self._table_slices.get(dim, (0, 0, 0))
        starts_inside = isinstance(start, int) and start < size
        return starts_inside and all(part in among for part in self._parts.get(end - start, [end - start]))

    def covers(self, wide: Sequence[Dim], narrow: Sequence[Dim]) -> bool:
        """Whether broadcasting `narrow` into `wide` is sure to leave it as it is, unless that fails.

        It says nothing of dims that never meet in a broadcast: 2 * batch covers 4 * batch. `is_no_smaller` does.
        """
        return len(narrow) <= len(wide) and all(
            ours == theirs or theirs == 1 or (not isinstance(ours, int) and self.broadcast(ours, theirs) == ours)
            for ours, theirs in zip(reversed(wide), reversed(narrow))
        )

    def is_no_smaller(self, left: Sequence[Dim], right: Sequence[Dim]) -> bool:
        """Whether each dim on the left is at least as large as that on the right, if none is 0."""
        return len(left) == len(right) and all(map(self._is_at_least, left, right))

    def _is_at_least(self, ours: Dim, theirs: Dim) -> bool:
        our_factor, our_rest = _factored(ours)
        their_factor, their_rest = _factored(theirs)
        return our_factor >= their_factor and self.covers([our_rest], [their_rest])

    def agree(self, left: Sequence[Dim], right: Sequence[Dim]) -> bool:
        """Whether dims whose products are known to be equal, and not 0, must be equal one by one."""
        if len(left) != len(right):
            return False
        unlike = sum(ours != theirs for ours, theirs in zip(left, right))
        return unlike <= 1 or self.is_no_smaller(left, right) or self.is_no_smaller(right, left)

    def as_reshaped(self, source: Dims, wanted: Dims) -> Dims:
        """`source`, in the terms of what it is reshaped to. If no leading dim can grow, none can shrink either."""
        if self.may_vanish(*source, *wanted):  # an empty tensor has room for any dims
            return source
        leading = max((axis + 1 for axis, dim in enumerate(source) if not isinstance(dim, int)), default=0)
        same_rest = len(wanted) >= leading and self.product(source[leading:]) == self.product(wanted[leading:])
        if same_rest and self.is_no_smaller(source[:leading], wanted[:leading]):
            return (*wanted[:leading], *source[leading:])
        return source

    def sliced(self, size: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
        """The length of a slice of an axis of this size."""
        numbers = (size, start, end, step)
        if all_fixed(numbers) and never_negative(step - 1):
            return len(range(numbers[0])[slice(*numbers[1:])])
        if step == 1 and start == 0 and isinstance(end, int) and end >= _END:
            return size
        is_reversal = step == start == -1 and never_negative(-_END - end)  # as in the amounts of PyTorch's Pad
        if is_reversal and isinstance(size, int):
            return size
        if step == 1 and never_negative(start) and never_negative(end - start):
            if never_negative(size - end):
                return end - start
            if isinstance(size, int) and size:  # a table of positions or a causal mask
                is_filled = isinstance(start, int) and start < size and not self.may_vanish(end - start)
                length = self.of("rows", size, start, end, may_vanish=not is_filled)
                self._table_slices[length] = size, start, end
                return length
        is_filled = self._takes_an_end(start, end, step) and not self.may_vanish(size)
        return self.of("slice", size, start, end, step, may_vanish=not is_filled)

    def _takes_an_end(self, start: Dim, end: Dim, step: Dim) -> bool:
        """Whether a slice is sure to hold an entry, if there is one."""
        if not never_negative(step - 1):
            return step == start == -1 and never_negative(-_END - end)
        if start == 0:
            return never_negative(end) and not self.may_vanish(end)
        return never_negative(-1 - start) and never_negative(end - _END)


def reshape_target(source: Dims | None, wanted: Dims) -> list[int] | None:
    """A constant shape that reshapes `source` to `wanted` at every size, empty ones included; None if there is none."""
    target = []
    for axis, dim in enumerate(wanted):
        is_kept = source is not None and axis < len(source) and source[axis] == dim
        if dim == 0 and not is_kept:  # a 0 in the target copies the source's dim
            return None
        if isinstance(dim, int):
            target.append(dim)
        else:
            target.append(0 if is_kept else -1)
    # Beside a copied dim that is 0, a -1 cannot be worked out.
    if target.count(-1) > 1 or (-1 in target and 0 in target):
        return None
    return target
