"""Makes a model with ops that ONNX Runtime does not know into one that runs, so that all else can be compared.

What each such op reads becomes an output, and must agree. What it gives is made up: a copy of its first input, or a
new input where the model declares a result of another type or shape.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx
from onnx import helper

from .. import protos
from ..errors import RefusedError
from ..protos.functions import flattened
from ..protos.inference import declared_types, infer
from ..storage.snapshot import Snapshot
from .cases import SKIP

WAY_ON = f"Name the library of its custom ops with --custom-ops LIBRARY, or {SKIP}."


@dataclass(frozen=True)
class UnknownOps:
    kinds: frozenset[tuple[str, str]]  # by domain and name
    results: dict[tuple[bytes, int], list[onnx.TypeProto | None]]  # by node: each result's type, or None for a copy

    @classmethod
    def of(cls, model: Snapshot, known: set[tuple[str, str]]) -> UnknownOps:
        proto = flattened(model.proto)
        nodes = (node for node in protos.nodes(proto) if node.domain not in protos.DEFAULT_DOMAINS)
        kinds = frozenset((node.domain, node.op_type) for node in nodes) - known
        declared, inferred = declared_types(proto.graph), declared_types(infer(proto).graph)

        def result(node: onnx.NodeProto, name: str) -> onnx.TypeProto | None:
            own, first = (
                declared.get(name),
                declared.get(protos.input_at(node, 0)) or inferred.get(protos.input_at(node, 0)),
            )
            is_alike = first is not None and own is not None and _outline(own) == _outline(first)
            return own if own is not None and protos.dims(own) is not None and not is_alike else None

        return cls(
            kinds, {key: [result(node, name) for name in node.output] for key, node in _keyed(proto, kinds).items()}
        )

    def without(self, model: Snapshot) -> Snapshot:
        result = replace(model, proto=flattened(model.proto)).copy()
        graph, keyed = result.proto.graph, _keyed(result.proto, self.kinds)
        if keyed.keys() != self.results.keys():
            raise RefusedError(
                f"A node of a custom op was added, removed or edited, which cannot be verified.\n{WAY_ON}"
            )
        stand_ins = {}
        for number, (key, types) in enumerate(self.results.items(), 1):
            node = keyed[key]
            stand_ins[tuple(node.output)] = _stand_in(graph, node, f"{node.op_type} {number}", types)
        nodes = [made for node in graph.node for made in stand_ins.get(tuple(node.output), [node])]
        graph.ClearField("node")
        graph.ClearField("value_info")
        graph.node.extend(nodes)
        return result


def _outline(type_: onnx.TypeProto) -> tuple[int, list[int | None]]:
    return type_.tensor_type.elem_type, [dim if isinstance(dim, int) else None for dim in protos.dims(type_) or ()]


def _keyed(model: onnx.ModelProto, kinds: frozenset[tuple[str, str]]) -> dict[tuple[bytes, int], onnx.NodeProto]:
    """The main graph's unknown nodes, by what they are and by how many like them come before."""
    found: dict[tuple[bytes, int], onnx.NodeProto] = {}
    for node in (node for node in model.graph.node if (node.domain, node.op_type) in kinds):
        attributes = sorted(node.attribute, key=lambda attribute: attribute.name)
        form = onnx.NodeProto(
            domain=node.domain, op_type=node.op_type, attribute=attributes, output=[""] * len(node.output)
        ).SerializeToString()
        found[form, sum(key[0] == form for key in found)] = node
    return found


def _stand_in(
    graph: onnx.GraphProto, node: onnx.NodeProto, label: str, types: list[onnx.TypeProto | None]
) -> list[onnx.NodeProto]:
    made = [
        helper.make_node("Identity", [name], [f"input {index} of {label}"])
        for index, name in enumerate(protos.reads(node))
    ]
    graph.output.extend(onnx.ValueInfoProto(name=copy.output[0]) for copy in made)
    for index, (name, type_) in enumerate(zip(node.output, types)):
        source = (
            protos.input_at(node, 0)
            if type_ is None
            else graph.input.add(name=f"output {index} of {label}", type=type_).name
        )
        made += [helper.make_node("Identity", [source], [name])] * bool(name)
    return made
