"""Recognises transformers by their outline."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import onnx
from onnx import numpy_helper

from .. import ops, protos
from ..rewriting.attention import GraphAccess, find_attention

_VIEWS = {"Transpose", "Mul", "Div", "Cast", "Identity"}
_STORAGE = {"DequantizeLinear", "Cast", "Identity"}  # between a stored weight and its reader
_FUSED = ops.bare(ops.ATTENTIONS)
_PROJECTIONS = ops.bare(ops.PRODUCTS - {"Einsum"}) | _FUSED  # an Einsum's widths may be on any axes
_OTHER_LAYERS = {"convolutions": ops.bare(ops.CONVOLUTIONS), "recurrent": ops.bare(ops.RECURRENT)}
_MAX_STEPS = 24
_MAX_VISITS = 200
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

    def matrix(self, name: str) -> list[int] | None:
        """The dims of a two-dimensional weight, however it is stored."""
        step = 1
        for _ in range(_MAX_STEPS):
            if name in self.constants:
                return dims[::step] if len(dims := [*self.constants[name].dims]) == 2 else None
            if (node := self.makers.get(name)) is None or node.op_type not in (*_STORAGE, "Transpose"):
                break
            name, step = node.input[0], -step if node.op_type == "Transpose" else step
        return None

    def projection(self, node: onnx.NodeProto) -> list[int] | None:
        """The widths before and after a node that multiplies by a weight."""
        weight = ops.right_operand(node.op_type)
        if node.op_type not in _PROJECTIONS or len(node.input) <= weight:
            return None
        numbers = {attribute.name: attribute.i for attribute in node.attribute}
        if "K" in numbers and "N" in numbers:
            return [numbers["K"], numbers["N"]]
        dims = self.matrix(node.input[weight])
        return dims[::-1] if dims and numbers.get("transB") else dims

    def query_projection(self, block: onnx.NodeProto) -> list[int] | None:
        pending = [block]
        for node in pending:
            if dims := self.projection(node):
                return dims
            if node.op_type != "Shape" and len(pending) < _MAX_VISITS:
                data = node.input if node.op_type in ("Add", "Mul", "Concat") else node.input[:1]
                pending += [self.makers[name] for name in data if name in self.makers]
        return None

    def tables(self) -> list[list[int]]:
        """The dims of the matrices whose rows the model's input chooses, largest first."""
        lookups = (node.input for node in self.nodes if node.op_type == "Gather" and len(node.input) == 2)
        found = {table: self.matrix(table) for table, rows in lookups if rows not in self.constants}
        return sorted(filter(None, found.values()), reverse=True)

    def heads(self, block: onnx.NodeProto, width: int, projected: int) -> int | None:
        for attribute in block.attribute:
            if attribute.name in ("q_num_heads", "num_heads"):
                return attribute.i
        if projected not in (width, 3 * width):  # the heads need not add up to the width
            return None
        sources = self.upstream(block.input[0], _VIEWS)
        size = next((self.last_entry(node.input[-1]) for node in sources if node.op_type == "Reshape"), None)
        return width // size if size and size > 0 and width % size == 0 else None


def embedding_tables(nodes: Iterable[onnx.NodeProto], constants: _Tensors) -> _Tensors:
    """The float matrices that a Gather reads."""
    gathered = (name for node in nodes if node.op_type == "Gather" for name in node.input[:1])
    matrices = {name: constants[name] for name in gathered if name in constants and len(constants[name].dims) == 2}
    return {name: table for name, table in matrices.items() if "float" in protos.dtype_name(table.data_type)}


def spelt_out_attention(model: onnx.ModelProto) -> int:
    """How many blocks `fuse` would consider."""
    return len(_Connections(model).score_products())


def has_attention(model: onnx.ModelProto) -> bool:
    """Also if it is written with Einsum, which `fuse` does not consider."""
    used = {node.op_type for node in protos.nodes(model)}
    return bool(used & _FUSED or {"Einsum", "Softmax"} <= used or spelt_out_attention(model))


def recognise(model: onnx.ModelProto) -> dict[str, Any] | None:
    graph = _Connections(model)
    blocks = graph.score_products() + [node for node in graph.nodes if node.op_type in _FUSED]
    if not blocks:
        return None
    others = {kind: sum(node.op_type in types for node in graph.nodes) for kind, types in _OTHER_LAYERS.items()}
    if others["recurrent"] or others["convolutions"] > len(blocks):  # a transformer may begin with a few
        return {"name": "hybrid", "layers": len(blocks)} | {kind: count for kind, count in others.items() if count}
    tables = graph.tables()
    found: dict[str, Any] = {"name": "transformer", "layers": len(blocks)}
    if projection := graph.query_projection(blocks[0]):
        found |= {"name": _family(tables, *projection), "heads": graph.heads(blocks[0], *projection)}
        found["width"] = projection[0]
    if tables:
        found["vocabulary"] = tables[0][0]
    return {key: value for key, value in found.items() if value is not None}


def _family(tables: list[list[int]], width: int, projected: int) -> str:
    if any(table[1] != width for table in tables):
        return "transformer"
    return {(2, 3 * width): "GPT-2", (3, width): "BERT"}.get((len(tables), projected), "transformer")
