"""Pairs the values of two graphs by what they hold on one feed, where names and structure have misled.

A value's fingerprint is its shape and three sums over its entries. Values with like fingerprints are only guessed to be
the same: the nodes that make them are still compared.
"""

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

_SUMS = ("ReduceL1", "ReduceL2", "ReduceSum")
_CLOSE = 1e-3  # as a share of a sum: wide, since rounding adds up over the layers, and a wrong pair is found out later
_MAX_CANDIDATES = 32  # for one value, so that many equal values do not make the pairing quadratic


class Fingerprint(NamedTuple):
    shape: tuple[int, ...]
    l1_norm: float
    l2_norm: float
    total: float

    def is_like(self, other: Fingerprint) -> bool:
        return (
            self.shape == other.shape
            and abs(self.l1_norm - other.l1_norm) <= _CLOSE * self.l1_norm
            and abs(self.l2_norm - other.l2_norm) <= _CLOSE * self.l2_norm
            and abs(self.total - other.total) <= _CLOSE * self.l1_norm  # the total itself may cancel to nothing
        )


def fingerprints(circuit: Circuit, names: Iterable[str], feed: Values, runtime: Runtime) -> dict[str, Fingerprint]:
    """Of those values that hold numbers. They are taken inside the graph, so that no large value is held.

    Raises RunFailure.
    """
    numeric = [name for name in names if circuit.dtype_name(name).startswith(("float", "int", "uint", "bool"))]
    # ONNX Runtime works back from the last node. In any other order, it would hold every value until the end.
    nodes = [node for name in reversed(numeric) for node in _measuring_nodes(name)]
    wanted = [_result_name(name, op) for name in numeric for op in ("Shape", *_SUMS)]
    results = tap(circuit, wanted, runtime, nodes)(feed)

    found = {}
    for name in numeric:
        shape = tuple(results[_result_name(name, "Shape")])
        sums = [float(np.nan_to_num(results[_result_name(name, op)].sum())) for op in _SUMS]
        found[name] = Fingerprint(shape, *sums)
    return found


def _result_name(name: str, op: str) -> str:
    return f"{name}/print {op}"


def _measuring_nodes(name: str) -> list[onnx.NodeProto]:
    as_float = _result_name(name, "Cast")
    return [
        helper.make_node("Cast", [name], [as_float], to=onnx.TensorProto.FLOAT),
        helper.make_node("Shape", [name], [_result_name(name, "Shape")]),
        *(helper.make_node(op, [as_float], [_result_name(name, op)], keepdims=0) for op in _SUMS),
    ]


def paired(
    old: Mapping[str, Fingerprint], new: Mapping[str, Fingerprint], guesses: Mapping[str, str]
) -> dict[str, str]:
    """Old names by new ones: the guesses that hold up, and for each other value the one that is like it, if one is."""
    old_in_order = sorted((fingerprint.shape, fingerprint.l1_norm, name) for name, fingerprint in old.items())
    pairs = {}
    for name, fingerprint in new.items():
        guess = guesses.get(name, "")
        if guess in old and fingerprint.is_like(old[guess]):
            pairs[name] = guess
            continue
        # All that are like it lie in this stretch of the order.
        first = bisect.bisect(old_in_order, (fingerprint.shape, fingerprint.l1_norm * (1 - 2 * _CLOSE)))
        last = bisect.bisect(old_in_order, (fingerprint.shape, fingerprint.l1_norm * (1 + 2 * _CLOSE)))
        candidates = old_in_order[first : min(last, first + _MAX_CANDIDATES)]
        alike = [old_name for _, _, old_name in candidates if fingerprint.is_like(old[old_name])]
        if len(alike) == 1:
            pairs[name] = alike[0]
    return pairs
