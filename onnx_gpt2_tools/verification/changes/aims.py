"""Whole arrays for a region's inputs, aimed at what only one side does. Random values would seldom get there."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ..circuit import Node
from ..feeds.attributes import is_tree, leaf_rows, tracks_missing
from ..feeds.hard import Aim, in_shape
from ..feeds.pullback import pull_back, thresholds
from ..feeds.tables import suspect_rows
from ..judges.compare import is_float
from .integers import meetings
from .regions import Region, Side

_MAX_SWEPT_VALUES = 1 << 23
_MAX_DIRECTIONS = 8
_MAX_BOUND = 1e15  # past it, a bound stands for infinity
_MAX_TARGETS = 16  # bounds or limits on one side; more are the edges of buckets, which hard values straddle
_LAYER_LOSS = 30  # by how much a layer may shrink what goes through it
_Aims = Iterator[tuple[int, Aim]]  # each for the input of that number


def aims(region: Region, real: Mapping[int, np.ndarray], random: np.random.Generator, loudest: float) -> _Aims:
    for side, other in (region.sides, region.sides[::-1]):
        aiming = _Aiming(side, other, real, random)
        for node in side.changed:
            yield from aiming.at_weights(node)
        yield from aiming.at_limits()
        if math.isinf(loudest):
            yield from aiming.past_bounds()


@dataclass
class _Aiming:
    side: Side
    other: Side
    real: Mapping[int, np.ndarray]
    random: np.random.Generator

    def _behind(self, name: str, wanted: np.ndarray, exact: bool = True) -> tuple[int, np.ndarray] | None:
        """The input that a value comes from, and what it must hold for that value to be as wanted."""
        reached = pull_back(self.side.circuit, name, wanted, self.side.inputs, exact)
        if reached is None:
            return None
        number = self.side.inputs[reached[0]]
        return (number, reached[1]) if isinstance(self.real.get(number), np.ndarray) else None

    def at_weights(self, node: Node) -> _Aims:
        is_lookup = node.op == "Gather" and node.inputs[0] in self.side.constants
        subject = node.inputs[1 if is_lookup else 0] if node.inputs else ""
        if reached := self._behind(subject, np.zeros(())):
            for values in self._reading(node, is_lookup, self.real[reached[0]]):
                if reached := self._behind(subject, values):
                    yield reached[0], Aim("values aimed at what differs", reached[1])
        if not is_lookup and self.side.circuit.data.isdisjoint(node.inputs):
            for name in node.inputs:
                if "float" in self.side.circuit.dtype_name(name):
                    yield from self._at_categories(name)

    def _reading(self, node: Node, is_lookup: bool, sample: np.ndarray) -> Iterator[np.ndarray]:
        """Values for the node that read every leaf or row, or that lie along the weights which differ."""
        if is_tree(node) and sample.ndim == 2 and sample.size:
            with_missing = any(map(tracks_missing, (*self.side.nodes, *self.other.nodes)))
            yield leaf_rows(node, sample.shape[1], self.random, with_missing)
        elif is_lookup and (pair := _changed_weight(self.side, self.other, node.inputs[0])):
            table, twin = (np.moveaxis(array, node.attributes.get("axis", 0) % array.ndim, 0) for array in pair)
            yield from _reading_rows(table, twin, sample)
            if table.size <= _MAX_SWEPT_VALUES and sample.ndim:
                yield np.arange(len(table)).reshape(*[1] * (sample.ndim - 1), -1)
        elif node.op in ("MatMul", "Gemm") and (pair := _changed_weight(self.side, self.other, node.inputs[1])):
            for line in _changed_lines(*pair, sample):
                yield np.resize(4 * line / np.abs(line).max(), sample.shape)

    def _at_categories(self, weight: str) -> _Aims:
        """A weight that is applied to one-hot rows is a table, however those rows are made."""
        pair = _changed_weight(self.side, self.other, weight)
        if pair is None:
            return
        table, twin = pair
        one_hots = [node for node in self.side.nodes if node.op == "OneHot"]
        depths = {meeting.node: meeting.size for meeting in meetings(self.side.circuit, one_hots)}
        starts = np.cumsum([0, *depths.values()])  # several may have been joined
        for number in self.side.read:
            sample = self.real.get(number)
            if not isinstance(sample, np.ndarray) or sample.dtype.kind not in "iu":
                continue
            for rows in (*_reading_rows(table, twin, sample), *_reading_rows(table.T, twin.T, sample)):
                for start in starts[starts <= rows.max(initial=0)][-2:]:
                    yield number, Aim("the rows in which a table differs", rows - start)

    def at_limits(self) -> _Aims:
        """Each integer that only this side holds, and its neighbours, where it meets an input's values."""
        shared = {(meeting.node.op, meeting.size) for meeting in meetings(self.other.circuit, self.other.nodes)}
        own = (
            (meeting.subject, meeting.size)
            for meeting in meetings(self.side.circuit, self.side.changed)
            if not meeting.limits_dims and (meeting.node.op, meeting.size) not in shared
        )
        for subject, size in list(dict.fromkeys(own))[:_MAX_TARGETS]:
            about = f"values near {size:,}"
            for wanted in map(np.array, (size - 1, size, size + 1)):
                if reached := self._behind(subject, wanted):
                    number, value = reached
                    yield number, Aim(about, with_top(self.real[number], value))
                elif subject in self.side.circuit.data and (reached := self._behind(subject, wanted, exact=False)):
                    number, scores = reached  # that pick this label
                    yield number, Aim(about, in_shape(scores, self.real[number].shape))

    def past_bounds(self) -> _Aims:
        """Values on either side of each bound that only this side has, even if layers lie before it."""
        shared = {bound.tobytes() for _, bound in _bounds(self.other, self.other.nodes)}
        own = [gate for gate in _bounds(self.side, self.side.changed) if gate[1].tobytes() not in shared]
        for subject, bound in own[:_MAX_TARGETS]:
            reach = np.maximum(1, np.abs(bound))
            about = f"values past a bound of {bound.flat[0]:g}"
            # Working back through a layer is a rough guess, so the bound is also overshot by far.
            for step in (reach / 2, -reach / 2, reach * _LAYER_LOSS, -reach * _LAYER_LOSS):
                if reached := self._behind(subject, bound + step, exact=False):
                    number, values = reached
                    yield number, Aim(about, in_shape(values, self.real[number].shape))
            if reached and not self._behind(subject, bound) and is_float(self.real[number].dtype):
                noise = self.random.standard_normal(self.real[number].shape) * reach.max() * _LAYER_LOSS
                yield from ((number, Aim(about, loud)) for loud in (noise, -noise))  # which gets through any layer


