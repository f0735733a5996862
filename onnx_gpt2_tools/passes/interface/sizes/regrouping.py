"""What a Reshape makes of its input's makeups. Factors keep their order, so a number that only equals one is not it.

A Reshape may also split a free factor in two. It then makes windows, which have a fixed size, or else pieces, of which
there is a fixed number.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from .makeups import Factor, Free, Makeup, product, traced_size


@dataclass
class Regrouping:
    target: Sequence[int]
    open_axes: Collection[int] = ()  # those whose size the Reshape does not state as a number
    guesses_pieces: bool = False  # and not windows, where the numbers leave that open
    has_guessed: bool = False
    equal: list[tuple[Free, Free]] = field(default_factory=list)  # for each split to leave no remainder

    def of(self, source: Sequence[Makeup]) -> list[Makeup] | None:
        """The makeup of each axis of the target. None if that cannot be told."""
        pending = deque(product(factor for makeup in source for factor in makeup))
        has_free_one = any(traced_size((factor,)) == 1 for factor in pending)  # which would fit on any axis
        if has_free_one or 0 in self.target:
            return None
        makeups = []
        for axis, room in enumerate(self.target):
            factors: list[Factor] = []
            while room > 1:
                factor = pending.popleft()
                if room % traced_size((factor,)):
                    halves = self._split(factor, room, axis)
                    if halves is None:
                        return None
                    factor, inner = halves
                    pending.appendleft(inner)
                factors.append(factor)
                room //= traced_size((factor,))
            makeups.append(product(factors))
        return makeups

    def _split(self, factor: Factor, outer: int, axis: int) -> tuple[Factor, Factor] | None:
        """A factor as two, of which the `outer` one ends this axis."""
        size = traced_size((factor,))
        inner, remainder = divmod(size, outer)
        if remainder:
            return None
        if isinstance(factor, int):
            return outer, inner
        later = self.target[axis + 1 :]
        may_only_be_moved = size in later and later[0] != inner  # as from [tokens, width] to [width, tokens]
        if not isinstance(factor, Free) or (may_only_be_moved and axis not in self.open_axes):
            return None
        if self._makes_pieces(axis, outer, inner):
            length = factor.scaled(over=outer, steady=0)
            self.equal.append((factor, length.scaled(times=outer, steady=0)))
            return outer, length
        count = factor.scaled(over=inner, steady=factor.steady // inner)
        self.equal.append((factor, count.scaled(times=inner, steady=0)))
        return count, inner

    def _makes_pieces(self, axis: int, outer: int, inner: int) -> bool:
        if axis in self.open_axes:
            return False
        if axis + 1 in self.open_axes and self.target[axis + 1] == inner:
            return True
        if inner < outer or inner == 2:  # many small windows are usual, and so many pieces are not
            return False
        self.has_guessed = True
        return self.guesses_pieces
