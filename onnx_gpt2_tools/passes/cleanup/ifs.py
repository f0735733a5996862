"""Ifs that always take the same branch."""

from __future__ import annotations

from ...graph.values import is_random, walk
from ...rewriting.rules import rule
from ...rewriting.site import Replacement, Site, decline


@rule("If", in_functions=False)
def inline_ifs(site: Site) -> Replacement:
    """Replace an If whose condition is constant by the branch that it takes.

    If(true) { Abs(x) } else { Neg(x) }  ->  Abs(x)
    """
    condition = site.constant(site.x)
    if condition is None or condition.size != 1:
        return None
    taken, other = map(site.attribute, ("then_branch", "else_branch")[:: 1 if condition.item() else -1])
    if any(is_random(node) or node.op_identifier() in site.space.model.functions for node in walk(other)):
        decline("its other branch may hold a random op, and those are never removed")
    site.change = "constant If inlined"
    return site.splice(taken)
