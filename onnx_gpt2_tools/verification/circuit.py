"""A model's main graph, indexed for questions about what feeds what, and for cutting parts out.

Three sets of values say how much a feed bears on each, and each lies within the one before, random values aside:

- `dependent`: it changes with the inputs in any way, as a shape does;
- `varying`: it changes with their contents, as a padding mask does;
- `data`: it is computed from float inputs or embeddings, as a hidden state is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx

from .. import ops, protos
from ..promise import Values
from ..protos.functions import flattened
from ..protos.inference import declared_types, infer
from ..signature.names import suggests_mask
from ..storage.snapshot import Snapshot

_MAX_DEFAULT_VALUES = 1024  # a larger overridable initializer is a weight that the exporter merely listed
_MIN_TABLE_VALUES = 16  # a smaller constant is a shape, an axis or a factor, and makes no data out of ids
_FIRST_IR_WITH_UNLISTED_WEIGHTS = 4  # before it, every initializer had to be an input too


class Outline(NamedTuple):
    """What is fixed about a tensor."""

    dtype: str  # empty if it is unknown, or the value is no tensor
    dims: tuple[int | None, ...]  # None for one that may vary; empty also if the rank is unknown

    @classmethod
    def of(cls, type_: onnx.TypeProto) -> Outline:
        dims = tuple(dim if isinstance(dim, int) else None for dim in protos.dims(type_) or ())
        return cls(_dtype_name(type_), dims)


@dataclass(eq=False)
class Node:
    proto: onnx.NodeProto
    index: int
    op: str  # without its domain
    inputs: list[str]
    outputs: list[str]
    reads: list[str]  # the inputs that are given, and what its subgraphs capture

    @cached_property
    def full_op(self) -> str:
        """With its domain in front, unless that is the standard one."""
        return ops.full_name(self.op, self.proto.domain)

    @cached_property
    def value_reads(self) -> list[str]:
        """Without those of which it reads only the shape or the type."""
        return self.reads[: ops.VALUE_INPUTS.get(self.op)]

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return protos.attributes(self.proto)

    def __str__(self) -> str:
        return protos.describe_node(self.proto)


class Circuit:
    """Local functions are inlined, and Constant nodes count as weights. A node with subgraphs is one node."""

    def __init__(self, snapshot: Snapshot) -> None:
        if snapshot.proto.functions:
            snapshot = replace(snapshot, proto=flattened(snapshot.proto))
        model = snapshot.proto
        self.snapshot = snapshot
        self.opset = protos.opset(model)
        self.versions = {entry.domain: entry.version for entry in model.opset_import} | {"": self.opset}
        self.functions = {(function.domain, function.name) for function in model.functions}  # if inlining failed
        self.outputs = [info.name for info in model.graph.output]

        self.stored = {tensor.name: tensor for tensor in model.graph.initializer}  # the constants and the defaults
        self.inputs = {info.name: info for info in protos.feedable_inputs(model) if not self._is_weight(info.name)}
        self.nodes: list[Node] = []
        self._add_nodes(model.graph)
        self.maker = {name: node for node in self.nodes for name in node.outputs if name}
        self.constants = {name: tensor for name, tensor in self.stored.items() if name not in self.inputs}
        self.defaults: Values = {name: snapshot.array(self.stored[name]) for name in self.inputs if name in self.stored}
        self._outlines: dict[str, Outline] = {}

    def _is_weight(self, name: str) -> bool:
        return name in self.stored and math.prod(self.stored[name].dims) > _MAX_DEFAULT_VALUES

    def _add_nodes(self, graph: onnx.GraphProto) -> None:
        has_subgraphs = self.snapshot.census.depth > 0  # if not, no node's attributes need be looked at
        for node in graph.node:
            constant = protos.constant_of(node)
            if constant is not None:
                self.stored[node.output[0]] = constant
                continue
            inputs = node.input[:]
            reads = protos.reads(node) if has_subgraphs else [name for name in inputs if name]
            self.nodes.append(Node(node, len(self.nodes), node.op_type, inputs, node.output[:], reads))

    @cached_property
    def function_definitions(self) -> tuple[bytes, ...]:
        return tuple(sorted(function.SerializeToString() for function in self.snapshot.proto.functions))

    # --- What feeds what. ---

    def source(self, name: str) -> str:
        """The value of which this one is a copy, or else itself."""
        return self._before(name, ("Identity",))

    def constant(self, name: str, max_values: float = math.inf) -> np.ndarray | None:
        """The stored tensor that `name` is, or is a copy or a cast of. It comes as it is stored, before any cast."""
        tensor = self.constants.get(self._before(name, ("Identity", *ops.CASTS)))
        if tensor is None or math.prod(tensor.dims) > max_values:
            return None
        return self.snapshot.array(tensor)

    def _before(self, name: str, passed_ops: Container[str]) -> str:
        """Go back through first inputs, for as long as one of these ops makes the value."""
        node = self.maker.get(name)
        while node is not None and node.op in passed_ops and node.inputs:
            name = node.inputs[0]
            node = self.maker.get(name)
        return name

    def cone(self, names: Iterable[str], stop: Container[str] = ()) -> list[Node]:
        """The nodes that make these values, in order, back to the values at which to `stop`."""
        found: set[int] = set()
        pending = list(names)
        while pending:
            node = self.maker.get(pending.pop())
            if node is not None and node.index not in found:
                found.add(node.index)
                pending += [name for name in node.reads if name in self.maker and name not in stop]
        return [self.nodes[index] for index in sorted(found)]

    def value_sources(self, names: Iterable[str], stop: Collection[str] = ()) -> set[str]:
        """These values and all whose contents go into them."""
        found: set[str] = set()
        pending = list(names)
        while pending:
            name = pending.pop()
            if name in found:
                continue
            found.add(name)
            if name in self.maker and name not in stop:
                pending += self.maker[name].value_reads
        return found

    def sizing(self, nodes: Iterable[Node], stop: Collection[str] = ()) -> set[str]:
        """The values whose contents decide how large the results of these nodes are."""
        sized = (node for node in nodes if node.op in ops.SIZE_INPUTS)
        sizes = (name for node in sized for name in node.inputs[ops.SIZE_INPUTS[node.op]])
        return self.value_sources(sizes, stop)

    # --- Types. ---

    @cached_property
    def types(self) -> dict[str, onnx.TypeProto]:
        """As onnx infers them, those in subgraphs too. Where a name is used twice, the outer graph has it."""
        graphs = reversed(list(protos.graphs(infer(self.snapshot.proto))))
        return {name: type_ for graph in graphs for name, type_ in declared_types(graph).items()}

    def dtype_name(self, name: str) -> str:
        """Empty if it is unknown, or not a tensor's."""
        return _dtype_name(self.types[name]) if name in self.types else ""

    def outline(self, name: str) -> Outline:
        if name not in self._outlines:
            self._outlines[name] = Outline.of(self.types.get(name, onnx.TypeProto()))
        return self._outlines[name]

    @cached_property
    def has_other_floats(self) -> bool:
        """Whether a float type other than float32 may come in anywhere. It spares most models an inference."""
        model = self.snapshot.proto
        elements = {tensor.data_type for tensor in self.snapshot.census.tensors}
        elements.update(info.type.tensor_type.elem_type for info in model.graph.input)
        for node in protos.nodes(model):
            elements.update(given.i for given in node.attribute if given.name in ("to", "dtype"))
        if onnx.TensorProto.UNDEFINED in elements:  # as of a sequence, which may hold anything
            return True
        dtypes = {protos.dtype_name(element) for element in elements}
        return any("float" in dtype for dtype in dtypes - {"float32"})

    # --- How much a feed bears on each value. ---

    @cached_property
    def dependent(self) -> set[str]:
        """The values that depend on the inputs at all."""
        found = set(self.inputs)
        for node in self.nodes:
            if not found.isdisjoint(node.reads):
                found.update(node.outputs)
        return found

    @cached_property
    def varying(self) -> set[str]:
        """The values that depend on the inputs' contents, and not only on their shapes."""
        return self._computed_from(self.inputs, lambda node: node.op in ops.RANDOM_GENERATORS)

    @cached_property
    def data(self) -> set[str]:
        """The values computed from float inputs or embeddings. Shapes, positions and padding masks are not."""
        inputs = [name for name, info in self.inputs.items() if _holds_data(info)]
        return self._computed_from(inputs, lambda node: node.op in ops.RANDOM_GENERATORS or self._embeds(node))

    def _computed_from(self, names: Iterable[str], is_origin: Callable[[Node], bool]) -> set[str]:
        """These values, the results of the nodes that are origins, and all that their contents go into."""
        found = set(names)
        for node in self.nodes:
            if not found.isdisjoint(node.value_reads) or is_origin(node):
                found.update(node.outputs)
        return found - {""}

    def _embeds(self, node: Node) -> bool:
        """Whether it makes data out of ids or words."""
        if self.varying.isdisjoint(node.value_reads):
            return False
        if node.op == "TfIdfVectorizer" or node.proto.domain not in protos.DEFAULT_DOMAINS:
            return True
        weights = (self.constants[name] for name in node.reads if name in self.constants)
        if any(math.prod(weight.dims) >= _MIN_TABLE_VALUES for weight in weights):
            return True
        # A table may also be computed, as when it is stored in fewer bits.
        reads_a_fixed_table = node.op == "Gather" and node.inputs[0] not in self.varying
        return reads_a_fixed_table and self.dtype_name(node.inputs[0]).startswith("float")

    # --- Cutting parts out. ---

    def extract(
        self,
        outputs: Sequence[str],
        inputs: Mapping[str, onnx.TypeProto] | None = None,
        more: Sequence[onnx.NodeProto] = (),
        any_size: bool = False,
    ) -> Snapshot:
        """The model that gives `outputs` from the graph's own inputs, and from inner values that become `inputs`.

        `more` nodes follow those of the graph. With `any_size`, it declares no dims.
        """
        cuts = dict(inputs or {})
        made_by_more = {name for node in more for name in node.output}
        read_by_more = [name for node in more for name in protos.reads(node)]
        wanted = [name for name in (*outputs, *read_by_more) if name not in made_by_more]
        nodes = self.cone([name for name in wanted if name not in cuts], stop=cuts)

        model = self._empty_model()
        graph = model.graph
        for node in nodes:
            graph.node.append(node.proto)
            for index, name in enumerate(node.outputs):
                if name in cuts:  # the node stays for the sake of another output
                    graph.node[-1].output[index] += "/unused"
        graph.node.extend(more)
        read = dict.fromkeys([*wanted, *(name for node in nodes for name in node.reads)])
        self._add_inputs_and_weights(graph, read, cuts)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        if not any_size:
            made = {name for node in nodes for name in node.outputs}
            self._declare_sizes(graph, made.difference(outputs, cuts))
        return replace(self.snapshot, proto=model)

    def _empty_model(self) -> onnx.ModelProto:
        whole = self.snapshot.proto
        ir_version = max(_FIRST_IR_WITH_UNLISTED_WEIGHTS, whole.ir_version)
        model = onnx.ModelProto(ir_version=ir_version, opset_import=whole.opset_import, functions=whole.functions)
        model.graph.name = "part"
        return model

    def _add_inputs_and_weights(
        self, graph: onnx.GraphProto, read: Collection[str], cuts: Mapping[str, onnx.TypeProto]
    ) -> None:
        for name in read:
            if name in cuts:
                graph.input.add(name=name, type=cuts[name])
            elif name in self.inputs:
                graph.input.add(name=name, type=_without_dim_names(self.inputs[name].type, keep_sizes=False))
            elif name in self.constants:
                graph.initializer.append(self.constants[name])
                graph.initializer[-1].name = name  # a Constant node's tensor may have another
        sparse = self.snapshot.proto.graph.sparse_initializer
        graph.sparse_initializer.extend(tensor for tensor in sparse if tensor.values.name in read)

    def _declare_sizes(self, graph: onnx.GraphProto, inner: set[str]) -> None:
        """ONNX Runtime loads some ops only if it knows dims that the whole model tells it."""
        declared = self._declared_shapes
        for name in inner & declared.keys():
            graph.value_info.add(name=name, type=_without_dim_names(declared[name]))
        for info in graph.input:
            known = declared.get(info.name) or self.types.get(info.name)
            if known and protos.dims(known) is not None:
                info.type.CopyFrom(_without_dim_names(known))

    @cached_property
    def _declared_shapes(self) -> dict[str, onnx.TypeProto]:
        graph = self.snapshot.proto.graph
        infos = (*graph.value_info, *graph.input)
        return {info.name: info.type for info in infos if protos.dims(info.type) is not None}


def _dtype_name(type_: onnx.TypeProto) -> str:
    element = type_.tensor_type.elem_type
    return protos.dtype_name(element) if element else ""


def _holds_data(info: onnx.ValueInfoProto) -> bool:
    """Floats and pixels do, unless they are a mask."""
    dtype = _dtype_name(info.type)
    return ("float" in dtype or dtype.endswith("int8")) and not suggests_mask(info.name)


def _without_dim_names(type_: onnx.TypeProto, keep_sizes: bool = True) -> onnx.TypeProto:
    """Dim names can be wrong. The rank always stays, since Scan needs it."""
    if protos.dims(type_) is None:
        return type_
    sizes = Outline.of(type_).dims
    kept = sizes if keep_sizes else [None] * len(sizes)
    return onnx.helper.make_tensor_type_proto(type_.tensor_type.elem_type, kept)
