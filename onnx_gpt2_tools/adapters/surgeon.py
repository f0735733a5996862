"""Between snapshots and onnx-graphsurgeon's graphs, keeping what its own importer and exporter lose.

Each object made here remembers the proto it came from. Export starts from that proto, so metadata follows a node or
a tensor through renames, and an untouched weight still points into its file.
"""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import AttributeProto, helper, numpy_helper
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter
from onnx_graphsurgeon.ir.tensor import LazyValues, SparseValues

from .. import protos
from ..errors import InputError
from ..storage import reading
from ..storage.snapshot import Snapshot, inline

_PLAIN_ATTRIBUTES = (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.FLOATS)


class _StoredValues(LazyValues):
    def __init__(self, source: onnx.TensorProto, snapshot: Snapshot) -> None:
        self.source, self._snapshot = source, snapshot
        self.shape, self.nbytes = list(source.dims), protos.byte_count(source)
        self.dtype = helper.tensor_dtype_to_np_dtype(source.data_type)

    def load(self) -> np.ndarray:
        return np.array(self._snapshot.array(self.source))

    @property
    def tensor(self) -> onnx.TensorProto:
        """For graphsurgeon's own exporter, which its `fold_constants` uses."""
        tensor = _copy(self.source)
        if (stored := self._snapshot.range(tensor)) is not None:
            inline(tensor, stored)
        return tensor


def _copy(message: Any) -> Any:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def _remembered(holder: object, name: str, default: Any) -> Any:
    return vars(holder).get(name, default)


def _type_of(info: onnx.ValueInfoProto) -> tuple[Any, Any]:
    element = info.type.tensor_type.elem_type
    return helper.tensor_dtype_to_np_dtype(element) if element else None, protos.dims(info.type)


def to_surgeon(snapshot: Snapshot) -> gs.Graph:
    """The main graph. Local functions are not shown, and come back as they were."""
    model = snapshot.proto
    version = protos.opset(model)

    def constant(tensor: onnx.TensorProto) -> gs.Constant:
        made = gs.Constant(tensor.name, _StoredValues(tensor, snapshot))
        made.onnx_tensor = tensor
        return made

    def attribute(source: AttributeProto, scope: ChainMap[str, gs.Tensor]) -> Any:
        if source.type == AttributeProto.GRAPH:
            return graph(source.g, scope.new_child())
        if source.type == AttributeProto.TENSOR:
            return constant(source.t)
        if source.type in (AttributeProto.STRING, AttributeProto.STRINGS):
            texts = [text.decode(errors="surrogateescape") for text in (source.s, *source.strings)]
            return texts[0] if source.type == AttributeProto.STRING else texts[1:]
        return helper.get_attribute_value(source) if source.type in _PLAIN_ATTRIBUTES else source

    def graph(source: onnx.GraphProto, scope: ChainMap[str, gs.Tensor]) -> gs.Graph:
        weights = [constant(tensor) for tensor in source.initializer]
        weights += [
            gs.Constant(sparse.values.name, SparseValues(_copy(sparse))) for sparse in source.sparse_initializer
        ]
        scope.update((weight.name, weight) for weight in weights)
        defined = [info.name for info in source.input] + [name for node in source.node for name in node.output if name]
        scope.update((name, gs.Variable(name)) for name in defined if name not in scope.maps[0])
        for info in (*source.value_info, *source.output, *source.input):
            if (tensor := scope.maps[0].get(info.name)) is not None:
                tensor.onnx_info = info
                if isinstance(tensor, gs.Variable):
                    tensor.dtype, tensor.shape = _type_of(info)
        nodes = []
        for node in source.node:
            ends = [
                [scope[name] if name in scope else gs.Variable(name) for name in names]
                for names in (node.input, node.output)
            ]
            attributes = {given.name: attribute(given, scope) for given in node.attribute}
            nodes.append(gs.Node(node.op_type, node.name, attributes, *ends, domain=node.domain or None))
            nodes[-1].onnx_node = node
        inputs, outputs = ([scope[info.name] for info in infos] for infos in (source.input, source.output))
        variables = [tensor for tensor in inputs if isinstance(tensor, gs.Variable)]
        made = gs.Graph(
            nodes, variables, outputs, source.name, source.doc_string, version, [*map(_copy, model.opset_import)]
        )
        made.ir_version, made.onnx_graph, made.onnx_weights = model.ir_version, source, weights
        made.onnx_defaults = [(index, tensor) for index, tensor in enumerate(inputs) if isinstance(tensor, gs.Constant)]
        unused = [weight for weight in weights if not weight.outputs and id(weight) not in map(id, outputs)]
        made.onnx_always_kept = unused + [default for _, default in made.onnx_defaults]
        return made

    main = graph(model.graph, ChainMap())
    main.producer_name, main.producer_version = model.producer_name, model.producer_version
    return main


