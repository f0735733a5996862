"""The values that an op names in its attributes: the words of a vocabulary, and the splits of a decision tree.

Random values would almost never hit a word, or get down to a tree's rarer leaves.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from ... import protos
from ..circuit import Circuit, Node

# How the attributes begin that hold the keys of LabelEncoder, CategoryMapper, TfIdfVectorizer and their like.
_KEYS = ("keys_", "cats_", "pool_", "classes_strings", "string_vocabulary", "int64_vocabulary", "stopwords")
_MAX_LEAVES = 100_000  # each gets a row of the feed
# In the order in which TreeEnsemble numbers them. The older ops spell them out.
_MODES = [b"BRANCH_LEQ", b"BRANCH_LT", b"BRANCH_GTE", b"BRANCH_GT", b"BRANCH_EQ", b"BRANCH_NEQ"]


class _Split(NamedTuple):
    """A tree's node that compares one feature with a threshold."""

    feature: int
    threshold: float
    mode: int  # its place in _MODES
    if_true: Hashable  # the id of a child. One that is no split is a leaf.
    if_false: Hashable


_Splits = dict[Hashable, _Split]  # by id


def vocabulary(circuit: Circuit, nodes: Iterable[Node]) -> list[Any]:
    """The strings and numbers that these nodes look up or compare with."""
    found: list[Any] = []
    for node in nodes:
        for name, value in node.attributes.items():
            if str(name).startswith(_KEYS):
                found += _listed(value)
        for name in node.reads:
            if name in circuit.constants:
                found += circuit.constants[name].string_data
    return list(dict.fromkeys(word.decode(errors="replace") if isinstance(word, bytes) else word for word in found))


def _listed(value: Any) -> list[Any]:
    if not isinstance(value, onnx.TensorProto):
        return list(value)
    return [] if value.data_location == onnx.TensorProto.EXTERNAL else numpy_helper.to_array(value).ravel().tolist()


def is_tree(node: Node) -> bool:
    return node.op.startswith("TreeEnsemble") and node.proto.domain not in protos.DEFAULT_DOMAINS


def tracks_missing(node: Node) -> bool:
    """Whether it is a tree that says where a NaN goes."""
    return is_tree(node) and any(node.attributes.get("nodes_missing_value_tracks_true", ()))


def leaf_rows(node: Node, width: int, random: np.random.Generator, with_missing: bool) -> np.ndarray:
    """A row for each leaf, on the edge of the splits before it; and `with_missing`, one with a NaN for each split."""
    roots, splits = _read_trees(node.attributes)
    paths = list(itertools.islice(_paths(roots, splits, with_missing), _MAX_LEAVES))
    # The features that a path leaves free lie on other splits' thresholds.
    thresholds: list[list[float]] = [[0.0] for _ in range(width)]
    for split in splits.values():
        thresholds[split.feature % width].append(split.threshold)
    rows = np.stack([random.choice(values, len(paths)) for values in thresholds], axis=1)
    for row, path in zip(rows, paths):
        for feature, value in path.items():
            row[feature % width] = value
    return rows


def _read_trees(attributes: dict[str, Any]) -> tuple[list[Hashable], _Splits]:
    """The ids of the roots, and the splits."""

    def column(*names: str) -> list[Any]:
        return next((_listed(attributes[name]) for name in names if name in attributes), [])

    features = column("nodes_featureids")
    thresholds = column("nodes_values", "nodes_values_as_tensor", "nodes_splits")
    modes = column("nodes_modes")
    true_ids = column("nodes_truenodeids")
    false_ids = column("nodes_falsenodeids")
    if "tree_roots" in attributes:  # the newer op numbers its splits through all trees, and its leaves apart
        true_ids = [None if is_leaf else id_ for id_, is_leaf in zip(true_ids, column("nodes_trueleafs"))]
        false_ids = [None if is_leaf else id_ for id_, is_leaf in zip(false_ids, column("nodes_falseleafs"))]
        numbered = enumerate(map(_Split, features, thresholds, modes, true_ids, false_ids))
        return column("tree_roots"), dict(numbered)

    splits: _Splits = {}
    rows = zip(column("nodes_treeids"), column("nodes_nodeids"), features, thresholds, modes, true_ids, false_ids)
    for tree, id_, feature, threshold, mode, true_id, false_id in rows:
        if mode in _MODES:
            splits[tree, id_] = _Split(feature, threshold, _MODES.index(mode), (tree, true_id), (tree, false_id))
    children = {child for split in splits.values() for child in (split.if_true, split.if_false)}
    return [id_ for id_ in splits if id_ not in children], splits


def _paths(roots: list[Hashable], splits: _Splits, with_missing: bool) -> Iterator[dict[int, float]]:
    """For each leaf, a value for each feature on the way. A later split of a feature lies within an earlier one."""
    pending: list[tuple[Hashable, dict[int, float]]] = [(root, {}) for root in roots]
    for _ in range(2 * _MAX_LEAVES + len(roots)):  # a damaged tree may hold a cycle
        if not pending:
            return
        id_, path = pending.pop()
        if id_ not in splits:
            yield path
            continue
        split = splits[id_]
        if with_missing:
            yield path | {split.feature: np.nan}
        passing, failing = _edge_values(split)
        pending.append((split.if_true, path | {split.feature: passing}))
        pending.append((split.if_false, path | {split.feature: failing}))


def _edge_values(split: _Split) -> tuple[float, float]:
    """Two neighbouring float32 values, of which the first passes the split's test and the second does not."""
    at = split.threshold
    below = float(np.nextafter(np.float32(at), np.float32(-np.inf)))
    above = float(np.nextafter(np.float32(at), np.float32(np.inf)))
    by_mode = [
        (at, above),  # <=
        (below, at),  # <
        (at, below),  # >=
        (above, at),  # >
        (at, above),  # ==
        (above, at),  # !=
    ]
    return by_mode[split.mode % len(by_mode)]
