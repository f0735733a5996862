"""Words for what is special about a feed. Those that only a failing feed has hint at the cause."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...promise import Values
from ...signature.roles import Input, Role
from ..feeds.maker import FeedMaker

_NOTABLE_SIZE = 16  # a longer dim may have passed a limit, so its size is a trait in itself
# Ordinary values are about 1. These lie an order of magnitude to either side.
_SMALL_VALUE = 0.1
_LARGE_VALUE = 10


def traits(feed: Values, maker: FeedMaker) -> Iterator[str]:
    arrays = [(port, feed[port.name]) for port in maker.inputs if isinstance(feed.get(port.name), np.ndarray)]
    for describe in (_of_values, _of_sizes):
        for port, values in arrays:
            for trait in describe(port, values):
                yield f"{trait} in {port.name!r}"
    for name in feed.keys() - {port.name for port in maker.inputs}:  # it overrides a default
        yield f"another value for {name!r}"


def _of_sizes(port: Input, values: np.ndarray) -> Iterator[str]:
    for axis, (size, fixed_size) in enumerate(zip(values.shape, port.sizes)):
        if fixed_size is not None:
            continue
        if size < 2:
            yield f"size {size} on axis {axis}"
        elif size % 2:
            yield f"an odd size on axis {axis}"
        else:
            yield f"an even size on axis {axis}"
        if size > _NOTABLE_SIZE:
            yield f"a size of {size} on axis {axis}"


def _of_values(port: Input, values: np.ndarray) -> Iterator[str]:
    if not values.size or values.dtype.kind not in "fiub":
        return
    if port.role is Role.MASK:
        yield from _of_mask(values != 0)
    elif port.role is Role.POSITIONS:
        if values.ndim and (np.diff(values) != 1).any():
            yield "positions out of order"
    elif values.size == 1 and values.dtype.kind != "f":
        yield f"the value {values.item()}"
    elif port.role is Role.OTHER:
        yield from _of_numbers(values)


def _of_mask(is_real: np.ndarray) -> Iterator[str]:
    if not is_real[..., 0].all():
        yield "left padding"
    if not is_real[..., -1].all():
        yield "right padding"
    edges = np.diff(is_real, axis=-1, prepend=False, append=False).sum(axis=-1)
    if (edges > 2).any():  # one unbroken run of tokens has two
        yield "holes"


def _of_numbers(values: np.ndarray) -> Iterator[str]:
    largest = float(np.abs(values.astype(float)).max())
    if largest < _SMALL_VALUE:
        yield "small values"
    elif largest > _LARGE_VALUE:
        yield f"values up to {largest:.3g}"
    else:
        yield "ordinary values"
    if (values < 0).any():
        yield "negative values"
