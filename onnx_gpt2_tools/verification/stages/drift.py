"""Two changes that each pass for rounding may not do so together, so the second is held to the original too."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from ...promise import SameOutputs
from ...report.record import Step
from ..check import Check, Difference, Unchecked
from ..contracts import contract_for
from ..origin import Origin
from .changes import examine_changes
from .runs import compare_runs


def compare_with_origin(check: Check) -> None:
    contract = check.contract
    before = contract.baseline.origin or Origin(contract.baseline, SameOutputs())
    is_unexamined = contract.settings.only_inputs
    contract.origin = before.then(contract.promise, contract.ignores_padding, check.rounds_otherwise or is_unexamined)
    if contract.origin and before.may_have_drifted and check.rounds_otherwise:
        _compare(check, contract.origin)


def _compare(check: Check, origin: Origin) -> None:
    contract = check.contract
    settings = replace(contract.settings, ignore_padding=origin.ignores_padding)
    whole = contract_for(origin.promise)(origin.promise, origin.baseline, contract.candidate, settings, contract.tried)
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