def from_surgeon(graph: gs.Graph, origin: Snapshot) -> Snapshot:
    """`graph`, with whatever else `origin` holds. The graph is left as it is, and need not be sorted."""
    result = origin.copy()
    model = result.proto
    model.ir_version = graph.ir_version or model.ir_version
    model.producer_name, model.producer_version = graph.producer_name, graph.producer_version
    model.graph.CopyFrom(_Exporter(graph, model.ir_version).graph(graph, set()))
    model.functions.extend(OnnxExporter.export_function(function.copy()) for function in graph.functions)
    versions = {entry.domain: entry.version for entry in graph.import_domains or () if entry.domain != "ai.onnx"}
    used = dict.fromkeys(node.domain for node in protos.nodes(model) if node.domain not in protos.DEFAULT_DOMAINS)
    versions |= {domain: versions.get(domain, 1) for domain in used} | {"": graph.opset}
    model.ClearField("opset_import")
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in versions.items())
    return result


def adopt_graph(graph: gs.Graph) -> Snapshot:
    """A snapshot of a caller's graph."""
    version = helper.find_min_ir_version_for([helper.make_opsetid("", graph.opset)], ignore_unknown=True)
    try:
        proto = from_surgeon(graph, Snapshot(onnx.ModelProto(ir_version=max(version, 4)))).proto
    except (TypeError, ValueError) as error:
        raise InputError(f"The gs.Graph cannot be written as ONNX: {error}") from error
    return reading.adopt(proto)


def _tensors(graph: gs.Graph) -> Iterator[gs.Tensor]:
    yield from graph.outputs
    for node in graph.nodes:
        yield from (*node.inputs, *node.outputs)


