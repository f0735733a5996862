"""Puts things on two sides so that the fewest groups of them are split.

It is the minimum cut of a network in which each group is a pipe that carries one unit, and each of its members can feed
that pipe and draw from it without limit. Units are sent from the source to the sinks until no more get through.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple

_Room = dict[Hashable, dict[Hashable, float]]  # how much more can flow from one place to another


class _PipeEnd(NamedTuple):
    group: int
    is_outlet: bool


def smallest_side(groups: Iterable[Collection[Hashable]], source: Hashable, sinks: set[Hashable]) -> set[Hashable]:
    """The side of `source`, with all `sinks` on the other. Of the best cuts, it takes the one with least here."""
    room = _network(groups)
    while True:
        came_from, sink = _search(room, source, sinks)
        if sink is None:
            return {place for place in came_from if not isinstance(place, _PipeEnd)}
        place = sink
        while place != source:
            previous = came_from[place]
            room[previous][place] -= 1
            room[place][previous] = room[place].get(previous, 0) + 1
            place = previous


def _network(groups: Iterable[Collection[Hashable]]) -> _Room:
    room: _Room = defaultdict(dict)
    for index, members in enumerate(groups):
        inlet = _PipeEnd(index, is_outlet=False)
        outlet = _PipeEnd(index, is_outlet=True)
        room[inlet][outlet] = 1
        for member in members:
            room[member][inlet] = math.inf
            room[outlet][member] = math.inf
    return room


def _search(room: _Room, source: Hashable, sinks: set[Hashable]) -> tuple[dict[Hashable, Hashable], Hashable]:
    """The places reached, each with the one before it, and the sink at which the search ended, or None."""
    came_from: dict[Hashable, Hashable] = {source: source}
    pending = [source]
    while pending:
        place = pending.pop()
        for following, left in room[place].items():
            if left > 0 and following not in came_from:
                came_from[following] = place
                if following in sinks:
                    return came_from, following
                pending.append(following)
    return came_from, None
