"""Recognises transformers by their outline."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx
from onnx import numpy_helper

from .. import protos
from ..rewriting.attention import Wiring, find_attention

_VIEWS = {"Transpose", "Mul", "Div", "Cast", "Identity"}
_MAX_STEPS = 24


class _Index:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.nodes = [node for node in protos.nodes(model) if node.input and node.output]
        self.constants = protos.constants(model)
        self.makers = {name: node for node in self.nodes for name in node.output}

    def upstream(self, name: str, through: set[str]) -> Iterator[onnx.NodeProto]:
        """The nearest nodes behind `name` that are not of the types in `through`."""
        pending = [name]
        for each in pending:
            if (node := self.makers.get(each)) is not None and node.op_type not in through:
                yield node
            elif node is not None and len(pending) < _MAX_STEPS:
                pending += node.input

    def score_products(self) -> list[onnx.NodeProto]:
        """The MatMul of queries and keys in each attention block that is spelt out."""
        wiring = Wiring[onnx.NodeProto](lambda node: node.input, self.makers.get, self.constants.__contains__)
        return [outline.product for outline in find_attention(self.nodes, wiring)]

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
        for node in self.nodes:
            for attribute in node.attribute if node.op_type == "Attention" else ():
                if attribute.name in ("q_num_heads", "num_heads"):
                    return attribute.i
        splits = (
            each for node in products[:1] for each in self.upstream(node.input[0], _VIEWS) if each.op_type == "Reshape"
        )
        size = next((self.last_entry(split.input[-1]) for split in splits), None)
        return width // size if size and size > 0 else None


def unfused_attention(model: onnx.ModelProto) -> int:
    """How many blocks work on [batch, heads, tokens, size], as `fuse` needs."""
    index = _Index(model)

    def has_heads(product: onnx.NodeProto) -> bool:
        sources = (
            node
            for name in product.input
            for node in index.upstream(name, {"Mul", "Div", "Add", "Concat", "Cast", "Identity"})
        )
        return any(
            node.op_type == "Transpose" and any(len(each.ints) == 4 for each in node.attribute) for node in sources
        )

    return sum(map(has_heads, index.score_products()))


def recognise(model: onnx.ModelProto) -> dict[str, Any] | None:
    index = _Index(model)
    products = index.score_products()
    layers = len(products) + sum(node.op_type == "Attention" for node in index.nodes)
    gathered = {node.input[0] for node in index.nodes if node.op_type == "Gather"} & index.constants.keys()
    floats = (tensor for name in gathered if "float" in protos.dtype_name((tensor := index.constants[name]).data_type))
    tables = sorted(([*tensor.dims] for tensor in floats if len(tensor.dims) == 2), reverse=True)
    if not layers or not tables:
        return {"name": "transformer", "layers": layers} if layers else None
    vocabulary, width = tables[0]
    read = [index.constants[name].dims for node in index.nodes for name in node.input if name in index.constants]
    packed = sum(dims == [width, 3 * width] for dims in read) == layers
    name = "GPT-2" if packed and len(tables) == 2 else "BERT" if not packed and len(tables) == 3 else "transformer"
    found = {
        "name": name,
        "layers": layers,
        "heads": index.heads(products, width),
        "width": width,
        "vocabulary": vocabulary,
    }
    return {key: value for key, value in found.items() if value is not None}
