"""Words for what is special about a feed."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...promise import Values
from ...signature.roles import Input, Role
from ..feeds.maker import FeedMaker


def traits(feed: Values, maker: FeedMaker) -> Iterator[str]:
    yield "nothing"  # every feed has this one, so that a plain feed still counts as having passed
    for describe in (_of_values, _of_sizes):
        for port in maker.inputs:
            if isinstance(values := feed.get(port.name), np.ndarray):
                yield from (f"{trait} in {port.name!r}" for trait in describe(port, values))
    yield from (f"another value for {name!r}" for name in feed.keys() - {port.name for port in maker.inputs})


def _of_sizes(port: Input, values: np.ndarray) -> Iterator[str]:
    for axis, size in enumerate(values.shape):
        if port.sizes[axis : axis + 1] == (None,):
            kind = f"size {size}" if size < 2 else "an odd size" if size % 2 else "an even size"
            yield from (f"{words} on axis {axis}" for words in (kind, *[f"a size of {size}"] * (size > 16)))


def _of_values(port: Input, values: np.ndarray) -> Iterator[str]:
    if not values.size or values.dtype.kind not in "fiub":
        return
    if port.role is Role.MASK:
        real = values != 0
        edges = np.diff(real, axis=-1, prepend=False, append=False).sum(axis=-1)
        found = {"left padding": ~real[..., 0], "right padding": ~real[..., -1], "holes": edges > 2}
        yield from (words for words, rows in found.items() if rows.any())
    elif port.role is Role.POSITIONS:
        yield from ["positions out of order"] * bool(values.ndim and (np.diff(values) != 1).any())
    elif values.size == 1 and values.dtype.kind != "f":
        yield f"the value {values.item()}"
    elif port.role is Role.OTHER:
        top = float(np.abs(values.astype(float)).max())
        yield "small values" if top < 0.1 else f"values up to {top:.3g}" if top > 10 else "ordinary values"
        yield from ["negative values"] * bool((values < 0).any())
