"""Shapes for a model's inputs: a size for each free dim, which is one that the model declares by a name or not at all.

Dims are tied when they must get one size: they share a name, or they have none and lie in the same place. A mask's
length is tied to that of the cache and the tokens together.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from .. import protos
from .roles import Input, Role, token_input, with_role

Shape = tuple[int, ...]
FeedShapes = dict[str, Shape]  # by the input's name

# The place of a dim is one of these two, or else the number of its axis.
_BATCH = "batch"
_PAST = "past"


@dataclass(frozen=True)
class Plan:
    """The sizes that are wanted. Models declare their dims loosely, so the last three are other ways to tie them."""

    batch: int
    lengths: tuple[int, ...]  # for the other dims in order of appearance, the sequence first; repeated if too few
    past: int = 0  # the tokens in the cache
    rank: int = 2  # of inputs that declare none
    by_axis: bool = False  # ignore the names: dims on the same axis are equal
    mask_as_declared: bool = False  # do not make the mask cover the cache
    with_states: bool = False  # in all inputs but the first, each free dim is the batch


def shapes_by(inputs: Sequence[Input], size_of: Callable[[Input, int], int]) -> FeedShapes:
    """Each free dim gets `size_of(input, axis)`."""
    shapes = {}
    for port in inputs:
        sizes = [size_of(port, axis) if fixed is None else fixed for axis, fixed in enumerate(port.sizes)]
        shapes[port.name] = tuple(sizes)
    return shapes


def shapes_along(inputs: Sequence[Input], axes: Mapping[str, int], size: int, other: int) -> FeedShapes:
    """A free dim gets `size` if `axes` gives its axis for its input, and else `other`."""
    has_cache = bool(with_role(inputs, Role.CACHE))

    def size_of(port: Input, axis: int) -> int:
        if axis == axes.get(port.name):
            return size
        if has_cache and port.role is Role.MASK and axis == len(port.sizes) - 1:
            return 2 * other  # the cache's tokens, and the new ones
        return other

    return shapes_by(inputs, size_of)


def planned_shapes(inputs: list[Input], plan: Plan) -> FeedShapes:
    tokens = token_input(inputs)
    sizer = _Sizer(inputs, plan)
    # Tokens first and masks last, so that "past + sequence" finds both of its terms.
    ordered = sorted(inputs, key=lambda port: (port is not tokens, port.role is Role.MASK))
    shapes = {port.name: sizer.shape(port) for port in ordered}

    has_sequence = tokens is not None and len(shapes[tokens.name]) > 1
    if tokens and has_sequence and with_role(inputs, Role.CACHE) and not plan.mask_as_declared:
        total = past_length(inputs, shapes) + shapes[tokens.name][1]
        for mask in with_role(inputs, Role.MASK):
            if mask.sizes[-1] is None:
                shapes[mask.name] = (*shapes[mask.name][:-1], total)
    return shapes


def past_length(inputs: Sequence[Input], shapes: FeedShapes) -> int:
    """How many tokens the cache holds at these shapes; 0 if there is no cache."""
    for cache in with_role(inputs, Role.CACHE):
        return shapes[cache.name][cache.past_axis]
    return 0


def declared_dims(port: Input, rank: int) -> protos.Dims:
    """Those of a tensor, or of the tensors in a sequence or an optional. `rank` free ones if it declares none."""
    dims = protos.dims(protos.innermost(port.type))
    return [None] * rank if dims is None else dims


class _Sizer:
    """Gives each free dim a size, and remembers it for the dims that are tied to it."""

    def __init__(self, inputs: list[Input], plan: Plan) -> None:
        self._plan = plan
        self._inputs = inputs
        self._has_tokens = token_input(inputs) is not None
        self._declared = {port.name: declared_dims(port, plan.rank) for port in inputs}
        self._lengths = itertools.cycle(plan.lengths)
        self._given: dict[object, int] = {}  # by the dim's name, and by its place

    def shape(self, port: Input) -> Shape:
        dims = enumerate(self._declared[port.name])
        return tuple(dim if isinstance(dim, int) else self._size(port, axis, dim) for axis, dim in dims)

    def _size(self, port: Input, axis: int, name: str | None) -> int:
        if self._plan.with_states and port != self._inputs[0]:
            return self._plan.batch
        if self._plan.by_axis or name == "?":
            name = None
        total = self._sum_named(name)
        if total is not None:
            return total
        place = _place(port, axis)
        key = place if name is None else name
        if key not in self._given:
            self._given[key] = self._fresh_size(port, axis)
            self._given.setdefault(place, self._given[key])
        return self._given[key]

    def _sum_named(self, name: str | None) -> int | None:
        """The size of a dim with a name like "past + sequence", if each term has one by now."""
        terms = [term.strip() for term in str(name).split("+")]
        if len(terms) < 2 or not all(term in self._given or term.isdecimal() for term in terms):
            return None
        return sum(self._given[term] if term in self._given else int(term) for term in terms)

    def _fresh_size(self, port: Input, axis: int) -> int:
        if self._plan.by_axis:
            rank = len(self._declared[port.name])
            for dims in self._declared.values():
                size = dims[axis] if len(dims) == rank else None
                if isinstance(size, int):
                    return size
        place = _place(port, axis)
        if place == _PAST:
            return self._plan.past
        # In a model of text, every first dim is the batch. In others, one of another name gets a size of its own.
        if place == _BATCH and (self._has_tokens or _BATCH not in self._given):
            return self._given.get(_BATCH, self._plan.batch)
        return next(self._lengths)


def _place(port: Input, axis: int) -> str | int:
    if port.role is Role.CACHE and axis == port.past_axis:
        return _PAST
    return _BATCH if axis == port.batch_axis else axis
