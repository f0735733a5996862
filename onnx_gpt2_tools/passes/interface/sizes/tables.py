"""Remakes a table, which is a constant with an entry for each place, for any size.

One that merely counts places, or is the same at all of them, is computed: positions, token types, a detector's grid.
Any other holds only as many places as it has. A text takes its first ones, by a Gather, which fails past the end where
a Slice would quietly give less.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from ..flow.comparing import equal_but_for_rounding
from .extents import Extent
from .findings import Findings, WeightForEachPlace
from .makeups import Free, Joined, Makeup, product, traced_size
from .sizer import Sizer

Recipe = Callable[[Sizer], ir.Value]
_COUNTING_TYPES = ("int32", "int64", "float16", "float32", "float64")  # those that every opset can add and multiply


def recipe_for(reader: ir.Node, table: ir.Value, free: Mapping[int, Makeup], found: Findings) -> Recipe:
    """How to make the table with these makeups on its free axes. Refuses one that cannot be made."""
    array = found.subject.trace.content(table)
    makeups = [free.get(axis, product([dim])) for axis, dim in enumerate(array.shape)]
    return _Planner(reader, found).plan(array, makeups, table)


class _Planner:
    def __init__(self, reader: ir.Node, found: Findings) -> None:
        self._reader = reader
        self._found = found
        self._policy = found.subject.policy

    def plan(self, array: np.ndarray, makeups: Sequence[Makeup], stored: ir.Value | None = None) -> Recipe:
        """`stored` holds the array, if the graph has it in this very shape."""
        if any(len(makeup) > 1 for makeup in makeups):
            apart = [(factor,) for makeup in makeups for factor in makeup]
            unmerged = self.plan(array.reshape([traced_size(makeup) for makeup in apart]), apart)
            return lambda sizer: sizer.reshape(unmerged(sizer), [sizer.size(makeup) for makeup in makeups])
        extents = {}
        for axis, makeup in enumerate(makeups):
            match makeup:
                case (Joined(parts),):
                    return self._plan_parts(array, makeups, axis, parts)
                case (Free(extent),):
                    extents[axis] = extent
        return self._plan_places(array, extents, stored)

    def _plan_parts(self, array: np.ndarray, makeups: Sequence[Makeup], axis: int, parts: Sequence[Makeup]) -> Recipe:
        ends = np.cumsum([traced_size(part) for part in parts])
        pieces = np.split(array, ends[:-1], axis)
        recipes = [
            self.plan(piece, [*makeups[:axis], part, *makeups[axis + 1 :]]) for piece, part in zip(pieces, parts)
        ]
        return lambda sizer: sizer.op.Concat(*(recipe(sizer) for recipe in recipes), axis=axis)

    def _plan_places(self, array: np.ndarray, extents: dict[int, Extent], stored: ir.Value | None) -> Recipe:
        # What is stored for pairs of tokens may change further apart than it reaches, as a sliding window's mask does.
        is_of_pairs = len({extent.dim for extent in extents.values()}) < len(extents)
        if not (is_of_pairs and self._policy.cuts_tables) or self._policy.extends_masks:
            steps = _counting_steps(array, list(extents), from_zero=self._policy.cuts_tables)
            if steps is not None:
                return partial(_counted, array, extents, steps)
        if is_of_pairs and self._policy.extends_masks and _is_causal(array, list(extents)):
            return partial(_causal, array, extents)
        if not self._policy.cuts_tables:
            raise WeightForEachPlace(self._reader)
        for extent in extents.values():
            self._found.limit(extent, extent.traced, self._reader)
        return partial(_cut, array if stored is None else stored, extents)


def _first_place(array: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    return array[tuple(slice(1) if axis in axes else slice(None) for axis in range(array.ndim))]


def _along(axis: int, rank: int) -> list[int]:
    """The dims that put a vector on this axis."""
    return [-1 if other == axis else 1 for other in range(rank)]


def _counting_steps(array: np.ndarray, axes: Sequence[int], from_zero: bool) -> dict[int, np.ndarray] | None:
    """By axis, what the array gains from one place to the next, unless that is nothing. None if it does not count.

    Steps must be whole and lead upwards, and not to an end or a middle of 0. All else may be scaled to the old size.
    """
    first = _first_place(array, axes)
    varied = [axis for axis in axes if not (array == array.take([0], axis)).all()]
    if not varied:
        return {}
    if array.dtype.name not in _COUNTING_TYPES or not np.isfinite(array).all() or (from_zero and first.min() < 0):
        return None
    steps = {}
    counted = first.astype(np.float64)
    for axis in varied:
        count = array.shape[axis]
        step = np.round(_first_place(array.take([1], axis), axes).astype(np.float64) - first)
        start_in_steps = np.divide(-first, step, out=np.zeros_like(step), where=step > 0)
        is_anchored = np.isin(start_in_steps, (count - 1, count, count / 2, count // 2, (count - 1) / 2))
        if step.min() < 0 or (is_anchored & (start_in_steps > 0.5)).any():  # -0.5 is the usual start of a grid
            return None
        steps[axis] = step.astype(array.dtype)
        counted = counted + step * np.arange(count).reshape(_along(axis, array.ndim))
    return steps if equal_but_for_rounding(np.broadcast_to(counted, array.shape), array) else None


def _places(sizer: Sizer, extent: Extent, axis: int, rank: int) -> ir.Value:
    """0, 1, ... along this axis."""
    numbers = sizer.arange(sizer.extent(extent))
    others = [other for other in range(rank) if other != axis]
    return sizer.op.Unsqueeze(numbers, axes=others) if others else numbers


def _expanded(sizer: Sizer, value: ir.Value | np.ndarray, dims: Sequence[int], free: Mapping[int, Extent]) -> ir.Value:
    sizes = [sizer.extent(free[axis]) if axis in free else dim for axis, dim in enumerate(dims)]
    return sizer.op.Expand(value, sizer.vector(sizes))


def _counted(array: np.ndarray, extents: dict[int, Extent], steps: dict[int, np.ndarray], sizer: Sizer) -> ir.Value:
    total: ir.Value | np.ndarray = _first_place(array, list(extents)).copy()
    for axis, step in steps.items():
        gain = _places(sizer, extents[axis], axis, array.ndim)
        if array.dtype != np.int64:
            gain = sizer.op.Cast(gain, to=int(ir.DataType.from_numpy(array.dtype)))
        if step.size > 1 or step.item() != 1:
            gain = sizer.op.Mul(gain, step)
        starts_at_zero = isinstance(total, np.ndarray) and not total.any()
        total = gain if starts_at_zero else sizer.op.Add(total, gain)
    if isinstance(total, ir.Value) and len(steps) == len(extents):
        return total
    return _expanded(sizer, total, array.shape, extents)


def _is_causal(array: np.ndarray, axes: Sequence[int]) -> bool:
    """Whether it holds one value where the key comes after the query, and another everywhere else."""
    if len(axes) != 2:
        return False
    queries, keys = (np.arange(array.shape[axis]).reshape(_along(axis, array.ndim)) for axis in axes)
    return bool((array == _seen_and_hidden(array, axes[1])[(keys > queries).astype(int)]).all())


def _seen_and_hidden(mask: np.ndarray, key_axis: int) -> np.ndarray:
    return np.array([mask.flat[0], mask.take(-1, key_axis).flat[0]], mask.dtype)


def _causal(array: np.ndarray, extents: dict[int, Extent], sizer: Sizer) -> ir.Value:
    queries, keys = (_places(sizer, extent, axis, array.ndim) for axis, extent in extents.items())
    is_later = sizer.op.Cast(sizer.op.Greater(keys, queries), to=int(ir.DataType.INT64))
    mask = sizer.op.Gather(_seen_and_hidden(array, max(extents)), is_later)
    return _expanded(sizer, mask, array.shape, extents)


def _cut(table: ir.Value | np.ndarray, extents: dict[int, Extent], sizer: Sizer) -> ir.Value:
    for axis, extent in extents.items():
        table = sizer.op.Gather(table, sizer.arange(sizer.extent(extent)), axis=axis)
    assert isinstance(table, ir.Value)
    return table
