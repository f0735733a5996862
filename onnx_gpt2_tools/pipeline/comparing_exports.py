"""`assert_equivalent`, where the first is no model but a PyTorch module or a function."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

from .. import protos
from ..adapters.functions import FunctionReference
from ..adapters.pytorch import random_state_kept
from ..closeness import WAY_TO_MEASURE
from ..errors import InputError, MismatchError, RefusedError
from ..promise import Promise
from ..protos.random_ops import DropoutSettings
from ..report import Report
from ..report.record import Coverage, Step, TriedFeed
from ..report.summary import summarise
from ..runtime.deployment import start_targets
from ..runtime.process import RunFailure
from ..runtime.session import LoadFailure, Runtime
from ..storage.snapshot import Snapshot
from ..text import listing
from ..verification.cases import Baseline, Case, CaseFinder
from ..verification.check import Difference
from ..verification.export_feeds import generated_cases
from ..verification.exports import ExportCheck, is_repeatable, sizes_tried
from ..verification.feeds.maker import CannotGenerate, Feed, FeedMaker
from ..verification.judges.compare import Tolerance, is_all_nan
from ..verification.program import Program
from ..verification.quality.gauge import Gauge
from ..verification.randomness import has_generators, inventory
from ..verification.settings import Options, Settings
from ..verification.targets.standards import Exact
from .failures import reported
from .in_targets import require_right_in

_GIVE_INPUTS = "Give feeds that it runs on as `inputs`."


def compare_with_function(
    function: Callable[..., Any], export: Snapshot, label: str, promise: Promise, options: Options
) -> Report:
    start = time.perf_counter()
    reference = FunctionReference(function, export.proto)
    step = Step(label, after=summarise(export))
    report = Report(reference.name, summarise(export), steps=[step])
    with ExitStack() as stack:
        stack.enter_context(random_state_kept(reference.device))  # a loader that shuffles draws too
        settings = Settings.read(export, aliases=reference.aliases, **options)
        if not promise.is_exact and (settings.tolerance != Tolerance() or settings.targets):
            raise InputError("An approximate check against a function takes a budget, and no rtol, atol or targets.")
        runtime = stack.enter_context(Runtime(settings.custom_ops, settings.timeout))
        deployments = start_targets(settings.targets, stack, settings.custom_ops, settings.timeout)
        stack.enter_context(reported(report))
        step.notes += settings.data.notes
        program = _loaded(export, runtime)
        if promise.is_exact:
            baseline = _compare(reference, program, settings, report)
            require_right_in(deployments, export, Exact(baseline, settings), report)
        else:
            _measure(reference, program, settings, promise.allowed_loss, report)
    if reference.unused:
        step.notes.append(f"the export has no output for these parts of the result: {listing(reference.unused)}")
    step.seconds = time.perf_counter() - start
    report.verdict = step.verdict = "verified"
    return report


def _loaded(export: Snapshot, runtime: Runtime) -> Program:
    if has_generators(export):
        raise RefusedError("The export cannot be verified: it has random ops, which draw otherwise than the reference.")
    program = Program(export, runtime)
    try:
        runtime.session(program.repeatable)
    except LoadFailure as failure:
        raise RefusedError(f"The export cannot be verified, because ONNX Runtime does not load it: {failure}") from None
    return program


def _compare(reference: FunctionReference, program: Program, settings: Settings, report: Report) -> Baseline:
    step = report.steps[0]
    maker = FeedMaker(program.source)
    cases = _given_cases(reference, settings, report.feeds)
    if not settings.only_inputs:
        cases += _generated_cases(reference, maker, report, are_required=not cases)
    for name in cases[0].expected:
        if all(is_all_nan(case.expected[name]) for case in cases):
            raise RefusedError(f"The export cannot be verified: the reference's {name!r} is all NaN on every feed.")
    check = ExportCheck(program, maker, cases, settings.tolerance, reference.float_types)
    try:
        check.run(step)
    except Difference as difference:
        if not is_repeatable(reference, difference.case):
            raise RefusedError(
                f"The export cannot be verified: {reference.call} gives other answers each time that it is called."
            ) from None
        hints = [
            check.sizes_hint(difference.case, reference, not settings.only_inputs),
            *_likely_causes(program.source, difference.case, check),
        ]
        _fail(report, reference, str(difference), hints)
    step.coverage = Coverage(only_inputs=settings.only_inputs, whole_runs=len(cases))
    step.notes.append(f"compared with {reference.call} at these sizes only: {sizes_tried(maker, cases)}")
    return Baseline(program.source, program, tuple(cases), maker)


def _given_cases(reference: FunctionReference, settings: Settings, tried: list[TriedFeed]) -> list[Case]:
    finder = CaseFinder.asking(reference, tried)
    cases = []
    for name, values in settings.inputs:
        try:
            cases.append(finder.case(name, Feed(values)))
        except RunFailure as failure:
            message = f"The export cannot be verified: on {name}, {reference.call} raised {failure}"
            raise RefusedError(message) from reference.last_error
        finder.record(cases[-1])
    return cases


def _generated_cases(reference: FunctionReference, maker: FeedMaker, report: Report, are_required: bool) -> list[Case]:
    try:
        cases = generated_cases(maker, CaseFinder.asking(reference, report.feeds))
    except CannotGenerate:
        if are_required:
            raise
        cases = []
    if cases:
        return cases
    if are_required:
        first = next((feed.rejected for feed in report.feeds if feed.rejected), "none could be made")
        raise RefusedError(
            f"The export cannot be verified, because {reference.call} runs on none of the generated feeds. "
            f"On the first: {first}\n{_GIVE_INPUTS}"
        ) from reference.last_error
    report.steps[0].notes.append("the reference ran on none of the generated feeds, so only the given ones were judged")
    return []


def _likely_causes(export: Snapshot, failed: Case, check: ExportCheck) -> list[str]:
    causes = list(_pinned_dims(export, failed))
    if any(isinstance(op, DropoutSettings) and not op.switchable for op in inventory(export)):
        causes.append("It has dropout in training mode. Export the module after `.eval()`.")
    if check.has_lower_precision:
        causes.append("It computes in a lower precision. To measure how close it is, give `approximate=True`.")
    return causes


def _pinned_dims(export: Snapshot, failed: Case) -> Sequence[str]:
    for info in export.proto.graph.input:
        shape = getattr(failed.feed.get(info.name), "shape", ())
        for axis, (dim, size) in enumerate(zip(protos.dims(info.type) or (), shape)):
            if isinstance(dim, int) and dim != size:
                return [f"It has baked in a length of {dim} on axis {axis} of {info.name!r}, and this feed has {size}."]
    return []


def _measure(reference: FunctionReference, program: Program, settings: Settings, budget: float, report: Report) -> None:
    """On the user's feeds alone, since no loss is measured on noise."""
    if not settings.inputs:
        raise RefusedError(f"How close an export is can only be measured on real data. {WAY_TO_MEASURE}")
    gauge = Gauge(program.source, program.runtime, settings)
    gauge.require_data()
    runs = [case.runs[0] for case in _given_cases(reference, settings, report.feeds)]
    try:
        quality, _ = gauge.measure(program.source, runs, budget)
    except RunFailure as failure:
        _fail(report, reference, f"it fails on a given feed, where the reference ran: {failure}", [])
    quality.feeds = "given"
    report.steps[0].quality = quality
    if not quality.loss <= budget:
        worst = quality.outputs[0]
        problem = worst.problem or f"is over the budget, with {worst}: {quality}"
        _fail(report, reference, f"output {worst.output!r} {problem}", [])


def _fail(report: Report, reference: FunctionReference, problem: str, hints: Sequence[str]) -> NoReturn:
    report.verdict = report.steps[0].verdict = "different"
    lines = [f"The export differs from {reference.call}: {problem}", *filter(None, hints)]
    raise MismatchError("\n".join(lines)) from None
