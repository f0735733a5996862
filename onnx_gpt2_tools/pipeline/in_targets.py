"""The last step of `assert_equivalent`, if it names other runtimes."""

from __future__ import annotations

from collections.abc import Sequence

from ..errors import MismatchError
from ..report import Report
from ..report.record import TargetRun
from ..runtime.deployment import Deployment
from ..storage.snapshot import Snapshot
from ..verification.targets.standards import Standard
from ..verification.targets.trial import try_as_it_is


def require_right_in(deployments: Sequence[Deployment], model: Snapshot, standard: Standard, report: Report) -> None:
    for deployment in deployments:
        outcome = try_as_it_is(model, standard, deployment)
        if not isinstance(outcome, TargetRun):
            report.verdict = report.steps[-1].verdict = "different"
            raise MismatchError(f"The models agree in ONNX Runtime, but not in {deployment.title}. {outcome}")
        report.targets.append(outcome)
