"""Simplifies a model before one of its axes, such as the batch, is followed through it node by node.

An axis cannot be followed into a local function or a sequence, and only with trouble into an If. So functions are
inlined, sequences become a Split, and an If whose condition is always the same becomes the branch that it takes.
"""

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
    """Also raises the opset to `least_opset`, and leaves the nodes sorted and none of them unused."""
    require_ir_version(model, 4)  # before it, every weight is listed as an input
    if 0 < opset(model) < least_opset:
        Opset(least_opset).apply(model, log)
    if model.functions:
        inline_functions(model, log)
    if any(is_op(node, "If", "SequenceAt") for node in model.graph):
        for _ in rounds([_inline_settled_ifs, sequences_to_split], model, log):  # which works as it is iterated
            pass
    RemoveDeadCode().apply(model, log)
    model.graph.sort()
