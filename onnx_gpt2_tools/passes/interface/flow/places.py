"""Where in a tensor the followed axis lies.

The followed axis is the one that a pass tracks through the graph: the rows of a batch, or the tokens of a text.
A Reshape may merge it with its neighbours, as when [batch, heads, ...] becomes [batch * heads, ...]. So a place is
more than an axis number: it also says what has been merged in before and after it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ....graph.values import attribute

Sizes = tuple[int, ...]  # a tensor's dims on one feed
EXTRA_AXIS = -1  # just in front of a tensor's first axis, where it would gain one


@dataclass(frozen=True)
class Place:
    """The tensor's `axis` is `outer` x the followed axis x `inner`, at the sizes of one feed.

    The batch of [batch * 12, tokens, 64] is at Place(0, outer=1, inner=12).

    A negative axis does not count from the end. It is one that the tensor lacks, that many places in front of its
    first, which is where broadcasting would add it.
    """

    axis: int
    outer: int = 1
    inner: int = 1

    @property
    def is_alone(self) -> bool:
        """Whether nothing is merged with the followed axis."""
        return self.outer == self.inner == 1

    def on(self, axis: int) -> Place:
        """The same merging, on another axis."""
        return Place(axis, self.outer, self.inner)

    def count_before(self, dims: Sizes) -> int:
        """How many times the followed axis is gone through in memory. A reshape keeps this number."""
        earlier_dims = dims[: max(self.axis, 0)]
        return math.prod(earlier_dims) * self.outer

    def factors(self) -> tuple[int, int]:
        """`outer` and `inner` as a Reshape takes them, with -1 for the one that may differ on another feed."""
        if self.inner == 1:
            return -1, 1
        return self.outer, -1


def places_after_reshape(place: Place, size: int, source: Sizes, target: Sizes) -> list[Place]:
    """Where a followed axis of this `size` lies once `source` is reshaped to `target`.

    There is no such place if the reshape cuts through it. There are several only for a size of 1, which fits anywhere.
    """
    if 0 in target:
        return []
    count_before = place.count_before(source)
    found = []
    for axis, dim in enumerate(target):
        outer, remainder = divmod(count_before, math.prod(target[:axis]))
        if outer == 0 or remainder:
            continue
        inner, remainder = divmod(dim, outer * size)
        if not remainder:
            found.append(Place(axis, outer, inner))
    return found


def flattened_axis(flatten: ir.Node, place: Place, rank: int) -> int:
    """Which of the two axes of a Flatten's result gets this place of its input."""
    first_of_second = attribute(flatten, "axis", 1)
    if first_of_second < 0:
        first_of_second += rank
    return 0 if place.axis < first_of_second else 1


def followed_axis_first(array: np.ndarray, place: Place, size: int) -> np.ndarray:
    """The array as [size, *earlier axes, outer, inner, *later axes], so that entry i is all of row or token i."""
    earlier = array.shape[: place.axis]
    later = array.shape[place.axis + 1 :]
    unmerged = array.reshape(*earlier, place.outer, size, place.inner, *later)
    return np.moveaxis(unmerged, place.axis + 1, 0)
