"""The ways in which a feed can grow: its length, its batch, its cache, or any other dim, while the rest stay small."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from ...promise import Values
from ...signature.roles import Input, token_input
from ...signature.sizes import FeedShapes, Plan, declared_dims, planned_shapes
from ..judges.compare import arrays_in

_SHORT = 8  # long enough for a count to show how it grows


@dataclass(frozen=True, eq=False)
class Stretch:
    shapes: Callable[[int], FeedShapes]  # with the growing dim at this size
    start: int  # a size at which the model is likely to run


def stretches(inputs: list[Input], feeds: list[Values]) -> list[Stretch]:
    """`feeds` are some that the model runs on. A text's dims are tied in known ways; any other's as in those feeds."""
    found = list(_by_plan(inputs))
    if token_input(inputs) is None:
        found = [*_by_example(inputs, feeds), *found]
    unlike = {str(stretch.shapes(stretch.start)): stretch for stretch in reversed(found)}
    return [
        stretch
        for stretch in reversed(unlike.values())
        if stretch.shapes(stretch.start) != stretch.shapes(2 * stretch.start)
    ]


def _by_plan(inputs: list[Input]) -> Iterator[Stretch]:
    plans: list[Callable[[int], Plan]] = [
        lambda size: Plan(1, (size, 2, 2, 2)),
        lambda size: Plan(size, (2,)),
        lambda size: Plan(1, (1,), past=size),
        lambda size: Plan(1, (2, size, 2, 2)),
    ]
    for plan in plans:
        yield Stretch(lambda size, plan=plan: planned_shapes(inputs, plan(size)), _SHORT)  # type: ignore[misc]


def _by_example(inputs: list[Input], feeds: list[Values]) -> Iterator[Stretch]:
    known = [shapes for feed in feeds if (shapes := _shapes_of(inputs, feed))]
    if not known:
        return
    smallest = min(known, key=lambda shapes: sum(map(sum, shapes.values())))
    places: dict[object, list[tuple[str, int]]] = {}
    for port in inputs:
        for axis, dim in enumerate(declared_dims(port, len(smallest[port.name]))):
            if not isinstance(dim, int):
                places.setdefault(dim if dim not in (None, "?") else axis, []).append((port.name, axis))
    for tied in reversed(places.values()):  # the batch comes first, and is the least likely to meet a limit
        name, axis = tied[0]
        longest = max(shapes[name][axis] for shapes in known if axis < len(shapes[name]))
        yield Stretch(partial(_with_size, smallest, tied), max(_SHORT, longest))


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
