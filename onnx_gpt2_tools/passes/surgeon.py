"""Passes written with onnx-graphsurgeon."""

from __future__ import annotations

import sys
from abc import abstractmethod
from typing import TYPE_CHECKING

import onnx_ir as ir

from ..adapters import bridge
from ..promise import Promise
from ..rewriting.base import Log, Pass

if TYPE_CHECKING:
    import onnx_graphsurgeon as gs


class SurgeonPass(Pass):
    """A pass that edits a `gs.Graph`. Metadata, overridable initializers and untouched weights come through whole."""

    @abstractmethod
    def edit(self, graph: gs.Graph, log: Log) -> Promise | None:
        """Edit `graph` in place. It is sorted afterwards, so `toposort` is not needed."""

    def apply(self, model: ir.Model, log: Log) -> Promise | None:
        from ..adapters.surgeon import from_surgeon, to_surgeon  # graphsurgeon is slow to import

        before = bridge.from_ir(model)
        graph = to_surgeon(before)
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + 4 * len(graph.nodes))  # its toposort recurses once for each node out of order
        try:
            promise = self.edit(graph, log)
        finally:
            sys.setrecursionlimit(limit)
        bridge.take_over(model, bridge.to_ir(from_surgeon(graph, before)))
        return None if promise is graph else promise  # `return graph.cleanup()` is a habit of its users
