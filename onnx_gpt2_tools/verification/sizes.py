"""Chooses sizes for dynamic dims. Models rarely say which sizes they take, so each choice comes with fallbacks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from .. import protos
from ..protos.roles import Input, Role, token_input

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Plan:
    batch: int
    lengths: tuple[int, ...]  # for the other dims in order of appearance, the sequence first
    past: int = 0
    rank: int = 2  # of inputs that declare none
    by_axis: bool = False  # ignore the names: dims on the same axis are equal
    mask_as_declared: bool = False


def plans(long: int) -> list[Plan]:
    """Batches and lengths share no factor, so that a mixed-up reshape cannot pass by luck."""
    return [
        Plan(2, (5, 3, 7, 4), past=0, rank=3),
        Plan(3, (7, 4, 5, 2), past=4, rank=2),
        Plan(1, (1,), past=0, rank=1),
        Plan(4, (1, 2, 3, 5), past=3, rank=4),
        Plan(1, (long, 6, 2, 3), past=2, rank=2),
    ]


def fallbacks(plan: Plan) -> Iterator[Plan]:
    """The plan, then what to try if the model does not run on it."""
    yield plan
    yield replace(plan, mask_as_declared=True)
    yield replace(plan, by_axis=True)
    first = plan.lengths[0]
    while first > 3:  # a position table may be short
        first = first // 2 + 1
        yield replace(plan, lengths=(first, *plan.lengths[1:]), past=min(plan.past, 2))
    yield replace(plan, batch=1)
    yield replace(plan, lengths=(plan.lengths[0],))
    yield replace(plan, lengths=(plan.batch,), past=plan.batch)
    yield replace(plan, lengths=(1,))
    yield from (replace(plan, rank=rank) for rank in (1, 2, 3, 4))


def rescues(weight_dims: list[int]) -> Iterator[Plan]:
    """For models that need particular sizes: images big enough to pool, or a dim that must match a weight."""
    for size in dict.fromkeys([8, 32, 64, *weight_dims, 224]):
        for batch, lengths in ((2, (size,)), (2, (5, size)), (2, (size, 32, 32)), (1, (size,)), (size, (size,))):
            yield Plan(batch, lengths)


def declared_dims(each: Input, rank: int) -> list[int | str | None]:
    type_ = each.type
    while (kind := type_.WhichOneof("value")) in ("sequence_type", "optional_type"):
        type_ = getattr(type_, kind).elem_type
    dims = protos.dims(type_)
    return [None] * rank if dims is None else dims


def resolve(inputs: list[Input], plan: Plan) -> Shapes:
    tokens = token_input(inputs)
    declared = {each.name: declared_dims(each, plan.rank) for each in inputs}
    lengths = itertools.cycle(plan.lengths)
    bound: dict[object, int] = {}

    def size(each: Input, axis: int, dim: int | str | None) -> int:
        if isinstance(dim, int):
            return dim
        is_past = each.role is Role.CACHE and axis == each.past_axis
        place = "past" if is_past else "batch" if axis == each.batch_axis else axis
        terms = [term.strip() for term in str(dim or "").split("+")]
        if len(terms) > 1 and not plan.by_axis and all(term in bound or term.isdecimal() for term in terms):
            return sum(bound[term] if term in bound else int(term) for term in terms)
        key = place if plan.by_axis or dim is None else dim
        if key not in bound:
            pinned = [
                dims[axis] for dims in declared.values() if plan.by_axis and len(dims) == len(declared[each.name])
            ]
            fresh = plan.past if is_past else plan.batch if place == "batch" and place not in bound else None
            if fresh is None:
                fresh = bound["batch"] if place == "batch" and tokens else next(lengths)
            bound[key] = next((each for each in pinned if isinstance(each, int)), fresh)
            bound.setdefault(place, bound[key])
        return bound[key]

    # Tokens first and masks last, so that "past + sequence" finds both of its terms.
    ordered = sorted(inputs, key=lambda each: (each is not tokens, each.role is Role.MASK))
    shapes = {each.name: tuple(size(each, *dim) for dim in enumerate(declared[each.name])) for each in ordered}
    if (
        tokens
        and len(shapes[tokens.name]) > 1
        and not plan.mask_as_declared
        and any(each.role is Role.CACHE for each in inputs)
    ):
        total = past_length(inputs, shapes) + shapes[tokens.name][1]
        for each in inputs:
            if each.role is Role.MASK and not isinstance(declared[each.name][-1], int):
                shapes[each.name] = (*shapes[each.name][:-1], total)
    return shapes


def past_length(inputs: list[Input], shapes: Shapes) -> int:
    return next((shapes[each.name][each.past_axis] for each in inputs if each.role is Role.CACHE), 0)


def mislabelled(inputs: list[Input], shapes: Shapes) -> Iterator[Shapes]:
    """Shapes in which inputs that share a dim name differ: real exports mislabel dims, and still run."""
    names = [{dim for dim in each.dims or [] if isinstance(dim, str)} for each in inputs]
    sharing = [each for each, own in zip(inputs, names) if sum(bool(own & other) for other in names) > 1]
    for each in sharing[:3]:
        for change in (lambda _: 1, lambda size: size + 2):
            dims = zip(each.dims or [], shapes[each.name])
            yield shapes | {each.name: tuple(change(size) if isinstance(dim, str) else size for dim, size in dims)}
