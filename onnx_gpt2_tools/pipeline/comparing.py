"""`assert_equivalent` compares two models."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Unpack

from ..adapters.sources import ModelSource, is_function, label, open_model
from ..closeness import WAY_TO_MEASURE, CloseOutputs
from ..errors import InputError, RefusedError
from ..promise import Promise, SameOutputs
from ..report import Report
from ..report.record import Step
from ..report.summary import summarise
from ..runtime.deployment import start_targets
from ..runtime.session import Runtime
from ..storage.reading import PathLike
from ..storage.snapshot import Snapshot
from ..text import listing
from ..verification.check import Difference, Unchecked
from ..verification.explain import lower_precision_hint
from ..verification.interface import frozen_weights, with_frozen
from ..verification.judges.compare import Tolerance
from ..verification.quality.gauge import Gauge
from ..verification.settings import Options, Settings
from ..verification.stages.runs import compare_optimised
from ..verification.targets.standards import Exact, WithinBudget
from ..verification.verifier import Verifier
from .failures import WAY_ON, fail, reported
from .in_targets import require_right_in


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

    `a` may also be a PyTorch module or any function, with `b` as its export. They are compared by whole runs.
    With `strict`, `b` must also keep `a`'s declared dims, and add no error to onnx's checker or shape inference.
    With `approximate` or a `budget`, `b` need only be close, and the report's step holds its `quality`.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    start = time.perf_counter()
    promise = _promise(approximate, budget)
    if is_function(a):
        from .comparing_exports import compare_with_function

        if strict:
            raise InputError("`strict` holds one graph to another, and a module or a function has none.")
        return compare_with_function(a, open_model(b, weights_in), label(b), promise, options)
    is_exact = promise.is_exact
    first = open_model(a, weights_in)
    second = open_model(b, weights_in)
    settings = Settings.read(first, **options)
    if not is_exact and settings.tolerance != Tolerance():
        raise InputError("--atol and --rtol are for exact checks. An approximate one takes a --budget.")
    with ExitStack() as stack:
        runtime = stack.enter_context(Runtime(settings.custom_ops, settings.timeout))
        deployments = start_targets(settings.targets, stack, settings.custom_ops, settings.timeout)
        step = Step(label(b), notes=list(settings.data.notes), after=summarise(second))
        report = Report(label(a), summarise(first), steps=[step])
        if not strict:
            first = _with_weights_frozen_alike(first, second, settings, step)
        gauge = Gauge(first, runtime, settings)
        verifier = Verifier(first, runtime, settings, report.feeds, gauge)
        with reported(report):
            if not (is_exact or gauge.can_measure):
                raise RefusedError(f"How close two models are can only be measured on real data. {WAY_TO_MEASURE}")
            check = verifier.prepare(verifier.original, second, promise, step, strict)
            try:
                accepted = verifier.run(check)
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
            if deployments and is_exact:
                require_right_in(deployments, second, Exact(accepted, settings), report)
            elif deployments:
                standard = WithinBudget(verifier.restarted(second).original, settings, gauge, promise.allowed_loss)
                require_right_in(deployments, second, standard, report)
    report.verdict = step.verdict = "verified"
    return report


def _promise(approximate: bool, budget: float | None) -> Promise:
    if budget is not None:
        return CloseOutputs(budget)
    return CloseOutputs() if approximate else SameOutputs()


def _with_weights_frozen_alike(first: Snapshot, second: Snapshot, settings: Settings, step: Step) -> Snapshot:
    """Not a weight that the user's own feeds replace: to lose that input is a difference."""
    fed = {name for feed in settings.inputs for name in feed.values}
    frozen = [name for name in frozen_weights(first.proto, second.proto) if name not in fed]
    if not frozen:
        return first
    step.notes.append(f"weights that the first model lists as inputs are frozen: {listing(map(repr, frozen), 3)}")
    return with_frozen(first, frozen)
