"""What is asked of every model again and again, found in one walk: each walk of a large proto is slow.

`protos.graphs` and `protos.tensors` walk the same way, for a proto that is being edited. They are not used here, since
each would pass over every node's attributes again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Set

import onnx

from .walks import DEFAULT_DOMAINS, Body, bodies, reads, subgraphs

_GRAPHS = onnx.AttributeProto.GRAPHS
_TENSORS = onnx.AttributeProto.TENSORS


class Census:
    """It holds parts of the proto, so it is out of date once a node or a tensor has been added, removed or moved."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.graphs: list[onnx.GraphProto] = []  # in the order of `protos.graphs`, as are the tensors
        self.tensors: list[onnx.TensorProto] = []
        self.ops: Counter[str] = Counter()  # as in Relu, or com.microsoft.FastGelu
        self.depth = 0  # of the innermost subgraph
        self.is_sorted = True  # no node reads what a later one makes
        self.has_sparse_attributes = False
        roots: list[Body] = [model.graph, *model.functions]
        for root in roots:
            self._visit(root, 0)

    def has(self, op_types: Set[str]) -> bool:
        return not op_types.isdisjoint(self.ops)

    def bodies_of(self, copy: onnx.ModelProto) -> list[Body]:
        """`protos.bodies` for a copy of the model."""
        return list(bodies(copy) if self.depth else [copy.graph, *copy.functions])

    def _visit(self, body: Body, depth: int) -> None:
        self.depth = max(self.depth, depth)
        if isinstance(body, onnx.GraphProto):
            self.graphs.append(body)
            self.tensors += body.initializer
        ops = []
        inner: list[onnx.GraphProto] = []
        read: set[str] = set()
        for node in body.node:
            domain = node.domain
            ops.append(node.op_type if domain in DEFAULT_DOMAINS else f"{domain}.{node.op_type}")
            read.update(node.input[:])
            if self._note_attributes(node):
                inner += subgraphs(node)
                read.update(reads(node))
            read.discard("")
            if not read.isdisjoint(node.output[:]):
                self.is_sorted = False
        self.ops.update(map(str, ops))
        for graph in inner:
            self._visit(graph, depth + 1)

    def _note_attributes(self, node: onnx.NodeProto) -> bool:
        """True if it has subgraphs."""
        has_subgraphs = False
        for attribute in node.attribute[:]:
            if attribute.HasField("t"):
                self.tensors.append(attribute.t)
            elif attribute.type == _TENSORS:
                self.tensors += attribute.tensors
            elif attribute.HasField("sparse_tensor"):
                self.has_sparse_attributes = True
            has_subgraphs = has_subgraphs or attribute.HasField("g") or attribute.type == _GRAPHS
        return has_subgraphs
