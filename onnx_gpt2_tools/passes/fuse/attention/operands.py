"""Chooses the tensors that Attention reads and replaces, so that as little as possible is left around it.

Each of the queries, keys, values and result has several views: the values that differ from it only by Transposes,
Reshapes or a scale. The op can also take keys and values from before their heads were repeated or appended to a cache.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from ....graph.dims import Dim, all_fixed
from ..heads import Heads, cheapest
from ..layouts import HEADS_FIRST, JOINED, Layout
from .products import ProductViews
from .repeats import first_unrepeated


@dataclass(frozen=True)
class Restrictions:
    """What rules out a form that would leave fewer nodes."""

    keeps_repeats: bool  # ONNX Runtime before 1.25 fails on grouped heads beside a mask for each head
    keeps_heads_apart: bool  # the result is weighted head by head
    keeps_groups_apart: bool  # in float16 and without a cache, ONNX Runtime before 1.25 misreads joined groups


@dataclass(frozen=True)
class Operands:
    layout: Layout  # in which the op takes the next three, and gives its result
    query: Heads
    key: Heads
    value: Heads
    result: Heads
    caches: tuple[Heads, ...]  # the keys and values with their past, if the op is to append to it

    @property
    def pasts(self) -> list[Heads]:
        all_parts = (cache.cache_parts() for cache in self.caches)
        return [cheapest(parts.past.behind(), HEADS_FIRST) for parts in all_parts if parts]

    @property
    def reads(self) -> list[ir.Value]:
        return [view.value for view in (self.query, self.key, self.value, *self.pasts)]

    @property
    def is_grouped(self) -> bool:
        return self.query.sizes["h"] != self.key.sizes["h"]

    @property
    def cost(self) -> float:
        return sum(view.cost(self.layout) for view in (self.query, self.key, self.value, self.result))


def choose(views: ProductViews, restrictions: Restrictions, may_append: Callable[[Operands], bool]) -> Operands:
    keys = list(views.key.behind(through_scales=True))
    values = list(views.value.behind())
    if not restrictions.keeps_repeats:
        keys, values = _without_repeats(keys, values, views.query.sizes["b"])
    queries = list(views.query.behind(through_scales=True))
    results = list(views.result.ahead())

    def best(keys: list[Heads], values: list[Heads], caches: tuple[Heads, ...] = ()) -> Operands:
        may_join = _may_join(views.query, keys[0], values[0], restrictions, has_cache=bool(caches))
        options = []
        for layout in [JOINED, HEADS_FIRST] if may_join else [HEADS_FIRST]:
            query, key, value, result = (cheapest(among, layout) for among in (queries, keys, values, results))
            options.append(Operands(layout, query, key, value, result, caches))
        return min(options, key=lambda option: option.cost)

    new_keys = _appended(keys[-1])
    new_values = _appended(values[-1])
    if new_keys and new_values:
        appending = best(new_keys, new_values, caches=(keys[-1], values[-1]))
        if may_append(appending):
            return appending
    return best(keys, values)


def _may_join(query: Heads, key: Heads, value: Heads, restrictions: Restrictions, has_cache: bool) -> bool:
    """Whether the op may take the heads side by side. It must then be told how many there are."""
    if restrictions.keeps_heads_apart or not all_fixed([query.sizes["h"], key.sizes["h"], value.sizes["d"]]):
        return False
    is_grouped = query.sizes["h"] != key.sizes["h"]
    return not (restrictions.keeps_groups_apart and is_grouped and not has_cache)


def _appended(view: Heads) -> list[Heads]:
    """The views of the new tokens, if this is a cache of four axes to which they were appended."""
    parts = view.cache_parts() if len(view.layout) == 4 else None
    return list(parts.new.behind()) if parts else []


def _without_repeats(keys: list[Heads], values: list[Heads], batch: Dim) -> tuple[list[Heads], list[Heads]]:
    """The views of the keys and of the values, from before their heads were repeated if both were alike."""
    few_keys = first_unrepeated(keys, batch)
    few_values = first_unrepeated(values, batch)
    if few_keys is None or few_values is None or few_keys.sizes["h"] != few_values.sizes["h"]:
        return keys, values
    earlier_keys = list(few_keys.behind(through_scales=True))
    earlier_values = list(few_values.behind())
    if _saves_nodes(earlier_keys) and _saves_nodes(earlier_values):
        return earlier_keys, earlier_values
    return keys, values


def _saves_nodes(views: list[Heads]) -> bool:
    return cheapest(views, HEADS_FIRST).cost(HEADS_FIRST) < 0
