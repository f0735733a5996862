"""Gathers and scatters whose indices name the row, as in mask[arange(batch), column]."""

from __future__ import annotations

import numpy as np

from .lanes import Traced
from .places import EXTRA_AXIS, Place


def by_row(array: np.ndarray, place: Place, size: int) -> np.ndarray:
    """With the rows on a first axis."""
    before, after = array.shape[: place.axis], array.shape[place.axis + 1 :]
    return np.moveaxis(array.reshape(*before, place.outer, size, place.inner, *after), place.axis + 1, 0)


def row_steps(at: Traced, data: Place) -> np.ndarray:
    """What the indices gain from one row to the next."""
    if at.node.op_type == "Gather":
        return np.array(data.inner)
    return data.inner * (np.arange(at.dims(1)[-1]) == data.axis)


def own_rows(at: Traced, batched: dict[int, Place], size: int) -> tuple[dict[int, Place], Place] | None:
    """Where the inputs and the output must have the batch, if each row's indices stay inside that row."""
    is_gather = at.node.op_type == "Gather"
    picks = at.dims(1) if is_gather else at.dims(1)[:-1]
    indexed = [at.axis()] if is_gather else range(at.dims(1)[-1])
    data = _leading(batched.get(0), indexed[0], at.dims()[indexed[0]], size)
    if at.attribute("batch_dims") or data is None or data.axis not in indexed:
        return None
    if size == 1:
        given = batched.get(1) or batched.get(2)
        first = Place(0, 1, picks[0]) if picks else Place(EXTRA_AXIS)
        options = [given if given and 0 <= given.axis < len(picks) else first]
    else:
        options = [batched[1]] if 1 in batched else _all_places(picks, size)
        options = [place for place in options if place.axis < len(picks) and _points_home(at, data, place, size)]
    if not options or (size > 1 and batched.get(2, options[0]) != options[0]):
        return None
    [place, *_] = options
    if at.node.op_type == "ScatterND":
        return {0: data, 1: place, 2: place}, data
    shift = at.axis() if is_gather else 0
    return ({0: data, 1: place}, place.on(place.axis + shift)) if place.axis >= 0 or not shift else None


def _leading(place: Place | None, axis: int, dim: int, size: int) -> Place | None:
    """Rows must follow one another along their axis, or the indices would depend on their number."""
    if place and place.outer == 1 and (size > 1 or place.axis == axis):
        return place
    return Place(axis, 1, dim // size) if size == 1 or (place is None and dim % size == 0) else None


def _all_places(dims: tuple[int, ...], size: int) -> list[Place]:
    fitting = [(axis, dim // size) for axis, dim in enumerate(dims) if dim % size == 0]
    return [place for axis, rest in fitting for place in (Place(axis, 1, rest), Place(axis, rest, 1))]


def _points_home(at: Traced, data: Place, place: Place, size: int) -> bool:
    """The traced rows are equal, so their indices must differ by just their offsets."""
    assert at.node.inputs[1] is not None
    rows, steps = by_row(at.trace.content(at.node.inputs[1]), place, size), row_steps(at, data)
    is_inside = np.all((steps == 0) | ((rows[0] >= 0) & (rows[0] < steps)))
    return bool(is_inside) and all(np.array_equal(row, rows[0] + number * steps) for number, row in enumerate(rows))
