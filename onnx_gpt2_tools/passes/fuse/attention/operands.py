"""Chooses the tensors that Attention reads and replaces, so that as little as possible is left around it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from ....graph.dims import Dim, all_fixed
from ..heads import HEADS_FIRST, JOINED, Heads, Layout, cheapest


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
        return [cheapest(pair[0].behind(), HEADS_FIRST) for cache in self.caches if (pair := cache.cached())]

    @property
    def reads(self) -> list[ir.Value]:
        return [view.value for view in (self.query, self.key, self.value, *self.pasts)]

    @property
    def is_grouped(self) -> bool:
        return self.query.sizes["h"] != self.key.sizes["h"]

    @property
    def cost(self) -> float:
        return sum(view.cost(self.layout) for view in (self.query, self.key, self.value, self.result))


def choose(
    query: Heads,
    key: Heads,
    value: Heads,
    result: Heads,
    restrictions: Restrictions,
    may_append: Callable[[Operands], bool],
) -> Operands:
    """The views are those at the two MatMuls."""
    keys = list(key.behind(scales=True))
    values = list(value.behind())
    if not restrictions.keeps_repeats:
        keys, values = _without_repeats(keys, values, query.sizes["b"])
    queries, results = list(query.behind(scales=True)), list(result.ahead())

    def best(keys: list[Heads], values: list[Heads], caches: tuple[Heads, ...] = ()) -> Operands:
        is_counted = all_fixed([query.sizes["h"], keys[0].sizes["h"], values[0].sizes["d"]])
        is_grouped = query.sizes["h"] != keys[0].sizes["h"]
        is_misread = restrictions.keeps_groups_apart and is_grouped and not caches
        may_join = is_counted and not is_misread and not restrictions.keeps_heads_apart
        options = [
            Operands(
                layout,
                cheapest(queries, layout),
                cheapest(keys, layout),
                cheapest(values, layout),
                cheapest(results, layout),
                caches,
            )
            for layout in ([JOINED, HEADS_FIRST] if may_join else [HEADS_FIRST])
        ]
        return min(options, key=lambda option: option.cost)

    caches = tuple(view for view in (keys[-1], values[-1]) if len(view.layout) == 4 and view.cached())
    new = [list(pair[1].behind()) for cache in caches if (pair := cache.cached())]
    if len(new) == 2 and may_append(appending := best(new[0], new[1], caches)):
        return appending
    return best(keys, values)


def _without_repeats(keys: list[Heads], values: list[Heads], batch: Dim) -> tuple[list[Heads], list[Heads]]:
    """The views of the keys and of the values, from before their heads were repeated if both were alike."""
    few_keys, few_values = (
        next(filter(None, (view.unrepeated(batch) for view in views)), None) for views in (keys, values)
    )
    if few_keys and few_values and few_keys.sizes["h"] == few_values.sizes["h"]:
        fewer = list(few_keys.behind(scales=True)), list(few_values.behind())
        if all(cheapest(views, HEADS_FIRST).cost(HEADS_FIRST) < 0 for views in fewer):
            return fewer
    return keys, values
