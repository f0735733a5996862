"""Feeds aimed at the rows in which two models' tables differ, which random ids would rarely read."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx

from ... import protos
from ...protos.functions import flattened
from ...signature.roles import Lookup, Role, lookups, with_role
from ...signature.sizes import Plan, planned_shapes
from ...storage.bits import same_bits
from ...storage.snapshot import Snapshot, once_per_snapshot, raw_bytes
from . import sizes
from .maker import CannotGenerate, Feed, FeedMaker, Group

_MAX_ROWS = 48
_MAX_LENGTH = 2048
_CHUNK_VALUES = 1 << 20
_SAME_ROWS = ("Cast", "Identity", "DequantizeLinear", "Mul", "Div", "Add", "Slice", "Unsqueeze", "Transpose")
_MAX_STEPS = 16
_ROUNDING = 1e-6
_FEW_VALUES = 8  # ordinary feeds read them all


@once_per_snapshot
def _tables(snapshot: Snapshot) -> list[tuple[Lookup, onnx.TensorProto]]:
    """Each table that is looked up or sliced, with the stored tensors behind it: weights, or scales."""
    model = flattened(snapshot.proto)
    constants = protos.constants(model)
    makers = protos.makers(model)
    found = lookups(model)
    for node in protos.nodes(model):
        if node.op_type == "Slice" and len((table := constants.get(node.input[0], onnx.TensorProto())).dims) >= 2:
            axis = next((axis for axis, dim in enumerate(table.dims) if dim > 1), 0)
            is_square = table.dims[-1] == table.dims[-2]  # a causal mask, whose columns are positions too
            axes = {axis, len(table.dims) - 1} if is_square else {axis}
            found += [Lookup(node.input[0], along, table.dims[along], {}) for along in sorted(axes)]
    pairs = []
    for lookup in found:
        pending = [(lookup.table, lookup.axis)]
        for name, axis in pending:
            maker, tensor = makers.get(name), constants.get(name)
            if tensor is not None and lookup.rows in tensor.dims and tensor.data_type != onnx.TensorProto.STRING:
                axis = axis if lookup.rows in tensor.dims[axis:][:1] else list(tensor.dims).index(lookup.rows)
                pairs.append((replace(lookup, axis=axis), tensor))
            elif maker is not None and maker.op_type in _SAME_ROWS and len(pending) < _MAX_STEPS:
                pending += [(source, ~axis if maker.op_type == "Transpose" else axis) for source in maker.input]
    return pairs


@once_per_snapshot
def _contents(snapshot: Snapshot) -> set[object]:
    """Each stored tensor that could be a large table, or the place on disk where it lies."""
    tensors = (tensor for tensor in snapshot.census.tensors if math.prod(tensor.dims) > _FEW_VALUES)
    numeric = (tensor for tensor in tensors if tensor.data_type != onnx.TensorProto.STRING)
    return {(tensor.data_type, *tensor.dims, snapshot.range(tensor) or raw_bytes(tensor)) for tensor in numeric}


def suspect_rows(old: np.ndarray, new: np.ndarray) -> list[int]:
    """The rows that differ most once a rescaling of the whole table, which may be honest, is allowed for."""
    step = max(1, _CHUNK_VALUES * len(old) // max(1, old.size))
    sample = slice(None, None, max(1, len(old) // 64))
    with np.errstate(all="ignore"):
        ratios = new[sample].astype(np.float64) / old[sample].astype(np.float64)
        ratios = ratios[np.isfinite(ratios)]
        factor = float(np.median(ratios)) if ratios.size else 1.0
        gaps = np.zeros(len(old))
        for start in range(0, len(old), step):
            ours, theirs = old[start : start + step], new[start : start + step]
            if factor != 1 or not np.array_equal(ours, theirs):
                gap = np.abs(theirs.astype(np.float64) - factor * ours.astype(np.float64))
                gap = np.where((ours == theirs) & (factor == 1), 0, np.nan_to_num(gap, nan=np.inf))
                gap[gap < _ROUNDING * np.abs(theirs.astype(np.float64))] = 0
                gaps[start : start + step] = gap.reshape(len(ours), -1).max(axis=1, initial=0)
    return [int(row) for row in np.argsort(-gaps, kind="stable")[:_MAX_ROWS] if gaps[row] > 0]


def aimed_groups(before: Snapshot, after: Snapshot, maker: FeedMaker) -> Iterator[Group]:
    if _contents(after) == _contents(before):
        return
    wanted: dict[str | None, dict[int, None]] = {}  # by the input that indexes the table
    for ours, theirs in ((before, after), (after, before)):
        for lookup, table in _tables(ours):
            rows = _changed_rows(lookup, table, ours, theirs)
            for source, offset in lookup.sources.items() or [(None, 0)]:
                wanted.setdefault(source, {}).update(dict.fromkeys(row - offset for row in rows if row >= offset))
    for source, found in wanted.items():
        if rows := list(found):
            yield from [_long_feeds(maker, max(rows))] if source is None else _feeds_holding(maker, source, rows)


def _changed_rows(lookup: Lookup, table: onnx.TensorProto, before: Snapshot, after: Snapshot) -> list[int]:
    """Against the table of the same name in `after`, or else the one that is most like it."""
    others = [(other, new) for other, new in _tables(after) if other.sources.keys() == lookup.sources.keys()]
    if any(_is_same_tensor(before, table, after, new) for _, new in others):
        return []
    ours = np.moveaxis(before.array(table), lookup.axis, 0)
    views = [(new.name, np.moveaxis(after.array(new), other.axis, 0)) for other, new in others]
    alike = [(name, view) for name, view in views if view.shape[1:] == ours.shape[1:]]
    alike = [(name, view) for name, view in alike if name and name == table.name] or alike
    # A vocabulary may have been padded, so only the rows that both have are compared.
    return min((suspect_rows(ours[: len(view)], view[: len(ours)]) for _, view in alike), key=len, default=[])


def _is_same_tensor(before: Snapshot, old: onnx.TensorProto, after: Snapshot, new: onnx.TensorProto) -> bool:
    if (old.data_type, old.dims) != (new.data_type, new.dims):
        return False
    is_in_one_place = before.range(old) is not None and before.range(old) == after.range(new)
    return is_in_one_place or same_bits(before.array(old), after.array(new))


def _long_feeds(maker: FeedMaker, row: int) -> Group:
    """The graph counts the positions itself, so only a sequence that long, or a cache, reaches the row."""
    has_cache = maker.tokens and with_role(maker.inputs, Role.CACHE)
    if row > 4 * _MAX_LENGTH and not has_cache:
        raise CannotGenerate(
            f"The change to row {row:,} of a table cannot be verified: no feed that long is made. "
            "Give one with --inputs FEED.npz --only-inputs."
        )
    for length in (row + 1, row, row - 1):  # some models start counting at 1 or 2
        past = max(0, length - _MAX_LENGTH) if has_cache else 0
        if length > past:
            shapes = planned_shapes(maker.inputs, Plan(1, (length - past, 1, 1, 1), past))
            yield from maker.at(shapes, f"a length that reaches row {row} of a table")


def _feeds_holding(maker: FeedMaker, source: str, rows: list[int]) -> Iterator[Group]:
    remaining = list(rows)

    def alternatives() -> Group:
        now = list(remaining)
        for plan in sizes.fallbacks(Plan(1, (len(now), 2, 2, 2))):
            for feed, about in maker.at(planned_shapes(maker.inputs, plan), "the rows in which a table differs"):
                remaining[:] = now[max(1, feed[source].size) :]
                yield Feed(feed | {source: np.resize(now, feed[source].shape).astype(feed[source].dtype)}, about)

    for _ in range(8):  # a model of fixed size may need several feeds to hold them all
        if remaining:
            yield alternatives()
