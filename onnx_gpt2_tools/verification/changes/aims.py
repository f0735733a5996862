"""Arrays for a region's inputs that are aimed at what only one side does. Random values would seldom get there.

A region is a place where two graphs differ, and a side is one graph's nodes there. An aim starts as the values that a
changed node should see: the index of a changed row, say, or a value just past a new threshold. It is then worked back,
through the nodes before that one, to an input of the region. Inputs go by number.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..circuit import Node
from ..feeds.attributes import is_tree, leaf_rows, tracks_missing
from ..feeds.hard import Aim, in_shape
from ..feeds.pullback import pull_back, thresholds
from ..judges.compare import is_float
from .integers import meetings
from .parts import RegionInputs
from .regions import Region, Side
from .twins import MAX_SWEPT_VALUES, twins_of

_MAX_THRESHOLD = 1e15  # past it, a threshold stands for infinity
_MAX_TARGETS = 16  # thresholds or limits on one side; more are the edges of buckets, which other hard values straddle
_LAYER_LOSS = 30  # by how much a layer may shrink what goes through it
_STANDING_OUT = 4  # the largest entry of an input that is to outweigh ordinary ones, which are about 1
_Aims = Iterator[tuple[int, Aim]]  # each for the input of that number


def aims(region: Region, real: RegionInputs, random: np.random.Generator, loudest: float) -> _Aims:
    """`real` is what a feed gives the region. `loudest` is the largest scale that made-up values may have."""
    for side, other in ((region.old, region.new), (region.new, region.old)):
        aiming = _Aiming(side, other, real, random)
        for node in side.changed:
            yield from aiming.at_weights(node)
        yield from aiming.at_limits()
        if math.isinf(loudest):
            yield from aiming.past_thresholds()


def with_top(real: np.ndarray, value: np.ndarray) -> np.ndarray:
    """With this in place of the largest value, so that values which were distinct stay so."""
    if not real.size:
        return real
    return np.where(real == real.max(), in_shape(value, real.shape), real)


class _Reached(NamedTuple):
    """An input of the region."""

    number: int
    real: np.ndarray  # what the feed gives it
    wanted: np.ndarray  # what it should hold instead, in any dims

    def aim_in_real_dims(self, about: str) -> tuple[int, Aim]:
        return self.number, Aim(about, in_shape(self.wanted, self.real.shape))


@dataclass
class _Aiming:
    side: Side
    other: Side
    real: RegionInputs
    random: np.random.Generator

    def _work_back(self, name: str, wanted: np.ndarray, exact: bool = True) -> _Reached | None:
        """What an input must hold for this value to be as wanted. Unless `exact`, a rough guess will do."""
        reached = pull_back(self.side.circuit, name, wanted, self.side.inputs, exact)
        if reached is None:
            return None
        input_name, values = reached
        number = self.side.inputs[input_name]
        real = self.real.get(number)
        return _Reached(number, real, values) if isinstance(real, np.ndarray) else None

    def at_weights(self, node: Node) -> _Aims:
        """At the parts of the node's own weights that differ."""
        if not node.inputs:
            return
        circuit = self.side.circuit
        is_lookup = self._is_lookup(node)
        operand = node.inputs[1] if is_lookup else node.inputs[0]
        source = self._work_back(operand, np.zeros(()))
        if source is not None:
            for values in self._telling_operands(node, like=source.real):
                reached = self._work_back(operand, values)
                if reached is not None:
                    yield reached.number, Aim("values aimed at what differs", reached.wanted)
        may_read_one_hot_rows = not is_lookup and circuit.data.isdisjoint(node.inputs)
        if may_read_one_hot_rows:
            for name in node.inputs:
                if "float" in circuit.dtype_name(name):
                    yield from self._at_categories(name)

    def _is_lookup(self, node: Node) -> bool:
        return node.op == "Gather" and node.inputs[0] in self.side.constants

    def _telling_operands(self, node: Node, like: np.ndarray) -> Iterator[np.ndarray]:
        if is_tree(node):
            yield from self._rows_for_each_leaf(node, like)
        elif self._is_lookup(node):
            yield from self._indices_of_rows(node, like)
        elif node.op in ("MatMul", "Gemm"):
            yield from self._along_changed_weights(node, like)

    def _rows_for_each_leaf(self, tree: Node, like: np.ndarray) -> Iterator[np.ndarray]:
        if like.ndim == 2 and like.size:
            with_missing = any(tracks_missing(node) for node in (*self.side.nodes, *self.other.nodes))
            yield leaf_rows(tree, like.shape[1], self.random, with_missing)

    def _indices_of_rows(self, lookup: Node, like: np.ndarray) -> Iterator[np.ndarray]:
        """Those that differ most; and then all of them, if the table is small."""
        tables = twins_of(lookup.inputs[0], self.side, self.other)
        if tables is None:
            return
        tables = tables.with_axis_first(lookup.attributes.get("axis", 0))
        yield from tables.indices_of_changed_rows(like)
        if tables.own.size <= MAX_SWEPT_VALUES and like.ndim:
            leading_dims = [1] * (like.ndim - 1)
            yield np.arange(len(tables.own)).reshape(*leading_dims, -1)

    def _along_changed_weights(self, product: Node, like: np.ndarray) -> Iterator[np.ndarray]:
        """An input that lies along one output's weights makes that output the largest."""
        matrices = twins_of(product.inputs[1], self.side, self.other)
        if matrices is None or not like.ndim:
            return
        for line in matrices.changed_lines(width=like.shape[-1]):
            yield np.resize(_STANDING_OUT * line / np.abs(line).max(), like.shape)

    def _at_categories(self, weight: str) -> _Aims:
        """A weight that is applied to one-hot rows is a table, however those rows are made."""
        tables = twins_of(weight, self.side, self.other)
        if tables is None:
            return
        # Several one-hot encodings may have been joined. A row's category then counts from where its own one starts.
        one_hots = [node for node in self.side.nodes if node.op == "OneHot"]
        depths = {meeting.node: meeting.size for meeting in meetings(self.side.circuit, one_hots)}
        starts = np.cumsum([0, *depths.values()])
        for number in self.side.read:
            real = self.real.get(number)
            if not isinstance(real, np.ndarray) or real.dtype.kind not in "iu":
                continue
            for rows in (*tables.indices_of_changed_rows(real), *tables.transposed().indices_of_changed_rows(real)):
                earlier_starts = starts[starts <= rows.max(initial=0)]
                for start in earlier_starts[-2:]:  # the rows may lie on both sides of the last
                    yield number, Aim("the rows in which a table differs", rows - start)

    def at_limits(self) -> _Aims:
        """At each integer that only this side sets against some values, and at its two neighbours."""
        shared = {(meeting.node.op, meeting.size) for meeting in self.other.meetings}
        changed = set(self.side.changed)
        own = dict.fromkeys(
            (meeting.subject, meeting.size)
            for meeting in self.side.meetings
            if meeting.node in changed and not meeting.limits_dims and (meeting.node.op, meeting.size) not in shared
        )
        for subject, size in list(own)[:_MAX_TARGETS]:
            for value in (size - 1, size, size + 1):
                yield from self._at_integer(subject, np.array(value), f"values near {size:,}")

    def _at_integer(self, subject: str, wanted: np.ndarray, about: str) -> _Aims:
        reached = self._work_back(subject, wanted)
        if reached is not None:
            yield reached.number, Aim(about, with_top(reached.real, reached.wanted))
        elif subject in self.side.circuit.data:
            scores = self._work_back(subject, wanted, exact=False)  # that pick this label
            if scores is not None:
                yield scores.aim_in_real_dims(about)

    def past_thresholds(self) -> _Aims:
        """On either side of each float threshold that only this side has, even if layers lie before it."""
        shared = {threshold.tobytes() for _, threshold in _float_thresholds(self.other, self.other.nodes)}
        own = [
            (subject, threshold)
            for subject, threshold in _float_thresholds(self.side, self.side.changed)
            if threshold.tobytes() not in shared
        ]
        for subject, threshold in own[:_MAX_TARGETS]:
            yield from self._past_threshold(subject, threshold)

    def _past_threshold(self, subject: str, threshold: np.ndarray) -> _Aims:
        about = f"values past a bound of {threshold.flat[0]:g}"
        scale = np.maximum(1, np.abs(threshold))
        # Working back through a layer is a rough guess, so the threshold is also overshot by far.
        for step in (scale / 2, -scale / 2, scale * _LAYER_LOSS, -scale * _LAYER_LOSS):
            reached = self._work_back(subject, threshold + step, exact=False)
            if reached is None:
                return
            yield reached.aim_in_real_dims(about)
        assert reached is not None
        is_behind_a_layer = self._work_back(subject, threshold) is None
        if is_behind_a_layer and is_float(reached.real.dtype):  # loud noise gets through any layer
            noise = self.random.standard_normal(reached.real.shape) * scale.max() * _LAYER_LOSS
            yield reached.number, Aim(about, noise)
            yield reached.number, Aim(about, -noise)


def _float_thresholds(side: Side, nodes: list[Node]) -> Iterator[tuple[str, np.ndarray]]:
    """Each value of data that one of these nodes compares or clips, with the constant that it holds it to."""
    found = [(subject, array) for _, subject, array in thresholds(side.circuit, nodes) if is_float(array.dtype)]
    found += [(node.inputs[0], np.zeros(())) for node in nodes if node.op == "Relu"]
    for subject, array in found:
        threshold = array.astype(float)
        if subject in side.circuit.data and (np.abs(threshold) < _MAX_THRESHOLD).all():
            yield subject, threshold
