"""Gathers and scatters whose indices name the row, as in mask[arange(batch), column]."""

from __future__ import annotations

from itertools import product

import numpy as np

from ....graph.values import is_op
from .lanes import Traced
from .places import EXTRA_AXIS, Place, Sizes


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
    if not is_op(at.node, "Gather", "GatherND", "ScatterND") or at.attribute("batch_dims"):
        return None
    is_gather = at.node.op_type == "Gather"
    picks, shift = (at.dims(1), at.axis()) if is_gather else (at.dims(1)[:-1], 0)
    indexed = [at.axis()] if is_gather else list(range(at.dims(1)[-1]))
    for data, place in product(_data_places(at, indexed, batched.get(0), size), _index_places(picks, batched, size)):
        if (place.axis >= 0 or not shift) and (size == 1 or _points_home(at, data, place, size)):
            if at.node.op_type == "ScatterND":
                return {0: data, 1: place, 2: place}, data
            return {0: data, 1: place}, place.on(place.axis + shift)
    return None


def _data_places(at: Traced, indexed: list[int], given: Place | None, size: int) -> list[Place]:
    """Rows must follow one another along their axis, or the indices would depend on their number."""
    leading = [Place(axis, 1, at.dims()[axis] // size) for axis in indexed if at.dims()[axis] % size == 0]
    return [given] if given in leading else leading if size == 1 or given is None else []


def _index_places(picks: Sizes, batched: dict[int, Place], size: int) -> list[Place]:
    given = list(dict.fromkeys(place for index, place in batched.items() if index))
    usable = [place for place in given if 0 <= place.axis < len(picks)]
    if size == 1:
        return [*usable, Place(0, 1, picks[0]) if picks else Place(EXTRA_AXIS)]
    if given:
        return usable if len(given) == 1 else []
    fitting = [(axis, dim // size) for axis, dim in enumerate(picks) if dim % size == 0]
    return [place for axis, rest in fitting for place in (Place(axis, 1, rest), Place(axis, rest, 1))]


def _points_home(at: Traced, data: Place, place: Place, size: int) -> bool:
    """The traced rows are equal, so their indices must differ by just their offsets."""
    assert at.node.inputs[1] is not None
    rows, steps = by_row(at.trace.content(at.node.inputs[1]), place, size), row_steps(at, data)
    is_inside = np.all((steps == 0) | ((rows[0] >= 0) & (rows[0] < steps)))
    return bool(is_inside) and all(np.array_equal(row, rows[0] + number * steps) for number, row in enumerate(rows))
