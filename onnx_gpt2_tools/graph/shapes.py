"""Works out each tensor's type and symbolic dims from the inputs alone, and the contents of shape tensors.

What it finds holds on every feed that the model runs on, with two assumptions. Where an empty input puts a 0 in a
Reshape's target, it means 0, and not "copy the input's dim". And a slice of a fixed-size table starts inside it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from .dims import Dim, Dims, Symbols
from .polynomial import symbol, terms
from .shape_rules import MAX_CONTENT, RULES, Facts, as_content
from .values import attribute, constant, constant_tensor, is_op, opset, subgraphs, walk

_UNKNOWN = Facts()


class Shapes:
    """Facts are found on demand, and stay true through edits that keep each value as it was."""

    def __init__(self, model: ir.Model) -> None:
        self.symbols = Symbols()
        self.opset = opset(model)
        self._model = model
        self._facts: dict[ir.Value, Facts] = {}
        self.solved: dict[ir.Value, int] = {}  # a Reshape's output -> what the -1 in its target must come to

    def __getitem__(self, value: ir.Value | None) -> Facts:
        if value is None:
            return _UNKNOWN
        facts = self._facts
        pending = [] if value in facts else [value]
        while pending:  # a loop, since graphs are deeper than the stack
            top = pending[-1]
            node = top.producer()
            if top in facts:
                pending.pop()
            elif node is None or node.op_type == "Constant":
                facts[top] = self._of_leaf(top)
            elif missing := [each for each in _needs(node) if each is not None and each not in facts]:
                pending += missing
            else:
                found = self._of_node(node)
                facts.update(
                    (output, found[index] if index < len(found) else _UNKNOWN)
                    for index, output in enumerate(node.outputs)
                )
        return facts[value]

    def analyse_all(self) -> None:
        """Analyse every node now, and learn from the weights too: what meets a MatMul's K rows is K wide."""
        nodes = [node for node in walk(self._model.graph) if node.outputs]
        for node in nodes:
            self[node.outputs[0]]
        sizes: dict[Dim, int] = {}
        for node in self._model.graph:  # a node in a subgraph may never run
            left, right = (self.dims(each) for each in node.inputs) if is_op(node, "MatMul") else (None, None)
            if left and right and len(right) > 1 and isinstance(rows := right[-2], int) and len(terms(left[-1])) == 1:
                [(symbols, factor)] = terms(left[-1]).items()
                if len(symbols) == 1 and rows % factor == 0:
                    sizes[symbol(symbols[0])] = rows // factor
        for node in (node for node in nodes if sizes and is_op(node, "Reshape")):
            target, dims = self.numbers(node, "shape", 1) or [], self.dims(node.outputs[0])
            if -1 in target and dims and dims[target.index(-1)] in sizes:
                self.solved[node.outputs[0]] = sizes[dims[target.index(-1)]]
        if self.solved:
            self._facts.clear()
            for node in nodes:
                self[node.outputs[0]]

    def dims(self, value: ir.Value | None) -> Dims | None:
        return self[value].dims

    def rank(self, value: ir.Value | None) -> int | None:
        dims = self[value].dims
        return None if dims is None else len(dims)

    def numbers(self, node: ir.Node, name: str, index: int) -> list[Any] | None:
        """A list that is an attribute in old opsets and an input in new ones. Empty if absent, None if unknown."""
        if name in node.attributes:
            value = node.attributes[name].value
            return list(value) if isinstance(value, tuple | list) else [value]
        if index >= len(node.inputs) or node.inputs[index] is None:
            return []
        content = self[node.inputs[index]].content
        return None if content is None else content.reshape(-1).tolist()

    def integers(self, node: ir.Node, name: str, index: int) -> list[int] | None:
        found = self.numbers(node, name, index)
        return found if found is not None and all(isinstance(each, int) for each in found) else None

    def unknown_dims(self, value: ir.Value, rank: int) -> Dims:
        return tuple(self.symbols.of(value, axis) for axis in range(rank))

    def _of_leaf(self, value: ir.Value) -> Facts:
        if (tensor := constant_tensor(value)) is not None:
            dims = tuple(tensor.shape.numpy())
            small = len(dims) <= 1 and tensor.size <= MAX_CONTENT
            return Facts(tensor.dtype, dims, as_content(tensor.numpy(), tensor.dtype) if small else None)
        if not isinstance(value.type, ir.TensorType):
            return _UNKNOWN
        if value.shape is None or value.graph is not self._model.graph or not value.is_graph_input():
            return Facts(value.dtype)  # a runtime enforces the declared dims of the model's inputs, and no others
        sizes = enumerate(value.shape)
        return Facts(
            value.dtype,
            tuple(dim if isinstance(dim, int) and dim >= 0 else self.symbols.of(value, axis) for axis, dim in sizes),
        )

    def _of_node(self, node: ir.Node) -> list[Facts]:
        rule = RULES.get(node.op_type if node.domain == "" else f"{node.domain}.{node.op_type}")
        try:
            found = rule(self, node, *(self[each] for each in node.inputs)) if rule else None
        except (IndexError, KeyError, TypeError, ValueError, ZeroDivisionError):  # a node that cannot run
            return []
        if found is None:
            return self._ask_onnx(node)
        return [found] if isinstance(found, Facts) else found

    def _ask_onnx(self, node: ir.Node) -> list[Facts]:
        """ONNX's own inference for one node, with each symbolic dim under a name of its own."""
        inputs = {each.name or "": each for each in node.inputs if each is not None}
        if node.domain != "" or subgraphs(node) or any(self[each].dtype is None for each in inputs.values()):
            return [Facts(each.dtype if isinstance(each.type, ir.TensorType) else None) for each in node.outputs]
        names: dict[Dim, str] = {}
        types, data = {}, {}
        for name, value in inputs.items():
            facts = self[value]
            dims = (
                None
                if facts.dims is None
                else [dim if isinstance(dim, int) else names.setdefault(dim, f"d{len(names)}") for dim in facts.dims]
            )
            types[name] = onnx.helper.make_tensor_type_proto(int(facts.dtype or 0), dims)
            tensor = constant_tensor(value)
            if tensor is not None and tensor.size <= MAX_CONTENT and tensor.dtype != ir.DataType.STRING:
                data[name] = onnx.numpy_helper.from_array(np.asarray(tensor.numpy()))
        try:
            schema = onnx.defs.get_schema(node.op_type, self.opset)
            imports = [onnx.helper.make_opsetid("", self.opset)]
            found = onnx.shape_inference.infer_node_outputs(
                schema, ir.serde.serialize_node(node), types, data, opset_imports=imports
            )
        except (onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError):
            return []
        by_name = {name: dim for dim, name in names.items()}
        results = [self._from_type(each, found.get(each.name or ""), by_name) for each in node.outputs]
        if not _rounds_sizes(node):
            return results
        # ONNX Runtime rounds these otherwise than the inference does, so a size that changes is not known.
        source = self.dims(node.inputs[0]) or ()
        doubts = (
            zip(facts.dims or (), source, self.unknown_dims(each, len(source)))
            for facts, each in zip(results, node.outputs)
        )
        kept = 2 if "Pool" in node.op_type else len(source)
        return [
            Facts(
                facts.dtype,
                tuple(new if new == old and axis < kept else unknown for axis, (new, old, unknown) in enumerate(dims))
                or None,
            )
            for facts, dims in zip(results, doubts)
        ]

    def _from_type(self, value: ir.Value, type_: onnx.TypeProto | None, by_name: dict[str, Dim]) -> Facts:
        if type_ is None or not type_.tensor_type.elem_type:
            return _UNKNOWN
        dtype = ir.DataType(type_.tensor_type.elem_type)
        if not type_.tensor_type.HasField("shape"):
            return Facts(dtype)
        return Facts(
            dtype,
            tuple(
                dim.dim_value
                if dim.HasField("dim_value")
                else by_name.get(dim.dim_param) or self.symbols.of(value, axis)
                for axis, dim in enumerate(type_.tensor_type.shape.dim)
            ),
        )


def _needs(node: ir.Node) -> list[ir.Value | None]:
    branch_outputs = [each for graph in subgraphs(node) for each in graph.outputs] if node.op_type == "If" else []
    return [*node.inputs, *branch_outputs]


def _rounds_sizes(node: ir.Node) -> bool:
    if node.op_type in ("Resize", "Upsample"):
        scales = [attribute(node, "scales"), *map(constant, node.inputs[1:])]
        return any(each is not None and np.any(np.asarray(each, np.float64) * 64 % 1) for each in scales)
    return bool(attribute(node, "ceil_mode"))
