"""Turns a difference into a message: where it starts, and what sets its feed apart."""

from __future__ import annotations

import math

from ... import protos
from ...report.record import Failure, NodeError
from ...storage.snapshot import Snapshot
from ...text import listing
from ..cases import Case
from ..check import Check, Difference
from .divergence import first_divergence
from .traits import traits

_NARROWED_SHARE = 0.02  # of a model's bytes, so that a few new masks or indices bring no hint


def explain(headline: str, difference: Difference, check: Check) -> Failure:
    check = difference.check or check
    failure = Failure(f"{headline}: {difference}")
    output = difference.output
    if output is not None and output in check.sides.outputs:
        failure.first_node, failure.along_graph = first_divergence(
            check.sides, difference.case, output, check.conditions
        )
    for line in (_where_it_starts(failure.first_node, difference, check), _what_sets_apart(difference.case, check)):
        if line:
            failure.message += f"\n{line}"
    return failure


def _where_it_starts(first: NodeError | None, difference: Difference, check: Check) -> str:
    """As exactly as is known. Empty if nothing is."""
    if first is not None:
        size = f"by {first.error:.3g} (tolerance {first.tolerance:.3g})" if math.isfinite(first.error) else "outright"
        reads = ", ".join(map(repr, first.inputs))
        return f"The models first part at {first.node}, which reads {reads}: {first.tensor!r} differs {size}."
    quality = check.step.quality
    if quality and quality.layers:
        places = (f"{layer.layer} ({layer.error:.2%})" for layer in quality.layers)
        return f"Most error enters at {listing(places, 3)}."
    if difference.nodes:
        return f"The change is at {listing(difference.nodes, 4)}."
    return ""


def _what_sets_apart(failed: Case, check: Check) -> str:
    """Empty if no feed has passed, or if nothing does."""
    maker = check.contract.maker
    passed = [case for case in check.accepted if case.name != failed.name]
    if not passed:
        return ""
    if failed.about:  # it was made for a purpose
        apart = [failed.about]
    else:
        harmless = {trait for case in passed for trait in traits(case.asked, maker)}
        apart = [trait for trait in traits(failed.asked, maker) if trait not in harmless]
    return f"What sets this feed apart from those that passed: {listing(apart)}." if apart else ""


def lower_precision_hint(first: Snapshot, second: Snapshot) -> str:
    """A line to add to a message, if the second model keeps in narrow types much that the first does not."""
    narrowed = max(_bytes_under(second, bits) - _bytes_under(first, bits) for bits in (8, 16, 32))
    if narrowed <= _NARROWED_SHARE * second.weight_bytes():
        return ""
    return "\nThe second model has weights of a lower precision. To measure how close it is, add --approximate."


def _bytes_under(model: Snapshot, bits: int) -> int:
    """Those of its tensors whose values take fewer bits than this."""
    tensors = protos.tensors(model.proto)
    narrow = (tensor for tensor in tensors if protos.BIT_WIDTHS.get(tensor.data_type, bits) < bits)
    return sum(protos.byte_count(tensor) for tensor in narrow)
