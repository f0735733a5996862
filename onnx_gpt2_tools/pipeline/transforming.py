"""`transform` applies passes one after another, and verifies each."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Unpack

from ..adapters import bridge
from ..adapters.sources import ModelSource, label, open_model
from ..errors import InputError
from ..passes.registry import Pipeline, parse
from ..report import Report
from ..report.summary import summarise
from ..rewriting.base import Log, Pass
from ..runtime.session import Runtime
from ..runtime.stand_by import WithStandBy
from ..storage import writing
from ..storage.held import HeldModel
from ..storage.reading import PathLike
from ..storage.snapshot import Snapshot
from ..verification.quality.gauge import Gauge
from ..verification.settings import Options, Settings
from ..verification.verifier import Verifier
from .checking import Checks
from .editing import editable
from .failures import reported
from .manager import Manager
from .needs import further_needs


class Result(HeldModel):
    """A transformed model. Any call takes it as a model."""

    def __init__(self, snapshot: Snapshot, report: Report) -> None:
        self._snapshot = snapshot
        self.report = report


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
    """Apply `passes` to a copy of `model`, and check that each one leaves the model behaving as it did.

    With `output`, the result is saved as by `Result.save`, but sooner: it is written while the checks run.
    Raises MismatchError if a pass broke the model, InputError for bad usage or a bad file, and RefusedError if the
    model cannot be converted or verified.
    """
    pipeline = parse(passes)
    original = open_model(model)
    bridge.check_editable(original)
    if output is not None:
        writing.check_target(Path(output), original.origin)
    settings = Settings.read(original, **options)
    source = model if isinstance(model, HeldModel) else original.origin.path or model
    report = Report(label(source), summarise(original))
    check_targets_are_verified(settings, verify)
    numbers = itertools.count(1)

    def announce(pass_: Pass) -> None:
        progress(f"[{next(numbers)}/{len(pipeline)}] {pass_}")

    with ExitStack() as stack:
        runs_models = verify or any(pass_.measures for pass_ in pipeline)
        kind = WithStandBy if pipeline[0].mends_types else Runtime
        runtime = stack.enter_context(kind(settings.custom_ops, settings.timeout)) if runs_models else None
        targeting = None
        to_editable = partial(editable, timeout=settings.timeout)
        if settings.targets:
            from .targeting import Targeting  # slow to import, with all the passes that it may try

            targeting = Targeting(settings, external_data, stack)
            to_editable = partial(to_editable, targets=targeting.sample_runner)
        manager = Manager(original, report, to_editable, announce)
        if runtime:
            manager.gauge = Gauge(original, runtime, settings, progress)
            if verify:
                pinned = partial(_pinned, original, pipeline)
                verifier = Verifier(original, runtime, settings, report.feeds, manager.gauge, pinned)
                manager.checks = Checks(verifier, manager.gauge, report, to_editable)
        file = stack.enter_context(writing.Output(Path(output), external_data)) if output is not None else None
        with reported(report):
            manager.run(pipeline, file)
            if targeting:
                targeting.fit(manager, progress)
            if manager.checks:
                manager.checks.finish()
        result = manager.current
        if file:
            file.commit(result)
    report.steps[0].notes[:0] = settings.data.notes
    if needs := further_needs(original, result):
        report.steps[-1].notes.append(needs)
    report.verdict = "verified" if verify else "unverified"
    return Result(result, report)


def check_targets_are_verified(settings: Settings, verify: bool) -> None:
    if settings.targets and not verify:
        raise InputError("--for verifies the result in its target, so it cannot go with --no-verify.")


def _pinned(original: Snapshot, pipeline: Sequence[Pass]) -> Snapshot | None:
    """The original, with the input sizes that the pipeline fixes."""
    pins = [pass_ for pass_ in pipeline if pass_.pins_sizes]
    if not pins:
        return None
    model = bridge.to_ir(original)
    for pass_ in pins:
        pass_.apply(model, Log())
    return bridge.from_ir(model)