class _Exporter:
    def __init__(self, main: gs.Graph, ir_version: int) -> None:
        self._used = {id(tensor) for graph in (main, *main.subgraphs(recursive=True)) for tensor in _tensors(graph)}
        self._ir_version = ir_version

    def graph(self, graph: gs.Graph, outer: set[int]) -> onnx.GraphProto:
        own = self._own_tensors(graph, outer)
        weights = [tensor for tensor in own.values() if isinstance(tensor, gs.Constant)]
        inputs = self._inputs(graph, weights)
        proto = _copy(_remembered(graph, "onnx_graph", onnx.GraphProto()))
        for field in ("node", "input", "output", "value_info", "initializer", "sparse_initializer"):
            proto.ClearField(field)
        proto.name, proto.doc_string = graph.name, graph.doc_string
        _store_weights(proto, weights)
        visible = outer.union(own, map(id, inputs))
        proto.node.extend(self._node(node, visible) for node in graph.nodes)
        proto.input.extend(map(_info, inputs))
        proto.output.extend(map(_info, graph.outputs))
        ends = set(map(id, (*inputs, *graph.outputs)))
        for tensor in (tensor for key, tensor in own.items() if key not in ends):
            if "onnx_info" in vars(tensor) or (isinstance(tensor, gs.Variable) and tensor.dtype is not None):
                proto.value_info.append(_info(tensor))
        return proto

    def _own_tensors(self, graph: gs.Graph, outer: set[int]) -> dict[int, gs.Tensor]:
        """By id. An old weight stays unless the edit took its last reader."""
        kept = set(map(id, _remembered(graph, "onnx_always_kept", [])))
        old = [
            weight
            for weight in _remembered(graph, "onnx_weights", [])
            if id(weight) in self._used or id(weight) in kept
        ]
        return {id(tensor): tensor for tensor in (*old, *_tensors(graph)) if tensor.name and id(tensor) not in outer}

    def _inputs(self, graph: gs.Graph, weights: list[gs.Constant]) -> list[gs.Tensor]:
        """With the overridable initializers back in their places, and in IR 3 every weight."""
        inputs = list(graph.inputs)
        for index, default in _remembered(graph, "onnx_defaults", []):
            if id(default) not in map(id, inputs):
                inputs.insert(index, default)
        listed = set(map(id, inputs))
        return inputs + [weight for weight in weights if self._ir_version < 4 and id(weight) not in listed]

    def _node(self, node: gs.Node, visible: set[int]) -> onnx.NodeProto:
        source = _remembered(node, "onnx_node", onnx.NodeProto())
        proto = _copy(source)
        del proto.input[:], proto.output[:], proto.attribute[:]
        proto.op_type, proto.name, proto.domain = node.op, node.name, node.domain or ""
        proto.input.extend(tensor.name for tensor in node.inputs)
        proto.output.extend(tensor.name for tensor in node.outputs)
        old = {attribute.name: attribute for attribute in source.attribute}
        for name, value in node.attrs.items():
            was = old.get(name, AttributeProto())
            if isinstance(value, AttributeProto):
                proto.attribute.append(value)
                continue
            kind = None
            if isinstance(value, list | tuple) and not value:
                kind = was.type or (AttributeProto.FLOATS if "float" in name else AttributeProto.INTS)
            proto.attribute.append(helper.make_attribute(name, self._value(value, visible), was.doc_string, kind))
        return proto

    def _value(self, value: Any, visible: set[int]) -> Any:
        if isinstance(value, gs.Graph):
            return self.graph(value, visible)
        if isinstance(value, gs.Constant):
            return _tensor(value)
        if isinstance(value, list | tuple):
            return [self._value(item, visible) for item in value]
        if isinstance(value, type | np.dtype):
            return _element_type(value)
        return value.encode(errors="surrogateescape") if isinstance(value, str) else value


def _store_weights(proto: onnx.GraphProto, weights: list[gs.Constant]) -> None:
    if twice := [name for name, count in Counter(weight.name for weight in weights).items() if count > 1]:
        raise ValueError(f"two different constants are named {twice[0]!r}")
    for weight in weights:
        if isinstance(values := _unloaded(weight), SparseValues):
            proto.sparse_initializer.append(values.tensor)
            proto.sparse_initializer[-1].values.name = weight.name
        else:
            proto.initializer.append(_tensor(weight))


def _unloaded(constant: gs.Constant) -> Any:
    """Its values as they are held. The public `values` would read a weight whole, and make a sparse one dense."""
    return constant._values


def _element_type(dtype: Any) -> int:
    return dtype if isinstance(dtype, int) else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _tensor(constant: gs.Constant) -> onnx.TensorProto:
    values = _unloaded(constant)
    if isinstance(values, LazyValues):
        tensor = _copy(values.source if isinstance(values, _StoredValues) else values.tensor)
    else:
        tensor, source = numpy_helper.from_array(values), _remembered(constant, "onnx_tensor", onnx.TensorProto())
        tensor.doc_string = source.doc_string
        tensor.metadata_props.extend(source.metadata_props)
    if tensor.name != constant.name:
        tensor.name = constant.name
    return tensor


def _info(tensor: gs.Tensor) -> onnx.ValueInfoProto:
    info = _copy(_remembered(tensor, "onnx_info", onnx.ValueInfoProto()))
    info.name = tensor.name
    dtype, shape = _type_of(info)
    now = None if tensor.shape is None else list(tensor.shape)
    if isinstance(tensor.dtype, onnx.TypeProto):  # how graphsurgeon imports an optional
        info.type.optional_type.elem_type.CopyFrom(tensor.dtype)
    elif tensor.dtype is not None and (
        dtype is None or _element_type(dtype) != _element_type(tensor.dtype) or shape != now
    ):
        type_ = helper.make_tensor_type_proto(_element_type(tensor.dtype), now)
        type_.denotation = info.type.denotation
        is_sequence = _remembered(tensor, "type", None) == "sequence_type"
        info.type.CopyFrom(helper.make_sequence_type_proto(type_) if is_sequence else type_)
    return info
