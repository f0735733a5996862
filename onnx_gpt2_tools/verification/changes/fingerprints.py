"""Pairs the values of two graphs by what they hold on one feed, where names and structure have misled."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from ...promise import Values
from ...runtime.session import Runtime
from ..circuit import Circuit
from ..program import tap

_SUMMARIES = ("ReduceL1", "ReduceL2", "ReduceSum")
_MAX_NEAR = 32
_CLOSE = 1e-3  # rounding has added up by then; a wrong pair is found out by its region


class Fingerprint(NamedTuple):
    shape: tuple[int, ...]
    sums: np.ndarray

    def place(self, factor: float = 1.0) -> tuple[tuple[int, ...], float]:
        """By which like ones sort together."""
        return self.shape, float(np.nan_to_num(self.sums[0])) * factor

    def is_like(self, other: Fingerprint) -> bool:
        gaps = np.nan_to_num(self.sums.astype(float)) - np.nan_to_num(other.sums.astype(float))
        return self.shape == other.shape and bool((np.abs(gaps) <= _CLOSE * np.nan_to_num(self.sums[[0, 1, 0]])).all())


def fingerprints(circuit: Circuit, names: Iterable[str], feed: Values, runtime: Runtime) -> dict[str, Fingerprint]:
    """They are taken inside the graph, so that no large value is held. Raises RunFailure."""
    numeric = [name for name in names if circuit.dtype_name(name).startswith(("float", "int", "uint", "bool"))]
    nodes = []
    for name in numeric:
        nodes.append(helper.make_node("Cast", [name], [f"{name}/print Cast"], to=onnx.TensorProto.FLOAT))
        nodes.append(helper.make_node("Shape", [name], [f"{name}/print Shape"]))
        nodes += (helper.make_node(op, [f"{name}/print Cast"], [f"{name}/print {op}"], keepdims=0) for op in _SUMMARIES)
    found = tap(circuit, (node.output[0] for node in nodes if node.op_type != "Cast"), runtime, nodes)(feed)
    return {
        name: Fingerprint(
            tuple(found[f"{name}/print Shape"]), np.array([found[f"{name}/print {op}"].sum() for op in _SUMMARIES])
        )
        for name in numeric
    }


def paired(
    old: Mapping[str, Fingerprint], new: Mapping[str, Fingerprint], guesses: Mapping[str, str]
) -> dict[str, str]:
    """The guesses that hold up, and for each other new value the one old value that is like it, if only one is."""
    ordered = sorted((*fingerprint.place(), name) for name, fingerprint in old.items())
    pairs = {}
    for name, fingerprint in new.items():
        first, last = (bisect.bisect(ordered, fingerprint.place(1 + margin)) for margin in (-2 * _CLOSE, 2 * _CLOSE))
        near = [other for *_, other in ordered[first:last][:_MAX_NEAR]]
        if (guess := guesses.get(name, "")) in old and fingerprint.is_like(old[guess]):
            pairs[name] = guess
        elif len(alike := [other for other in near if fingerprint.is_like(old[other])]) == 1:
            pairs[name] = alike[0]
    return pairs
