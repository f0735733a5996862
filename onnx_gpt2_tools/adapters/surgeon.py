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
            texts = [each.decode(errors="surrogateescape") for each in (source.s, *source.strings)]
            return texts[0] if source.type == AttributeProto.STRING else texts[1:]
        return helper.get_attribute_value(source) if source.type in _PLAIN_ATTRIBUTES else source

    def graph(source: onnx.GraphProto, scope: ChainMap[str, gs.Tensor]) -> gs.Graph:
        weights = [constant(tensor) for tensor in source.initializer]
        weights += [gs.Constant(each.values.name, SparseValues(_copy(each))) for each in source.sparse_initializer]
        scope.update((each.name, each) for each in weights)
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
            attributes = {each.name: attribute(each, scope) for each in node.attribute}
            nodes.append(gs.Node(node.op_type, node.name, attributes, *ends, domain=node.domain or None))
            nodes[-1].onnx_node = node
        inputs, outputs = ([scope[info.name] for info in infos] for infos in (source.input, source.output))
        variables = [each for each in inputs if isinstance(each, gs.Variable)]
        made = gs.Graph(
            nodes, variables, outputs, source.name, source.doc_string, version, [*map(_copy, model.opset_import)]
        )
        made.ir_version, made.onnx_graph, made.onnx_weights = model.ir_version, source, weights
        made.onnx_defaults = [(index, each) for index, each in enumerate(inputs) if isinstance(each, gs.Constant)]
        made.onnx_unused = [each for each in weights if not each.outputs and not any(each is out for out in outputs)]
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
    versions = {node.domain: 1 for node in protos.nodes(model) if node.domain not in protos.DEFAULT_DOMAINS}
    imported = {entry.domain: entry.version for entry in graph.import_domains or () if entry.domain != "ai.onnx"}
    versions = imported | {domain: 1 for domain in versions if domain not in imported} | {"": graph.opset}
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
        defaults = _remembered(graph, "onnx_defaults", [])
        always = {id(each) for each in (*_remembered(graph, "onnx_unused", []), *(each for _, each in defaults))}
        old = [each for each in _remembered(graph, "onnx_weights", []) if id(each) in self._used or id(each) in always]
        own = {id(each): each for each in (*old, *_tensors(graph)) if each.name and id(each) not in outer}
        weights = [each for each in own.values() if isinstance(each, gs.Constant)]
        if twice := [name for name, count in Counter(each.name for each in weights).items() if count > 1]:
            raise ValueError(f"two different constants are named {twice[0]!r}")
        inputs = list(graph.inputs)
        for index, each in defaults:
            if not any(each is given for given in inputs):
                inputs.insert(index, each)
        listed = {id(each) for each in inputs}
        if self._ir_version < 4:
            inputs += [each for each in weights if id(each) not in listed]

        proto = _copy(_remembered(graph, "onnx_graph", onnx.GraphProto()))
        for field in ("node", "input", "output", "value_info", "initializer", "sparse_initializer"):
            proto.ClearField(field)
        proto.name, proto.doc_string = graph.name, graph.doc_string
        visible = outer | own.keys() | listed
        proto.node.extend(self._node(node, visible) for node in graph.nodes)
        proto.input.extend(map(_info, inputs))
        proto.output.extend(map(_info, graph.outputs))
        ends = {id(each) for each in (*inputs, *graph.outputs)}
        described = (each for key, each in own.items() if key not in ends)
        proto.value_info.extend(
            _info(each)
            for each in described
            if "onnx_info" in vars(each) or (isinstance(each, gs.Variable) and each.dtype is not None)
        )
        for each in weights:
            if isinstance(values := _unloaded(each), SparseValues):
                proto.sparse_initializer.append(values.tensor)
                proto.sparse_initializer[-1].values.name = each.name
            else:
                proto.initializer.append(_tensor(each))
        return proto

    def _node(self, node: gs.Node, visible: set[int]) -> onnx.NodeProto:
        source = _remembered(node, "onnx_node", onnx.NodeProto())
        proto = _copy(source)
        del proto.input[:], proto.output[:], proto.attribute[:]
        proto.op_type, proto.name, proto.domain = node.op, node.name, node.domain or ""
        proto.input.extend(each.name for each in node.inputs)
        proto.output.extend(each.name for each in node.outputs)
        old = {each.name: each for each in source.attribute}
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
            return [self._value(each, visible) for each in value]
        if isinstance(value, type | np.dtype):
            return _element_type(value)
        return value.encode(errors="surrogateescape") if isinstance(value, str) else value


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
