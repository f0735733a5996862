"""The values that an op names in its attributes: the words of a vocabulary, and the splits of a tree."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from ... import protos
from ..circuit import Circuit, Node

_KEYS = ("keys_", "cats_", "pool_", "classes_strings", "string_vocabulary", "int64_vocabulary", "stopwords")
_MAX_LEAVES = 100_000
_Splits = dict[Any, tuple[int, float, int, Any, Any]]  # by a node's id: its feature, threshold, mode and children
_MODES = [b"BRANCH_LEQ", b"BRANCH_LT", b"BRANCH_GTE", b"BRANCH_GT", b"BRANCH_EQ", b"BRANCH_NEQ"]


def vocabulary(circuit: Circuit, nodes: Iterable[Node]) -> list[Any]:
    """The strings and numbers that these nodes look up or compare with."""
    found: list[Any] = []
    for node in nodes:
        for name, value in node.attributes.items():
            if str(name).startswith(_KEYS):
                found += _listed(value)
        texts = (circuit.constants.get(name) for name in node.reads)
        found += [word for tensor in texts if tensor is not None for word in tensor.string_data]
    return list(dict.fromkeys(word.decode(errors="replace") if isinstance(word, bytes) else word for word in found))


def _listed(value: Any) -> list[Any]:
    if not isinstance(value, onnx.TensorProto):
        return list(value)
    return [] if value.data_location == onnx.TensorProto.EXTERNAL else numpy_helper.to_array(value).ravel().tolist()


def is_tree(node: Node) -> bool:
    return node.op.startswith("TreeEnsemble") and node.proto.domain not in protos.DEFAULT_DOMAINS


def tracks_missing(node: Node) -> bool:
    return is_tree(node) and any(node.attributes.get("nodes_missing_value_tracks_true", ()))


def leaf_rows(node: Node, width: int, random: np.random.Generator, with_missing: bool) -> np.ndarray:
    """A row for each leaf, on the edge of the splits before it; and `with_missing`, one with a NaN for each split."""
    roots, splits = _read_trees(node.attributes)
    by_feature: list[list[float]] = [[0.0] for _ in range(width)]
    for feature, threshold, *_ in splits.values():
        by_feature[feature % width].append(threshold)
    paths = [path for _, path in zip(range(_MAX_LEAVES), _paths(roots, splits, with_missing))]
    rows = np.stack([random.choice(values, len(paths)) for values in by_feature], axis=1)
    for row, path in zip(rows, paths):
        for feature, value in path.items():
            row[feature % width] = value
    return rows


def _read_trees(given: dict[str, Any]) -> tuple[list[Any], _Splits]:
    def column(*names: str) -> list[Any]:
        return next((_listed(given[name]) for name in names if name in given), [])

    features, limits = column("nodes_featureids"), column("nodes_values", "nodes_values_as_tensor", "nodes_splits")
    modes, yes, no = column("nodes_modes"), column("nodes_truenodeids"), column("nodes_falsenodeids")
    if "tree_roots" in given:  # the newer op numbers its leaves apart
        yes, no = (
            [None if leaf else to for to, leaf in zip(side, column(f"nodes_{word}leafs"))]
            for side, word in ((yes, "true"), (no, "false"))
        )
        return column("tree_roots"), dict(enumerate(zip(features, limits, modes, yes, no)))
    rows = zip(column("nodes_treeids"), column("nodes_nodeids"), features, limits, modes, yes, no)
    splits = {
        (tree, id_): (feature, limit, _MODES.index(mode), (tree, a), (tree, b))
        for tree, id_, feature, limit, mode, a, b in rows
        if mode in _MODES
    }
    children = {child for split in splits.values() for child in split[3:]}
    return [id_ for id_ in splits if id_ not in children], splits


def _paths(roots: list[Any], splits: _Splits, with_missing: bool) -> Iterator[dict[int, float]]:
    """For each leaf, a value for each feature on the way. A later split of a feature lies within an earlier one."""
    pending: list[tuple[Any, dict[int, float]]] = [(root, {}) for root in roots]
    for _ in range(2 * _MAX_LEAVES + len(roots)):
        if not pending:
            return
        id_, path = pending.pop()
        if id_ not in splits:
            yield path
            continue
        feature, limit, mode, yes, no = splits[id_]
        if with_missing:
            yield path | {feature: np.nan}
        below, above = (float(np.nextafter(np.float32(limit), np.float32(end))) for end in (-np.inf, np.inf))
        sides = [(limit, above), (below, limit), (limit, below), (above, limit), (limit, above), (above, limit)][
            mode % 6
        ]
        pending += [(child, path | {feature: value}) for child, value in zip((yes, no), sides)]
