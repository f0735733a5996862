"""`inspect --for`: whether a model is right in each target as it is, and if not, at which node."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from ..errors import RefusedError
from ..report.record import TargetRun
from ..runtime.deployment import Deployment, start_targets
from ..runtime.session import Runtime
from ..runtime.target import Target
from ..storage.snapshot import Snapshot
from ..verification.quality.gauge import Gauge
from ..verification.settings import Settings
from ..verification.targets.standards import Exact
from ..verification.targets.trial import try_as_it_is
from ..verification.verifier import Verifier


@dataclass(frozen=True)
class InTarget:
    target: str
    runtime: str  # with its version
    is_right: bool | None  # None if it could not be tried
    node: str | None  # the first at which it fails or goes wrong
    text: str


def try_in_targets(model: Snapshot, targets: Sequence[Target], is_damaged: bool) -> list[InTarget]:
    settings = Settings()
    with ExitStack() as stack:
        deployments = start_targets(targets, stack)
        if is_damaged:
            return [_untried(deployment, "the file is damaged.") for deployment in deployments]
        runtime = stack.enter_context(Runtime())
        try:
            baseline = Verifier(model, runtime, settings, [], Gauge(model, runtime, settings)).original
        except RefusedError:
            reason = "ONNX Runtime gives no answers to compare with."
            return [_untried(deployment, reason) for deployment in deployments]
        standard = Exact(baseline, settings)
        return [_tried(model, standard, deployment) for deployment in deployments]


def _tried(model: Snapshot, standard: Exact, deployment: Deployment) -> InTarget:
    target = str(deployment.target)
    outcome = try_as_it_is(model, standard, deployment)
    if isinstance(outcome, TargetRun):
        text = " ".join([str(outcome), *(f"Note: {note}." for note in outcome.notes)])
        return InTarget(target, deployment.title, True, None, text)
    node = str(outcome.node) if outcome.node else None
    return InTarget(target, deployment.title, False, node, f"It is not right in {deployment.title}. {outcome}")


def _untried(deployment: Deployment, reason: str) -> InTarget:
    text = f"It was not tried in {deployment.title}, since {reason}"
    return InTarget(str(deployment.target), deployment.title, None, None, text)
