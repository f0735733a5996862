"""Compares two finished models."""

from __future__ import annotations

import time
from typing import Unpack

from .errors import MismatchError, ToolError
from .graph.summary import summarise
from .promise import SameOutputs
from .report import Failure, Report, Step
from .runtime.session import Runtime
from .sources import ModelSource, label, open_model
from .verification.explain import explain
from .verification.settings import Options, Settings
from .verification.verifier import Verifier


def assert_equivalent(a: ModelSource, b: ModelSource, *, strict: bool = False, **options: Unpack[Options]) -> Report:
    """Raise MismatchError, which is an AssertionError, unless `b` behaves as `a` does on every feed tried.

    With `strict`, `b` must also keep `a`'s declared dims, and add no error to onnx's checker or shape inference.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    settings, start = Settings(**options), time.perf_counter()
    with Runtime(settings.custom_ops, settings.timeout) as runtime:
        first, second = open_model(a), open_model(b)
        step = Step(label(b), after=summarise(second))
        report = Report(label(a), summarise(first), steps=[step])
        try:
            verifier = Verifier(first, runtime, settings, report.feeds)
            findings = verifier.check(first, second, SameOutputs(), strict)
            findings.record(step)
            step.seconds, report.verdict = time.perf_counter() - start, step.verdict
            if findings.problem:
                report.failure = explain("The second model is different", findings, verifier, second, SameOutputs())
                raise MismatchError(report.failure.message)
        except ToolError as error:
            report.failure = report.failure or Failure(str(error))
            error.report = report
            raise
    return report
