"""A makeup says what one axis of a tensor is made of: its factors, the outermost first.

The axis of a detector's [1, 3 * 20 * 20, 85] has the makeup (3, Free(rows), Free(columns)). If the maps of two scales
are joined on it, it has a single factor, which is Joined of two such makeups. A fixed axis has only numbers.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ....promise import Overlap
from .extents import Extent


class SizeDoubt(NamedTuple):
    """A number in this node was taken for a size on a guess. If nothing bears that out, it is refused."""

    node: ir.Node
    reason: str


@dataclass(frozen=True)
class Free:
    """A factor that follows a freed dim."""

    extent: Extent
    steady: int  # so many of its first entries do not see the input's far edge, and so stay when the input grows
    doubts: frozenset[SizeDoubt] = frozenset()  # each is settled if this meets a size that does not rest on it

    def scaled(self, times: int = 1, plus: int = 0, over: int = 1, *, steady: int) -> Free:
        extent = self.extent.scaled(times, plus, over)
        return Free(extent, min(max(steady, 0), extent.traced), self.doubts)

    def doubted(self, node: ir.Node, reason: str) -> Free:
        return replace(self, doubts=self.doubts | {SizeDoubt(node, reason)})


@dataclass(frozen=True)
class Joined:
    """A factor whose parts lie one after another."""

    parts: tuple[Makeup, ...]


Factor = int | Free | Joined
Makeup = tuple[Factor, ...]


def product(factors: Iterable[Factor]) -> Makeup:
    """In the one form that makeups have: with no 1, and no two numbers side by side."""
    merged: list[Factor] = []
    for factor in factors:
        if isinstance(factor, int) and merged and isinstance(merged[-1], int):
            merged[-1] *= factor
        elif factor != 1:
            merged.append(factor)
    return tuple(merged)


def joined(parts: Iterable[Makeup]) -> Makeup:
    flat = [inner for part in parts for inner in parts_of(part)]
    if not any(map(is_free, flat)):
        return product([sum(map(traced_size, flat))])
    return flat[0] if len(flat) == 1 else (Joined(tuple(flat)),)


def parts_of(makeup: Makeup) -> tuple[Makeup, ...]:
    """Those that were joined to make it, or else itself."""
    match makeup:
        case (Joined(parts),):
            return parts
    return (makeup,)


def is_free(makeup: Makeup) -> bool:
    return not all(isinstance(factor, int) for factor in makeup)


def has_numbers(makeup: Makeup) -> bool:
    """Whether any part of it is fixed."""
    parts = [part for factor in makeup if isinstance(factor, Joined) for part in factor.parts]
    return not makeup or any(isinstance(factor, int) for factor in makeup) or any(map(has_numbers, parts))


def free_factors(makeup: Makeup) -> Iterator[Free]:
    for factor in makeup:
        if isinstance(factor, Free):
            yield factor
        elif isinstance(factor, Joined):
            for part in factor.parts:
                yield from free_factors(part)


def traced_size(makeup: Makeup) -> int:
    return math.prod(map(_traced_factor, makeup))


def _traced_factor(factor: Factor) -> int:
    if isinstance(factor, Joined):
        return sum(map(traced_size, factor.parts))
    return factor if isinstance(factor, int) else factor.extent.traced


def as_one_factor(makeup: Makeup) -> Free | None:
    """The axis as a plain row of places, as a convolution takes it. None unless it has just one free factor."""
    match makeup:
        case (Free() as free,):
            return free
        case (Free() as free, int(inner)):
            return free.scaled(times=inner, steady=free.steady * inner)
        case (int(outer), *rest) if row := as_one_factor(tuple(rest)):
            return row.scaled(times=outer, steady=row.steady)
        case (Joined(parts),) if sum(map(is_free, parts)) == 1:
            index = next(index for index, part in enumerate(parts) if is_free(part))
            if row := as_one_factor(parts[index]):
                before = sum(map(traced_size, parts[:index]))
                after = sum(map(traced_size, parts[index + 1 :]))
                return row.scaled(plus=before + after, steady=before + row.steady)
    return None


def common(ours: Makeup, theirs: Makeup, pairs: list[tuple[Free, Free]]) -> Makeup | None:
    """The makeup of an axis on which these two meet, if they can. The factors that meet are added to `pairs`."""
    if [type(factor) for factor in ours] != [type(factor) for factor in theirs]:
        our_row = as_one_factor(ours)
        their_row = as_one_factor(theirs)
        return common((our_row,), (their_row,), pairs) if our_row and their_row else None
    factors = [_common_factor(our, their, pairs) for our, their in zip(ours, theirs)]
    return None if None in factors else tuple(factor for factor in factors if factor is not None)


def _common_factor(ours: Factor, theirs: Factor, pairs: list[tuple[Free, Free]]) -> Factor | None:
    if _traced_factor(ours) != _traced_factor(theirs):
        return None
    if isinstance(ours, Free) and isinstance(theirs, Free):
        if not ours.extent.keeps_pace_with(theirs.extent):
            return None
        pairs.append((ours, theirs))
        simpler = min(ours.extent, theirs.extent, key=lambda extent: len(extent.scalings))
        return Free(simpler, min(ours.steady, theirs.steady), ours.doubts & theirs.doubts)
    if isinstance(ours, Joined) and isinstance(theirs, Joined):
        parts = [common(our, their, pairs) for our, their in zip(ours.parts, theirs.parts)]
        is_alike = len(ours.parts) == len(theirs.parts) and None not in parts
        return Joined(tuple(part for part in parts if part is not None)) if is_alike else None
    return ours


def overlap(makeup: Makeup, sizes: Mapping[str, int], only_steady: bool) -> Overlap:
    """Where the entries that are about the same places lie, in the old model and at these sizes of the freed dims."""
    size = 1
    old = np.zeros(1, np.int64)
    new = np.zeros(1, np.int64)
    for factor in makeup:
        inner = _overlap_of_factor(factor, sizes, only_steady)
        size *= inner.size
        old = np.add.outer(old * _traced_factor(factor), inner.old).ravel()
        new = np.add.outer(new * inner.size, inner.new).ravel()
    return Overlap(size, old, new)


def _overlap_of_factor(factor: Factor, sizes: Mapping[str, int], only_steady: bool) -> Overlap:
    if isinstance(factor, int):
        return Overlap(factor, np.arange(factor), np.arange(factor))
    if isinstance(factor, Free):
        size = factor.extent.at(sizes[factor.extent.dim])
        first = np.arange(min(size, factor.steady if only_steady else factor.extent.traced))
        return Overlap(size, first, first)
    parts = [overlap(part, sizes, only_steady) for part in factor.parts]
    old_starts = np.cumsum([0, *map(traced_size, factor.parts)])
    new_starts = np.cumsum([0, *(part.size for part in parts)])
    old = np.concatenate([part.old + start for part, start in zip(parts, old_starts)])
    new = np.concatenate([part.new + start for part, start in zip(parts, new_starts)])
    return Overlap(int(new_starts[-1]), old, new)
