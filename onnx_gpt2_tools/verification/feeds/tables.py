"""Feeds aimed at the rows in which two models' tables differ, which random ids would rarely read.

A table is a stored tensor whose rows are picked by ids, as an embedding's are, or cut off by the length of a text.
A row can be aimed at only if the ids reach the table unchanged or shifted, and not hashed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx

from ... import protos
from ...protos.functions import flattened
from ...signature.lookups import Lookup, lookups
from ...signature.roles import Role, with_role
from ...signature.sizes import Plan, planned_shapes
from ...storage.bits import same_bits
from ...storage.snapshot import Snapshot, once_per_snapshot, raw_bytes
from . import sizes
from .maker import CannotGenerate, Feed, FeedMaker, Group

_MAX_ROWS = 48  # of one table; they then fit in one short text
_MAX_FEEDS = 8  # for one input, since a model of fixed size may need several feeds to hold them all
_MAX_NEW_TOKENS = 2048  # in one run; a cache stands for the tokens before them
_MAX_UNCACHED_TOKENS = 4 * _MAX_NEW_TOKENS  # attention takes memory by the square of a text's length
_CHUNK_VALUES = 1 << 20  # compared at a time, so that no table is copied whole in float64
_SCALE_SAMPLE_ROWS = 64  # from which a rescaling is estimated
_ROUNDING = 1e-6  # of a value: a few steps of float32
_FEW_VALUES = 8  # ordinary feeds read them all

# The ops through which a table is followed back to what is stored, and through how many values at most.
_KEEPING_ROWS = ("Cast", "Identity", "DequantizeLinear", "Mul", "Div", "Add", "Slice", "Unsqueeze", "Transpose")
_MAX_FOLLOWED = 16

_Table = tuple[Lookup, onnx.TensorProto]  # the lookup's axis is that of the stored tensor


def aimed_groups(before: Snapshot, after: Snapshot, maker: FeedMaker) -> Iterator[Group]:
    if _contents(after) == _contents(before):
        return
    for source, indices in _wanted_indices(before, after).items():
        if not indices:
            continue
        if source is None:
            yield _long_feeds(maker, max(indices))
        else:
            yield from _feeds_holding(maker, source, indices)


def _wanted_indices(before: Snapshot, after: Snapshot) -> dict[str | None, list[int]]:
    """What each input should hold to read the changed rows. Under None are those that the graph counts up to itself."""
    wanted: dict[str | None, list[int]] = {}
    for ours, theirs in ((before, after), (after, before)):
        for lookup, table in _tables(ours):
            rows = _changed_rows(lookup, table, ours, theirs)
            for source, offset in lookup.sources.items() or [(None, 0)]:
                wanted.setdefault(source, []).extend(row - offset for row in rows if row >= offset)
    return {source: list(dict.fromkeys(indices)) for source, indices in wanted.items()}


@once_per_snapshot
def _contents(snapshot: Snapshot) -> set[object]:
    """Each stored tensor that could be a large table, or the place on disk where it lies."""
    tensors = (tensor for tensor in snapshot.census.tensors if math.prod(tensor.dims) > _FEW_VALUES)
    numeric = (tensor for tensor in tensors if tensor.data_type != onnx.TensorProto.STRING)
    return {(tensor.data_type, *tensor.dims, snapshot.range(tensor) or raw_bytes(tensor)) for tensor in numeric}


@once_per_snapshot
def _tables(snapshot: Snapshot) -> list[_Table]:
    """Each table that is looked up or sliced, with the stored tensors behind it: weights, or scales."""
    model = flattened(snapshot.proto)
    constants = protos.constants(model)
    makers = protos.makers(model)
    reads = [*lookups(model), *_slices(model, constants)]
    return [table for lookup in reads for table in _stored_behind(lookup, constants, makers)]


def _slices(model: onnx.ModelProto, constants: dict[str, onnx.TensorProto]) -> Iterator[Lookup]:
    """A table of positions may be cut to a text's length, along its first axis that is longer than 1."""
    for node in protos.nodes(model):
        if node.op_type != "Slice" or node.input[0] not in constants:
            continue
        dims = constants[node.input[0]].dims
        if len(dims) < 2:
            continue
        axes = {next((axis for axis, dim in enumerate(dims) if dim > 1), 0)}
        if dims[-1] == dims[-2]:  # a causal mask, whose columns are positions too
            axes.add(len(dims) - 1)
        for axis in sorted(axes):
            yield Lookup(node.input[0], axis, dims[axis], sources={})


def _stored_behind(
    lookup: Lookup, constants: dict[str, onnx.TensorProto], makers: dict[str, onnx.NodeProto]
) -> Iterator[_Table]:
    """The stored tensors that the table is computed from, and that have an entry for each of its rows."""
    followed = [(lookup.table, lookup.axis)]
    for name, axis in followed:  # which grows meanwhile
        tensor = constants.get(name)
        maker = makers.get(name)
        if tensor is not None and lookup.rows in tensor.dims and tensor.data_type != onnx.TensorProto.STRING:
            has_rows_there = tensor.dims[axis:][:1] == [lookup.rows]
            row_axis = axis if has_rows_there else list(tensor.dims).index(lookup.rows)
            yield replace(lookup, axis=row_axis), tensor
        elif maker is not None and maker.op_type in _KEEPING_ROWS and len(followed) < _MAX_FOLLOWED:
            source_axis = -1 - axis if maker.op_type == "Transpose" else axis  # as if it reversed the axes
            followed += [(source, source_axis) for source in maker.input]


