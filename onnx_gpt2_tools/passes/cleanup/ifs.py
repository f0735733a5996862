"""Ifs that always take the same branch."""

from __future__ import annotations

from ...graph.values import is_random, walk
from ...rewriting.site import Replacement, Site, decline
from .functions import cleanup_rule


@cleanup_rule("If")
def inline_ifs(site: Site) -> Replacement:
    """Replace an If whose condition is constant by the branch that it takes.

    An If whose other branch may be random stays.

        If(true) { Abs(x) } else { Neg(x) }  ->  Abs(x)
    """
    condition = site.constant(site.x)
    if condition is None or condition.size != 1:
        return None
    taken = site.attribute("then_branch" if condition.item() else "else_branch")
    other = site.attribute("else_branch" if condition.item() else "then_branch")
    if any(is_random(node) or node.op_identifier() in site.space.model.functions for node in walk(other)):
        decline("its other branch may hold a random op, and those are never removed")
    if taken.initializers and site.space.is_in_function(site.node):
        decline("its branch has initializers, which a function cannot hold")
    site.change = "constant If inlined"
    return site.splice(taken)
