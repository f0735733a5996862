"""The size of each head in a cache, as the graph fixes it, for a model that declares only a name there.

It is the last dim of what the cache is joined with, or else an attention op's width divided by its heads.
"""

from __future__ import annotations

from collections.abc import Container
from functools import cached_property

import onnx

from .. import ops, protos
from ..protos.inference import declared_types, infer

_ATTENTIONS = ops.bare(ops.ATTENTIONS)
_KEEPING_WIDTH = ("Add", "Cast", "Identity", "Mul", "RotaryEmbedding")  # those between a projection and attention


def head_sizes(model: onnx.ModelProto, caches: Container[str]) -> dict[str, int]:
    """By the cache's name, for those of which it can be told."""
    widths = _Widths(model)
    found: dict[str, int] = {}
    for node in protos.nodes(model):
        read = [name for name in node.input if name in caches]
        size = _head_size(node, widths) if read else None
        if size:
            found |= dict.fromkeys(read, size)
    return found


def _head_size(node: onnx.NodeProto, widths: _Widths) -> int | None:
    settings = protos.attributes(node)
    if node.op_type == "Concat":
        joins_tokens = settings.get("axis") in (2, -2)  # of [batch, heads, tokens, head size]
        known_widths = filter(None, map(widths.of, node.input))
        return next(known_widths, None) if joins_tokens else None
    heads = settings.get("num_heads") or settings.get("q_num_heads")
    if not heads or node.op_type not in _ATTENTIONS:
        return None
    if not protos.input_at(node, 1):  # the keys and values are packed behind the queries
        heads += 2 * settings.get("kv_num_heads", heads)
    width = widths.of(node.input[0])
    return width // heads if width and width % heads == 0 else None


class _Widths:
    """The last dims of a model's values."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._makers = protos.makers(model)

    @cached_property
    def _types(self) -> list[dict[str, onnx.TypeProto]]:
        graphs = (*protos.graphs(self._model), *protos.graphs(infer(self._model)))
        return [declared_types(graph) for graph in graphs]

    def of(self, name: str) -> int | None:
        for types in self._types:
            dims = protos.dims(types[name]) if name in types else None
            if dims and isinstance(dims[-1], int):
                return dims[-1]
        # Inference ends at the first op that onnx does not know.
        match self._makers.get(name):
            case onnx.NodeProto(op_type="MatMulNBits") as maker:
                return protos.attributes(maker).get("N")
            case onnx.NodeProto(op_type="MatMul", input=[_, weight]):
                return self.of(weight)
            case onnx.NodeProto(op_type=op, input=[first, *_]) if op in _KEEPING_WIDTH:
                return self.of(first)
        return None
