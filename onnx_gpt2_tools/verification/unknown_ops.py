"""Makes a model with ops that ONNX Runtime does not know into one that runs, so that all else can be compared.

What each such op reads becomes an output, and must agree. What it gives is made up: a copy of its first input, or a
new input where the model declares a result of another type or shape.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import onnx
from onnx import helper

from .. import protos
from ..errors import RefusedError
from ..protos.functions import flattened
from ..protos.inference import declared_types, infer
from ..storage.snapshot import Snapshot
from .cases import SKIP
from .circuit import Outline

WAY_ON = f"Name the library of its custom ops with --custom-ops LIBRARY, or {SKIP}."
_Kind = tuple[str, str]  # an op's domain and name
_Key = tuple[bytes, int]  # a node without its names, and how many such nodes come before it
_ResultTypes = list[onnx.TypeProto | None]  # for each result, the type of its new input, or None for a copy


@dataclass(frozen=True)
class UnknownOps:
    """Those of the original. Every later model must have the same nodes, and gets the same stand-ins."""

    kinds: frozenset[_Kind]
    results: dict[_Key, _ResultTypes]

    @classmethod
    def of(cls, model: Snapshot, known: set[_Kind]) -> UnknownOps:
        proto = flattened(model.proto)
        custom = (node for node in protos.nodes(proto) if node.domain not in protos.DEFAULT_DOMAINS)
        kinds = frozenset((node.domain, node.op_type) for node in custom) - known
        declared = declared_types(proto.graph)
        all_types = declared_types(infer(proto).graph) | declared
        results = {}
        for key, node in _nodes_by_key(proto, kinds).items():
            first_input = all_types.get(protos.input_at(node, 0))
            results[key] = [_type_of_new_input(declared.get(name), first_input) for name in node.output]
        return cls(kinds, results)

    def without(self, model: Snapshot) -> Snapshot:
        result = replace(model, proto=flattened(model.proto)).copy()
        graph = result.proto.graph
        unknown = _nodes_by_key(result.proto, self.kinds)
        if unknown.keys() != self.results.keys():
            raise RefusedError(
                f"A node of a custom op was added, removed or edited, which cannot be verified.\n{WAY_ON}"
            )
        stand_ins = {}
        for number, (key, types) in enumerate(self.results.items(), 1):
            node = unknown[key]
            label = f"{node.op_type} {number}"
            stand_ins[tuple(node.output)] = _expose_inputs(graph, node, label) + _make_up(graph, node, label, types)
        nodes = [made for node in graph.node for made in stand_ins.get(tuple(node.output), [node])]
        graph.ClearField("node")
        graph.ClearField("value_info")
        graph.node.extend(nodes)
        return result


def _type_of_new_input(declared: onnx.TypeProto | None, first_input: onnx.TypeProto | None) -> onnx.TypeProto | None:
    """None if, for all that the model declares of a result, it may be a copy of the node's first input."""
    if declared is None or protos.dims(declared) is None:
        return None
    if first_input is not None and Outline.of(declared) == Outline.of(first_input):
        return None
    return declared


def _nodes_by_key(model: onnx.ModelProto, kinds: frozenset[_Kind]) -> dict[_Key, onnx.NodeProto]:
    """The main graph's nodes of these kinds."""
    found = {}
    counts: Counter[bytes] = Counter()
    for node in model.graph.node:
        if (node.domain, node.op_type) in kinds:
            form = _without_names(node).SerializeToString()
            found[form, counts[form]] = node
            counts[form] += 1
    return found


def _without_names(node: onnx.NodeProto) -> onnx.NodeProto:
    attributes = sorted(node.attribute, key=lambda attribute: attribute.name)
    return onnx.NodeProto(
        domain=node.domain, op_type=node.op_type, attribute=attributes, output=[""] * len(node.output)
    )


def _expose_inputs(graph: onnx.GraphProto, node: onnx.NodeProto, label: str) -> list[onnx.NodeProto]:
    """Add an output to the graph for all that the node reads. Returns the nodes that give those."""
    copies = []
    for index, name in enumerate(protos.reads(node)):
        output = graph.output.add(name=f"input {index} of {label}")
        copies.append(helper.make_node("Identity", [name], [output.name]))
    return copies


def _make_up(graph: onnx.GraphProto, node: onnx.NodeProto, label: str, types: _ResultTypes) -> list[onnx.NodeProto]:
    """The nodes that give this one's results. The graph gains the inputs that they need."""
    copies = []
    for index, (name, type_) in enumerate(zip(node.output, types)):
        source = protos.input_at(node, 0)
        if type_ is not None:
            source = f"output {index} of {label}"
            graph.input.add(name=source, type=type_)
        if name:
            copies.append(helper.make_node("Identity", [source], [name]))
    return copies
