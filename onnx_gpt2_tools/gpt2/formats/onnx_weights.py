"""Finds a transformer's weights by what the graph does with them. Names play no part."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from ... import ops, protos
from ...storage.snapshot import Snapshot

_SAME_VALUES = ops.RESHAPES | ops.CASTS | {"Identity", "Expand"}
_SUMS = ("Add", "Sum")


@dataclass
class Sublayer:
    """A layer normalisation or a matrix product, with its bias if it has one."""

    kind: str  # "norm" or "linear"
    input: str
    output: str
    weight: np.ndarray | None = None
    bias: np.ndarray | None = None
    epsilon: float = 0.0


@dataclass
class FoundWeights:
    tokens: np.ndarray | None = None
    positions: np.ndarray | None = None
    positions_folded: bool = False  # the lookup was done ahead of time, and the other rows are gone
    sublayers: list[Sublayer] = field(default_factory=list)


def _constants(snapshot: Snapshot) -> dict[str, np.ndarray]:
    """Stored values, and views of them as the graph passes them on or transposes them."""
    stored = protos.constants(snapshot.proto)
    arrays = {
        name: snapshot.array(tensor) for name, tensor in stored.items() if tensor.data_type != onnx.TensorProto.STRING
    }
    for node in protos.nodes(snapshot.proto):
        if node.input and node.output and (array := arrays.get(node.input[0])) is not None:
            if node.op_type == "Transpose" and array.ndim == 2:
                arrays[node.output[0]] = array if protos.attributes(node).get("perm") == [0, 1] else array.T
            elif node.op_type in (*_SAME_VALUES, "DequantizeLinear"):
                arrays[node.output[0]] = array
    return arrays


def _matrix(array: np.ndarray | None) -> np.ndarray | None:
    if array is None or array.ndim < 2 or array.size != array.shape[-2] * array.shape[-1]:
        return None
    return array.reshape(array.shape[-2:])


def _shortest(value: Any) -> float:
    """1e-05, and not the 9.99999975e-06 that float32 makes of it."""
    return float(str(value))


class _WeightFinder:
    def __init__(self, snapshot: Snapshot, token_input: str) -> None:
        self.found = FoundWeights()
        self._constants = _constants(snapshot)
        self._makers = protos.makers(snapshot.proto)
        self._ids = {token_input}
        self._sublayers_before: dict[str, int] = {}  # for each value that is computed from the token embeddings
        for node in protos.nodes(snapshot.proto):
            if node.op_type not in ops.MEASURES and node.output:
                self._visit(node, node.input[:1] if node.op_type == "CastLike" else node.input[:])

    def _visit(self, node: onnx.NodeProto, inputs: list[str]) -> None:
        if live := [name for name in inputs if name in self._sublayers_before]:
            before = max(self._sublayers_before[name] for name in live)
            if sublayer := self._new_sublayer(node, live[0]):
                self.found.sublayers.append(sublayer)
                before = len(self.found.sublayers)
            elif before:
                self._extend(self.found.sublayers[before - 1], node)
            elif node.op_type in _SUMS and self.found.positions is None:
                self.found.positions = next((self._table(name) for name in inputs if name not in live), None)
                self.found.positions_folded = any(name in self._constants for name in inputs)
            self._sublayers_before.update(dict.fromkeys(node.output, before))
        elif self._ids.intersection(inputs):
            table = _matrix(self._constants.get(inputs[0])) if node.op_type == "Gather" else None
            if table is not None and self.found.tokens is None:
                self.found.tokens = table.T if protos.attributes(node).get("axis") in (1, -1) else table
                self._sublayers_before[node.output[0]] = 0
            else:
                self._ids.update(node.output)

    def _table(self, name: str) -> np.ndarray | None:
        """The matrix whose rows `name` holds."""
        while name not in self._constants and name in self._makers and self._makers[name].input:
            name = self._makers[name].input[0]
        table = self._constants.get(name)
        return _matrix(table[0] if table is not None and table.ndim == 3 else table)  # folded, once for each row

    def _new_sublayer(self, node: onnx.NodeProto, source: str) -> Sublayer | None:
        weight, bias = (self._constants.get(protos.input_at(node, index)) for index in (1, 2))
        if node.op_type in ("MatMul", "Gemm") and (matrix := _matrix(weight)) is not None:
            kernel = matrix.T if protos.attributes(node).get("transB") else matrix
            return Sublayer("linear", source, node.output[0], kernel, bias)
        if node.op_type == "LayerNormalization":
            epsilon = _shortest(np.float32(protos.attributes(node).get("epsilon", 1e-5)))
            return Sublayer("norm", source, node.output[0], weight, bias, epsilon)
        if node.op_type == "Sqrt" or (node.op_type == "Pow" and weight is not None and np.all(np.abs(weight) == 0.5)):
            variance = self._makers[source]
            added = [array for name in variance.input if (array := self._constants.get(name)) is not None]
            has_epsilon = variance.op_type in _SUMS and added and added[0].size == 1
            return Sublayer("norm", source, node.output[0], epsilon=_shortest(added[0].flat[0]) if has_epsilon else 0.0)
        return None

    def _extend(self, sublayer: Sublayer, node: onnx.NodeProto) -> None:
        """A vector that scales or shifts a sublayer's result is that sublayer's gain or bias."""
        assert self.found.tokens is not None
        width = (self.found.tokens if sublayer.weight is None else sublayer.weight).shape[-1]
        for vector in (self._constants[name] for name in node.input if name in self._constants):
            if vector.shape[-1:] == (vector.size,) == (width,) and sublayer.bias is None:
                if node.op_type == "Mul" and sublayer.weight is None:
                    sublayer.weight, sublayer.output = vector, node.output[0]
                elif node.op_type in _SUMS:
                    sublayer.bias, sublayer.output = vector, node.output[0]


def find_weights(snapshot: Snapshot, token_input: str) -> FoundWeights:
    """The embeddings, and the sublayers that the token embeddings pass through, in order."""
    return _WeightFinder(snapshot, token_input).found
