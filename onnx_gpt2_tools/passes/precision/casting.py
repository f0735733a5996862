"""Converts chosen weights and nodes of a model to float16, and puts Casts where the two types meet.

Each float16 weight or result first gets a Cast back to float32, which all its readers read: the wide value. So the
graph is sound after every step. A reader that is converted in its turn reads the narrow value behind that Cast
instead, and the Casts that end up unread are removed.

ONNX Runtime's CPU computes most float16 ops in float32, and hands the result on unrounded, which hides overflow. So a
model for a trial emulates float16: its nodes compute in float32, between Casts that round as a GPU would.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ... import ops
from ...rewriting.workspace import Workspace
from .arrays import FLOAT, HALF
from .halving import is_transpose_or_copy
from .weights import Weight


def convert_to_float16(
    space: Workspace,
    weights: Mapping[Weight, ir.TensorProtocol],
    nodes: Mapping[ir.Node, list[ir.Value]],
    emulate: bool,
) -> None:
    """Each weight comes with its float16 tensor. The nodes come in order, with the inputs and outputs to convert."""
    # By their places, since the values themselves are replaced on the way.
    places = [
        (node, _places(node.inputs, floats), _places(node.outputs, floats))
        for node, floats in nodes.items()
        # Every MatMul of an emulation is in float32, and the optimiser crashes on a float16 Transpose before one.
        if not (emulate and is_transpose_or_copy(node))
    ]
    caster = _Caster(space)
    for weight, tensor in weights.items():
        caster.convert_weight(weight, tensor)
    for node, inputs, outputs in places:
        emulated = emulate and node.op_type not in ops.EXACT_IN_FLOAT16
        for index in inputs:
            caster.convert_input(node, index, emulated)
        for index in outputs:
            caster.convert_output(node, index, emulated)
    caster.finish()
    space.log.changed("node to float16", len(nodes))


def _places(values: Sequence[ir.Value | None], wanted: list[ir.Value]) -> list[int]:
    return [index for index, value in enumerate(values) if value in wanted]


class _Caster:
    def __init__(self, space: Workspace) -> None:
        self._space = space
        self._editor = space.editor
        self._narrow_behind: dict[ir.Value | None, ir.Value] = {}  # by the wide value
        self._casts_down: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}  # of values that stay float32
        self._maybe_unused: list[ir.Value] = []

    def convert_weight(self, weight: Weight, tensor: ir.TensorProtocol) -> None:
        editor = self._editor
        old = weight.value
        assert old.graph is not None
        tensor.metadata_props.update(weight.tensor.metadata_props)  # it says what was merged into this weight
        name = str(old.name)
        old.name = editor.fresh_name(f"{name}.old")
        # The float16 weight takes over the name, unless the interface needs it, or another subgraph may have it too.
        takes_the_name = old.graph is editor.model.graph and not old.is_graph_output()
        narrow = editor.initializer(name if takes_the_name else editor.fresh_name(name), tensor)
        wide = editor.before(old.producer() or old.graph[0]).Cast(narrow, to=int(FLOAT))
        if old.is_graph_output():
            wide.name = name
        wide.type = old.type
        wide.shape = old.shape
        old.replace_all_uses_with(wide, replace_graph_outputs=True)
        self._narrow_behind[wide] = narrow
        self._maybe_unused += [old, wide]

    def convert_input(self, node: ir.Node, index: int, emulated: bool) -> None:
        old = node.inputs[index]
        assert old is not None
        new = self._in_float16(old, node)
        if emulated:
            new = self._editor.before(node).Cast(new, to=int(FLOAT))
        node.replace_input_with(index, new)
        self._maybe_unused.append(old)

    def _in_float16(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        if value in self._narrow_behind:
            return self._narrow_behind[value]
        tensor = self._space.shapes.tensor(value)
        if tensor is not None:
            return self._editor.constant(tensor.numpy().astype(np.float16), reader)
        key = (value, reader.graph)
        if key not in self._casts_down:
            self._casts_down[key] = self._editor.before(reader).Cast(value, to=int(HALF))
        return self._casts_down[key]

    def convert_output(self, node: ir.Node, index: int, emulated: bool) -> None:
        editor = self._editor
        result = node.outputs[index]
        wide = ir.Value(name=editor.fresh_name(f"{result.name}.float32"), type=result.type, shape=result.shape)
        result.replace_all_uses_with(wide, replace_graph_outputs=True)
        if wide.is_graph_output():  # the interface keeps its names
            wide.name = result.name
            wide.doc_string = result.doc_string
            wide.metadata_props.update(result.metadata_props)
            result.name = editor.fresh_name(f"{result.name}.float16")
        name = editor.fresh_name(f"{result.name}/Cast")
        cast_up = ir.node("Cast", [result], {"to": int(FLOAT)}, outputs=[wide], name=name)
        node.append(cast_up)
        narrow = result
        if emulated:
            narrow = editor.before(cast_up).Cast(result, to=int(HALF))
            cast_up.replace_input_with(0, narrow)
        if narrow.type is not None:
            narrow.type = ir.TensorType(HALF)
        self._narrow_behind[wide] = narrow
        self._maybe_unused.append(wide)

    def finish(self) -> None:
        for node in self._space.nodes(*ops.MEASURES):  # they read only dims, which is not worth a Cast
            if node.inputs[0] in self._narrow_behind:
                node.replace_input_with(0, self._narrow_behind[node.inputs[0]])
        self._editor.remove_if_unused(*self._maybe_unused)
