"""Ops that join tensors along a freed axis, or cut them along it."""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

from .....graph.values import describe
from ...flow.resizing import SliceBounds, set_slice_bounds, slice_bounds
from ..makeups import Free, Makeup, as_one_factor, is_free, joined, parts_of, traced_size
from ..measured import Entry, Unknown
from ..sizer import Sizer
from ..visit import Demand, Visit, size_rule

_TO_THE_END = 2**63 - 1
_SPLIT_INPUT_OPSET = 13  # from it, a Split's sizes are an input


def is_near_the_front(place: int, size: int) -> bool:
    """Whether a number is so small that it counts from the front at any size, and is not a share of the old one."""
    return place <= 1 or 4 * place < size


@size_rule("Concat")
def _concat(at: Visit) -> None:
    axis = at.traced.axis()
    filled = [index for index in range(len(at.node.inputs)) if at.traced.dims(index)[axis]]
    parts = [at.take(index, axis) for index in filled]
    at.give(axis, joined(parts) if parts else ())

    def route(demanded: Makeup) -> list[Demand]:
        ends = list(accumulate(map(traced_size, parts)))
        wanted = [_between(demanded, end - traced_size(part), end) for part, end in zip(parts, ends)]
        if None in wanted:
            return []
        return [Demand(index, axis, makeup) for index, makeup in zip(filled, wanted) if makeup]

    at.routes[0, axis] = route


def _between(makeup: Makeup, start: int, end: int) -> Makeup | None:
    """The parts of a joined axis that lie between these places. None if one of them lies inside a part."""
    parts = parts_of(makeup)
    borders = list(accumulate(map(traced_size, parts), initial=0))
    if start not in borders or end not in borders or start >= end:
        return None
    return joined(parts[borders.index(start) : borders.index(end)])


@size_rule("Split")
def _split(at: Visit) -> None:
    axis = at.traced.axis()
    whole = at.take(0, axis)
    if not is_free(whole):
        return
    sizes = [at.traced.trace.dims(part)[axis] for part in at.node.outputs]
    found = [_between(whole, end - size, end) for size, end in zip(sizes, accumulate(sizes))]
    parts = [part for part in found if part is not None]
    if len(parts) < len(found):
        at.refuse("splits the freed dim at fixed places, which may or may not stand for shares of it")
    if at.traced.trace.opset < _SPLIT_INPUT_OPSET:
        at.refuse("would need computed sizes, which came with opset 13. Put opset13 first")
    for output, part in enumerate(parts):
        at.give(axis, part, output)
    at.size_inputs.add(1)

    def carry_out(sizer: Sizer) -> None:
        at.node.attributes.pop("num_outputs", None)
        sizer.set_input(at.node, 1, sizer.vector([sizer.size(part) for part in parts]))

    at.edit(carry_out)


class _OldBounds(NamedTuple):
    """A Slice's on one axis: as it states them, and as the places that they were at the traced size."""

    start: Entry
    end: Entry
    places: range


class _NewBounds(NamedTuple):
    """Each is a number, or the size of an axis with this makeup."""

    start: int | Makeup
    end: int | Makeup
    step: int = 1


_ALL = _NewBounds(0, _TO_THE_END)
_ALL_BACKWARDS = _NewBounds(-1, -(2**63), -1)


@size_rule("Slice")
def _slice(at: Visit) -> None:
    traced = at.traced
    restated = {}
    starts: list[Entry] = traced.attribute("starts") or at.entries(1)
    ends: list[Entry] = traced.attribute("ends") or at.entries(2)
    is_decided_by_data = not at.subject.from_data.isdisjoint(at.node.inputs[1:])
    numbers = zip(traced.numbers("starts", 1), traced.numbers("ends", 2))
    for (axis, step), start, end, (first, last) in zip(traced.slice_steps().items(), starts, ends, numbers):
        at.settled.add(axis)
        if is_decided_by_data:
            continue
        old = _OldBounds(start, end, range(traced.dims()[axis])[first:last:step])
        makeup = at.take(0, axis)
        new = _slice_free_axis(at, axis, makeup, old) if is_free(makeup) else _slice_fixed_axis(at, axis, old)
        if new and (new.start, new.end) != (start, end):
            restated[axis] = new

    def carry_out(sizer: Sizer) -> None:
        bounds = slice_bounds(sizer, traced)
        for axis, new in restated.items():
            start, end = (bound if isinstance(bound, int) else sizer.size(bound) for bound in (new.start, new.end))
            bounds[axis] = SliceBounds(start, end, new.step)
        set_slice_bounds(sizer, at.node, bounds)

    if restated:
        at.edit(carry_out)


