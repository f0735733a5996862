"""Finds, for a weight that only one of two graphs has, the weight that it stands for, and where the two differ.

A *side* is one graph's part of a place where the graphs differ. Weights with the same contents have one number.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx

from ..feeds.tables import suspect_rows
from .regions import Side

MAX_SWEPT_VALUES = 1 << 23  # of a weight that is read whole: 32 MiB of floats
_MAX_CHANGED_LINES = 8  # each takes a run, and where more have changed, ordinary values show it


class Twins(NamedTuple):
    own: np.ndarray
    other: np.ndarray  # the same again, if the other side has nothing like it

    def with_axis_first(self, axis: int) -> Twins:
        return Twins(*(np.moveaxis(array, axis % array.ndim, 0) for array in self))

    def transposed(self) -> Twins:
        return Twins(self.own.T, self.other.T)

    def indices_of_changed_rows(self, like: np.ndarray) -> Iterator[np.ndarray]:
        """In as many arrays as it takes, each with the dims of `like`."""
        if self.own.shape[1:] != self.other.shape[1:]:
            return
        length = min(len(self.own), len(self.other))
        rows = suspect_rows(self.own[:length], self.other[:length])
        for start in range(0, len(rows), max(1, like.size)):
            yield np.resize(rows[start:], like.shape)

    def changed_lines(self, width: int) -> list[np.ndarray]:
        """Of two matrices for inputs of this width: the weights of each output that has changed, if few have."""
        if self.own.ndim != 2 or self.own.shape != self.other.shape or self.own.size > MAX_SWEPT_VALUES:
            return []
        own, other = self.transposed() if len(self.own) == width else self
        is_changed = (own != other).any(axis=1)
        lines = np.flatnonzero(is_changed & own.any(axis=1))
        if len(lines) > _MAX_CHANGED_LINES:
            return []
        return list(own[lines].astype(np.float32))


def twins_of(name: str, side: Side, other: Side) -> Twins | None:
    """None unless `name` is an array of numbers that this side stores and the other does not."""
    if name not in side.constants or side.constants[name] in other.constants.values():
        return None
    tensor = side.circuit.constants[name]
    if not tensor.dims or tensor.data_type == onnx.TensorProto.STRING:
        return None
    own_numbers = set(side.constants.values())
    candidates = [other.circuit.constants[own] for own, number in other.constants.items() if number not in own_numbers]
    twin = _most_like(tensor, candidates)
    array = side.circuit.snapshot.array(tensor)
    return Twins(array, array if twin is None else other.circuit.snapshot.array(twin))


def _most_like(tensor: onnx.TensorProto, candidates: list[onnx.TensorProto]) -> onnx.TensorProto | None:
    """One with the same dims, or else with only another number of rows."""
    for candidate in candidates:
        if candidate.dims == tensor.dims:
            return candidate
    for candidate in candidates:
        if len(candidate.dims) == len(tensor.dims) and candidate.dims[1:] == tensor.dims[1:]:
            return candidate
    return None
