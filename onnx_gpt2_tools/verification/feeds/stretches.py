"""The ways in which a feed can grow: its length, its batch, its cache, or any other dim, while the rest stay small.

Each way is a stretch. The verifier follows one to find the size at which a graph meets a limit, such as a table's end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from ...promise import Values
from ...signature.roles import Input, token_input
from ...signature.sizes import FeedShapes, Plan, declared_dims, planned_shapes
from ..judges.compare import arrays_in

_SHORT = 8  # long enough for a count to show how it grows
_FEW_ROWS = 2  # no stride applies to a batch, so these show it too


@dataclass(frozen=True, eq=False)
class Stretch:
    shapes: Callable[[int], FeedShapes]  # with the growing dim at this size
    start: int  # a size at which the model is likely to run


def stretches(inputs: list[Input], feeds: list[Values], is_costly: bool = False) -> list[Stretch]:
    """`feeds` are some that the model runs on. A text's dims are tied in known ways; any other's as in those feeds."""
    rows = _FEW_ROWS if is_costly else _SHORT
    found = list(_by_plan(inputs, rows))
    if token_input(inputs) is None:
        found = [*_by_example(inputs, feeds, rows), *found]
    distinct: dict[str, Stretch] = {}  # by where they start; the earlier of two stays, in the later one's place
    for stretch in reversed(found):
        distinct[str(stretch.shapes(stretch.start))] = stretch
    return [stretch for stretch in reversed(distinct.values()) if _grows(stretch)]


def _grows(stretch: Stretch) -> bool:
    """It does not if the model fixes that dim, or lacks it."""
    return stretch.shapes(stretch.start) != stretch.shapes(2 * stretch.start)


def _by_plan(inputs: list[Input], rows: int) -> Iterator[Stretch]:
    def stretch(plan_at: Callable[[int], Plan], start: int = _SHORT) -> Stretch:
        return Stretch(lambda size: planned_shapes(inputs, plan_at(size)), start)

    yield stretch(lambda size: Plan(1, (size, 2, 2, 2)))  # the length
    yield stretch(lambda size: Plan(size, (2,)), rows)  # the batch
    yield stretch(lambda size: Plan(1, (1,), past=size))  # the cache
    yield stretch(lambda size: Plan(1, (2, size, 2, 2)))  # a second length, such as an encoder's


def _by_example(inputs: list[Input], feeds: list[Values], rows: int) -> Iterator[Stretch]:
    """One for each set of tied dims, from the smallest of the feeds."""
    known = list(filter(None, (_shapes_of(inputs, feed) for feed in feeds)))
    if not known:
        return
    smallest = min(known, key=_sum_of_sizes)
    for tied in reversed(_tied_dims(inputs, smallest)):  # the batch comes first, and is least likely to meet a limit
        name, axis = tied[0]
        longest = max(shapes[name][axis] for shapes in known if axis < len(shapes[name]))
        yield Stretch(partial(_with_size, smallest, tied), max(_SHORT if axis else rows, longest))


def _sum_of_sizes(shapes: FeedShapes) -> int:
    return sum(size for shape in shapes.values() for size in shape)


def _tied_dims(inputs: list[Input], shapes: FeedShapes) -> list[list[tuple[str, int]]]:
    """The free dims, each as its input and its axis. Those of one name go together, and the nameless ones by axis."""
    tied: dict[object, list[tuple[str, int]]] = {}
    for port in inputs:
        for axis, dim in enumerate(declared_dims(port, len(shapes[port.name]))):
            if not isinstance(dim, int):
                key = axis if dim in (None, "?") else dim
                tied.setdefault(key, []).append((port.name, axis))
    return list(tied.values())


def _shapes_of(inputs: list[Input], feed: Values) -> FeedShapes | None:
    """None if an input is absent or empty."""
    arrays = {port.name: next(arrays_in(feed.get(port.name)), None) for port in inputs}
    shapes = {name: array.shape for name, array in arrays.items() if array is not None and array.size}
    return shapes if len(shapes) == len(inputs) else None


def _with_size(shapes: FeedShapes, places: list[tuple[str, int]], size: int) -> FeedShapes:
    return {
        name: tuple(size if (name, axis) in places else dim for axis, dim in enumerate(shape))
        for name, shape in shapes.items()
    }
