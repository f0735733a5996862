"""The `spell-out` pass: spellings by name, for a toolchain that cannot be run here."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx
import onnx_ir as ir

from ...errors import InputError, RefusedError
from ...graph.values import all_nodes, describe, is_op, walk
from ...rewriting.base import Log, Pass
from ...rewriting.driver import MAX_ROUNDS
from ...rewriting.inlining import inline_functions
from ...rewriting.site import Replacement, Site
from ...text import listing, suggestion
from .catalogue import FORMS, RULES, spellings_of
from .spelling import Spelling, respell


@dataclass(frozen=True)
class SpellOut(Pass):
    """Write these ops with others, exactly and in the same opset: spell-out:ops=Einsum+IsNaN

    No node of them is left, or the pass refuses. `ops` also takes forms of an op, such as allowzero or flat-bias.

        IsNaN(x)  ->  Not(Equal(x, x))
    """

    ops: tuple[str, ...]

    def __post_init__(self) -> None:
        known = [*FORMS, *sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})]
        for name in self.ops:
            if name not in known:
                raise InputError(
                    f"spell-out: {name!r} is no standard op.{suggestion(name, known)} "
                    f"Besides ops, it takes {listing(FORMS, len(FORMS))}."
                )

    def apply(self, model: ir.Model, log: Log) -> None:
        left = self._spell_out(model, log)
        in_functions = {describe(node) for function in model.functions.values() for node in walk(function.graph)}
        if not in_functions.isdisjoint(left):
            log.note("The functions were inlined, since a spelling needs what only their calls tell.")
            inline_functions(model, log)
            left = self._spell_out(model, log)
        if left:
            lines = [f"  {node}: {reason}" for node, reason in left.items()]
            raise RefusedError("\n".join(["These nodes have no exact spelling:", *lines]))

    def _spell_out(self, model: ir.Model, log: Log) -> dict[str, str]:
        """The nodes that are left, each with the reason. It repeats, since one spelling may write another's op."""
        spellings = [spelling for name in self.ops for spelling in _spellings_for(name)]
        for _ in range(MAX_ROUNDS):
            reasons: dict[str, str] = {}
            changed = 0
            for spelling in spellings:
                attempt = Log(changes=log.changes, notes=log.notes)
                changed += respell(model, spelling, attempt)
                declined = {node: reason for reason, nodes in attempt.refusals.items() for node in nodes}
                reasons |= declined
            if not changed:
                break
        nodes = [describe(node) for node in all_nodes(model) if is_op(node, *self.ops)]
        return dict.fromkeys(nodes, "no way to write it with other ops is known") | reasons


def _spellings_for(name: str) -> list[Spelling]:
    if name in FORMS:
        return [rule for rule in RULES if rule.form == name]
    return [_removing(name, spelling) for spelling in spellings_of(name) if not spelling.form]


def _removing(op_type: str, spelling: Spelling) -> Spelling:
    """The spelling, but only where its result does not hold the op again."""

    def rule(site: Site) -> Replacement:
        replacement = spelling.rule(site)
        stays = any(is_op(node, op_type) for node in walk(site.added))
        return None if stays else replacement

    return replace(spelling, rule=rule)
