"""A spelling is another way to write a node that gives the same results. This file says how one is applied."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ...graph import schemas
from ...graph.values import all_nodes, is_op
from ...rewriting.base import Log
from ...rewriting.driver import MAX_ROUNDS, Rewrite, RuleFunction, apply_and_log, apply_at, rounds
from ...rewriting.site import Declined, Replacement, Site, require
from ...rewriting.workspace import Workspace
from ..cleanup.constants import FoldConstants
from ..cleanup.ifs import inline_ifs
from ..opset.rules.elementwise import cast_like

Where = Callable[[ir.Node], bool]


@dataclass(frozen=True)
class Spelling:
    """Its rule returns nothing for a node that it is not about, and declines one for which it would not be exact."""

    name: str  # for the report
    op_types: tuple[str, ...]
    rule: RuleFunction
    form: str = ""  # if it keeps the op and takes one form of it away: the word for that form in `spell-out:ops=`
    writes_out: bool = False  # it computes the op in several steps, each of which rounds


def spelling(name: str, *op_types: str, form: str = "", writes_out: bool = False) -> Callable[[RuleFunction], Spelling]:
    """A decorator that makes a Spelling of a rule."""
    return lambda rule: Spelling(name, op_types, rule, form, writes_out)


def everywhere(node: ir.Node) -> bool:
    return True


def respell(model: ir.Model, spelling: Spelling, log: Log, where: Where = everywhere) -> int:
    """Apply a spelling once to each node of its ops that `where` picks, and return how many it changed.

    The opset, the interface and the names of the replaced values stay. The log has the reason for each decline.
    """
    respelling = _Respelling(spelling, where)
    for _ in rounds([respelling], model, log, limit=1):
        pass
    log.changed(spelling.name, respelling.count)
    return respelling.count


class _Respelling(Rewrite):
    def __init__(self, spelling: Spelling, where: Where) -> None:
        self.spelling = spelling
        self.where = where
        self.count = 0

    def rewrite(self, space: Workspace) -> None:
        old_nodes = set(all_nodes(space.model))
        # All are picked first, since a replacement takes over the names that `where` may go by.
        candidates = [node for root in space.roots() for node in space.nodes_in(root, self.spelling.op_types)]
        for node in list(filter(self.where, candidates)):
            if node.graph is not None:
                self._respell(Site(space, node))
        if self.count:
            _fold_new_nodes(space.model, old_nodes)
            for node in set(all_nodes(space.model)) - old_nodes:
                node.version = None  # the model's opset speaks for it, also after a later conversion

    def _respell(self, site: Site) -> None:
        try:
            if apply_at(site, self._checked_rule):
                self.count += 1
        except Declined as reason:
            site.space.log.declined(site.node, str(reason))
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            site.space.log.declined(site.node, f"its inputs or attributes do not fit the op ({error})")

    def _checked_rule(self, site: Site) -> Replacement:
        replacement = self.spelling.rule(site)
        if replacement is not None:
            results = [replacement] if isinstance(replacement, ir.Value) else list(replacement)
            replacement = [_nameable(site, result) for result in results]
        for node in site.added:
            if node.graph is not None:
                _require_in_opset(site, node)
        return replacement


def _nameable(site: Site, result: ir.Value | None) -> ir.Value | None:
    """Only a new value can take over the name of the one that it replaces."""
    if result is None or result.producer() in site.added:
        return result
    return site.op.Identity(result)


def _require_in_opset(site: Site, node: ir.Node) -> None:
    opset = site.space.opset
    exists = schemas.schema(node.op_type, opset) is not None
    require(exists and schemas.fits(node, opset), f"it needs a newer {node.op_type} than that of opset {opset}")
    for value, _, allowed in schemas.slots(node, opset):
        type_ = site.type(value)
        if type_ is not None:
            name = schemas.type_name(type_)
            require(name in allowed, f"{node.op_type} takes no {name} in opset {opset}")


def _fold_new_nodes(model: ir.Model, old_nodes: set[ir.Node]) -> None:
    """Work out what the new nodes compute from constants, types and fixed dims. The rest stays as it is."""
    for _ in range(MAX_ROUNDS):
        space = _NewNodes(model, old_nodes)
        for node in space.settled_nodes():
            apply_and_log(_with_what_is_known, space, node)
        FoldConstants().rewrite(space)
        inline_ifs.rewrite(space)
        if not space.log.changes:
            return


def _with_what_is_known(site: Site) -> Replacement:
    if is_op(site.node, "CastLike"):
        return cast_like(site)
    [output, *others] = site.node.outputs
    if others or output.is_graph_output():
        return None
    known = site.shapes[output].as_array()
    return None if known is None else site.const(known)


class _NewNodes(Workspace):
    """Shows a rewrite only the nodes that a spelling has made, and keeps its steps out of the report."""

    def __init__(self, model: ir.Model, old_nodes: set[ir.Node]) -> None:
        super().__init__(model, Log())
        self._old_nodes = old_nodes

    def nodes_in(self, root: ir.Graph, op_types: Collection[str]) -> Iterator[ir.Node]:
        return (node for node in super().nodes_in(root, op_types) if node not in self._old_nodes)
