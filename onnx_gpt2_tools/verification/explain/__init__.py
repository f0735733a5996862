"""Turns a difference into a message: where it starts, and what sets its feed apart."""

from __future__ import annotations

import math

from ...report.record import Failure
from ...text import listing
from ..check import Check, Difference
from .divergence import first_divergence
from .traits import traits


def explain(headline: str, difference: Difference, check: Check) -> Failure:
    failure, case, contract = Failure(f"{headline}: {difference}"), difference.case, check.contract
    if difference.output is not None and difference.output in check.sides.outputs:
        failure.first_node, failure.along_graph = first_divergence(
            check.sides, case, difference.output, check.conditions
        )
    if first := failure.first_node:
        size = f"by {first.error:.3g} (tolerance {first.tolerance:.3g})" if math.isfinite(first.error) else "outright"
        reads = ", ".join(map(repr, first.inputs))
        failure.message += (
            f"\nThe models first part at {first.node}, which reads {reads}: {first.tensor!r} differs {size}."
        )
    elif difference.nodes:
        failure.message += f"\nThe change is at {listing(difference.nodes, 4)}."
    passed = {
        trait for other in check.accepted if other.name != case.name for trait in traits(other.asked, contract.maker)
    }
    apart = (
        [case.about] if case.about else [trait for trait in traits(case.asked, contract.maker) if trait not in passed]
    )
    if apart and passed:
        failure.message += f"\nWhat sets this feed apart from those that passed: {listing(apart)}."
    return failure
