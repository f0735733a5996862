"""Passes that keep every value as it was, and so can share one analysis of the graph."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property

import onnx_ir as ir

from ..errors import InputError
from ..graph.editor import Editor, require_ir_version
from ..graph.shapes import Shapes
from ..graph.values import constant, is_op, opset, walk
from ..promise import Promise
from ..rewriting.base import Log, Pass
from ..text import listing, suggestion


class Workspace:
    """The main graph and its subgraphs. Local functions are left as they are."""

    def __init__(self, model: ir.Model, log: Log) -> None:
        self.model, self.log = model, log
        self.opset = opset(model)
        self.editor = Editor(model)

    @cached_property
    def shapes(self) -> Shapes:
        return Shapes(self.model)

    def nodes(self, *op_types: str) -> Iterator[ir.Node]:
        return (node for node in walk(self.model.graph) if not op_types or is_op(node, *op_types))

    def replace(self, node: ir.Node, *values: ir.Value | None, change: str) -> None:
        """Replace a node, and remove whatever only it needed."""
        inputs = node.inputs
        self.editor.replace(node, *values)
        self.editor.remove_if_unused(*inputs)
        self.log.changed(change)

    def make_range_bounds_scalar(self) -> None:
        """Range runs on one-value vectors, but shape inference rejects them once they are constant."""
        for node in self.nodes("Range"):
            for index, value in enumerate(node.inputs):
                if (bound := constant(value)) is not None and bound.shape == (1,):
                    node.replace_input_with(index, self.editor.constant(bound.reshape(()), node))
                    self.editor.remove_if_unused(value)
                    self.log.changed("Range bound made a scalar")


class Rewrite(Pass):
    @abstractmethod
    def rewrite(self, space: Workspace) -> Promise | None:
        """Log each change: a preset goes on until a whole round logs none."""

    def apply(self, model: ir.Model, log: Log) -> Promise | None:
        with weights_as_constants(model, log):
            return self.rewrite(Workspace(model, log))


@contextmanager
def weights_as_constants(model: ir.Model, log: Log) -> Iterator[None]:
    """IR 3 lists weights as inputs, which would hide that they are constant. An unchanged model keeps its version."""
    version, inputs, changes = model.ir_version, list(model.graph.inputs), log.changes.total()
    require_ir_version(model, 4)
    yield
    if (
        version < 4
        and log.changes.total() == changes
        and not any(graph.initializers for graph in model.graph.subgraphs())
    ):
        model.ir_version = version
        model.graph.inputs.clear()
        model.graph.inputs.extend(inputs)


def run_once(members: Iterable[Rewrite], model: ir.Model, log: Log) -> Iterator[tuple[Pass, Promise | None]]:
    """Apply each member, and yield those that made a change."""
    space = Workspace(model, log)
    for member in members:
        before = log.changes.total()
        promise = member.rewrite(space)
        if log.changes.total() != before:
            yield member, promise


def check_skipped(preset: str, skipped: Iterable[str], members: list[str]) -> None:
    for name in skipped:
        if name not in members:
            raise InputError(
                f"{preset} has no member {name!r}.{suggestion(name, members)} It has {listing(members, 20)}."
            )
