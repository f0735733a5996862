"""`transform` applies passes one after another and verifies each; `assert_equivalent` compares two models."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import NoReturn, Unpack

import onnx
import onnx_ir as ir

from . import protos
from .adapters import bridge
from .adapters.sources import ModelSource, label, open_model
from .errors import InputError, MismatchError, RefusedError, ToolError
from .passes.registry import Pipeline, parse
from .promise import Promise, SameOutputs
from .report import Report
from .report.record import Failure, Step
from .report.summary import summarise
from .rewriting.base import TIME_LIMIT, Log, Pass, Preset
from .runtime.session import Runtime
from .storage import writing
from .storage.reading import PathLike
from .storage.snapshot import Snapshot
from .verification.explain import explain, save_reproducer
from .verification.settings import Options, Settings
from .verification.validity import without_stale_shapes
from .verification.verifier import Findings, Verifier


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
    verify: bool = True,
    progress: Callable[[str], None] = lambda message: None,
    **options: Unpack[Options],
) -> Result:
    """Apply `passes` to a copy of `model`, and check after each one that the model still behaves as it did.

    Raises MismatchError if a pass broke the model, InputError for bad usage or a bad file, and RefusedError if the
    model cannot be converted or verified.
    """
    pipeline, settings = parse(passes), Settings(**options)
    with ExitStack() as stack:
        runtime = stack.enter_context(Runtime(settings.custom_ops, settings.timeout)) if verify else None
        original = open_model(model)
        bridge.check_editable(original)
        report = Report(label(original.origin.path or model), summarise(original))
        manager = _Manager(
            original, report, Verifier(original, runtime, settings, report.feeds) if runtime else None, settings.timeout
        )
        try:
            for number, each in enumerate(pipeline, 1):
                progress(f"[{number}/{len(pipeline)}] {each}")
                manager.run(each)
        except ToolError as error:
            report.failure = report.failure or Failure(str(error))
            error.report = report
            raise
    report.verdict = "verified" if verify else "unverified"
    return Result(manager.current, report)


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
def _named_in_refusals(each: Pass) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        raise RefusedError(f"{each} refused the model: {error}") from error.__cause__


class _Manager:
    def __init__(self, original: Snapshot, report: Report, verifier: Verifier | None, timeout: float | None) -> None:
        self._timeout = timeout
        self.current, self._report, self._verifier = original, report, verifier

    def run(self, each: Pass) -> None:
        step, start = Step(str(each)), time.perf_counter()
        self._report.steps.append(step)
        try:
            with self._verifier.preparing() if self._verifier else nullcontext(), _named_in_refusals(each):
                edit = self._apply(each, step)
            with _named_in_refusals(each):
                self._accept(each, step, edit)
        finally:
            step.seconds = time.perf_counter() - start

    def _accept(self, each: Pass, step: Step, edit: tuple[Snapshot, Promise] | None) -> None:
        if edit is None:
            step.verdict, step.changes, step.after = "unchanged", {}, self._report.after
            return
        edited, promise = edit
        mended, notes = without_stale_shapes(self.current, edited)
        step.verdict, step.after = "unverified", summarise(mended)
        step.notes += notes
        if self._verifier:
            step.verdict = "refused"
            findings = self._verifier.check(self.current, mended, promise, declared=edited)
            findings.record(step)
            if findings.problem:
                self._fail(each, findings, mended, promise, self._verifier)
        self.current = mended

    def _apply(self, each: Pass, step: Step) -> tuple[Snapshot, Promise] | None:
        """The edited model and the pass's promise, or None if the model is as it was."""
        log = Log()
        with _without_cycle_collection():
            model = self._editable()
            try:
                promise = each.apply(model, log) or SameOutputs()
                edited = bridge.from_ir(model)
            except ToolError:
                raise
            except (Exception, SystemExit) as error:
                raise RefusedError(f"it raised {type(error).__name__}: {error}") from error
            finally:
                step.changes, step.notes = dict(log.changes), log.notes
                step.declined = {reason: list(nodes) for reason, nodes in log.refusals.items()}
            if not isinstance(promise, Promise):
                raise InputError(
                    f"{each} returned a {type(promise).__name__}. "
                    "A pass edits the model it is given, and returns None or a promise."
                )
            return None if self._is_unchanged(edited) else (edited, promise)

    def _editable(self) -> ir.Model:
        model = bridge.to_ir(self.current)
        model.meta[TIME_LIMIT] = self._timeout
        return model

    def _is_unchanged(self, edited: Snapshot) -> bool:
        if edited.proto == self.current.proto:
            return True
        # A round trip through onnx-ir tidies some fields, which is no change either.
        same_size = len(edited.proto.graph.node) == len(self.current.proto.graph.node)
        if not same_size or protos.opset(edited.proto) != protos.opset(self.current.proto):
            return False
        return edited.proto == bridge.from_ir(bridge.to_ir(self.current)).proto

    def _fail(self, each: Pass, findings: Findings, broken: Snapshot, promise: Promise, verifier: Verifier) -> NoReturn:
        culprit = str(each)
        if isinstance(each, Preset) and (member := self._member_at_fault(each, verifier)):
            name, findings, broken, promise = member
            culprit = f"{name} (in {each})"
        self._report.verdict = "different"
        failure = self._report.failure = explain(f"{culprit} broke the model", findings, verifier, broken, promise)
        assert findings.case is not None
        try:
            failure.replay = save_reproducer(findings.case, verifier, broken, promise)
            failure.message += f"\nNothing was written. To see it again:\n  {failure.replay}"
        except (ToolError, OSError) as error:
            failure.message += f"\nNothing was written. No reproducer could be saved: {error}"
        raise MismatchError(failure.message)

    def _member_at_fault(self, preset: Preset, verifier: Verifier) -> tuple[str, Findings, Snapshot, Promise] | None:
        model = self._editable()
        previous = self.current
        for member, promised in preset.steps(model, Log()):
            promise, edited = promised or SameOutputs(), bridge.from_ir(model)
            if edited.proto == previous.proto:
                continue
            mended, _ = without_stale_shapes(self.current, edited)
            findings = verifier.check(previous, mended, promise, declared=edited)
            if findings.problem:
                return str(member), findings, mended, promise
            previous = edited
        return None
