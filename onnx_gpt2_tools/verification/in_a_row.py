"""Checks several passes in a row that all keep the outputs, and runs only the last one's model whole.

Each pass still has its form checked and its regions tried. A failure here does not say for sure which pass is at
fault, so the caller then checks them one by one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from .background import Background
from .check import Check
from .stages.changes import examine_changes
from .stages.drift import compare_with_origin
from .stages.form import check_form, check_random_ops
from .stages.runs import compare_outputs, compare_put_off_runs, try_optimised


def check_in_a_row(passes: Sequence[Check], whole: Check, optimised_first: bool) -> None:
    """`whole` goes from the first pass's old model to the last one's candidate. Raises Difference or Unchecked.

    With `optimised_first`, the candidate runs as written only if the optimiser or any region rounds otherwise.
    """
    with whole.step.timed(), _reading_graphs(passes):
        if optimised_first:
            try_optimised(whole)
        if not whole.agrees_when_optimised:
            compare_outputs(whole)
    for check in passes:
        with check.step.timed():
            check.accepted = whole.accepted
            examine_changes(check)
    whole.drift += sum(check.drift for check in passes)
    with whole.step.timed():
        if whole.agrees_when_optimised and whole.drift:
            whole.accepted = []
            compare_outputs(whole)
        compare_put_off_runs(whole)
        compare_with_origin(whole)


@contextmanager
def _reading_graphs(passes: Sequence[Check]) -> Iterator[None]:
    """Do all that takes no run while the block runs a model."""
    reading = Background(partial(_read_graphs, passes))
    try:
        yield
    except Exception:
        reading.result()  # a malformed graph may make anything go wrong, and its own Difference says more
        raise
    reading.result()


def _read_graphs(passes: Sequence[Check]) -> None:
    for check in passes:
        check_form(check)
        check_random_ops(check)
        check.matcher()
