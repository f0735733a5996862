"""Values for a model's inputs, at given shapes. A feed is one for each input, by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..promise import Values
from .roles import Input, Role, token_input
from .sizes import FeedShapes, Shape

Fill = Callable[[Input, Shape], Any]  # gives an input's value at a shape


def tame_values(port: Input, shape: Shape) -> np.ndarray:
    """Values that nearly any model takes, and the same ones each time. Nothing is padded."""
    if port.role is Role.MASK:
        return np.ones(shape, port.dtype)
    if port.role is Role.POSITIONS and shape:
        return counted_positions(shape).astype(port.dtype)
    random = np.random.default_rng(0)
    if port.dtype.kind in "iub":
        ones_and_twos = random.integers(1, 3, shape)  # 0 is often the padding token, and no divisor
        return np.asarray(ones_and_twos % (port.limit or 3)).astype(port.dtype)
    fractions = np.asarray(random.uniform(0.1, 0.9, shape))  # in the domain of logarithms, roots and ratios
    return fractions.astype(str if port.dtype.kind == "O" else port.dtype)


def make_feed(inputs: Sequence[Input], shapes: FeedShapes, fill: Fill = tame_values) -> Values:
    """`fill` is asked for each input in turn."""
    return {port.name: fill(port, shapes[port.name]) for port in inputs}


def counted_positions(shape: Shape, first: int = 0) -> np.ndarray:
    """Each row counts up from `first`."""
    length = shape[-1] if shape else 1
    return np.resize(np.arange(first, first + length), shape)


def empty_cache(port: Input, rows: int) -> np.ndarray:
    """A cache that holds no token yet. One of fixed size is full of zeros, which the mask must hide."""
    shape = [size or 0 for size in port.sizes]
    shape[port.batch_axis] = rows
    return np.zeros(shape, port.dtype)


def completed(feed: Values, inputs: list[Input]) -> Values:
    """With the mask, positions and empty cache that it lacks, as for the start of a text that has no padding."""
    tokens = token_input(inputs)
    if tokens is None or np.ndim(feed.get(tokens.name, 0)) != 2:
        return feed
    rows, length = np.shape(feed[tokens.name])

    def fill(port: Input, shape: Shape) -> np.ndarray:
        return empty_cache(port, rows) if port.role is Role.CACHE else tame_values(port, shape)

    lacking = [
        port for port in inputs if port.name not in feed and port.role in (Role.MASK, Role.POSITIONS, Role.CACHE)
    ]
    return feed | make_feed(lacking, {port.name: (rows, length) for port in lacking}, fill)
