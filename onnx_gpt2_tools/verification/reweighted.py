"""Compares two models that should be one graph with other weights. A new weight may be computed from constants.

The two are gone through node for node, by name, subgraphs and functions included. Each weight that differs is handed
to the caller to judge, as the runtime computes it. Any other difference is an error.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx

from .. import protos
from ..protos.walks import Body
from ..runtime.process import RunFailure
from ..runtime.session import Runtime
from ..storage.snapshot import Snapshot

Names = dict[str, str]  # what the new model calls each value of the old one
Change = tuple[str, np.ndarray, np.ndarray]  # a weight's name, and its old and new values
_MAX_DEPTH = 8  # of subgraphs that each reuse one name


class OtherGraph(Exception):
    """Something differs that is no weight."""


def changed_weights(old: Snapshot, new: Snapshot, runtime: Runtime) -> Iterator[Change]:
    """One at a time. Raises OtherGraph."""
    if _opsets(old.proto) != _opsets(new.proto):
        raise OtherGraph("its opsets")
    if [body.name for body in old.proto.functions] != [body.name for body in new.proto.functions]:
        raise OtherGraph("its local functions")
    comparison = _Comparison(old, new, runtime)
    old_roots = [old.proto.graph, *old.proto.functions]
    new_roots = [new.proto.graph, *new.proto.functions]
    for old_root, new_root in zip(old_roots, new_roots):
        yield from comparison.bodies(_Scope.of(old_root), _Scope.of(new_root), {})


def _opsets(model: onnx.ModelProto) -> set[tuple[str, int]]:
    return {(_domain(entry.domain), entry.version) for entry in model.opset_import}


def _domain(name: str) -> str:
    return "" if name in protos.DEFAULT_DOMAINS else name


@dataclass(frozen=True)
class _Scope:
    """One graph or function."""

    body: Body
    constants: dict[str, onnx.TensorProto]
    makers: dict[str, onnx.NodeProto]  # of all other values
    outer: _Scope | None

    @classmethod
    def of(cls, body: Body, outer: _Scope | None = None) -> _Scope:
        constants = {tensor.name: tensor for tensor in getattr(body, "initializer", ())}
        makers: dict[str, onnx.NodeProto] = {}
        for node in body.node:
            tensor = protos.constant_of(node)
            if tensor is not None:
                constants[node.output[0]] = tensor
            else:
                makers |= {name: node for name in node.output if name}
        return cls(body, constants, makers, outer)

    @cached_property
    def defined(self) -> set[str]:
        return {*self.constants, *self.makers, *self.inputs}

    def counterpart(self, name: str) -> str:
        """An edit renames a subgraph's value that has the name of an outer one. A wrong guess shows as a difference."""
        guesses = (name + "_inner" * depth for depth in range(_MAX_DEPTH))
        return next((guess for guess in guesses if guess in self.defined), name)

    @cached_property
    def _listed_inputs(self) -> list[str]:
        return [_port_name(port) for port in self.body.input]

    @property
    def inputs(self) -> list[str]:
        """Without the weights among them. The interface check has judged which of those are listed."""
        return [name for name in self._listed_inputs if name not in self.constants]

    @property
    def outputs(self) -> list[str]:
        return [_port_name(port) for port in self.body.output]

    def constant(self, name: str) -> onnx.TensorProto | None:
        """What a node in this scope always reads under that name."""
        if name in self.makers or name in self._listed_inputs:
            return None
        if name in self.constants:
            return self.constants[name]
        return self.outer.constant(name) if self.outer else None


def _port_name(port: onnx.ValueInfoProto | str) -> str:
    """A function lists bare names."""
    return port.name if isinstance(port, onnx.ValueInfoProto) else port