def _slice_fixed_axis(at: Visit, axis: int, old: _OldBounds) -> _NewBounds | None:
    """It may take as many rows of a table as there are places."""
    size = at.traced.dims()[axis]
    first = old.places.start
    is_measured = any(isinstance(bound, tuple) or bound is Unknown.MEASURED for bound in (old.start, old.end))
    counts_from_the_front = isinstance(old.start, int) and old.start >= 0 and old.places.step == 1
    if not counts_from_the_front:
        if is_measured:  # it stays as it is, and gives what it is asked for
            at.size_inputs -= {1, 2}
            at.give(axis, at.stated(axis, is_awaited=not at.subject.was_free(at.node.outputs[0], axis)))
        return None
    end = as_one_factor(old.end) if isinstance(old.end, tuple) else None
    if end:
        makeup: Makeup = (end.scaled(plus=-first, steady=end.extent.traced),)
    elif len(old.places) == size and not is_measured:
        at.routes[0, axis] = lambda demanded: [Demand(0, axis, demanded)]
        return None
    elif old.places.stop < size or is_measured:
        makeup = at.stated(axis, is_awaited=is_measured and not at.subject.was_free(at.node.outputs[0], axis))
    else:
        return None
    if not is_free(makeup):
        return None
    row = as_one_factor(makeup)
    if row is None or not (end or at.subject.policy.cuts_tables):
        at.refuse("takes an entry for each place from a tensor of fixed size")
    at.give(axis, makeup)
    at.found.limit(row.extent, size - first, at.node)
    return None if end else _NewBounds(first, (row.scaled(plus=first, steady=0),))


def _slice_free_axis(at: Visit, axis: int, makeup: Makeup, old: _OldBounds) -> _NewBounds:
    places = old.places
    size = traced_size(makeup)
    if len(places) == size:
        is_flipped = places.step < 0
        at.mixes |= is_flipped
        at.give(axis, makeup)
        return _ALL_BACKWARDS if is_flipped else _ALL
    if places.step == 1 and (parts := _between(makeup, places.start, places.stop)) is not None:
        at.give(axis, parts)
        before = _between(makeup, 0, places.start)
        return _NewBounds(0 if before is None else before, _between(makeup, 0, places.stop) or 1)
    row = at.take_row(axis)
    if row is None or places.step < 0 or not places:
        at.refuse("cuts the freed dim in a way that cannot be followed")
    return _slice_row(at, axis, row, old)


def _slice_row(at: Visit, axis: int, row: Free, old: _OldBounds) -> _NewBounds:
    """Each bound counts from the front or from the back. Where a number leaves that open, it is the nearer one."""
    places = old.places
    size = row.extent.traced
    start_is_at_back, start_is_sure = _side(old.start, places.start, row)
    end_is_at_back, end_is_sure = _side(old.end, places.stop, row)
    is_last_entry = places.start == size - 1
    is_sure = (start_is_sure and end_is_sure) or is_last_entry
    start_is_at_back |= is_last_entry
    doubt = f"takes places {places.start:,} to {places.stop:,} of {size:,}, and it cannot be told which at another size"
    if end_is_at_back and not start_is_at_back:
        lost = size - places.stop + places.start
        steady = (min(row.steady, places.stop) - places.start + places.step - 1) // places.step
        result = row.scaled(plus=places.step - 1 - lost, over=places.step, steady=steady)
        at.give(axis, (result if is_sure else result.doubted(at.node, doubt),))
    elif start_is_at_back == end_is_at_back and is_sure:
        reach = size - places.start if start_is_at_back else places.stop
        at.found.filled.add(row.extent.scaled(plus=1 - reach))
        at.mixes = True
        if start_is_at_back:
            at.found.sees_padding.append(describe(at.node))
    else:
        at.refuse(doubt)
    start = places.start - size if start_is_at_back else places.start
    end = (places.stop - size or _TO_THE_END) if end_is_at_back else places.stop
    return _NewBounds(start, end, places.step)


def _side(stated: Entry, place: int, row: Free) -> tuple[bool, bool]:
    """Whether a bound counts from the back, and whether that is sure."""
    size = row.extent.traced
    if isinstance(stated, tuple):
        measured = as_one_factor(stated)
        return True, measured is not None and measured.extent.keeps_pace_with(row.extent)
    if isinstance(stated, int) and (stated < 0 or stated >= size):
        return place > 0, True
    return 2 * place > size, isinstance(stated, int) and is_near_the_front(place, size)
