"""Writes out what would hide an axis from the analysis: local functions, settled Ifs and sequences."""

from __future__ import annotations

import onnx_ir as ir

from ....graph.editor import require_ir_version
from ....graph.values import is_op, opset
from ....rewriting.base import Log
from ....rewriting.driver import rounds
from ....rewriting.inlining import inline_functions
from ....rewriting.rules import rule
from ....rewriting.site import Replacement, Site
from ...cleanup.dead_code import RemoveDeadCode
from ...cleanup.ifs import inline_ifs
from ...cleanup.sequences import sequences_to_split
from ...opset import Opset


@rule("If")
def _inline_settled_ifs(site: Site) -> Replacement:
    """Exporters write `squeeze` as an If on a dim, which is mostly fixed."""
    if (condition := site.folded(site.x)) is None:
        return None
    site.set_inputs(condition)
    return inline_ifs.function(site)


def prepare(model: ir.Model, log: Log, least_opset: int) -> None:
    require_ir_version(model, 4)
    if 0 < opset(model) < least_opset:
        Opset(least_opset).apply(model, log)
    if model.functions:
        inline_functions(model, log)
    if any(is_op(node, "If", "SequenceAt") for node in model.graph):
        for _ in rounds([_inline_settled_ifs, sequences_to_split], model, log):
            pass
    RemoveDeadCode().apply(model, log)
    model.graph.sort()
