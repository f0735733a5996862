"""What a Reshape makes of its input's makeups. Factors keep their order, so a number that only equals one is not it."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Sequence

from .makeups import Factor, Free, Makeup, product, traced_size


def regrouped(
    source: Sequence[Makeup], target: Sequence[int], open_axes: Collection[int], pairs: list[tuple[Free, Free]]
) -> list[Makeup] | None:
    """The makeup of each axis of the `target`. None if that cannot be told.

    `open_axes` are those whose size the Reshape does not state as a number. What must be equal is added to `pairs`.
    """
    pending = deque(product(factor for makeup in source for factor in makeup))
    if 0 in target or any(traced_size((factor,)) == 1 for factor in pending):  # a free 1 would fit on any axis
        return None
    makeups = []
    for axis, room in enumerate(target):
        factors: list[Factor] = []
        while room > 1:
            factor = pending.popleft()
            size = traced_size((factor,))
            if room % size:
                halves = _split(factor, room, axis, target, open_axes, pairs) if size % room == 0 else None
                if halves is None:
                    return None
                factor, inner = halves
                pending.appendleft(inner)
            factors.append(factor)
            room //= traced_size((factor,))
        makeups.append(product(factors))
    return makeups


def _split(
    factor: Factor,
    outer: int,
    axis: int,
    target: Sequence[int],
    open_axes: Collection[int],
    pairs: list[tuple[Free, Free]],
) -> tuple[Factor, Factor] | None:
    """A factor as two, of which the `outer` one ends this axis. One of them stays free, and the numbers tell which."""
    size = traced_size((factor,))
    inner = size // outer
    if isinstance(factor, int):
        return outer, inner
    if not isinstance(factor, Free):
        return None
    later = target[axis + 1 :]
    has_own_axis = later[0] == inner
    if has_own_axis and axis + 1 in open_axes and axis not in open_axes:  # a fixed number of pieces
        length = factor.scaled(over=outer, steady=0)
        pairs.append((factor, length.scaled(times=outer, steady=0)))
        return outer, length
    # Else it is cut into windows. They are taken to have a fixed size only if there are more of them than that.
    are_small_windows = (inner < outer or inner == 2) and (has_own_axis or size not in later)
    if not are_small_windows and axis not in open_axes:
        return None
    count = factor.scaled(over=inner, steady=factor.steady // inner)
    pairs.append((factor, count.scaled(times=inner, steady=0)))
    return count, inner
