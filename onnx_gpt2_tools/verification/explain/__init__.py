"""Turns a difference into a message: where it starts, and what sets its feed apart."""

from __future__ import annotations

import math

from ... import protos
from ...report.record import Failure
from ...storage.snapshot import Snapshot
from ...text import listing
from ..check import Check, Difference
from .divergence import first_divergence
from .traits import traits


def explain(headline: str, difference: Difference, check: Check) -> Failure:
    check = difference.check or check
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
    elif (quality := check.step.quality) and quality.layers:
        places = (f"{layer.layer} ({layer.error:.2%})" for layer in quality.layers)
        failure.message += f"\nMost error enters at {listing(places, 3)}."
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


def lower_precision_hint(first: Snapshot, second: Snapshot) -> str:
    """A line to add to a message, if the second model keeps in narrow types much that the first does not."""

    def bytes_under(model: Snapshot, bits: int) -> int:
        tensors = protos.tensors(model.proto)
        return sum(
            protos.byte_count(tensor) for tensor in tensors if protos.BIT_WIDTHS.get(tensor.data_type, 64) < bits
        )

    gained = max(bytes_under(second, bits) - bytes_under(first, bits) for bits in (8, 16, 32))
    hint = "\nThe second model has weights of a lower precision. To measure how close it is, add --approximate."
    return hint if gained > 0.02 * second.weight_bytes() else ""
