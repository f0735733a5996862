"""Numbers the values of graphs, so that two get one number only if they are the same on every input.

A weight is numbered by its contents. A node is numbered by its op, its attributes and the numbers of its inputs, and
its results by the node's number. Names play no part. What has one number in two graphs needs no test, so the numbering
may miss that two values are the same, but must never claim it wrongly.
"""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Hashable, Mapping
from functools import cache

import numpy as np
import onnx
from onnx import numpy_helper

from ... import ops, protos
from ...storage.bits import same_bits
from ...storage.snapshot import Snapshot, raw_bytes
from ..circuit import Circuit
from ..soundness import CHANGED_MEANING, LAST_KNOWN_OPSET

Numbers = Mapping[str, int]  # of the values in a scope, by their names
_ABSENT = -1  # the number of an input that is left out
_LEADING_VALUES = 64  # of a weight on disk: they tell most weights apart, and lie within a page or two
# Lists that are attributes in older opsets, and the inputs after the first in newer ones.
_LISTS_THAT_BECAME_INPUTS = {
    **{op: ["axes"] for op in ops.REDUCTIONS},
    "Slice": ["starts", "ends", "axes"],
    "Split": ["split"],
    "Squeeze": ["axes"],
    "Unsqueeze": ["axes"],
}


class Numbering:
    """Graphs that are to be compared must share one."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._weights_by_beginning: dict[Hashable, list[tuple[np.ndarray, int]]] = defaultdict(list)

    def of(self, *key: Hashable) -> int:
        """The same number for the same key, and a new one for a new key."""
        return self._numbers.setdefault(key, len(self._numbers))

    def constant(self, snapshot: Snapshot, tensor: onnx.TensorProto) -> int:
        dims = tuple(tensor.dims)
        on_disk = snapshot.range(tensor)
        if on_disk is None:
            contents = tuple(tensor.string_data) if tensor.data_type == tensor.STRING else raw_bytes(tensor)
            return self.of(tensor.data_type, dims, contents)
        place = (on_disk.file.path, on_disk.offset, tensor.data_type, dims)
        if place not in self._numbers:
            self._numbers[place] = self._weight_on_disk(snapshot.array(tensor))
        return self._numbers[place]

    def _weight_on_disk(self, array: np.ndarray) -> int:
        """It is read whole only if another, elsewhere on disk, begins alike."""
        beginning = (array.dtype.name, array.shape, array.reshape(-1)[:_LEADING_VALUES].tobytes())
        candidates = self._weights_by_beginning[beginning]
        for other, number in candidates:
            if same_bits(array, other):
                return number
        number = self.of("weight", beginning, len(candidates))
        candidates.append((array, number))
        return number

    def node(self, circuit: Circuit, node: onnx.NodeProto, scope: Numbers, depth: int = 0) -> int:
        """The number of what a node computes. `depth` counts the subgraphs that it lies in."""
        op = ops.full_name(node.op_type, node.domain)
        domain = "" if node.domain in protos.DEFAULT_DOMAINS else node.domain
        version, defaults = _version_and_defaults(node.op_type, domain, circuit.versions.get(domain, 0))
        inputs = [scope.get(name, _ABSENT) for name in node.input]
        attributes = {given.name: self._attribute(circuit, given, scope, depth) for given in node.attribute}

        # Bring the ways to write one node into one form.
        for name in _LISTS_THAT_BECAME_INPUTS.get(op, ()):
            if name in attributes:
                listed = np.array(protos.attributes(node)[name], np.int64)
                inputs.append(self.constant(circuit.snapshot, numpy_helper.from_array(listed)))
                del attributes[name]
        while inputs and inputs[-1] == _ABSENT:
            inputs.pop()
        if op in ops.COMMUTATIVE:
            inputs.sort()
        settings = frozenset(attributes.items()) - defaults

        # A local function that could not be inlined may call any of the others.
        is_call = (node.domain, node.op_type) in circuit.functions
        definition = (node.overload, circuit.function_definitions) if is_call else None
        return self.of(op, version, definition, settings, tuple(inputs), len(node.output))

    def results(self, node: onnx.NodeProto, number: int, scope: Numbers) -> dict[str, int]:
        """The numbers of the outputs of a node, which has this `number` itself."""
        if is_copy(node):
            return {node.output[0]: scope.get(node.input[0], _ABSENT)}
        return {name: self.of("result", number, index) for index, name in enumerate(node.output) if name}

    def _attribute(self, circuit: Circuit, given: onnx.AttributeProto, scope: Numbers, depth: int) -> Hashable:
        if given.HasField("g"):
            return self._subgraph(circuit, given.g, scope, depth + 1)
        if given.HasField("t"):
            return self.constant(circuit.snapshot, given.t)
        return _attribute_key(given)

    def _subgraph(self, circuit: Circuit, body: onnx.GraphProto, outer: Numbers, depth: int) -> Hashable:
        """The numbers of its outputs."""
        own = {info.name: self.of("argument", depth, index) for index, info in enumerate(body.input)}
        for tensor in body.initializer:
            own[tensor.name] = self.constant(circuit.snapshot, tensor)
        for sparse in body.sparse_initializer:
            own[sparse.values.name] = self.of(sparse.SerializeToString())
        scope = ChainMap(own, outer)  # type: ignore[arg-type]
        for node in body.node:
            constant = protos.constant_of(node)
            if constant is None:
                number = self.node(circuit, node, scope, depth)
                own.update(self.results(node, number, scope))
            else:
                own[node.output[0]] = self.constant(circuit.snapshot, constant)
        return tuple(scope.get(info.name, _ABSENT) for info in body.output)


def is_copy(node: onnx.NodeProto) -> bool:
    is_identity = node.op_type == "Identity" and node.domain in protos.DEFAULT_DOMAINS
    return is_identity and len(node.input) == 1 and len(node.output) == 1


def _attribute_key(attribute: onnx.AttributeProto) -> Hashable:
    """The common types go by their values, so that they can be told to equal a schema's default."""
    if attribute.type == attribute.INT:
        return "int", attribute.i
    if attribute.type in (attribute.INTS, attribute.FLOAT, attribute.STRING):
        return repr(onnx.helper.get_attribute_value(attribute))
    return attribute.SerializeToString()


@cache
def _version_and_defaults(op_type: str, domain: str, opset: int) -> tuple[int, frozenset[Hashable]]:
    """The op's version, or 0 if all its versions mean the same; and each attribute's name with its default."""
    if not onnx.defs.has(op_type, opset, domain):
        # The ops that ONNX Runtime adds to the standard domain do not follow its opsets.
        version = opset if domain else 0
        return version, frozenset()
    schema = onnx.defs.get_schema(op_type, opset, domain)
    defaults = frozenset((name, _attribute_key(entry.default_value)) for name, entry in schema.attributes.items())
    version_matters = domain or op_type in CHANGED_MEANING or schema.since_version > LAST_KNOWN_OPSET
    version = schema.since_version if version_matters else 0
    return version, defaults
