"""Attention masks that ordinary feeds lack, such as one with a row that has no real token."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...promise import Values
from .maker import Feed, Group

_LEAST_LENGTH = 4  # for padding on both sides of a hole


def with_hard_masks(feeds: list[Values], name: str, is_light: bool) -> Iterator[Group]:
    """One or two of these feeds, each several times, with other masks as the input `name`."""
    for feed in _examples(feeds, name, is_light):
        old = feed[name]
        for mask, about in _hard_masks(*old.shape):
            yield iter([Feed(feed | {name: mask.astype(old.dtype)}, about)])


def _examples(feeds: list[Values], name: str, is_light: bool) -> list[Values]:
    """The feeds whose masks are replaced: of those that are long enough, the ones with most rows."""

    def merit(feed: Values) -> tuple[int, ...]:
        rows, length = feed[name].shape
        return min(length, _LEAST_LENGTH), rows, length if is_light else -length

    feeds = sorted((feed for feed in feeds if np.ndim(feed[name]) == 2 and feed[name].size), key=merit, reverse=True)
    if not is_light:
        return feeds[:1]
    longest = max(feeds, key=lambda feed: feed[name].shape[1], default=None)
    return [*feeds[:1], *(feed for feed in feeds[1:] if feed is longest)]


def _hard_masks(rows: int, length: int) -> Iterator[tuple[np.ndarray, str]]:
    """True at the real tokens. Each kind of row is in some mask, beside rows of other kinds."""
    position = np.arange(length)
    kinds = np.array(
        [
            position < 0,
            position % 3 == 1,
            position == 0,
            position == length - 1,
            position % 3 != 1,
            position >= length // 2,
        ]
    )
    for start in range(0, len(kinds), rows):
        yield kinds.take(range(start, start + rows), axis=0, mode="wrap"), "rows that are padded in unusual ways"
    yield np.zeros((rows, length), bool), "no real token"
