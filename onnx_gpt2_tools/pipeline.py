"""`transform` applies passes one after another and verifies each; `assert_equivalent` compares two models."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import NoReturn, Unpack

import onnx
import onnx_ir as ir

from . import protos
from .adapters import bridge
from .adapters.sources import ModelSource, label, open_model
from .closeness import CloseOutputs
from .errors import InputError, MismatchError, RefusedError, ToolError
from .passes.interface.static_shapes import StaticShapes
from .passes.precision.base import GAUGE, Lowering
from .passes.registry import Pipeline, parse
from .promise import Promise, SameOutputs
from .report import Report
from .report.record import Failure, Step
from .report.summary import summarise
from .rewriting.base import TIME_LIMIT, Log, Pass, Preset, joint_promise
from .runtime.session import Runtime
from .storage import writing
from .storage.reading import PathLike
from .storage.snapshot import Snapshot
from .verification.cases import Baseline
from .verification.check import Check, Difference, Unchecked
from .verification.explain import explain, lower_precision_hint
from .verification.explain.reproducer import save_reproducer
from .verification.judges.compare import Tolerance
from .verification.quality.gauge import Gauge
from .verification.settings import Options, Settings
from .verification.stages.runs import compare_optimised
from .verification.validity import without_stale_shapes
from .verification.verifier import Verifier

Edit = tuple[Snapshot, Promise]
_WAY_ON = (
    "Give feeds that reach it with --inputs FEED.npz. If your own feeds stand for all real use, add --only-inputs to "
    "judge on them alone."
)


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
        gauge, pinned = runtime and Gauge(original, runtime, settings, progress), partial(_pinned, original, pipeline)
        verifier = Verifier(original, runtime, settings, report.feeds, pinned, gauge) if runtime and verify else None
        manager = _Manager(original, report, verifier, gauge, settings.timeout)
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
                _fail(report, "The second model is different", difference, check, with_replay, hint)
            except Unchecked as unchecked:
                hint = lower_precision_hint(first, second)
                raise RefusedError(f"The models cannot be verified: {unchecked}\n{_WAY_ON}{hint}") from None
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


def _fail(
    report: Report, headline: str, difference: Difference, check: Check, with_replay: bool = True, hint: str = ""
) -> NoReturn:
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


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """A graph is all cycles and all alive, so collecting while it is built only makes the time grow faster than it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _named_in_refusals(pass_: Pass) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        raise RefusedError(f"{pass_} refused the model: {error}") from error.__cause__


