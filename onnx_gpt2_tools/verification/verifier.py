"""Holds the original's answers, and judges each later model against them."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from .. import protos
from ..errors import RefusedError, ToolError
from ..promise import NewInputDims, NewInterface, Promise, SameOutputs, SameTensors, Values, WithoutDropout
from ..protos.random_ops import Dropout
from ..protos.roles import describe_inputs
from ..report.record import Comparison, Step, TriedFeed
from ..runtime.process import RunFailure
from ..runtime.session import LoadFailure, Runtime
from ..storage.snapshot import Snapshot
from ..text import listing
from . import interface
from .cases import Case, CaseFinder, check_informative
from .compare import Deviation, Tolerance, coarsest, compare
from .feeds import describe_feed
from .padding import without_padding
from .program import Program
from .randomness import inventory, inventory_difference
from .rounding import MAX_WIDENING, NOISE_MARGIN, rounding_noise
from .rows import RowByRow, relaxed
from .settings import Settings
from .tables import aimed_groups
from .validity import new_errors

_NEAR_MISS = 5


@dataclass
class Findings:
    """`problem` is None if the model passed. `case` and `output` tell where it did not."""

    problem: str | None = None
    case: Case | None = None
    output: str | None = None
    comparisons: list[Comparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def record(self, step: Step) -> None:
        step.verdict = "different" if self.problem else "verified"
        step.comparisons = self.comparisons
        step.largest_error = max((each.largest_error for each in self.comparisons), default=None)
        step.notes += self.notes


class Verifier:
    """The expected outputs stay the original's from pass to pass, so that small errors cannot add up unseen.

    `reference` answers any further feeds. It is the original until a pass changes what the model takes or gives.
    """

    def __init__(self, original: Snapshot, runtime: Runtime, settings: Settings, tried: list[TriedFeed]) -> None:
        self.runtime, self.settings = runtime, settings
        self.reference = Program(original, runtime)
        self.ignores_padding = settings.ignore_padding
        self.cases: list[Case] = []
        self._finder = CaseFinder(tried)

    def _find_cases(self) -> None:
        """Refuses a model that cannot be verified."""
        if self.cases:
            return
        model, run = self.reference.source, self.reference.run
        cases = list(self._finder.given(run, model, self.settings.inputs))
        if not self.settings.only_inputs:
            cases += self._finder.generated(run, model, required=not cases)
        check_informative(cases)
        self.cases = cases

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Run the original while the block runs. If it cannot be verified, that outranks any error of the block."""
        done: Future[None] = Future()

        def find() -> None:
            try:
                self._find_cases()
                done.set_result(None)
            except BaseException as error:
                done.set_exception(error)

        def finish() -> None:
            while not wait([done], timeout=0.1).done:  # a wait without end would miss a signal that came just before
                pass
            done.result()

        try:
            # Never joined: an interrupt can leave this thread holding a lock that the other is waiting for.
            threading.Thread(target=find, daemon=True).start()
            try:
                yield
            except ToolError:
                finish()
                raise
            finish()
        finally:
            if not done.done():
                self.runtime.cancel()

    def check(
        self,
        previous: Snapshot,
        candidate: Snapshot,
        promise: Promise,
        strict: bool = True,
        declared: Snapshot | None = None,
    ) -> Findings:
        """Judge a model made from `previous`. `strict` also holds it to onnx's checks and to the declared dims.

        `declared` is the model as the pass left it, if wrong declarations have been mended since.
        """
        self._find_cases()
        cases = self.cases
        problem = None
        if not isinstance(promise, NewInterface | SameTensors):
            problem = interface.difference(
                previous.proto, (declared or candidate).proto, strict and not isinstance(promise, NewInputDims)
            )
        if strict and not problem:
            problem = next(iter(new_errors(previous, candidate)), None)
        if problem:
            return Findings(problem, cases[0])

        cases = self._expectations(previous, candidate, promise)
        program = Program(candidate, self.runtime, self.reference)
        findings = self._judge(program, cases, promise)
        before, after = inventory(previous), inventory(candidate)
        if isinstance(promise, WithoutDropout):
            before = type(before)({op: count for op, count in before.items() if not isinstance(op, Dropout)})
        elif isinstance(promise, SameTensors | NewInterface):  # dropping an output drops the ops behind it
            before = before & after
        if changed := inventory_difference(before, after):
            findings.problem = f"{changed}; and {findings.problem}" if findings.problem else changed
            findings.case = findings.case or cases[0]
        if findings.problem is None:
            self.cases = cases
            if not isinstance(promise, SameOutputs):
                self.reference = program
        elif promise == NewInputDims(row_by_row=True) and all(findings.case is not case for case in self.cases):
            raise RefusedError(
                f"the graph hard-codes its batch size, so its rows are not independent: {findings.problem}"
            )
        return findings

    def _expectations(self, previous: Snapshot, candidate: Snapshot, promise: Promise) -> list[Case]:
        old = self.reference.source
        match promise:
            case SameOutputs():
                return self.cases + self._aimed(candidate)
            case WithoutDropout():
                feeds = self.cases + self._aimed(candidate)
                switched_off = Program(old, self.runtime, self.reference, dropout_off=True)
                return [replace(case, expected=switched_off.run(case.feed)) for case in feeds]
            case NewInterface():
                return [_mapped(case, promise) for case in self.cases + self._aimed(candidate)]
            case NewInputDims():
                program = Program(relaxed(old, candidate.proto), self.runtime, self.reference)
                oracle = RowByRow(program, old.proto, candidate.proto) if promise.row_by_row else program.run
                cases = [case for case in self.cases if interface.accepts(candidate.proto, case.feed)]
                if not (self.settings.only_inputs and cases):
                    cases += self._finder.generated(
                        oracle, candidate, promise.row_by_row or not cases, " at the new sizes"
                    )
                return cases
            case SameTensors():
                inputs = [info.name for info in protos.feedable_inputs(candidate.proto)]
                outputs = [info.name for info in candidate.proto.graph.output]
                old_inputs = {info.name for info in previous.proto.graph.input}
                inner = [name for name in inputs + outputs if name not in old_inputs]
                taps = Program(previous, self.runtime, self.reference).tap(inner, [case.feed for case in self.cases])
                known = [case.feed | values for case, values in zip(self.cases, taps)]
                return [
                    Case(case.name, _only(values, inputs), _only(values, outputs))
                    for case, values in zip(self.cases, known)
                ]

    def _aimed(self, candidate: Snapshot) -> list[Case]:
        if self.settings.only_inputs:
            return []
        return list(
            self._finder.first_of_each(self.reference.run, aimed_groups(self.reference.source, candidate), "aimed feed")
        )

    def _judge(self, program: Program, cases: list[Case], promise: Promise) -> Findings:
        findings = Findings()
        names = [info.name for info in program.source.proto.graph.output]
        if problem := interface.name_difference("output", {name for case in cases for name in case.expected}, names):
            return Findings(problem, cases[0])
        for case in cases:
            where = (
                f"{case.name} ({listing((f'{name}: {kind}' for name, kind in describe_feed(case.feed).items()), 4)})"
            )
            try:
                outputs = program.run(case.feed)
            except LoadFailure as failure:
                return replace(findings, problem=f"ONNX Runtime does not load it: {failure}", case=case)
            except RunFailure as failure:
                return replace(findings, problem=f"it fails on {where}, where the original ran: {failure}", case=case)
            for name in case.expected:
                found = self._compare(case, name, outputs[name], promise, findings)
                findings.comparisons.append(
                    Comparison(case.name, str(name), found.error, found.tolerance, found.largest)
                )
                if not found.passes and findings.problem is None:
                    size = (
                        f" by {found.error:.3g} (tolerance {found.tolerance:.3g})" if np.isfinite(found.error) else ""
                    )
                    findings.problem = f"output {name!r} differs{size} on {where}: {found.detail}"
                    if found.severity < _NEAR_MISS and self.settings.atol is None:
                        findings.problem += ". If this model amplifies rounding, --atol sets a wider tolerance"
                    findings.case, findings.output = case, name
        return findings

    def _compare(self, case: Case, name: str, actual: object, promise: Promise, findings: Findings) -> Deviation:
        expected, tolerance = case.expected[name], self.settings.tolerance
        found = compare(expected, actual, tolerance)
        if found.passes:
            return found
        precisions = self.reference.precisions
        outputs = [precisions.get(info.name, "") for info in self.reference.source.proto.graph.output]
        precision = precisions.get(name, coarsest(*outputs))  # a renamed output could be any of them
        found = compare(expected, actual, tolerance, precision, [each.expected.get(name) for each in self.cases])
        if found.passes:
            return found
        if tolerance == Tolerance() and found.severity < MAX_WIDENING:
            noise = rounding_noise(self.reference, self.runtime, case.feed, name)
            allowed = min(NOISE_MARGIN * noise, MAX_WIDENING * found.tolerance)
            if found.largest <= allowed:
                findings.notes.append(
                    f"on {case.name}, rounding alone moves output {name!r} by {noise:.2g}, so {allowed:.2g} was allowed"
                )
                return replace(found, error=found.largest, tolerance=allowed)
        inputs = [each for each in describe_inputs(self.reference.source.proto) if each.name in case.feed]
        at_real_tokens = compare(*without_padding(expected, actual, case.feed, inputs), tolerance, precision)
        if not at_real_tokens.passes:
            return found
        if not (self.ignores_padding or promise == SameOutputs(except_at_padding=True)):
            return replace(
                found, detail=f"{found.detail}. Only left padding or NaNs differ here; --ignore-padding allows that"
            )
        self.ignores_padding = True
        if (
            note := f"output {name!r} differs at left-padded positions or where it was NaN, and matches elsewhere"
        ) not in findings.notes:
            findings.notes.append(note)
        return at_real_tokens


def _only(values: Values, names: list[str]) -> Values:
    return {name: values[name] for name in names if name in values}


def _mapped(case: Case, promise: NewInterface) -> Case:
    def arrays(values: Values) -> Values:
        return {name: np.asarray(each) if isinstance(each, np.generic) else each for name, each in values.items()}

    try:
        return Case(case.name, arrays(promise.feed(dict(case.feed))), arrays(promise.outputs(dict(case.expected))))
    except Exception as error:  # the mappings are the user's code
        raise RefusedError(
            f"its NewInterface must map a dict to a dict, but {type(error).__name__}: {error}"
        ) from error
