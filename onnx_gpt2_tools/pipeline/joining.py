"""`join` makes one model of two, and verifies it against running them in turn."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import onnx_ir as ir

from ..adapters import bridge
from ..adapters.sources import ModelSource, label, open_model
from ..errors import RefusedError, ToolError
from ..graph.editor import require_ir_version
from ..passes.joining import Part
from ..passes.joining.fitting import fit
from ..passes.joining.merging import merge
from ..passes.joining.versions import OpsetConversion, align_other_domains, to_one_opset
from ..passes.joining.wiring import Connect, Links, read_links, wire
from ..promise import InTurn, Values
from ..report import Report
from ..report.record import Step
from ..report.summary import summarise
from ..rewriting.base import Log, Pass
from ..runtime.session import Runtime
from ..storage import writing
from ..storage.reading import PathLike
from ..storage.snapshot import Snapshot
from ..verification import in_turn
from ..verification.check import Difference, Unchecked
from ..verification.settings import Options, Settings
from ..verification.validity import without_stale_shapes
from .applying import logged
from .comparing import assert_equivalent
from .editing import without_cycle_collection
from .failures import WAY_ON, fail, reported
from .transforming import Result, check_targets_are_verified, transform


def join(
    a: ModelSource,
    b: ModelSource,
    *,
    connect: Connect = (),
    output: PathLike | None = None,
    external_data: bool | None = None,
    verify: bool = True,
    progress: Callable[[str], None] = lambda message: None,
    **options: Unpack[Options],
) -> Result:
    """One model that feeds the outputs of `a` to `b`, checked against running the two in turn.

    An output feeds the input that `connect` maps it to, else the one of its name, else the only one there is. An input
    of both models is fed once. Other inputs of `b` stay inputs, and other outputs of `a` come after those of `b`.
    `inputs` are feeds of the joined model. The other arguments, and the errors, are those of `transform`.
    """
    start = time.perf_counter()
    links = read_links(connect or ())
    models = [open_model(a), open_model(b)]
    labels = _labels(models)
    for model in models:
        bridge.check_editable(model)
        if output is not None:
            writing.check_target(Path(output), model.origin)
    step = Step("join")
    report = Report(" + ".join(label(model.origin.path or model) for model in models), summarise(models[0]))
    report.steps.append(step)

    with ExitStack() as stack, reported(report):
        progress(f"Joining {labels[0]} and {labels[1]}")
        with logged(step) as log, without_cycle_collection():
            joined = _join(models, labels, links, log, keep_parts=verify)
        result = joined.model
        step.after = summarise(result)
        settings = Settings.read(result, **options)
        check_targets_are_verified(settings, verify)
        step.notes[:0] = settings.data.notes
        file = stack.enter_context(writing.Output(Path(output), external_data)) if output is not None else None
        if file and not settings.targets:
            file.begin(result)
        if verify:
            ends = (joined.wiring.first, joined.wiring.second)
            _verify(joined, list(map(in_turn.OriginalPart, labels, models, ends)), settings, report, progress)
        step.verdict = "verified" if verify else "unverified"
        step.seconds = time.perf_counter() - start - sum(other.seconds for other in report.steps[:-1])
        if settings.targets:
            progress("Trying it in its targets")
            result = _fit_targets(result, settings, report, external_data=external_data, **options)
        if file:
            file.commit(result)
    report.verdict = step.verdict
    return Result(result, report)


def _labels(models: list[Snapshot]) -> list[str]:
    """The files' names, if those tell the two apart."""
    names = [Path(model.origin.address or model.origin.path or "").name for model in models]
    return names if all(names) and names[0] != names[1] else ["A", "B"]


@dataclass
class _Joined:
    model: Snapshot
    wiring: InTurn
    parts: list[Snapshot]  # just before they were merged
    converted: tuple[int, Snapshot] | None  # which of the two changed its opset, and that one right afterwards


