"""`transform` applies passes one after another and verifies each; `assert_equivalent` compares two models."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Unpack

import onnx

from ..adapters import bridge
from ..adapters.sources import ModelSource, label, open_model
from ..closeness import CloseOutputs
from ..errors import InputError, RefusedError, ToolError
from ..passes.interface.static_shapes import StaticShapes
from ..passes.precision.base import Lowering
from ..passes.registry import Pipeline, parse
from ..promise import SameOutputs
from ..report import Report
from ..report.record import Failure, Step
from ..report.summary import summarise
from ..rewriting.base import Log, Pass
from ..runtime.session import Runtime
from ..storage import writing
from ..storage.reading import PathLike
from ..storage.snapshot import Snapshot
from ..verification.check import Difference, Unchecked
from ..verification.explain import lower_precision_hint
from ..verification.judges.compare import Tolerance
from ..verification.quality.gauge import Gauge
from ..verification.settings import Options, Settings
from ..verification.stages.runs import compare_optimised
from ..verification.verifier import Verifier
from .failures import WAY_ON, fail
from .manager import Manager


class Result:
    """A transformed model. Its untouched weights still lie in the input's files until it is saved or read."""

    def __init__(self, snapshot: Snapshot, report: Report) -> None:
        self._snapshot = snapshot
        self.report = report

    @cached_property
    def model(self) -> onnx.ModelProto:
        """A self-contained copy, with every weight in memory. Editing it does not change what `save` writes."""
        return self._snapshot.to_proto()

    def save(self, path: PathLike, external_data: bool | None = None) -> None:
        """Write atomically. By default, weights go to `PATH.data` if the input had external data, or past 2 GB."""
        writing.save(self._snapshot, path, external_data)


def transform(
    model: ModelSource,
    passes: Pipeline,
    *,
    output: PathLike | None = None,
    external_data: bool | None = None,
    verify: bool = True,
    progress: Callable[[str], None] = lambda message: None,
    **options: Unpack[Options],
) -> Result:
    """Apply `passes` to a copy of `model`, and check after each one that the model still behaves as it did.

    With `output`, the result is saved as by `Result.save`, but sooner: it is written while the last pass is checked.
    Raises MismatchError if a pass broke the model, InputError for bad usage or a bad file, and RefusedError if the
    model cannot be converted or verified.
    """
    pipeline, settings = parse(passes), Settings(**options)
    with ExitStack() as stack:
        runs_models = verify or any(isinstance(pass_, Lowering) for pass_ in pipeline)
        runtime = stack.enter_context(Runtime(settings.custom_ops, settings.timeout)) if runs_models else None
        original = open_model(model)
        bridge.check_editable(original)
        file = None
        if output is not None:
            writing.check_target(Path(output), original.origin)
            file = stack.enter_context(writing.Output(Path(output), external_data))
        report = Report(label(original.origin.path or model), summarise(original))
        gauge = Gauge(original, runtime, settings, progress) if runtime else None
        pinned = partial(_pinned, original, pipeline)
        verifier = Verifier(original, runtime, settings, report.feeds, pinned, gauge) if runtime and verify else None
        manager = Manager(original, report, verifier, gauge, settings.timeout)
        with _reported(report):
            for number, pass_ in enumerate(pipeline, 1):
                progress(f"[{number}/{len(pipeline)}] {pass_}")
                manager.run(pass_, file if number == len(pipeline) else None)
            manager.finish()
        if file:
            file.commit(manager.current)
    report.verdict = "verified" if verify else "unverified"
    return Result(manager.current, report)


def assert_equivalent(
    a: ModelSource,
    b: ModelSource,
    *,
    strict: bool = False,
    approximate: bool = False,
    budget: float | None = None,
    weights_in: Sequence[PathLike] = (),
    **options: Unpack[Options],
) -> Report:
    """Raise MismatchError, an AssertionError, if `b` behaves otherwise than `a`, and RefusedError if it may.

    With `strict`, `b` must also keep `a`'s declared dims, and add no error to onnx's checker or shape inference.
    With `approximate` or a `budget`, `b` need only be close, and the report's step holds its `quality`.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    settings, start = Settings(**options), time.perf_counter()
    promise = CloseOutputs(budget) if budget is not None else CloseOutputs() if approximate else SameOutputs()
    is_exact = isinstance(promise, SameOutputs)
    if not is_exact and settings.tolerance != Tolerance():
        raise InputError("--atol and --rtol are for exact checks. An approximate one takes a --budget.")
    with Runtime(settings.custom_ops, settings.timeout) as runtime:
        first, second = open_model(a, weights_in), open_model(b, weights_in)
        step = Step(label(b), after=summarise(second))
        report = Report(label(a), summarise(first), steps=[step])
        verifier = Verifier(first, runtime, settings, report.feeds)
        with _reported(report):
            check = verifier.prepare(verifier.original, second, promise, step, strict)
            try:
                verifier.run(check)
                if is_exact:
                    compare_optimised(check, verifier.original)
            except Difference as difference:
                # A feed that was searched for is of no use unless it is kept.
                with_replay = bool(step.comparisons) and not settings.only_inputs
                hint = lower_precision_hint(first, second) if is_exact else ""
                fail(report, "The second model is different", difference, check, with_replay, hint)
            except Unchecked as unchecked:
                hint = lower_precision_hint(first, second)
                raise RefusedError(f"The models cannot be verified: {unchecked}\n{WAY_ON}{hint}") from None
            finally:
                step.seconds = time.perf_counter() - start
    report.verdict = step.verdict = "verified"
    return report


@contextmanager
def _reported(report: Report) -> Iterator[None]:
    try:
        yield
    except ToolError as error:
        report.failure = report.failure or Failure(str(error))
        error.report = report
        raise


def _pinned(original: Snapshot, pipeline: Sequence[Pass]) -> Snapshot | None:
    if not (pins := [pass_ for pass_ in pipeline if isinstance(pass_, StaticShapes)]):
        return None
    model = bridge.to_ir(original)
    for pass_ in pins:
        pass_.apply(model, Log())
    return bridge.from_ir(model)