class _Manager:
    def __init__(
        self, original: Snapshot, report: Report, verifier: Verifier | None, gauge: Gauge | None, timeout: float | None
    ) -> None:
        self.current, self._report, self._verifier, self._timeout = original, report, verifier, timeout
        self._baseline: Baseline | None = None
        self._last: Check | None = None
        self._gauge, self._closeness = gauge, list[CloseOutputs]()  # as promised so far

    def run(self, pass_: Pass, file: writing.Output | None) -> None:
        """A pass that chooses by measuring can be unlucky with its feeds, so it gets further attempts."""
        for _ in range(_RETRIES if isinstance(pass_, Lowering) else 0):
            with suppress(_OverBudget):
                return self._run(pass_, file, may_retry=True)
        self._run(pass_, file)

    def _run(self, pass_: Pass, file: writing.Output | None, may_retry: bool = False) -> None:
        step, start = Step(str(pass_)), time.perf_counter()
        self._report.steps.append(step)
        try:
            if self._verifier and isinstance(pass_, Lowering):
                self._verifier.original  # noqa: B018 (not meanwhile, since the pass needs the runtime too)
            with self._verifier.preparing() if self._verifier else nullcontext(), _named_in_refusals(pass_):
                edits = self._apply(pass_, step)
            for number, (edited, promise) in enumerate(edits, 1):
                mended, notes = without_stale_shapes(self.current, edited)
                step.after, step.notes = summarise(mended), step.notes + notes
                if file and number == len(edits):
                    file.begin(mended)
                self._verify(pass_, step, edited, mended, promise, is_first=number == 1)
                self._accept(mended, promise)
            step.verdict = "unchanged" if not edits else "verified" if self._verifier else "unverified"
            if not edits:
                step.changes, step.after = {}, self._report.after
        finally:
            step.seconds = time.perf_counter() - start

    def _accept(self, model: Snapshot, promise: Promise) -> None:
        self.current = model
        if self._gauge:
            self._gauge.follow(promise, model)
        if self._verifier and isinstance(promise, CloseOutputs):
            self._closeness.append(promise)
            self._verifier, self._baseline, self._last = self._verifier.restarted(model), None, None

    def finish(self) -> None:
        """The last check is under the default optimiser, as that of a lossy pass was already."""
        if (verifier := self._verifier) is None or (check := self._last) is None:
            return
        try:
            if self._gauge and self._baseline and self._closeness:
                self._gauge.spent = 0.0  # exact passes add nothing to it: the question is whether they broke a kernel
                check = verifier.prepare(self._baseline, self.current, self._closeness[-1], Step(""))
                verifier.run(check)
            else:
                compare_optimised(check, verifier.original)
        except Difference as difference:
            _fail(self._report, "The passes broke the model", difference, check)

    def _apply(self, pass_: Pass, step: Step) -> list[Edit]:
        """The model after each promise that the pass makes. Empty if it is as it was."""
        log = Log()
        with nullcontext() if isinstance(pass_, Lowering) else _without_cycle_collection():
            model = self._editable()
            model.meta[GAUGE] = self._gauge if isinstance(pass_, Lowering) else None
            try:
                edits = [(bridge.from_ir(model), promise or SameOutputs()) for promise in _promises(pass_, model, log)]
            except ToolError:
                raise
            except (Exception, SystemExit) as error:
                raise RefusedError(f"it raised {type(error).__name__}: {error}") from error
            finally:
                step.changes, step.notes = dict(log.changes), log.notes
                step.declined = {reason: list(nodes) for reason, nodes in log.refusals.items()}
            if not isinstance(edits[0][1], Promise):
                raise InputError(
                    f"{pass_} returned a {type(edits[0][1]).__name__}. "
                    "A pass edits the model it is given, and returns None or a promise."
                )
            befores = [self.current, *(edited for edited, _ in edits)]
            return [edit for before, edit in zip(befores, edits) if not _is_unchanged(before, edit[0])]

    def _editable(self) -> ir.Model:
        model = bridge.to_ir(self.current)
        model.meta[TIME_LIMIT] = self._timeout
        return model

    def _verify(
        self, pass_: Pass, step: Step, edited: Snapshot, mended: Snapshot, promise: Promise, is_first: bool
    ) -> None:
        if (verifier := self._verifier) is None:
            return
        baseline = self._baseline or verifier.original
        try:
            with _named_in_refusals(pass_):
                self._last = check = verifier.prepare(baseline, mended, promise, step, declared=edited)
                self._baseline = verifier.run(check)
        except Difference as difference:
            member = (
                self._member_at_fault(pass_, verifier, baseline) if isinstance(pass_, Preset) and is_first else None
            )
            _fail(self._report, *member or (f"{pass_} broke the model", difference, check))
        except Unchecked as unchecked:
            raise RefusedError(f"{pass_} cannot be verified: {unchecked}\n{_WAY_ON}") from None

    def _member_at_fault(
        self, preset: Preset, verifier: Verifier, baseline: Baseline
    ) -> tuple[str, Difference, Check] | None:
        model, previous = self._editable(), self.current
        for member, promise in preset.steps(model, Log()):
            if (edited := bridge.from_ir(model)).proto == previous.proto:
                continue
            mended, previous = without_stale_shapes(self.current, edited)[0], edited
            check = verifier.prepare(baseline, mended, promise or SameOutputs(), Step(str(member)), declared=edited)
            try:
                baseline = verifier.run(check)
            except Difference as difference:
                return f"{member} (in {preset}) broke the model", difference, check
            except Unchecked:
                break
        return None


def _pinned(original: Snapshot, pipeline: Sequence[Pass]) -> Snapshot | None:
    if not (pins := [pass_ for pass_ in pipeline if isinstance(pass_, StaticShapes)]):
        return None
    model = bridge.to_ir(original)
    for pass_ in pins:
        pass_.apply(model, Log())
    return bridge.from_ir(model)


def _promises(pass_: Pass, model: ir.Model, log: Log) -> Iterator[Promise | None]:
    """Apply a pass, pausing after each promise. A preset's members that keep the outputs make one together."""
    if not isinstance(pass_, Preset):
        yield pass_.apply(model, log)
        return
    steps = pass_.steps(model, log)
    while not isinstance(promise := joint_promise(steps), SameOutputs | None):
        yield promise
    yield promise


def _is_unchanged(before: Snapshot, after: Snapshot) -> bool:
    if after.proto == before.proto:
        return True
    # A round trip through onnx-ir tidies some fields, which is no change either.
    if len(after.proto.graph.node) != len(before.proto.graph.node) or protos.opset(after.proto) != protos.opset(
        before.proto
    ):
        return False
    return after.proto == bridge.from_ir(bridge.to_ir(before)).proto
