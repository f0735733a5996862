"""How a run ends when a model differs, or cannot be verified."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from ..errors import MismatchError, ToolError
from ..report import Report
from ..report.record import Failure
from ..verification.check import Check, Difference

WAY_ON = (
    "Give feeds that reach it with --inputs FEED.npz. If your own feeds stand for all real use, add --only-inputs to "
    "judge on them alone."
)


@contextmanager
def reported(report: Report) -> Iterator[None]:
    try:
        yield
    except ToolError as error:
        report.failure = report.failure or Failure(str(error))
        error.report = report
        raise


def fail(
    report: Report, headline: str, difference: Difference, check: Check, with_replay: bool = True, hint: str = ""
) -> NoReturn:
    from ..verification.explain import explain  # here, since most runs never need it
    from ..verification.explain.reproducer import save_reproducer

    report.verdict = report.steps[-1].verdict = "different"
    failure = report.failure = explain(headline, difference, check)
    try:
        if with_replay:
            failure.replay = save_reproducer(difference.case, check)
            failure.message += f"\nNo model was written. To see it again:\n  {failure.replay}"
    except (ToolError, OSError) as error:
        failure.message += f"\nNo model was written. No reproducer could be saved: {error}"
    failure.message += hint
    raise MismatchError(failure.message) from None
