"""A bounded, evenly spread sample of feeds that come one at a time, with no telling how many will."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
MAX_FEEDS = 256  # a mean over so many is steady, and they still run in seconds
MAX_BYTES = 256 << 20
MAX_CALLERS = 8  # so many streams may take turns in one session, and still be told apart
_STRETCH = 256  # frames in a row: eight seconds of a voice detector's sound
_MAX_STRETCHES = 8


class EvenSample(Generic[T]):
    """Whenever it is full, one of each two neighbours goes, and from then on it wants half as many.

    Which of the two stays is a matter of chance. Keeping every second would hit the same step of a loop each time.
    """

    def __init__(self) -> None:
        self._kept: dict[int, tuple[T, int]] = {}  # by its place among all feeds: the item and its bytes
        self._halvings = 0
        self._stretch = 1

    @property
    def may_keep_stretches(self) -> bool:
        """Not once any feed has gone, nor a second time."""
        return not self._halvings and self._stretch == 1

    def keep_stretches(self, feed_bytes: int) -> None:
        """For a stream, whose errors only show over many frames in a row."""
        if self.may_keep_stretches:
            affordable = MAX_BYTES // (_MAX_STRETCHES * max(1, feed_bytes))
            self._stretch = max(1, min(_STRETCH, affordable))

    @property
    def items(self) -> list[T]:
        return [item for item, _ in self._kept.values()]

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(size for _, size in self._kept.values())

    def wants(self, place: int) -> bool:
        unit = place // self._stretch
        return all(_outlasts_neighbour(unit >> halving, halving) for halving in range(self._halvings))

    def add(self, place: int, item: T, size: int) -> list[T]:
        """Returns the items that had to go."""
        self._kept[place] = item, size
        dropped = []
        most = max(MAX_FEEDS, _MAX_STRETCHES * self._stretch)
        while self.can_halve and (len(self._kept) > most or self.size > MAX_BYTES):
            dropped += self.halve()
        return dropped

    @property
    def can_halve(self) -> bool:
        """The first feed, or the first stretch, always stays."""
        return any(place >= self._stretch for place in self._kept)

    def halve(self) -> list[T]:
        """Returns the items that went."""
        self._halvings += 1
        unwanted = [place for place in self._kept if not self.wants(place)]
        return [self._kept.pop(place)[0] for place in unwanted]


def _outlasts_neighbour(position: int, halving: int) -> bool:
    pair, side = divmod(position, 2)
    if pair == 0:
        return side == 0  # a program's first run is often unlike the rest, as a decoder's is without a cache
    toss = hashlib.blake2s(f"{halving} {pair}".encode()).digest()[0] % 2
    return side == toss


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of them, evenly spaced."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
