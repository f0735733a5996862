"""Ops that read or write a freed axis by indices."""

from __future__ import annotations

import math

import numpy as np

from ..... import ops
from .....graph.values import describe, upstream
from ..makeups import Free, Makeup, as_one_factor, is_free, traced_size
from ..sizer import Sizer
from ..visit import Slot, Visit, size_rule
from .cuts import is_near_the_front
from .stated_sizes import follow_as_reshape

_DATA, _INDICES, _UPDATES = range(3)
_FINDERS = ops.ARG_REDUCTIONS | ops.SIZED_BY_DATA | {"TopK"}  # what they give are places, at any size
_SEARCH_LIMIT = 32  # of the values between indices and the node that found them


def _known_indices(at: Visit) -> np.ndarray | None:
    """None if they depend on what the inputs hold."""
    indices = at.traced.input(_INDICES)
    return None if indices in at.subject.from_data else at.traced.trace.content(indices)


def _follows_the_size(at: Visit) -> bool:
    """Whether the graph itself computes the indices from the freed dim."""
    indices = at.traced.input(_INDICES)
    return indices in at.found.measured.values or bool(at.found.free_axes(indices))


def _become_reshape(at: Visit, source: int) -> None:
    """For a node that takes each entry once and in its order, as transformers reads its mask."""
    for index in range(len(at.node.inputs)):
        at.taken.update((index, axis) for axis in range(at.traced.rank(index)))
    at.size_inputs.add(_INDICES)
    follow_as_reshape(at, source)


@size_rule("Gather")
def _gather(at: Visit) -> None:
    axis = at.traced.axis()
    size = at.traced.dims()[axis]
    makeup = at.take(_DATA, axis)
    indices = _known_indices(at)
    is_in_order = indices is not None and indices.size == size > 1 and (indices.ravel() == np.arange(size)).all()
    is_so_by_chance = at.is_static(_INDICES) and at.subject.was_free(at.traced.input(_DATA), axis)
    if is_in_order and not is_so_by_chance and not at.is_static(_DATA):
        _become_reshape(at, _DATA)
    elif not is_free(makeup):
        _note_limit(at, indices, size)
    elif indices is None or _follows_the_size(at):
        _gather_by_computed_indices(at, makeup)
    else:
        _gather_at_fixed_places(at, makeup, indices)


def _note_limit(at: Visit, indices: np.ndarray | None, rows: int) -> None:
    """Positions that count up reach the end of their table."""
    for axis in range(at.traced.rank(_INDICES)):
        makeup = at.makeup(_INDICES, axis)
        row = as_one_factor(makeup) if len(makeup) == 1 else None
        if row and indices is not None and indices.min() >= 0 and (np.diff(indices, axis=axis) == 1).all():
            at.found.limit(row.extent, row.extent.traced + rows - 1 - int(indices.max()), at.node)


def _gather_at_fixed_places(at: Visit, makeup: Makeup, indices: np.ndarray) -> None:
    size = traced_size(makeup)
    from_front = np.where(indices < 0, indices + size, indices)
    at.mixes = True
    if (from_front == 0).all():
        return
    if (from_front == size - 1).all():
        at.found.sees_padding.append(describe(at.node))
        at.edit(lambda sizer: sizer.set_input(at.node, _INDICES, np.full_like(indices, -1)))
        return
    row = as_one_factor(makeup) if len(makeup) == 1 else None
    reach = int(np.abs(indices).max())
    if row is None or not is_near_the_front(reach, size):
        at.refuse("reads fixed places of the freed dim, and it cannot be told which at another size")
    skipped = np.where(indices < 0, -indices - 1, indices)  # places between each index and the end that it counts from
    at.found.filled.add(row.extent.scaled(plus=-int(skipped.max())))


def _gather_by_computed_indices(at: Visit, makeup: Makeup) -> None:
    at.mixes = True
    if _are_places(at, makeup):
        return
    match makeup:
        case (int(), Free(extent)) if at.subject.policy.cuts_tables:  # row * length + place, with the old length
            at.found.limit(extent, extent.traced, at.node)
        case _:
            at.refuse("reads merged dims by indices that were worked out for the traced size")

    def carry_out(sizer: Sizer) -> None:
        indices = at.traced.input(_INDICES)
        dtype = at.traced.trace.content(indices).dtype
        gains = np.arange(-extent.traced, 1, dtype=dtype)  # by length; a longer one fails here
        gain = sizer.op.Gather(gains, sizer.op.Squeeze(sizer.extent(extent), axes=[0]))
        rows = sizer.op.Div(indices, np.array(extent.traced, dtype))
        sizer.set_input(at.node, _INDICES, sizer.op.Add(indices, sizer.op.Mul(rows, gain)))

    at.edit(carry_out)


