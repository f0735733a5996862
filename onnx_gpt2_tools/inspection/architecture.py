"""Recognises transformers by their outline."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import onnx
from onnx import numpy_helper

from .. import protos
from ..rewriting.attention import GraphAccess, find_attention

_VIEWS = {"Transpose", "Mul", "Div", "Cast", "Identity"}
_KEEP_AXES = {"Mul", "Div", "Add", "Concat", "Cast", "Identity"}
_MAX_STEPS = 24
_Tensors = dict[str, onnx.TensorProto]


class _Connections:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.nodes = [node for node in protos.nodes(model) if node.input and node.output]
        self.constants = protos.constants(model)
        self.makers = {name: node for node in self.nodes for name in node.output}

    def upstream(self, name: str, through: set[str]) -> Iterator[onnx.NodeProto]:
        """The nearest nodes behind `name` that are not of the types in `through`."""
        pending = [name]
        for current in pending:
            if (node := self.makers.get(current)) is not None and node.op_type not in through:
                yield node
            elif node is not None and len(pending) < _MAX_STEPS:
                pending += node.input

    def score_products(self) -> list[onnx.NodeProto]:
        """The MatMul of queries and keys in each attention block that is spelt out."""
        access = GraphAccess[onnx.NodeProto](lambda node: node.input, self.makers.get, self.constants.__contains__)
        return [found.product for found in find_attention(self.nodes, access)]

    def last_entry(self, shape: str) -> int | None:
        """The last size in a Reshape's target, if it is a constant."""
        for _ in range(_MAX_STEPS):
            if (node := self.makers.get(shape)) is None or node.op_type not in ("Concat", "Unsqueeze", "Cast"):
                break
            shape = node.input[-1 if node.op_type == "Concat" else 0]
        tensor = self.constants.get(shape)
        try:
            return None if tensor is None else int(numpy_helper.to_array(tensor).flat[-1])
        except (ValueError, IndexError, TypeError, OverflowError):
            return None

    def heads(self, products: list[onnx.NodeProto], width: int) -> int | None:
        fused = (attribute for node in self.nodes if node.op_type == "Attention" for attribute in node.attribute)
        for attribute in fused:
            if attribute.name in ("q_num_heads", "num_heads"):
                return attribute.i
        sources = self.upstream(products[0].input[0], _VIEWS) if products else ()
        size = next((self.last_entry(node.input[-1]) for node in sources if node.op_type == "Reshape"), None)
        return width // size if size and size > 0 else None

    def has_heads(self, product: onnx.NodeProto) -> bool:
        sources = (node for name in product.input for node in self.upstream(name, _KEEP_AXES))
        return any(len(perm.ints) == 4 for node in sources if node.op_type == "Transpose" for perm in node.attribute)


def embedding_tables(nodes: Iterable[onnx.NodeProto], constants: _Tensors) -> _Tensors:
    """The float matrices that a Gather reads."""
    gathered = (name for node in nodes if node.op_type == "Gather" for name in node.input[:1])
    matrices = {name: constants[name] for name in gathered if name in constants and len(constants[name].dims) == 2}
    return {name: table for name, table in matrices.items() if "float" in protos.dtype_name(table.data_type)}


def unfused_attention(model: onnx.ModelProto) -> int:
    """How many blocks work on [batch, heads, tokens, size], as `fuse` needs."""
    graph = _Connections(model)
    return sum(map(graph.has_heads, graph.score_products()))


def recognise(model: onnx.ModelProto) -> dict[str, Any] | None:
    graph = _Connections(model)
    products = graph.score_products()
    layers = len(products) + sum(node.op_type == "Attention" for node in graph.nodes)
    tables = sorted(([*table.dims] for table in embedding_tables(graph.nodes, graph.constants).values()), reverse=True)
    if not layers or not tables:
        return {"name": "transformer", "layers": layers} if layers else None
    vocabulary, width = tables[0]
    read = [graph.constants[name].dims for node in graph.nodes for name in node.input if name in graph.constants]
    packed = sum(dims == [width, 3 * width] for dims in read) == layers
    name = "GPT-2" if packed and len(tables) == 2 else "BERT" if not packed and len(tables) == 3 else "transformer"
    counted = {"heads": heads} if (heads := graph.heads(products, width)) is not None else {}
    return {"name": name, "layers": layers, **counted, "width": width, "vocabulary": vocabulary}
