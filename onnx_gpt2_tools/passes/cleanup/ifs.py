"""Ifs that always take the same branch."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ...graph.values import attribute, constant, is_random, walk
from ..rewrite import Rewrite, Workspace


@dataclass(frozen=True)
class InlineIfs(Rewrite):
    """Replace an If whose condition is constant by the branch that it takes.

    If(true) { Abs(x) } else { Neg(x) }  ->  Abs(x)
    """

    def rewrite(self, space: Workspace) -> None:
        for node in reversed(list(space.nodes("If"))):  # inner ones first
            condition = constant(node.inputs[0])
            if node.graph is None or condition is None or condition.size != 1:
                continue
            taken, other = (
                attribute(node, name) for name in ("then_branch", "else_branch")[:: 1 if condition.item() else -1]
            )
            functions = space.model.functions
            if any(is_random(inner) or inner.op_identifier() in functions for inner in walk(other)):
                space.log.declined(node, "its other branch may hold a random op, and those are never removed")
                continue
            space.replace(node, *_hoist(taken, node, space), change="constant If inlined")


def _hoist(branch: ir.Graph, before: ir.Node, space: Workspace) -> list[ir.Value]:
    """Move a branch's contents in front of `before`, under names that are free there. Returns its outputs."""
    assert before.graph is not None
    nodes, weights, outputs = list(branch), list(branch.initializers.values()), list(branch.outputs)
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(nodes)
    for value in (*weights, *(value for node in nodes for value in node.outputs if value.name)):
        value.name = space.editor.fresh_name(value.name or "")
    for node in nodes:
        node.name = node.name and space.editor.fresh_name(node.name)
    for value in weights:
        before.graph.register_initializer(value)
    before.prepend(nodes)
    return outputs