def _changed_rows(lookup: Lookup, table: onnx.TensorProto, before: Snapshot, after: Snapshot) -> list[int]:
    """Against the table of the same name in `after`, or else the one that is most like it."""
    others = [(other, new) for other, new in _tables(after) if other.sources.keys() == lookup.sources.keys()]
    if any(_is_same_tensor(before, table, after, new) for _, new in others):
        return []
    ours = np.moveaxis(before.array(table), lookup.axis, 0)
    views = [(new.name, np.moveaxis(after.array(new), other.axis, 0)) for other, new in others]
    alike = [(name, view) for name, view in views if view.shape[1:] == ours.shape[1:]]
    namesakes = [(name, view) for name, view in alike if name and name == table.name]
    # A vocabulary may have been padded, so only the rows that both have are compared.
    suspects = (suspect_rows(ours[: len(view)], view[: len(ours)]) for _, view in namesakes or alike)
    return min(suspects, key=len, default=[])


def _is_same_tensor(before: Snapshot, old: onnx.TensorProto, after: Snapshot, new: onnx.TensorProto) -> bool:
    if (old.data_type, old.dims) != (new.data_type, new.dims):
        return False
    is_in_one_place = before.range(old) is not None and before.range(old) == after.range(new)
    return is_in_one_place or same_bits(before.array(old), after.array(new))


def suspect_rows(old: np.ndarray, new: np.ndarray) -> list[int]:
    """The rows that differ most once a rescaling of the whole table, which may be honest, is allowed for."""
    chunk_rows = max(1, _CHUNK_VALUES * len(old) // max(1, old.size))
    gaps = np.zeros(len(old))
    with np.errstate(all="ignore"):
        factor = _rescaling(old, new)
        for start in range(0, len(old), chunk_rows):
            rows = slice(start, start + chunk_rows)
            if factor != 1 or not np.array_equal(old[rows], new[rows]):
                gaps[rows] = _row_gaps(old[rows], new[rows], factor)
    widest_first = np.argsort(-gaps, kind="stable")
    return [int(row) for row in widest_first[:_MAX_ROWS] if gaps[row] > 0]


def _rescaling(old: np.ndarray, new: np.ndarray) -> float:
    """The median ratio, which a few changed rows do not move."""
    sample = slice(None, None, max(1, len(old) // _SCALE_SAMPLE_ROWS))
    ratios = new[sample].astype(np.float64) / old[sample].astype(np.float64)
    ratios = ratios[np.isfinite(ratios)]
    return float(np.median(ratios)) if ratios.size else 1.0


def _row_gaps(old: np.ndarray, new: np.ndarray, factor: float) -> np.ndarray:
    """The largest difference in each row that is more than rounding."""
    actual = new.astype(np.float64)
    gaps = np.nan_to_num(np.abs(actual - factor * old.astype(np.float64)), nan=np.inf)
    if factor == 1:
        gaps[old == new] = 0  # equal infinities have a difference of NaN
    gaps[gaps < _ROUNDING * np.abs(actual)] = 0
    return gaps.reshape(len(old), -1).max(axis=1, initial=0)


def _long_feeds(maker: FeedMaker, row: int) -> Group:
    """The graph counts the positions itself, so only a sequence that long, or a cache, reaches the row."""
    has_cache = maker.tokens and with_role(maker.inputs, Role.CACHE)
    if row > _MAX_UNCACHED_TOKENS and not has_cache:
        raise CannotGenerate(
            f"The change to row {row:,} of a table cannot be verified: no feed that long is made. "
            "Give one with --inputs FEED.npz --only-inputs."
        )
    for length in (row + 1, row, row - 1):  # some models start counting at 1 or 2
        past = max(0, length - _MAX_NEW_TOKENS) if has_cache else 0
        if length > past:
            shapes = planned_shapes(maker.inputs, Plan(1, (length - past, 1, 1, 1), past))
            yield from maker.at(shapes, f"a length that reaches row {row} of a table")


def _feeds_holding(maker: FeedMaker, source: str, indices: list[int]) -> Iterator[Group]:
    """The last feed that is taken from a group is the one that ran, so the next holds what that had no room for."""
    remaining = indices

    def alternatives() -> Group:
        nonlocal remaining
        wanted = remaining
        for plan in sizes.fallbacks(Plan(1, (len(wanted), 2, 2, 2))):
            for feed, about in maker.at(planned_shapes(maker.inputs, plan), "the rows in which a table differs"):
                usual = feed[source]
                remaining = wanted[max(1, usual.size) :]
                yield Feed(feed | {source: np.resize(wanted, usual.shape).astype(usual.dtype)}, about)

    for _ in range(_MAX_FEEDS):
        if remaining:
            yield alternatives()