def with_top(real: np.ndarray, value: np.ndarray) -> np.ndarray:
    """With this in place of the largest value, so that values which were distinct stay so."""
    return np.where(real == real.max(), in_shape(value, real.shape), real) if real.size else real


def _bounds(side: Side, nodes: list[Node]) -> Iterator[tuple[str, np.ndarray]]:
    gates = [(subject, bound) for _, subject, bound in thresholds(side.circuit, nodes) if is_float(bound.dtype)]
    gates += [(node.inputs[0], np.zeros(())) for node in nodes if node.op == "Relu"]
    for subject, bound in gates:
        if subject in side.circuit.data and (np.abs(bound.astype(float)) < _MAX_BOUND).all():
            yield subject, bound.astype(float)


def _reading_rows(table: np.ndarray, twin: np.ndarray, sample: np.ndarray) -> Iterator[np.ndarray]:
    """The numbers of the rows that differ, in arrays of the sample's dims."""
    rows = suspect_rows(table[: len(twin)], twin[: len(table)]) if table.shape[1:] == twin.shape[1:] else []
    for start in range(0, len(rows), max(1, sample.size)):
        yield np.resize(rows[start:], sample.shape)


def _changed_weight(side: Side, other: Side, name: str) -> tuple[np.ndarray, np.ndarray] | None:
    """A weight that the other side lacks, and the one that is most like it among those that only the other side has."""
    if side.constants.get(name) in (None, *other.constants.values()) or not (ours := side.circuit.constants[name]).dims:
        return None
    theirs = [
        other.circuit.constants[own] for own, number in other.constants.items() if number not in side.constants.values()
    ]
    twin = next((tensor for tensor in theirs if tensor.dims == ours.dims), None)
    twin = twin or next(
        (tensor for tensor in theirs if len(tensor.dims) == len(ours.dims) and tensor.dims[1:] == ours.dims[1:]), None
    )
    array = side.circuit.snapshot.array(ours)
    return None if array.dtype.kind == "O" else (array, array if twin is None else other.circuit.snapshot.array(twin))


def _changed_lines(weight: np.ndarray, twin: np.ndarray, sample: np.ndarray) -> list[np.ndarray]:
    """If few outputs have other weights, an input along those weights makes each the largest."""
    if weight.ndim != 2 or weight.shape != twin.shape or not sample.ndim or weight.size > _MAX_SWEPT_VALUES:
        return []
    weight, twin = (array.T if len(array) == sample.shape[-1] else array for array in (weight, twin))
    changed = np.flatnonzero((weight != twin).any(axis=1) & weight.any(axis=1))
    return list(weight[changed].astype(np.float32)) if len(changed) <= _MAX_DIRECTIONS else []
