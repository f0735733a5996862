"""A model's main graph, indexed for questions about what feeds what, and for cutting parts out."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from .. import protos
from ..promise import Values
from ..protos.functions import flattened
from ..protos.inference import declared_types, infer
from ..protos.random_ops import GENERATORS, VALUE_INPUTS
from ..storage.snapshot import Snapshot

_MAX_DEFAULT_VALUES = 1024  # a larger overridable initializer is a weight that the exporter merely listed
_MIN_TABLE_VALUES = 16
# The inputs whose values decide how large a result is, or how long it takes.
_SIZE_INPUTS = dict.fromkeys(
    ["Expand", "Tile", "Reshape", "TopK", "OneHot", "Pad", "Split", "Upsample", "DFT"], slice(1, 2)
)
_SIZE_INPUTS |= dict.fromkeys(["ConstantOfShape", "Loop", "HannWindow", "HammingWindow", "BlackmanWindow"], slice(0, 1))
_SIZE_INPUTS |= dict.fromkeys(
    ["Resize", "CenterCropPad", "Col2Im", "AffineGrid", "STFT", "SplitToSequence"], slice(1, None)
)
_SIZE_INPUTS |= {"Range": slice(None), "MelWeightMatrix": slice(0, 2), "MaxUnpool": slice(2, 3)}
Outline = tuple[str, tuple[int | None, ...]]


@dataclass(eq=False)
class Node:
    proto: onnx.NodeProto
    index: int
    op: str
    inputs: list[str]
    outputs: list[str]
    reads: list[str]  # with what its subgraphs capture

    @cached_property
    def value_reads(self) -> list[str]:
        """Without those of which it reads only the shape or the type."""
        return self.reads[: VALUE_INPUTS.get(self.op)]

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return protos.attributes(self.proto)

    def __str__(self) -> str:
        return protos.describe_node(self.proto)


class Circuit:
    """Local functions are inlined. A node with subgraphs is one node."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = replace(snapshot, proto=flattened(snapshot.proto)) if snapshot.proto.functions else snapshot
        model = self.snapshot.proto
        self.opset = protos.opset(model)
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self.inputs = {info.name: info for info in protos.feedable_inputs(model) if self._is_fed(info.name)}
        self.defaults: Values = {
            name: snapshot.array(self.constants.pop(name)) for name in self.inputs.keys() & self.constants
        }
        self.outputs = [info.name for info in model.graph.output]
        self.nodes: list[Node] = []
        for node in model.graph.node:
            if (tensor := protos.constant_of(node)) is not None:
                self.constants[node.output[0]] = tensor
            else:
                inputs, outputs = node.input[:], node.output[:]
                reads = protos.reads(node) if self.snapshot.census.depth else list(filter(None, inputs))
                self.nodes.append(Node(node, len(self.nodes), node.op_type, inputs, outputs, reads))
        self.versions = {entry.domain: entry.version for entry in model.opset_import} | {"": self.opset}
        self.bodies = {(body.domain, body.name): body.SerializeToString() for body in model.functions}  # if any stayed
        self.stored = {tensor.name: tensor for tensor in model.graph.initializer} | self.constants  # with the defaults
        self._outlines: dict[str, Outline] = {}
        self.maker = {name: node for node in self.nodes for name in node.outputs if name}

    def _is_fed(self, name: str) -> bool:
        return name not in self.constants or math.prod(self.constants[name].dims) <= _MAX_DEFAULT_VALUES

    def source(self, name: str) -> str:
        """The value of which this one is a copy, or else itself."""
        while (node := self.maker.get(name)) and node.op == "Identity" and node.inputs:
            name = node.inputs[0]
        return name

    def constant(self, name: str, limit: float = math.inf) -> np.ndarray | None:
        """What `name` always holds, if that is stored, and is at most `limit` values."""
        while (node := self.maker.get(name)) and node.op in ("Identity", "Cast", "CastLike") and node.inputs:
            name = node.inputs[0]
        tensor = self.constants.get(name)
        return None if tensor is None or math.prod(tensor.dims) > limit else self.snapshot.array(tensor)

    def cone(self, names: Iterable[str], stop: Container[str] = ()) -> list[Node]:
        """The nodes that make these values, in order, back to the values at which to `stop`."""
        found: set[int] = set()
        pending = list(names)
        while pending:
            if (node := self.maker.get(pending.pop())) is not None and node.index not in found:
                found.add(node.index)
                pending += [name for name in node.reads if name in self.maker and name not in stop]
        return [self.nodes[index] for index in sorted(found)]

    def value_sources(self, names: Iterable[str], stop: Collection[str] = ()) -> set[str]:
        """These values and all whose contents go into them."""
        found, pending = set[str](), list(names)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += self.maker[name].value_reads if name in self.maker and name not in stop else ()
        return found

    @cached_property
    def types(self) -> dict[str, onnx.TypeProto]:
        """As onnx infers them, those in subgraphs too."""
        graphs = reversed(list(protos.graphs(infer(self.snapshot.proto))))
        return {name: type_ for graph in graphs for name, type_ in declared_types(graph).items()}

    def dtype_name(self, name: str) -> str:
        """Empty if it is unknown, or not a tensor's."""
        element = self.types[name].tensor_type.elem_type if name in self.types else 0
        return protos.dtype_name(element) if element else ""

    def outline(self, name: str) -> Outline:
        """The dtype, and the dims as far as they are fixed."""
        if name not in self._outlines:
            dims = protos.dims(self.types[name]) if name in self.types else None
            self._outlines[name] = (
                self.dtype_name(name),
                tuple(dim if isinstance(dim, int) else None for dim in dims or ()),
            )
        return self._outlines[name]

    @cached_property
    def has_other_floats(self) -> bool:
        """Whether a float type other than float32 comes in anywhere. It spares most models an inference."""
        model = self.snapshot.proto
        elements = {tensor.data_type for tensor in self.snapshot.census.tensors} | {
            info.type.tensor_type.elem_type for info in model.graph.input
        }
        elements |= {
            given.i for node in protos.nodes(model) for given in node.attribute if given.name in ("to", "dtype")
        }
        return (
            any("float" in (name := protos.dtype_name(element)) and name != "float32" for element in elements)
            or 0 in elements
        )

    @cached_property
    def dependent(self) -> set[str]:
        """The values that depend on the inputs at all."""
        found = set(self.inputs)
        for node in self.nodes:
            found.update(() if found.isdisjoint(node.reads) else node.outputs)
        return found

    @cached_property
    def varying(self) -> set[str]:
        """The values that depend on the inputs' contents, and not only on their shapes."""
        return self._spread(self.inputs, lambda node: node.op in GENERATORS)

    @cached_property
    def data(self) -> set[str]:
        """The values computed from float inputs or embeddings. Shapes, positions and padding masks are not."""
        dense = [name for name, info in self.inputs.items() if _holds_data(info)]
        return self._spread(dense, lambda node: node.op in GENERATORS or self._embeds(node))

    def _embeds(self, node: Node) -> bool:
        tables = (self.constants.get(name) for name in node.reads)
        has_weights = any(table and math.prod(table.dims) >= _MIN_TABLE_VALUES for table in tables)
        makes_data = has_weights or node.op == "TfIdfVectorizer" or node.proto.domain not in protos.DEFAULT_DOMAINS
        through_view = (
            node.op == "Gather"
            and self.dtype_name(node.inputs[0]).startswith("float")
            and node.inputs[0] not in self.varying
        )
        return (makes_data or through_view) and not self.varying.isdisjoint(node.value_reads)

    def _spread(self, seeds: Iterable[str], starts: Callable[[Node], bool]) -> set[str]:
        found = set(seeds)
        for node in self.nodes:
            if not found.isdisjoint(node.value_reads) or starts(node):
                found.update(node.outputs)
        return found - {""}

    def sizing(self, nodes: Iterable[Node], stop: Collection[str] = ()) -> set[str]:
        """The values whose contents decide how large the results of these nodes are."""
        sizes = (name for node in nodes for name in node.inputs[_SIZE_INPUTS.get(node.op, slice(0))])
        return self.value_sources(sizes, stop)

    def extract(
        self,
        outputs: Sequence[str],
        inputs: Mapping[str, onnx.TypeProto] | None = None,
        more: Sequence[onnx.NodeProto] = (),
        any_size: bool = False,
    ) -> Snapshot:
        """The model that gives `outputs` from `inputs` and the graph's own. `more` nodes follow those of the graph.

        With `any_size`, it declares no dims.
        """
        source, given = self.snapshot.proto, dict(inputs or {})
        added = {name for node in more for name in node.output}
        wanted = [
            name for name in (*outputs, *(name for node in more for name in protos.reads(node))) if name not in added
        ]
        nodes = self.cone([name for name in wanted if name not in given], given)
        read = dict.fromkeys([*wanted, *(name for node in nodes for name in node.reads)])
        model = onnx.ModelProto(ir_version=max(4, source.ir_version), opset_import=source.opset_import)
        model.functions.extend(source.functions)
        graph = model.graph
        graph.name = "part"
        for node in nodes:
            graph.node.append(node.proto)
            for index in (index for index, name in enumerate(node.outputs) if name in given):
                graph.node[-1].output[index] += "/unused"  # the node stays for the sake of another output
        graph.node.extend(more)
        self._supply(graph, read, given)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        if not any_size:
            self._declare_sizes(graph, {name for node in nodes for name in node.outputs}.difference(outputs, given))
        return replace(self.snapshot, proto=model)

    def _supply(self, graph: onnx.GraphProto, names: Collection[str], given: Mapping[str, onnx.TypeProto]) -> None:
        """Add those of these values that are inputs or weights."""
        for name in names:
            if name in given or name in self.inputs:
                graph.input.add(name=name, type=given.get(name) or _without_names(self.inputs[name].type, sizes=False))
            elif name in self.constants:
                graph.initializer.append(self.constants[name])
                graph.initializer[-1].name = name
        sparse = self.snapshot.proto.graph.sparse_initializer
        graph.sparse_initializer.extend(tensor for tensor in sparse if tensor.values.name in names)

    def _declare_sizes(self, graph: onnx.GraphProto, made: set[str]) -> None:
        """ONNX Runtime loads some ops only if it knows dims that the whole model tells it."""
        declared = self._declared
        for name in made & declared.keys():
            graph.value_info.add(name=name, type=_without_names(declared[name]))
        for info in graph.input:
            known = declared.get(info.name) or self.types.get(info.name)
            if known and protos.dims(known) is not None:
                info.type.CopyFrom(_without_names(known))

    @cached_property
    def _declared(self) -> dict[str, onnx.TypeProto]:
        graph = self.snapshot.proto.graph
        return {
            info.name: info.type for info in (*graph.value_info, *graph.input) if protos.dims(info.type) is not None
        }


def _holds_data(info: onnx.ValueInfoProto) -> bool:
    dtype = protos.dtype_name(info.type.tensor_type.elem_type)
    return ("float" in dtype or dtype.endswith("int8")) and "mask" not in str(info.name).lower()


def _without_names(type_: onnx.TypeProto, sizes: bool = True) -> onnx.TypeProto:
    """Dim names can be wrong. The rank always stays, since Scan needs it."""
    if (dims := protos.dims(type_)) is None:
        return type_
    kept = [dim if sizes and isinstance(dim, int) else None for dim in dims]
    return onnx.helper.make_tensor_type_proto(type_.tensor_type.elem_type, kept)
