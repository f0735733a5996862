"""Feeds aimed at the rows in which two models' tables differ, which random ids would rarely read."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx

from .. import protos
from ..promise import Values
from ..protos.roles import Lookup, Role, flattened, lookups, token_input
from ..storage.snapshot import Snapshot, once_per_snapshot
from . import sizes
from .feeds import FeedMaker
from .sizes import Plan

_MAX_ROWS = 48
_MAX_LENGTH = 2048
_CHUNK_VALUES = 1 << 20
_SAME_ROWS = ("Cast", "Identity", "DequantizeLinear", "Mul", "Div", "Add", "Slice", "Unsqueeze", "Transpose")
_MAX_STEPS = 16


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
            found += [Lookup(node.input[0], each, table.dims[each], {}) for each in sorted(axes)]
    pairs = []
    for lookup in found:
        pending = [(lookup.table, lookup.axis)]
        for name, axis in pending:
            maker, tensor = makers.get(name), constants.get(name)
            if tensor is not None and lookup.rows in tensor.dims and tensor.data_type != onnx.TensorProto.STRING:
                axis = axis if lookup.rows in tensor.dims[axis:][:1] else list(tensor.dims).index(lookup.rows)
                pairs.append((replace(lookup, axis=axis), tensor))
            elif maker is not None and maker.op_type in _SAME_ROWS and len(pending) < _MAX_STEPS:
                pending += [(each, ~axis if maker.op_type == "Transpose" else axis) for each in maker.input]
    return pairs


@once_per_snapshot
def _contents(snapshot: Snapshot) -> set[bytes]:
    """Each stored tensor that could be a table, or the place on disk where it lies."""
    return {tensor.SerializeToString() for tensor in protos.tensors(snapshot.proto) if math.prod(tensor.dims) > 4}


def _suspect_rows(old: np.ndarray, new: np.ndarray) -> list[int]:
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
                gaps[start : start + step] = gap.reshape(len(ours), -1).max(axis=1, initial=0)
    return [int(row) for row in np.argsort(-gaps, kind="stable")[:_MAX_ROWS] if gaps[row] > 0]


def aimed_groups(before: Snapshot, after: Snapshot) -> Iterator[Iterator[Values]]:
    """Groups of alternative feeds, as `FeedMaker.groups` gives them."""
    if _contents(after) <= _contents(before):
        return
    old_tables, new_tables = _tables(before), _tables(after)
    wanted: dict[str | None, list[int]] = {}  # by the input that indexes the table
    for lookup, old in old_tables:
        ours = np.moveaxis(before.array(old), lookup.axis, 0)
        alike = [
            (new, theirs)
            for other, new in new_tables
            if other.sources.keys() == lookup.sources.keys()
            and (theirs := np.moveaxis(after.array(new), other.axis, 0)).shape[1:] == ours.shape[1:]
        ]
        alike = [each for each in alike if old.name and each[0].name == old.name] or alike
        if not alike or any(_same_storage(before, old, after, new) for new, _ in alike):
            continue
        # A vocabulary may have been padded, so only the rows that both have are compared.
        rows = min((_suspect_rows(ours[: len(theirs)], theirs[: len(ours)]) for _, theirs in alike), key=len)
        for source, offset in lookup.sources.items() or [(None, 0)]:
            wanted.setdefault(source, []).extend(row - offset for row in rows if row >= offset)
    maker = FeedMaker(before) if any(wanted.values()) else None
    for source, rows in wanted.items():
        if rows and maker:
            yield from [_long_feeds(maker, max(rows))] if source is None else _feeds_holding(maker, source, rows)


def _same_storage(before: Snapshot, old: onnx.TensorProto, after: Snapshot, new: onnx.TensorProto) -> bool:
    return old == new and before.range(old) == after.range(new)


def _unpadded(maker: FeedMaker, shapes: sizes.Shapes) -> Values:
    feed = maker.make(shapes, style=0)
    return feed | {each.name: np.ones_like(feed[each.name]) for each in maker.inputs if each.role is Role.MASK}


def _long_feeds(maker: FeedMaker, row: int) -> Iterator[Values]:
    """The graph counts the positions itself, so only a sequence that long, or a cache, reaches the row."""
    has_cache = token_input(maker.inputs) and any(each.role is Role.CACHE for each in maker.inputs)
    for length in (row + 1, row, row - 1):  # some models start counting at 1 or 2
        past = max(0, length - _MAX_LENGTH) if has_cache else 0
        if 0 < length - past <= 4 * _MAX_LENGTH:
            shapes = sizes.resolve(maker.inputs, Plan(1, (length - past, 1, 1, 1), past))
            if maker.fits(shapes):
                yield _unpadded(maker, shapes)


def _feeds_holding(maker: FeedMaker, source: str, rows: list[int]) -> Iterator[Iterator[Values]]:
    remaining = list(rows)

    def alternatives() -> Iterator[Values]:
        now = list(remaining)
        for plan in sizes.fallbacks(Plan(1, (len(now), 2, 2, 2))):
            if maker.fits(shapes := sizes.resolve(maker.inputs, plan)):
                feed = _unpadded(maker, shapes)
                remaining[:] = now[max(1, feed[source].size) :]
                yield feed | {source: np.resize(now, feed[source].shape).astype(feed[source].dtype)}

    for _ in range(8):  # a model of fixed size may need several feeds to hold them all
        if remaining:
            yield alternatives()
