"""Every spelling, and the order in which to try them."""

from __future__ import annotations

from . import definitions, elementwise, recurrences, reshapes
from .spelling import Spelling

# Of two for one op, the earlier is tried first.
RULES = [
    elementwise.flat_bias,
    elementwise.is_nan,
    elementwise.prelu,
    recurrences.forward_only,
    reshapes.without_allowzero,
]
FORMS = sorted({rule.form for rule in RULES if rule.form})


def spellings_of(op_type: str) -> list[Spelling]:
    """The ways to write a node of this op, best first: those that keep the op come before those that replace it."""
    own = [rule for rule in RULES if op_type in rule.op_types]
    keeping = [rule for rule in own if rule.form]
    replacing = [rule for rule in own if not rule.form]
    return [*keeping, *definitions.older_forms(op_type), *replacing, *definitions.definition(op_type)]