def _join(models: list[Snapshot], labels: list[str], links: Links, log: Log, keep_parts: bool) -> _Joined:
    parts = [Part(name, bridge.to_ir(model)) for name, model in zip(labels, models)]
    for part in parts:
        require_ir_version(part.model, 4)  # before it, every weight is listed as an input
    wiring = wire(parts[0], parts[1], links, log)
    converted = None
    if conversion := to_one_opset(parts):
        _log_conversion(conversion, log)
        parts[conversion.which] = conversion.part
        if keep_parts:
            converted = conversion.which, bridge.from_ir(conversion.part.model)
    first, second = parts
    align_other_domains(first, second, log)
    fit(first, second, wiring, log)
    snapshots = [bridge.from_ir(part.model) for part in parts] if keep_parts else []
    merge(first.model, second.model, wiring, log)
    merged = bridge.from_ir(first.model)
    # Where the second model declared inner dims wrongly, the first may now let inference see that.
    merged, _ = without_stale_shapes(merged, merged)
    origin = models[0].origin.joined(models[1].origin)
    return _Joined(merged.stored_in(merged.files, origin), wiring, snapshots, converted)


def _log_conversion(conversion: OpsetConversion, log: Log) -> None:
    for what, count in conversion.log.changes.items():
        log.changed(f"{what} in {conversion.part.label}", count)
    log.notes += conversion.log.notes


def _verify(
    joined: _Joined,
    originals: list[in_turn.OriginalPart],
    settings: Settings,
    report: Report,
    tell: Callable[[str], None],
) -> None:
    tell("Running the two in turn")
    with Runtime(settings.custom_ops, settings.timeout) as runtime:
        both = in_turn.TwoInTurn(joined.model, originals, joined.wiring, runtime)
        check = in_turn.prepare(both, joined.wiring, settings, report.feeds, report.steps[-1])
        try:
            in_turn.verify(check, joined.parts)
        except Difference as difference:
            fail(report, "The joined model differs from the two in turn", difference, check)
        except Unchecked as unchecked:
            raise RefusedError(f"The join cannot be verified: {unchecked}\n{WAY_ON}") from None
        if joined.converted is None or settings.only_inputs:
            return
        index, converted = joined.converted
        # The user's feeds, and one more: the model may run on none that are generated for it alone.
        feeds = [both.feed_of(index, case.feed) for case in check.cases[: len(settings.inputs) + 1]]
    tell(f"Checking the change of opset in {originals[index].label}")
    _verify_conversion(originals[index], converted, feeds, settings, report)


def _verify_conversion(
    original: in_turn.OriginalPart, converted: Snapshot, feeds: list[Values], settings: Settings, report: Report
) -> None:
    """Runs of the whole may not reach a rewritten node, so each is also tried as after any pass."""
    name = f"opset{summarise(converted).opset} of {original.label}"
    try:
        own = assert_equivalent(original.model, converted, inputs=feeds, **_judging(settings))
    except ToolError as error:
        error.args = (f"{name}: {error}",)
        report.verdict = report.steps[-1].verdict = error.report.verdict if error.report else "refused"
        raise
    own.steps[0].name = name
    report.steps[:0] = own.steps


def _judging(settings: Settings) -> dict[str, Any]:
    names = ("only_inputs", "rtol", "atol", "custom_ops", "timeout", "ignore_padding")
    return {name: getattr(settings, name) for name in names}


class _AsItIs(Pass):
    def apply(self, model: ir.Model, log: Log) -> None:
        pass


def _fit_targets(model: Snapshot, settings: Settings, report: Report, **options: Any) -> Snapshot:
    """Mend the verified model for them, as after a pipeline that changes nothing."""
    feeds = [feed.values for feed in settings.inputs]  # the user's source may have been used up
    options.update(inputs=feeds, tokenizer=None)
    mended = transform(model, _AsItIs(), **options)
    report.steps += mended.report.steps[1:]
    report.targets = mended.report.targets
    return open_model(mended)
