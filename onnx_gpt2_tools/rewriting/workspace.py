"""What the rewrites of one round share."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator
from functools import cached_property
from typing import Any

import onnx_ir as ir

from ..graph.editor import Editor
from ..graph.shapes import Shapes
from ..graph.values import attributes, full_op_type, nested_graphs, opset, roots, subgraphs, walk
from .base import Log


class Workspace:
    """One editor and one analysis. They can be shared because a rewrite keeps every value as it was."""

    def __init__(self, model: ir.Model, log: Log, shapes: Shapes | None = None) -> None:
        self.model = model
        self.log = log
        self.opset = opset(model)
        self.editor = Editor(model)
        self.shapes = shapes or Shapes(model)
        self.omitted: set[ir.Value] = set()  # a function's inputs that the call in hand leaves out
        self.shared: dict[Hashable, list[Any]] = {}  # what one site leaves for later ones, as in `Site.once`

    @cached_property
    def trusting(self) -> Workspace:
        """The same editor with `Shapes.trusting`. What that assumes must not reach the rewrites that do not ask."""
        space = Workspace(self.model, self.log, Shapes.trusting(self.model))
        space.editor = self.editor
        return space

    def nodes(self, *op_types: str) -> Iterator[ir.Node]:
        """Those of the main graph and its subgraphs. An op of another domain is named as in com.microsoft.FastGelu."""
        return self.nodes_in(self.model.graph, op_types)

    def nodes_in(self, root: ir.Graph, op_types: Collection[str]) -> Iterator[ir.Node]:
        """As `walk`, but only these ops, if any are named."""
        if not op_types:
            return walk(root)
        nodes: Iterable[ir.Node] = walk(root)
        if root in self._flat_roots:  # dozens of rules go over the graph in each round
            names = {op_type.rpartition(".")[2] for op_type in op_types}
            nodes = walk([node for node in root if node.op_type in names])
        return (node for node in nodes if full_op_type(node) in op_types)

    @cached_property
    def _flat_roots(self) -> set[ir.Graph]:
        """Subgraphs that a rewrite adds to one of these are met in the next round."""
        return {root for root in roots(self.model) if not any(map(subgraphs, root))}

    def roots(self) -> list[ir.Graph]:
        """The main graph, and each local function in which nodes of the model's opset may be written."""
        functions = self.model.functions.values()
        return [self.model.graph, *(body.graph for body in functions if body.opset_imports.get("") == self.opset)]

    def settled_nodes(self, *op_types: str) -> Iterator[ir.Node]:
        """Those of `roots` and their subgraphs that mean the same at every call."""
        for root in self.roots():
            nodes = self.nodes_in(root, op_types)
            yield from nodes if root is self.model.graph else filter(is_settled, nodes)

    def is_in_function(self, node: ir.Node) -> bool:
        return node.graph in self._function_graphs

    @cached_property
    def _function_graphs(self) -> set[ir.Graph]:
        return {graph for function in self.model.functions.values() for graph in nested_graphs(function.graph)}


def is_settled(node: ir.Node) -> bool:
    """Whether none of its attributes is left to the caller of a function."""
    return not any(attribute.is_ref() for attribute in attributes(node))
