"""Compares two models that should be one graph with other weights. A new weight may be computed from constants."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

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
    roots = zip([old.proto.graph, *old.proto.functions], [new.proto.graph, *new.proto.functions])
    for old_root, new_root in roots:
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
            if (tensor := protos.constant_of(node)) is not None:
                constants[node.output[0]] = tensor
            else:
                makers |= {name: node for name in node.output if name}
        return cls(body, constants, makers, outer)

    @cached_property
    def defined(self) -> set[str]:
        return {*self.constants, *self.makers, *self.ports("input")}

    def counterpart(self, name: str) -> str:
        """An edit renames a subgraph's value that has the name of an outer one. A wrong guess shows as a difference."""
        guesses = (name + "_inner" * depth for depth in range(_MAX_DEPTH))
        return next((guess for guess in guesses if guess in self.defined), name)

    def ports(self, side: str) -> list[str]:
        """Its inputs or its outputs. The interface check has judged which weights are also inputs."""
        names = [getattr(port, "name", port) for port in getattr(self.body, side)]
        return [name for name in names if side == "output" or name not in self.constants]

    def constant(self, name: str) -> onnx.TensorProto | None:
        """What a node in this scope always reads under that name."""
        if name in self.makers or any(getattr(port, "name", port) == name for port in self.body.input):
            return None
        return self.constants.get(name) or (self.outer.constant(name) if self.outer else None)


class _Comparison:
    def __init__(self, old: Snapshot, new: Snapshot, runtime: Runtime) -> None:
        self._old = old
        self._new = new
        self._runtime = runtime

    def bodies(self, old: _Scope, new: _Scope, outer_names: Names) -> Iterator[Change]:
        names = outer_names | {name: new.counterpart(name) for name in old.defined}
        if any(_renamed(old.ports(side), names) != new.ports(side) for side in ("input", "output")):
            raise OtherGraph(f"the inputs or outputs of {old.body.name!r}")
        read = {name for node in old.body.node for name in protos.reads(node)}.union(old.ports("output"))
        if hidden := new.defined.intersection(_renamed(read - old.defined, names)):
            raise OtherGraph(f"{min(hidden)!r} is now another value")
        for name, node in old.makers.items():
            if name == next(filter(None, node.output)):  # once for each node
                yield from self._nodes(node, new.makers.get(names[name]), names, old, new)
        for name, tensor in old.constants.items():
            kept = new.constants.get(names[name])
            if names[name] in new.makers:
                yield name, self._old.array(tensor), self._computed(names[name], new)
            elif kept is not None and not self._are_same(tensor, kept):
                yield name, self._old.array(tensor), self._new.array(kept)
            elif kept is None and name in read:
                raise OtherGraph(f"{name!r} is gone")

    def _nodes(
        self, old: onnx.NodeProto, new: onnx.NodeProto | None, names: Names, *scopes: _Scope
    ) -> Iterator[Change]:
        if new is None or _outline(old, names) != _outline(new, {}):
            raise OtherGraph(protos.describe_node(old))
        counterparts = {attribute.name: attribute for attribute in new.attribute}
        for attribute in old.attribute:
            other = counterparts[attribute.name]
            if attribute.HasField("g"):
                yield from self.bodies(_Scope.of(attribute.g, scopes[0]), _Scope.of(other.g, scopes[1]), names)
            elif attribute.HasField("t") and self._are_same(attribute.t, other.t):
                continue
            elif attribute.HasField("t") or _value(attribute) != _value(other):
                raise OtherGraph(f"the {attribute.name} of {protos.describe_node(old)}")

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
    if (tensor := scope.constant(name)) is not None:
        graph.initializer.append(tensor)
        graph.initializer[-1].name = name
    elif (node := scope.makers.get(name)) is not None:
        for operand in protos.reads(node):
            _add_value(operand, scope, graph)
        graph.node.append(node)
    else:
        raise OtherGraph(f"a weight now depends on {name!r}")


def _renamed(old: Iterable[str], names: Names) -> list[str]:
    return [names.get(name, name) for name in old]


def _outline(node: onnx.NodeProto, names: Names) -> tuple[object, ...]:
    """Inputs and outputs that are left out at the end may or may not be written."""
    ends = (_renamed(side, names) for side in (node.input, node.output))
    inputs, outputs = ("\0".join(map(str, side)).rstrip("\0") for side in ends)
    attributes = sorted(attribute.name for attribute in node.attribute)
    return node.op_type, _domain(node.domain), node.overload, inputs, outputs, attributes


def _value(attribute: onnx.AttributeProto) -> Any:
    """As text, in which NaN equals itself."""
    return attribute.ref_attr_name or repr(onnx.helper.get_attribute_value(attribute))
