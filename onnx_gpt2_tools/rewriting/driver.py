"""Applies a rule at a node, and repeats rewrites until the graph stays as it is."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from ..errors import RefusedError
from ..graph.editor import require_ir_version
from ..graph.values import all_graphs, attributes, describe, is_used
from ..promise import Promise
from .base import Log, Pass, joint_promise
from .site import Declined, Replacement, Site
from .workspace import Workspace

MAX_ROUNDS = 50
_MAX_GROWTH = 20  # times the nodes at the start, and `_SPARE_NODES` more
_SPARE_NODES = 10_000

RuleFunction = Callable[[Site], Replacement]


class Rewrite(Pass):
    """A pass that keeps every value as it was, and is repeated until nothing changes."""

    @abstractmethod
    def rewrite(self, space: Workspace) -> Promise | None:
        """Go over the graph once."""

    def apply(self, model: ir.Model, log: Log) -> Promise | None:
        every_round = list(self._until_unchanged(model, log))  # `joint_promise` may stop reading early
        return joint_promise(every_round)

    def _until_unchanged(self, model: ir.Model, log: Log) -> Iterator[tuple[Pass, Promise | None]]:
        if not (yield from rounds([self], model, log)):
            raise RefusedError("it never comes to rest. Make sure that it does not match the nodes that it makes.")


def rounds(
    members: Sequence[Rewrite], model: ir.Model, log: Log, limit: int = MAX_ROUNDS
) -> Generator[tuple[Pass, Promise | None], None, bool]:
    """Apply the members in turn, yielding after each. True once a round changes nothing, whatever the log says."""
    with _weights_as_constants(model):
        before = _structure(model)
        ceiling = _MAX_GROWTH * len(before) + _SPARE_NODES
        for _ in range(limit):
            space = Workspace(model, log)
            for member in members:
                yield member, member.rewrite(space)
            after = _structure(model)
            if after == before:
                return True
            before = after
            if len(after) > ceiling:
                break
    return False


def _structure(model: ir.Model) -> list[object]:
    found: list[object] = list(model.functions)
    for graph in all_graphs(model):
        found += [*graph.initializers.values(), *map(_fingerprint, graph)]
    return found


def _fingerprint(node: ir.Node) -> tuple[object, ...]:
    return node, node.op_type, node.domain, node.inputs, *attributes(node)


@contextmanager
def _weights_as_constants(model: ir.Model) -> Iterator[None]:
    """IR 3 lists weights as inputs, which would hide that they are constant. An unchanged model keeps its version."""
    version = model.ir_version
    inputs = list(model.graph.inputs)
    can_restore = version < 4 and not any(graph.initializers for graph in model.graph.subgraphs())
    before = _structure(model) if can_restore else None
    require_ir_version(model, 4)
    yield
    if can_restore and _structure(model) == before:
        model.ir_version = version
        model.graph.inputs.clear()
        model.graph.inputs.extend(inputs)


def apply_and_log(function: RuleFunction, space: Workspace, node: ir.Node) -> None:
    site = Site(space, node)
    op_type = node.op_type
    try:
        if apply_at(site, function):
            space.log.changed(site.change or _describe_change(op_type, site))
    except Declined as reason:
        space.log.declined(node, str(reason))


def _describe_change(op_type: str, site: Site) -> str:
    """For a rule that does not say: the op that now stands in the node's place, if a new one does."""
    is_replaced = site.node.graph is None
    if is_replaced and site.added and site.added[-1].graph is not None:
        return f"{op_type} to {site.added[-1].op_type}"
    return f"{op_type} rewritten"


def apply_at(site: Site, function: RuleFunction) -> bool:
    """Run a rule, put its result in place, and remove what is then unused. True if the graph changed."""
    node = site.node
    released = list(node.inputs)
    before = _fingerprint(node)
    try:
        replacement = function(site)
        if replacement is None:
            return _fingerprint(node) != before
        released += site.node.inputs
        _replace(site, list(replacement) if isinstance(replacement, list | tuple) else [replacement])
        return True
    finally:
        built = [value for made in site.added for value in made.outputs]
        site.space.editor.remove_if_unused(*released, *site.constants, *built)


def _replace(site: Site, results: list[object]) -> None:
    node = site.node
    editor = site.space.editor
    if wrong := [type(result).__name__ for result in results if not isinstance(result, ir.Value | np.ndarray | None)]:
        raise RefusedError(f"it returned a {wrong[0]} for {describe(node)}, and not a value or a list of values.")
    values = editor.operands(results, node)
    if any(value in node.outputs for value in (*values, *(value for made in site.added for value in made.inputs))):
        raise RefusedError(f"what it puts in place of {describe(node)} needs that node's own output.")
    for index, output in enumerate(node.outputs):
        if is_used(output) and (index >= len(values) or values[index] is None):
            raise RefusedError(f"it gives nothing in place of output {index} of {describe(node)}, which is in use.")
    editor.replace(node, *values)
