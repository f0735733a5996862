"""The cases on which an export is compared with the function that it came from, which is its reference.

A trace bakes in what it saw, so the feeds must be of other sizes, and some of them larger than any likely example.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import chain, product

import numpy as np

from .. import protos
from ..promise import Values
from ..signature.sizes import FeedShapes, Plan, planned_shapes
from .cases import Case, CaseFinder
from .feeds.maker import Feed, FeedMaker, Group
from .feeds.series import Series
from .interface import honours_dim_names

# The longest at which the reference runs is taken. Position tables end at a power of two, so each is tried, after a
# length just past it.
_LENGTHS = (2053, 2048, 1031, 1024, 521, 512, 263, 256, 131, 128, 67, 64, 37, 32, 19, 16)
_BATCHES = (67, 35, 19, 9)  # likewise just past the usual ones
_MAX_WORK = 3e11  # a size times the weights' bytes, for a run of a second or two
_OTHER_SIDE = 32  # of a picture that is long in one direction; five halvings leave something of it
_SUSPECTS = 8  # so many of a graph's numbers are tried for the size that it was traced at
_MAX_SUSPECT = 4096
_MAX_SHAPE_ENTRIES = 6
_USUAL_BATCHES = (1, 2)


def generated_cases(maker: FeedMaker, finder: CaseFinder) -> list[Case]:
    """Those on which the reference runs. Raises CannotGenerate."""
    series = Series(maker)
    cases = list(finder.first_of_each(_expectable(group, maker) for group in series.groups()))
    if not cases:
        cases = list(finder.first_of_each(_expectable(group, maker) for group in series.rescue_groups()))
    if cases:
        known = [{name: np.shape(value) for name, value in case.feed.items()} for case in cases if _is_plain(case.feed)]
        cases += finder.first_of_each(_larger_groups(maker, known), "large feed")
    return cases


def _is_plain(feed: Values) -> bool:
    return all(isinstance(value, np.ndarray) for value in feed.values())


def _expectable(group: Group, maker: FeedMaker) -> Group:
    """A function has no weights to override, and may broadcast dims that its export says are equal."""
    required = {port.name for port in maker.inputs}
    for values, about in group:
        if honours_dim_names(maker.model.proto, values):
            yield Feed({name: value for name, value in values.items() if name in required}, about)


def _larger_groups(maker: FeedMaker, known: list[FeedShapes]) -> Iterator[Group]:
    """Long in the first length, long in the others, and of many rows."""
    affordable = _MAX_WORK / max(1, maker.weight_bytes)
    lengths = [length for length in _LENGTHS if length <= affordable]
    if maker.tokens:
        ladders = [[Plan(1, (length,)) for length in lengths]]
    else:
        ladders = [[Plan(1, (length, _OTHER_SIDE)) for length in lengths]]
        if _shapes(maker, Plan(1, (1, 2))) != maker.smallest_shapes:  # it has a second free length
            ladders.append([Plan(1, (_OTHER_SIDE, length)) for length in lengths])
    if not maker.is_costly:
        ladders.append([Plan(rows, (_OTHER_SIDE,)) for rows in _BATCHES if rows * _OTHER_SIDE <= affordable])
    for ladder in ladders:
        all_shapes = [_shapes(maker, plan) for plan in ladder]
        has_a_free_dim = all_shapes[:1] != all_shapes[-1:]
        if has_a_free_dim:
            yield chain.from_iterable(maker.at(shapes, "") for shapes in all_shapes if shapes not in known)


def feeds_at_suspect_sizes(maker: FeedMaker) -> Iterator[Feed]:
    """At the numbers that the graph holds, among which a trace leaves the sizes that it saw."""
    suspects = _suspects(maker)
    seen: list[FeedShapes] = []
    for batch, length in product((*_USUAL_BATCHES, *suspects), suspects):
        shapes = _shapes(maker, Plan(batch, (length,)))
        if shapes not in seen and batch * length * maker.weight_bytes <= _MAX_WORK:
            seen.append(shapes)
            yield from maker.at(shapes, "")


def _suspects(maker: FeedMaker) -> list[int]:
    counts: Counter[int] = Counter()
    for tensor in protos.constants(maker.model.proto).values():
        if protos.dtype_name(tensor.data_type) not in ("int64", "float32"):
            continue
        is_short = np.prod(tensor.dims) <= _MAX_SHAPE_ENTRIES
        numbers = maker.model.array(tensor).ravel().tolist() if is_short else []
        counts.update(int(number) for number in numbers if 1 < number <= _MAX_SUSPECT and number == int(number))
    return [number for number, _ in counts.most_common(_SUSPECTS)]


def _shapes(maker: FeedMaker, plan: Plan) -> FeedShapes:
    return planned_shapes(maker.inputs, plan)
