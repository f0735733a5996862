"""Replaces each dropout by a stand-in that draws nothing, so that two models with dropouts can be compared.

The stand-in is `y = x + strength * (x + relu(x))`, with `strength = ratio * mode * f(seed)`. Outputs then depend on
where each dropout sits, and on its ratio, mode and seed even when those are computed. Its mask is false where x is
negative. A dropout that cannot be in training mode is a plain copy.

TrainableDropout, which no runtime loads any more, is read here from its old kernel's behaviour, independently of the
`dropout` pass: always training, with a ratio of 0.5 if none is given.
"""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .. import ops, protos
from ..protos.inference import declared_types, infer

STAND_IN = "onnx_gpt2_tools.stand_in."  # how the names of the nodes and values that stand-ins add begin
_DEFAULT_RATIO = 0.5
_FIRST_OPSET_WITH_BOOL_MASK = 10
_FIRST_OPSET_WITH_MODE = 12


def replace_dropouts(model: onnx.ModelProto, dropout_off: bool) -> None:
    """With `dropout_off`, as if none were in training mode."""
    writer = _Writer(model, dropout_off)
    main_graph, *subgraphs = protos.nested(model.graph)
    # The innermost first, since a graph's nodes are copied, with their subgraphs, when it is rewritten.
    for graph in (*reversed(subgraphs), main_graph):
        # In a subgraph, a name may mean another value than in the main graph.
        scalars = _stored_scalars(model) if graph is main_graph else {}
        nodes = [made for node in graph.node for made in writer.replacement(node, scalars)]
        graph.ClearField("node")
        graph.node.extend(nodes)


def _stored_scalars(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    """The main graph's, that no feed can override."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        tensor = protos.constant_of(node)
        if tensor is not None:
            stored[node.output[0]] = tensor
    fed = {info.name for info in protos.feedable_inputs(model)}
    return {name: tensor for name, tensor in stored.items() if math.prod(tensor.dims) == 1 and name not in fed}


def _seed_factor(node: onnx.NodeProto) -> float:
    """A number from 0.25 to 0.5 that differs from seed to seed."""
    seed = protos.attributes(node).get("seed")
    fraction = zlib.crc32(repr(seed).encode()) / 2**32
    return 0.25 + 0.25 * fraction


class _Writer:
    def __init__(self, model: onnx.ModelProto, dropout_off: bool) -> None:
        self._dropout_off = dropout_off
        self._opset = protos.opset(model)
        self._elements = {
            name: type_.tensor_type.elem_type
            for graph in protos.graphs(infer(model))
            for name, type_ in declared_types(graph).items()
        }
        # Of the stand-in that is being written.
        self._new_names: Iterator[str] = iter(())
        self._written: list[onnx.NodeProto] = []

    def replacement(self, node: onnx.NodeProto, scalars: dict[str, onnx.TensorProto]) -> list[onnx.NodeProto]:
        """The node itself, unless it is a dropout that needs a stand-in."""
        if ops.full_name(node.op_type, node.domain) not in ops.DROPOUTS or not node.input or not node.output:
            return [node]
        has_mode = bool(protos.input_at(node, 2))
        can_train = has_mode or node.op_type == "TrainableDropout"
        if self._opset >= _FIRST_OPSET_WITH_MODE and not can_train:
            return [node]

        data = node.input[0]
        result = node.output[0]
        mask = node.output[1] if len(node.output) > 1 else ""
        element = self._elements.get(data) or onnx.TensorProto.FLOAT
        self._new_names = (f"{STAND_IN}{result}.{mask}.{number}" for number in itertools.count())
        self._written = []

        strength = self._strength(node, scalars) if can_train and not self._dropout_off else None
        self._write_result(result, data, strength, element)
        if mask:
            is_bool = can_train or self._opset >= _FIRST_OPSET_WITH_BOOL_MASK
            self._write_mask(mask, data, strength, onnx.TensorProto.BOOL if is_bool else element)
        if has_mode:
            self._write_idle_dropout(node)
        for written in self._written:
            written.name = node.name if written.output[0] == result else STAND_IN + written.output[0]
        return self._written

    def _strength(self, node: onnx.NodeProto, scalars: dict[str, onnx.TensorProto]) -> str:
        """All that is stored goes into one constant, so that two forms of one dropout get identical stand-ins."""
        ratio = protos.input_at(node, 1)
        mode = protos.input_at(node, 2) if node.op_type == "Dropout" else ""
        factors = [name for name in (ratio, mode) if name]
        known = _seed_factor(node)
        if not ratio:
            known *= _DEFAULT_RATIO
        for name in factors:
            if name in scalars:
                known *= numpy_helper.to_array(scalars[name]).astype(np.float32).item()
        strength = self._number(known)
        for name in factors:
            if name not in scalars:
                as_scalar = self._op("ReduceMax", self._as_float(name), keepdims=0)
                strength = self._op("Mul", as_scalar, strength)
        return strength

    def _write_result(self, name: str, data: str, strength: str | None, element: int) -> None:
        if strength is None:
            self._op("Identity", data, output=name)
            return
        bent = self._op("Add", data, self._op("Relu", data))  # so that it cannot be swapped with a linear layer
        change = self._op("Mul", bent, self._op("Cast", strength, to=element))
        self._op("Add", data, change, output=name)

    def _write_mask(self, name: str, data: str, strength: str | None, element: int) -> None:
        """All true where nothing is dropped, though ONNX Runtime leaves it all false before opset 12."""
        signed = self._op("Mul", self._as_float(data), strength or self._number(0))
        is_dropped = self._op("Less", signed, self._number(0))
        self._op("Cast", self._op("Not", is_dropped), output=name, to=element)

    def _write_idle_dropout(self, node: onnx.NodeProto) -> None:
        """The real node still runs, with its ratio times zero, so that the runtime judges its form."""
        data, ratio, mode = node.input[:3]
        float_ratio = self._as_float(ratio) if ratio else self._number(0)
        self._op("Dropout", data, self._op("Mul", float_ratio, self._number(0)), mode)

    def _op(self, op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Write one node. Returns the name of its result."""
        output = output or next(self._new_names)
        self._written.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def _number(self, value: float) -> str:
        return self._op("Constant", value=numpy_helper.from_array(np.array(value, np.float32)))

    def _as_float(self, name: str) -> str:
        return self._op("Cast", name, to=onnx.TensorProto.FLOAT)
