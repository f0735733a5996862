"""ONNX's type and shape inference, made to see past legacy ops and past what a file merely declares."""

from __future__ import annotations

from contextlib import suppress

import onnx

from .. import protos
from .census import Census


def inferable(model: onnx.ModelProto, census: Census | None = None) -> onnx.ModelProto:
    """A copy in which whatever would blind inference is replaced by something with the same types and shapes."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    legacy = {"TrainableDropout"} | ({"LayerNormalization"} if protos.opset(model) < 17 else set())
    bodies = census.bodies_of(copy) if census else list(protos.bodies(copy))
    for node in (node for body in bodies if not census or census.has(legacy) for node in body.node):
        if node.op_type in legacy and node.domain in protos.DEFAULT_DOMAINS:
            node.op_type = "Identity"
            del node.input[1:], node.output[1:], node.attribute[:]
    protos.clear_negative_dims(bodies)
    graph = copy.graph
    inputs = {info.name for info in graph.input}
    for sparse in graph.sparse_initializer:
        if (name := sparse.values.name) not in inputs:
            graph.input.append(onnx.helper.make_tensor_value_info(name, sparse.values.data_type, sparse.dims))
    graph.ClearField("sparse_initializer")
    return copy


def infer(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy whose value_info and outputs hold what follows from the inputs alone. Node order is kept.

    Declared element types are kept where inference finds none, as behind a custom op. Declared shapes are not.
    """
    copy = inferable(model)
    for index, graph in enumerate(protos.graphs(copy)):
        weights = {tensor.name for tensor in graph.initializer}
        if any(info.name in weights for info in graph.value_info):  # without its shape, onnx would not read a weight
            others = [info for info in graph.value_info if info.name not in weights]
            graph.ClearField("value_info")
            graph.value_info.extend(others)
        for info in (*graph.value_info, *graph.output, *(graph.input if index else ())):
            if (element := protos.innermost(info.type)).HasField("tensor_type"):
                element.tensor_type.ClearField("shape")
    if copy.ir_version >= 4:  # a default value says nothing about what will be fed
        inputs = {info.name for info in copy.graph.input}
        fixed = [tensor for tensor in copy.graph.initializer if tensor.name not in inputs]
        copy.graph.ClearField("initializer")
        copy.graph.initializer.extend(fixed)
    copy.ir_version = max(copy.ir_version, 4)
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return onnx.shape_inference.infer_shapes(copy, data_prop=True)
    return copy


def declared_types(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    types = {
        tensor.name: onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims) for tensor in graph.initializer
    }
    infos = (*graph.output, *graph.value_info, *graph.input)
    return types | {info.name: info.type for info in infos if info.type.WhichOneof("value")}


def _correction(declared: onnx.TypeProto, inferred: onnx.TypeProto) -> onnx.TypeProto | None:
    """The inferred sizes, and elsewhere the declared names. None if the two shapes can both be true."""
    ours = protos.dims(declared)
    theirs = protos.dims(inferred)
    if ours is None or theirs is None:
        return None
    if len(ours) != len(theirs):
        ours = [None] * len(theirs)
    elif not any(type(old) is type(new) is int and old != new for old, new in zip(ours, theirs)):
        return None
    dims = [new if isinstance(new, int) else old for old, new in zip(ours, theirs)]
    return onnx.helper.make_tensor_type_proto(declared.tensor_type.elem_type, dims)


def contradictions(model: onnx.ModelProto) -> list[tuple[onnx.ValueInfoProto, onnx.TypeProto]]:
    """The declarations, inside `model`, whose shapes cannot be true; each with a type that can."""
    found = []
    for graph, inferred in zip(protos.graphs(model), protos.graphs(infer(model))):
        types = declared_types(inferred)
        for info in (*graph.value_info, *graph.output):
            corrected = _correction(info.type, types[info.name]) if info.name in types else None
            if corrected is not None:
                found.append((info, corrected))
    return found
