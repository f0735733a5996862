"""Gives a feed the batch that a model takes, since a data loader's is seldom the one that was exported."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..promise import Values
from ..signature.roles import Input


def in_fixed_batches(feed: Values, inputs: list[Input]) -> list[Values]:
    """A lone item gets a batch axis, a larger batch is cut up, and a short one is filled with its own rows."""
    lone = [port for port in inputs if _lacks_batch_axis(feed.get(port.name), port)]
    feed = feed | {port.name: feed[port.name][None] for port in lone}
    misfits = [port for port in inputs if _has_other_batch(feed.get(port.name), port)]
    sizes = {(row_count(feed, port), fixed_batch(port) or 0) for port in misfits}
    if len(sizes) != 1:  # it fits, or it is wrong in some other way
        return [feed]
    [(rows, size)] = sizes
    batched = [
        port for port in inputs if port in misfits or (fixed_batch(port) is None and row_count(feed, port) == rows)
    ]
    return [with_rows(feed, batched, np.arange(start, start + size) % rows) for start in range(0, rows, size)]


def _lacks_batch_axis(value: object, port: Input) -> bool:
    if not isinstance(value, np.ndarray) or port.dims is None:
        return False
    return 0 < value.ndim == len(port.sizes) - 1 and _fits(value.shape, port.sizes[1:])


def _has_other_batch(value: object, port: Input) -> bool:
    if not (isinstance(value, np.ndarray) and value.size and 1 < value.ndim == len(port.sizes)):
        return False
    others = [None if axis == port.batch_axis else size for axis, size in enumerate(port.sizes)]
    return _fits(value.shape, others) and not _fits(value.shape, port.sizes)


def _fits(shape: tuple[int, ...], sizes: Sequence[int | None]) -> bool:
    return all(size in (None, length) for length, size in zip(shape, sizes))


def fixed_batch(port: Input) -> int | None:
    return port.sizes[port.batch_axis] if len(port.sizes) > port.batch_axis else None


def row_count(feed: Values, port: Input) -> int:
    value = feed.get(port.name)
    return value.shape[port.batch_axis] if isinstance(value, np.ndarray) and value.ndim > port.batch_axis else 0


def with_rows(feed: Values, ports: list[Input], rows: np.ndarray | slice) -> Values:
    return feed | {port.name: feed[port.name][(*[slice(None)] * port.batch_axis, rows)] for port in ports}