def _are_places(at: Visit, makeup: Makeup) -> bool:
    """Whether computed indices are right at any size. Into merged dims, they may have been summed up with old ones."""
    indices = at.traced.input(_INDICES)
    if (len(makeup) == 1 and isinstance(makeup[0], Free)) or indices in at.found.measured.values:
        return True
    sources = upstream(indices, ops.MOVES_OF_FIRST_INPUT | ops.CASTS | {"Div"}, _SEARCH_LIMIT)
    return any(maker.op_type in _FINDERS for value in sources if (maker := value.producer()))


@size_rule("GatherElements", "ScatterElements")
def _by_element(at: Visit) -> None:
    axis = at.traced.axis()
    makeup = at.take(_DATA, axis)
    if at.node.op_type == "ScatterElements":
        at.tie([(_DATA, axis)], [(0, axis)])
        at.tie([(_INDICES, axis), (_UPDATES, axis)], [])
    if not is_free(makeup):
        return
    at.mixes = True
    _check_indices(at, makeup, _known_indices(at))


def _check_indices(at: Visit, makeup: Makeup, known: np.ndarray | None) -> None:
    """Into a free axis, they must be computed for its size, or else all name its first place."""
    is_computed = known is None or _follows_the_size(at)
    is_first = known is not None and not known.any()
    if not (is_first or (is_computed and _are_places(at, makeup))):
        at.refuse("takes indices that were worked out for the traced size")


@size_rule("GatherND", "ScatterND")
def _by_coordinates(at: Visit) -> None:
    traced = at.traced
    is_scatter = at.node.op_type == "ScatterND"
    first = traced.attribute("batch_dims", 0)
    indexed = range(first, first + traced.dims(_INDICES)[-1])
    indices = _known_indices(at)
    if indices is not None and not first and indices.size and traced.attribute("reduction", "none") == "none":
        dims = traced.dims()[: len(indexed)]
        flat = np.ravel_multi_index(tuple(np.moveaxis(indices, -1, 0)), dims, mode="wrap")
        if (is_scatter or not at.is_static(_DATA)) and np.array_equal(flat.ravel(), np.arange(math.prod(dims))):
            _become_reshape(at, _UPDATES if is_scatter else _DATA)
            return

    counted = {} if indices is None else _counted_axes(indices)
    for coordinate, axis in enumerate(indexed):
        data: list[Slot] = [(_DATA, axis)]
        result: list[Slot] = [(0, axis)] if is_scatter else []
        own = counted.get(coordinate)
        gap = None if own is None else traced.dims()[axis] - traced.dims(_INDICES)[own]
        if own is not None and gap == 0:  # each place reads or writes its own
            at.tie([*data, (_INDICES, own), (_UPDATES, own)], result or [(0, own)])
        elif own is not None and gap and is_scatter and (row := as_one_factor(at.makeup(_UPDATES, own))):
            at.mix([(_INDICES, own), (_UPDATES, own)])  # as in y[1:] = x[:-1]
            at.give(axis, at.meet(data, also=(row.scaled(plus=gap, steady=0),)) or ())
        elif makeup := at.mix(data, result):
            _check_indices(at, makeup, None if indices is None else indices[..., coordinate])
    if is_scatter and indices is None:
        for axis in range(traced.rank(_INDICES) - 1):
            at.mix([(_INDICES, axis), (_UPDATES, axis)])


def _counted_axes(indices: np.ndarray) -> dict[int, int]:
    """For each coordinate that counts up by one from a fixed start, the axis of the indices along which it does."""
    counted = {}
    for coordinate in range(indices.shape[-1] if indices.size else 0):
        for axis in range(indices.ndim - 1):
            along = np.moveaxis(indices[..., coordinate], axis, -1)
            start = along.flat[0]
            if along.shape[-1] > 1 and start >= 0 and (along == start + np.arange(along.shape[-1])).all():
                counted[coordinate] = axis
    return counted
