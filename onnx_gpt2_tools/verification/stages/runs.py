"""Whole-model runs: the last word on rounding that adds up."""

from __future__ import annotations

from enum import IntEnum

from ...report.record import Comparison
from ...runtime.process import RunFailure
from ..cases import Baseline, Case
from ..check import Check, Difference
from ..feeds.tables import aimed_groups
from ..judges.compare import Yardstick, compare
from ..program import Program


class _Outcome(IntEnum):
    FAILS = 0
    DIFFERS = 1
    AGREES = 2


def compare_runs(check: Check) -> None:
    if not check.contract.settings.only_inputs:
        check.start_matching()
    compare_outputs(check)


def compare_outputs(check: Check) -> None:
    contract = check.contract
    check.accepted += map(check.compare, check.cases)
    if not contract.settings.only_inputs:
        aimed = aimed_groups(contract.old.source, contract.candidate.source, contract.maker)
        check.accepted += map(check.compare, contract.finder.first_of_each(aimed, "aimed feed"))


def compare_put_off_runs(check: Check) -> None:
    """Where all has agreed bit for bit, there is no rounding to add up, and a few runs say as much as many."""
    if check.drift or check.step.largest_error:
        check.accepted += map(check.compare, check.put_off())


def try_optimised(check: Check) -> None:
    """Accept the cases if the candidate passes them under the default optimiser, in the usual tolerance and unexcused.

    Any other outcome says nothing, since fused kernels may round otherwise by far more than that.
    """
    contract = check.contract
    if any(True for _ in aimed_groups(contract.old.source, contract.candidate.source, contract.maker)):
        return
    comparisons = []
    for case in check.cases:
        try:
            outputs = contract.candidate.run(case.feed, optimise=True)
        except RunFailure:
            return
        for name, expected in case.expected.items():
            found = compare(expected, outputs.get(name), check.yardstick(name))
            if not found.passes:
                return
            feed = f"{case.name}, optimised"
            comparisons.append(Comparison(feed, str(name), found.error, found.tolerance, found.largest))
    check.accepted += check.cases
    check.agrees_when_optimised = True
    check.step.comparisons += comparisons


def compare_optimised(check: Check, original: Baseline) -> None:
    """The final model must load and agree under ONNX Runtime's default optimiser, wherever the original does."""
    if check.agrees_when_optimised:
        return
    candidate = check.contract.candidate
    candidate.runtime.release()  # an optimised session may copy weights
    for case in _telling(check):
        counterparts = [first for first in original.cases if first.name == case.name] or original.cases
        outcome = _when_optimised(candidate, case, check)
        if outcome is _Outcome.AGREES:
            continue
        before = min(_when_optimised(original.program, first, check) for first in counterparts)
        if before <= outcome:
            state = "fails" if before is _Outcome.FAILS else "differs from itself"
            note = f"under ONNX Runtime's default optimiser, the original too {state}"
            if note not in check.step.notes:
                check.step.notes.append(note)
            continue
        try:
            check.compare(case, optimise=True)
        except Difference as difference:
            raise Difference(f"under ONNX Runtime's default optimiser, {difference}", case) from None


def _telling(check: Check) -> list[Case]:
    """Where each run is dear, the user's own feeds and one other: the second has padding and a cache, if any has."""
    maker = check.contract.maker
    if maker.is_light:
        return check.accepted
    given = len(check.contract.settings.inputs)
    own = check.accepted[:given]
    generated = check.accepted[given:]
    if maker.tokens and len(generated) > 1:
        return own + generated[1:2]
    return own + generated[:1]


def _when_optimised(program: Program, case: Case, check: Check) -> _Outcome:
    try:
        outputs = program.run(case.feed, optimise=True)
    except RunFailure:
        return _Outcome.FAILS
    # Fused kernels round otherwise, by far more than our own passes do. A graph that they misread is off by much more.
    peers = {name: [other.expected.get(name) for other in check.accepted] for name in case.expected}
    agree = (
        compare(value, outputs.get(name), Yardstick(precision="float16", peers=peers[name])).passes
        for name, value in case.expected.items()
    )
    return _Outcome.AGREES if all(agree) else _Outcome.DIFFERS
