"""Checks several passes in a row that all keep the outputs, and runs only the last one's model whole.

Each pass still has its form checked and its regions tried. A failure here does not say for sure which pass is at
fault, so the caller then checks them one by one.
"""

from __future__ import annotations

from collections.abc import Sequence

from .check import Check
from .stages.changes import examine_changes
from .stages.drift import compare_with_origin
from .stages.form import check_form, check_random_ops
from .stages.runs import compare_outputs, compare_put_off_runs


def check_in_a_row(passes: Sequence[Check], whole: Check) -> None:
    """`whole` goes from the first pass's old model to the last one's candidate. Raises Difference or Unchecked."""
    for check in passes:
        with check.step.timed():
            check_form(check)
            check_random_ops(check)
    with whole.step.timed():
        for check in passes:
            check.start_matching()
        compare_outputs(whole)
        for check in passes:
            check.matcher()  # while a thread lines graphs up, each of the regions' many short runs would wait for it
    for check in passes:
        with check.step.timed():
            check.accepted = whole.accepted
            examine_changes(check)
    whole.drift += sum(check.drift for check in passes)
    with whole.step.timed():
        compare_put_off_runs(whole)
        compare_with_origin(whole)
