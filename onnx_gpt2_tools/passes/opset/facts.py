"""What is known about the values of the main graph, or of a function at one call."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from ...graph import schemas
from ...graph.values import constant_tensor, producer, subgraphs

_UNKNOWN = ir.TypeAndShape(None, None)
SMALL = 64  # elements: axes, pads and scales are, weights are not


@dataclass
class Facts:
    types: dict[ir.Value, ir.TypeAndShape]
    bindings: dict[str, ir.Attr] | None = None  # the call's attributes; None outside a call
    arguments: dict[ir.Value, ir.TensorProtocol | None] = field(default_factory=dict)  # constant, or None if left out

    def of(self, value: ir.Value | None) -> ir.TypeAndShape:
        if value in self.types:
            return self.types[value]
        tensor = self.tensor(value)
        return (
            _UNKNOWN if tensor is None else ir.TypeAndShape(ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy()))
        )

    def present(self, value: ir.Value | None) -> ir.Value | None:
        return None if value in self.arguments and self.arguments[value] is None else value

    def resolve(self, attribute: ir.Attr | None) -> ir.Attr | None:
        """The attribute with a reference followed. None if the call does not set it."""
        if attribute is None or attribute.ref_attr_name is None or self.bindings is None:
            return attribute
        given = self.bindings.get(attribute.ref_attr_name)
        return given and ir.Attr(attribute.name, given.type, given.value, given.ref_attr_name)

    def attributes(self, node: ir.Node) -> list[ir.Attr]:
        return [found for each in node.attributes.values() if (found := self.resolve(each))]

    def tensor(self, value: ir.Value | None) -> ir.TensorProtocol | None:
        while node := producer(value, "Identity"):
            value = node.inputs[0]
        if value in self.arguments:
            return self.arguments[value]
        if self.bindings and (node := producer(value, "Constant")):
            value = ir.Node("", "Constant", [], self.attributes(node)).outputs[0]
        return constant_tensor(value)

    def infer(self, node: ir.Node, opset: int) -> None:
        """Work out the types of one node's outputs."""
        inputs = {value.name or "": value for value in node.inputs if value is not None}
        if node.op_type in ("If", "Scan"):
            for branch in subgraphs(node):
                for value, inner in zip(node.outputs, branch.outputs):
                    if self.of(value).type is None:
                        self.types[value] = ir.TypeAndShape(self.of(inner).type, None)
        if not inputs or subgraphs(node) or any(self.of(value).type is None for value in inputs.values()):
            return
        if (found := schemas.schema(node.op_type, opset)) is not None:
            with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
                self._infer_by_schema(node, found, inputs)
        elif node.op_type in ("TrainableDropout", "LayerNormalization", "SimplifiedLayerNormalization"):
            self.types[node.outputs[0]] = self.of(node.inputs[0])
        if node.op_type == "Reshape" and self.of(node.outputs[0]).shape is None:
            match list(self.of(node.inputs[-1]).shape or ()):
                case [int(rank)]:
                    self.types[node.outputs[0]] = ir.TypeAndShape(self.of(node.inputs[0]).type, ir.Shape([None] * rank))

    def _infer_by_schema(self, node: ir.Node, schema: onnx.defs.OpSchema, inputs: dict[str, ir.Value]) -> None:
        if (proto := self.node_proto(node)) is None:
            return
        types = {"": onnx.TypeProto()} | {name: self.type_proto(value) for name, value in inputs.items()}
        data = {
            name: onnx.numpy_helper.from_array(tensor.numpy())
            for name, value in inputs.items()
            if (tensor := self.tensor(value)) is not None and tensor.size <= SMALL
        }
        results = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
        for value in node.outputs:
            if value.name and (result := results.get(value.name)) is not None:
                type_ = ir.serde.deserialize_type_proto_for_type(result)
                self.types[value] = ir.TypeAndShape(type_, ir.serde.deserialize_type_proto_for_shape(result))

    def node_proto(self, node: ir.Node) -> onnx.NodeProto | None:
        """The node as it is at this call. None if an attribute is unknown."""
        attributes = self.attributes(node)
        if any(each.is_ref() for each in attributes):
            return None
        sides = (map(self.present, node.inputs), node.outputs)
        inputs, outputs = ([value.name or "" if value else "" for value in side] for side in sides)
        protos = [ir.serde.serialize_attribute(each) for each in attributes]
        return onnx.NodeProto(op_type=node.op_type, input=inputs, output=outputs, attribute=protos)

    def dtype(self, value: ir.Value | None) -> ir.DataType | None:
        type_ = self.of(value).type
        return None if type_ is None else type_.dtype

    def type_proto(self, value: ir.Value | None) -> onnx.TypeProto:
        proto, known = onnx.TypeProto(), self.of(value)
        if known.type is not None:
            ir.serde.serialize_type_into(proto, known.type)
            if known.shape is not None:
                ir.serde.serialize_shape_into(proto, known.shape)
        return proto

    def fill_gaps(self, nodes: list[ir.Node], opset: int) -> None:
        """Find what ONNX's inference misses: ranks behind a computed Reshape, and types behind a custom op."""
        standard = [node for node in nodes if not node.domain]
        if any(self.of(value).type is None for node in nodes for value in node.outputs if value.name):
            for node in (*standard, *reversed(standard), *standard):
                self._share_types(node, opset)
        for node in standard:
            if node.outputs and self.of(node.outputs[0]).shape is None:
                self.infer(node, opset)

    def _share_types(self, node: ir.Node, opset: int) -> None:
        slots = list(schemas.slots(node, opset))
        known = {variable: type_ for value, variable, _ in slots if variable and (type_ := self.of(value).type)}
        for value, variable, _ in slots:
            if variable in known and self.of(value).type is None:
                self.types[value] = ir.TypeAndShape(known[variable], None)