class _Comparison:
    def __init__(self, old: Snapshot, new: Snapshot, runtime: Runtime) -> None:
        self._old = old
        self._new = new
        self._runtime = runtime

    def bodies(self, old: _Scope, new: _Scope, outer_names: Names) -> Iterator[Change]:
        names = outer_names | {name: new.counterpart(name) for name in old.defined}
        if _renamed(old.inputs, names) != new.inputs or _renamed(old.outputs, names) != new.outputs:
            raise OtherGraph(f"the inputs or outputs of {old.body.name!r}")
        read = {name for node in old.body.node for name in protos.reads(node)}.union(old.outputs)
        read_from_outside = _renamed(read - old.defined, names)
        shadowed = new.defined.intersection(read_from_outside)
        if shadowed:
            raise OtherGraph(f"{min(shadowed)!r} is now another value")
        for name, node in old.makers.items():
            first_output = next(output for output in node.output if output)
            if name == first_output:  # once for each node
                yield from self._node(name, old, new, names)
        for name in old.constants:
            yield from self._weight(name, old, new, names, is_read=name in read)

    def _weight(self, name: str, old: _Scope, new: _Scope, names: Names, is_read: bool) -> Iterator[Change]:
        tensor = old.constants[name]
        new_name = names[name]
        if new_name in new.makers:
            yield name, self._old.array(tensor), self._computed(new_name, new)
        elif new_name in new.constants:
            if not self._are_same(tensor, new.constants[new_name]):
                yield name, self._old.array(tensor), self._new.array(new.constants[new_name])
        elif is_read:
            raise OtherGraph(f"{name!r} is gone")

    def _node(self, output: str, old: _Scope, new: _Scope, names: Names) -> Iterator[Change]:
        """The node that makes this output must be the same in both, but for the weights in its subgraphs."""
        node = old.makers[output]
        new_node = new.makers.get(names[output])
        if new_node is None or _wiring(node, names) != _wiring(new_node, {}):
            raise OtherGraph(protos.describe_node(node))
        new_attributes = {attribute.name: attribute for attribute in new_node.attribute}
        for attribute in node.attribute:
            new_attribute = new_attributes[attribute.name]
            if attribute.HasField("g"):
                yield from self.bodies(_Scope.of(attribute.g, old), _Scope.of(new_attribute.g, new), names)
            elif not self._say_the_same(attribute, new_attribute):
                raise OtherGraph(f"the {attribute.name} of {protos.describe_node(node)}")

    def _say_the_same(self, old: onnx.AttributeProto, new: onnx.AttributeProto) -> bool:
        if old.HasField("t"):
            return self._are_same(old.t, new.t)
        return _as_text(old) == _as_text(new)

    def _are_same(self, old: onnx.TensorProto, new: onnx.TensorProto) -> bool:
        if (old.data_type, old.dims) != (new.data_type, new.dims):
            return False
        if old.data_type == onnx.TensorProto.STRING:
            return old.string_data == new.string_data
        place = self._old.range(old)
        if place is not None and place == self._new.range(new):
            return True
        return self._old.array(old).tobytes() == self._new.array(new).tobytes()

    def _computed(self, name: str, scope: _Scope) -> np.ndarray:
        """By ONNX Runtime, as it will be for the user."""
        graph = onnx.GraphProto(name="weight", output=[onnx.ValueInfoProto(name=name)])
        _add_value(name, scope, graph)
        model = onnx.ModelProto(ir_version=self._new.proto.ir_version, opset_import=self._new.proto.opset_import)
        model.graph.CopyFrom(graph)
        try:
            return self._runtime.run(replace(self._new, proto=model), {})[name]
        except RunFailure as failure:
            raise OtherGraph(f"{name!r} cannot be computed: {failure}") from None


def _add_value(name: str, scope: _Scope, graph: onnx.GraphProto) -> None:
    """Add what makes it to the graph."""
    if any(name in node.output for node in graph.node) or any(name == tensor.name for tensor in graph.initializer):
        return
    tensor = scope.constant(name)
    if tensor is not None:
        graph.initializer.append(tensor)
        graph.initializer[-1].name = name
    elif name in scope.makers:
        node = scope.makers[name]
        for operand in protos.reads(node):
            _add_value(operand, scope, graph)
        graph.node.append(node)
    else:
        raise OtherGraph(f"a weight now depends on {name!r}")


def _renamed(old: Iterable[str], names: Names) -> list[str]:
    return [names.get(name, name) for name in old]


def _wiring(node: onnx.NodeProto, names: Names) -> tuple[object, ...]:
    """All of a node but its own name and its attributes' values."""
    inputs = _without_omitted_tail(_renamed(node.input, names))
    outputs = _without_omitted_tail(_renamed(node.output, names))
    attributes = sorted(attribute.name for attribute in node.attribute)
    return node.op_type, _domain(node.domain), node.overload, inputs, outputs, attributes


def _without_omitted_tail(names: list[str]) -> list[str]:
    """Inputs and outputs that are left out at the end may or may not be written."""
    while names and not names[-1]:
        names = names[:-1]
    return names


def _as_text(attribute: onnx.AttributeProto) -> str:
    """In which NaN equals itself."""
    return attribute.ref_attr_name or repr(onnx.helper.get_attribute_value(attribute))
