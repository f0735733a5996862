"""What the rewrites of one round share."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import onnx_ir as ir

from ..graph.editor import Editor
from ..graph.shapes import Shapes
from ..graph.values import is_op, opset, walk
from .base import Log


class Workspace:
    """One editor and one analysis. They can be shared because a rewrite keeps every value as it was."""

    def __init__(self, model: ir.Model, log: Log, shapes: Shapes | None = None) -> None:
        self.model, self.log = model, log
        self.opset = opset(model)
        self.editor = Editor(model)
        self.shapes = shapes or Shapes(model)
        self.omitted: set[ir.Value] = set()  # a function's inputs that the call in hand leaves out
        self.shared: dict[Hashable, list[Any]] = {}  # what one site leaves for later ones, as in `Site.once`

    def nodes(self, *op_types: str) -> Iterator[ir.Node]:
        """Those of the main graph and its subgraphs."""
        return (node for node in walk(self.model.graph) if not op_types or is_op(node, *op_types))
