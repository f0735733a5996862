"""Changes that each pass for rounding may not do so together. Once they could add up, the original judges them."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from ...promise import NewInterface, Promise, SameOutputs
from ...report.record import Step
from ..cases import Lineage
from ..check import Check, Difference, Unchecked
from ..contracts import contract_for
from .changes import examine_changes
from .runs import compare_runs


def compare_with_origin(check: Check) -> None:
    contract = check.contract
    before = contract.baseline.lineage or Lineage(contract.baseline, SameOutputs())
    promise = _joined(before.promise, contract.promise)
    if promise is None:
        return
    drift = 1.0 if contract.settings.only_inputs else check.drift  # no region was tried, so it may have used it all
    ignores_padding = before.ignores_padding or contract.ignores_padding
    contract.lineage = Lineage(before.baseline, promise, ignores_padding, before.drift + drift)
    if check.drift and before.drift + check.drift > 1:
        _compare(check, contract.lineage)


def _joined(first: SameOutputs | NewInterface, second: Promise) -> SameOutputs | NewInterface | None:
    """Two promises as one. None if the first model cannot answer for the last, as after a change of sizes."""
    if type(second) is SameOutputs:
        return first
    if type(second) is not NewInterface:
        return None
    if isinstance(first, SameOutputs):
        return second
    return NewInterface(
        feed=lambda feed: second.feed(first.feed(feed)),
        outputs=lambda outputs, feed: second.new_outputs(first.new_outputs(outputs, feed), first.feed(feed)),
    )


def _compare(check: Check, lineage: Lineage) -> None:
    contract = check.contract
    settings = replace(contract.settings, ignore_padding=lineage.ignores_padding)
    promise = lineage.promise
    whole = contract_for(promise)(promise, lineage.baseline, contract.candidate, settings, contract.tried)
    overall = Check(whole, check.model, check.declared, check.strict, Step(check.step.name))
    try:
        compare_runs(overall)
        with suppress(Unchecked):  # each change has been checked by itself, where the graphs line up more easily
            examine_changes(overall)
    except Difference as difference:
        summed = Difference(f"together with the passes before it, {difference}", difference.case, difference.output)
        summed.nodes = difference.nodes
        summed.check = overall
        raise summed from None
