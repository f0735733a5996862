"""Decides which nodes compute in float16, and converts them.

It starts at the layers with weights, and goes on through each listed op all of whose inputs are float16 by then. So
masks, positions, statistics and whatever is computed from them stay in float32, with no need to recognise them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph import schemas
from ...graph.values import is_op, subgraphs
from ...rewriting.workspace import Workspace
from .weights import FLOAT, HALF, Weight, peak

COMPUTED, STORED, KEPT = range(3)  # what is float16 of a layer: its arithmetic too, only its weight, or nothing
_LARGEST = 65504 / 8  # other inputs may give larger values than any feed did
_SMALLEST = 2.0**-12  # as a tensor's largest value: most of the others are then subnormal
_LARGEST_RESULT = 32  # from here, steps of 1/32 would show in logits
_MOVING = """Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity MaxPool Pad Reshape Slice
    SpaceToDepth Split Squeeze Tile Transpose Unsqueeze Where"""
_COMPUTING = """Abs Add AveragePool BatchNormalization Clip Conv ConvTranspose Div Einsum Elu Erf Gelu Gemm GRU
    GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish LayerNormalization LeakyRelu LSTM MatMul Max Min Mul Neg PRelu
    Relu Resize RMSNormalization RNN Sigmoid Softmax Sub Sum Tanh"""
_MOVERS, _ARITHMETIC = _MOVING.split(), _COMPUTING.split()


def fits(largest: float) -> bool:
    return largest == 0 or _SMALLEST <= largest <= _LARGEST


class Halving:
    def __init__(self, space: Workspace, rungs: Mapping[Weight, int], peaks: Mapping[str, float] | None) -> None:
        """`rungs` has every weight of the model. Without `peaks`, every value is taken to fit."""
        self._space, self._peaks = space, peaks
        self._nodes: dict[ir.Node, list[ir.Value]] = {}  # each with its inputs and outputs that change type
        self._narrowed: dict[object, ir.Value] = {}
        self._weights = {weight.value for weight, rung in rungs.items() if rung != KEPT}
        layers = {use.node for weight in rungs for use in weight.uses if not is_op(use.node, "Gather")}
        wide = {use.node for weight, rung in rungs.items() for use in weight.uses if rung != COMPUTED} & layers
        last, half = _last_layers(space.model, layers), set(self._weights)
        for node in space.nodes(*_MOVERS, *_ARITHMETIC):
            if half.isdisjoint(node.inputs) or node in wide or not (floats := self._floats(node)):
                continue
            if (node in layers or self._follows(node, floats, half)) and self._all_fit(node, floats, node in last):
                self._nodes[node] = floats
                half.update(value for value in node.outputs if value in floats)
        self._drop_last_transposes()

    def _drop_last_transposes(self) -> None:
        """A float16 Transpose, a Cast and a float32 MatMul crash ONNX Runtime's optimiser. So the Cast comes first."""
        for node in reversed(list(self._nodes)):
            readers = node.outputs[0].consumers()
            if is_op(node, "Transpose", "Identity") and any(reader not in self._nodes for reader in readers):
                del self._nodes[node]

    def _follows(self, node: ir.Node, floats: list[ir.Value], half: set[ir.Value]) -> bool:
        if is_op(node, "Div") and not self._is_constant(node.inputs[1]):  # which may be tiny on another feed
            return False
        return all(value in half or self._is_constant(value) for value in node.inputs if value in floats)

    def _is_constant(self, value: ir.Value | None) -> bool:
        return self._space.shapes.tensor(value) is not None

    def _floats(self, node: ir.Node) -> list[ir.Value]:
        """Its float32 inputs and outputs that can be float16. None, if its first result cannot."""
        shapes = self._space.shapes
        slots = [
            (value, variable)
            for value, variable, types in schemas.slots(node, self._space.opset)
            if "tensor(float16)" in types
        ]
        variables = {variable for value, variable in slots if (type_ := shapes.type(value)) and type_.dtype == FLOAT}
        floats = [value for value, variable in slots if variable in variables]
        # Resize may read one empty tensor as its region, which can be float16, and as its scales, which cannot.
        floats = [value for value in floats if not (is_op(node, "Resize") and value in node.inputs[1:])]
        return floats if any(value in floats for value in node.outputs) else []

    def _all_fit(self, node: ir.Node, floats: list[ir.Value], is_last: bool) -> bool:
        for value in (value for value in floats if value not in self._weights):
            if (tensor := self._space.shapes.tensor(value)) is not None:
                if not fits(peak(tensor.numpy())):
                    return False
            elif self._peaks is not None and not self._is_weight_view(value):
                if (largest := self._peaks.get(str(value.name))) is None:
                    return False
                if not fits(largest):
                    self._space.log.declined(node, "in float32, since its values are near or past float16's range")
                    return False
                if is_last and value in node.outputs and largest > _LARGEST_RESULT:
                    self._space.log.declined(node, "in float32, since float16 is too coarse for so large an output")
                    return False
        return True

    def _is_weight_view(self, value: ir.Value) -> bool:
        node = value.producer()
        return value in self._weights or (
            is_op(node, "Transpose", "Identity") and self._is_weight_view(node.inputs[0])  # type: ignore[union-attr, arg-type]
        )

    def values(self) -> Iterator[tuple[ir.Node, ir.Value]]:
        """Those whose size must be measured."""
        for node, floats in self._nodes.items():
            yield from (
                (node, value) for value in floats if not (self._is_constant(value) or self._is_weight_view(value))
            )

    def apply(self, halves: Mapping[Weight, ir.TensorProtocol], emulate: bool) -> None:
        """ONNX Runtime's CPU computes most float16 ops in float32, and hands that on unrounded, which hides overflow.

        With `emulate`, each result is rounded as a GPU would round it.
        """
        editor, widened = self._space.editor, []
        places = {
            node: [index for index, value in enumerate([*node.inputs, *node.outputs]) if value in floats]
            for node, floats in self._nodes.items()
            if not (emulate and is_op(node, "Transpose", "Identity"))  # every MatMul is then in float32
        }
        for weight, tensor in halves.items():
            old, name = weight.value, str(weight.value.name)
            assert old.graph is not None
            tensor.metadata_props.update(weight.tensor.metadata_props)  # it says what was merged into this weight
            old.name = editor.fresh_name(f"{name}.old")
            new = editor.initializer(name if old.graph is editor.model.graph else editor.fresh_name(name), tensor)
            [wide] = editor.add(old.producer() or old.graph[0], "Cast", [new], to=int(FLOAT))
            wide.type, wide.shape = old.type, old.shape
            old.replace_all_uses_with(wide, replace_graph_outputs=True)
            self._narrowed[wide] = new
            widened += [old, wide]
        for node, indices in places.items():
            widened += self._convert(node, indices, emulate and node.op_type in _ARITHMETIC)
        for node in self._space.nodes("Shape", "Size"):
            node.replace_input_with(0, self._narrowed.get(node.inputs[0], node.inputs[0]))
        editor.remove_if_unused(*widened)
        self._space.log.changed("node to float16", len(self._nodes))

    def _convert(self, node: ir.Node, indices: list[int], emulate: bool) -> list[ir.Value]:
        """Returns the values that may now be unused."""
        editor, left = self._space.editor, list[Any]()
        for index in (index for index in indices if index < len(node.inputs)):
            left.append(node.inputs[index])
            new = self._narrow(left[-1], node)
            node.replace_input_with(index, editor.before(node).Cast(new, to=int(FLOAT)) if emulate else new)
        for index in (index - len(node.inputs) for index in indices if index >= len(node.inputs)):
            value = node.outputs[index]
            wide = ir.Value(name=editor.fresh_name(f"{value.name}.float32"), type=value.type, shape=value.shape)
            value.replace_all_uses_with(wide, replace_graph_outputs=True)
            if wide.is_graph_output():
                wide.name, value.name = value.name, editor.fresh_name(f"{value.name}.float16")
                wide.doc_string = value.doc_string
                wide.metadata_props.update(value.metadata_props)
            name = editor.fresh_name(f"{value.name}/Cast")
            node.append(cast := ir.node("Cast", [value], {"to": int(FLOAT)}, outputs=[wide], name=name))
            rounded = editor.before(cast).Cast(value, to=int(HALF)) if emulate else value
            cast.replace_input_with(0, rounded)
            if rounded.type is not None:
                rounded.type = ir.TensorType(HALF)
            self._narrowed[wide] = rounded
            left.append(wide)
        return left

    def _narrow(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        editor = self._space.editor
        if value in self._narrowed:
            return self._narrowed[value]
        if (tensor := self._space.shapes.tensor(value)) is not None:
            return editor.constant(tensor.numpy().astype(np.float16), reader)
        if (value, reader.graph) not in self._narrowed:
            self._narrowed[value, reader.graph] = editor.before(reader).Cast(value, to=int(HALF))
        return self._narrowed[value, reader.graph]


def _last_layers(model: ir.Model, layers: set[ir.Node]) -> set[ir.Node]:
    """Those whose results reach an output with no other layer between."""
    seen, pending = set[ir.Node](), list[ir.Value | None](model.graph.outputs)
    while pending:
        value = pending.pop()
        if (node := value.producer() if value else None) is not None and node not in seen:
            seen.add(node)
            pending += (
                [] if node in layers else [*node.inputs, *(end for body in subgraphs(node) for end in body.outputs)]
            )
    return seen & layers
