"""Numbers the values of graphs so that two get one number only if they are the same on every input."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Hashable, Mapping
from functools import cache

import numpy as np
import onnx
from onnx import numpy_helper

from ... import protos
from ...storage.bits import same_bits
from ...storage.snapshot import Snapshot, raw_bytes
from ..circuit import Circuit

_SAMPLED_VALUES = 64
_COMMUTATIVE = {"Add", "Mul", "And", "Or", "Equal"}
# A node of these ops can mean something else in another opset, with the same inputs and attributes.
_VERSIONED = """Attention AveragePool BatchNormalization BitShift Clip DFT Dropout GridSample GroupNormalization
    HammingWindow Hardmax LogSoftmax LpPool MaxPool MeanVarianceNormalization Mod Resize RoiAlign Scan
    Softmax Upsample"""
# Lists that are attributes in older opsets, and the inputs after the first in newer ones.
_MOVED = {"Squeeze": ["axes"], "Unsqueeze": ["axes"], "Split": ["split"], "Slice": ["starts", "ends", "axes"]}
ABSENT = -1


class Numbering:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._stored: dict[Hashable, list[tuple[np.ndarray, int]]] = defaultdict(list)

    def of(self, *key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def constant(self, snapshot: Snapshot, tensor: onnx.TensorProto) -> int:
        """A weight on disk is read only if another, elsewhere on disk, looks like it."""
        if (stored := snapshot.range(tensor)) is None:
            content = tuple(tensor.string_data) or (b"" if tensor.data_type == tensor.STRING else raw_bytes(tensor))
            return self.of(tensor.data_type, tuple(tensor.dims), content)
        place = (stored.file.path, stored.offset, tensor.data_type, tuple(tensor.dims))
        if place not in self._numbers:
            array = snapshot.array(tensor)
            alike = self._stored[tensor.data_type, array.shape, array.reshape(-1)[:_SAMPLED_VALUES].tobytes()]
            number = next((number for other, number in alike if same_bits(array, other)), len(self._numbers))
            alike += [(array, number)] * (number == len(self._numbers))
            self._numbers[place] = number
        return self._numbers[place]

    def node(self, circuit: Circuit, node: onnx.NodeProto, values: Mapping[str, int], depth: int = 0) -> int:
        """What a node computes, from the numbers of the values in its scope."""
        op, domain = node.op_type, "" if node.domain in protos.DEFAULT_DOMAINS else node.domain
        version, defaults = _schema(op, domain, circuit.versions.get(domain, 0))
        inputs = [values.get(name, ABSENT) for name in node.input]
        attributes = {given.name: self._attribute(circuit, given, values, depth) for given in node.attribute}
        for name in ["axes"] if op.startswith("Reduce") else _MOVED.get(op, ()):
            if name in attributes:
                listed = np.array(protos.attributes(node)[name], np.int64)
                inputs.append(self.constant(circuit.snapshot, numpy_helper.from_array(listed)))
                del attributes[name]
        while inputs and inputs[-1] == ABSENT:
            inputs.pop()
        settings = frozenset(pair for pair in attributes.items() if pair not in defaults)
        operands = tuple(sorted(inputs) if op in _COMMUTATIVE else inputs)
        return self.of(domain, op, version, circuit.bodies.get((node.domain, op)), settings, operands, len(node.output))

    def results(self, node: onnx.NodeProto, number: int, values: Mapping[str, int]) -> dict[str, int]:
        if is_copy(node):
            return {node.output[0]: values.get(node.input[0], ABSENT)}
        return {name: self.of("result", number, index) for index, name in enumerate(node.output) if name}

    def _attribute(
        self, circuit: Circuit, given: onnx.AttributeProto, values: Mapping[str, int], depth: int
    ) -> Hashable:
        if given.HasField("g"):
            return self._body(circuit, given.g, values, depth + 1)
        return self.constant(circuit.snapshot, given.t) if given.HasField("t") else _plain(given)

    def _body(self, circuit: Circuit, body: onnx.GraphProto, outer: Mapping[str, int], depth: int) -> Hashable:
        own = {info.name: self.of("argument", depth, index) for index, info in enumerate(body.input)}
        own |= {tensor.name: self.constant(circuit.snapshot, tensor) for tensor in body.initializer}
        own |= {sparse.values.name: self.of(sparse.SerializeToString()) for sparse in body.sparse_initializer}
        values = ChainMap(own, outer)  # type: ignore[arg-type]
        for node in body.node:
            if (tensor := protos.constant_of(node)) is not None:
                own[node.output[0]] = self.constant(circuit.snapshot, tensor)
            else:
                own |= self.results(node, self.node(circuit, node, values, depth), values)
        return tuple(values.get(info.name, ABSENT) for info in body.output)


def is_copy(node: onnx.NodeProto) -> bool:
    return (
        node.op_type == "Identity"
        and node.domain in protos.DEFAULT_DOMAINS
        and len(node.input) == 1 == len(node.output)
    )


def _plain(attribute: onnx.AttributeProto) -> Hashable:
    if attribute.type == attribute.INT:
        return "int", attribute.i
    if attribute.type in (attribute.INTS, attribute.FLOAT, attribute.STRING):
        return repr(onnx.helper.get_attribute_value(attribute))
    return attribute.SerializeToString()


@cache
def _schema(op: str, domain: str, opset: int) -> tuple[int, frozenset[Hashable]]:
    """The op's version, if that bears on its meaning, and the attributes that say no more than their defaults."""
    if not onnx.defs.has(op, opset, domain):
        return (opset if domain else 0), frozenset()
    schema = onnx.defs.get_schema(op, opset, domain)
    defaults = frozenset((name, _plain(entry.default_value)) for name, entry in schema.attributes.items())
    return (schema.since_version if domain or op in _VERSIONED.split() else 0), defaults
