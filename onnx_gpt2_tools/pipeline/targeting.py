"""The pipeline's part in `--for`: it starts the targets, and takes the passes' result through one more step."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from ..errors import MismatchError, RefusedError, ToolError
from ..mending.samples import Samples
from ..promise import SameOutputs
from ..report.record import Step
from ..report.summary import summarise
from ..runtime.deployment import Deployment
from ..runtime.session import Runtime
from ..verification.settings import Settings
from .applying import Applied, Edit
from .manager import Manager


def start_targets(settings: Settings, stack: ExitStack, external_data: bool | None = None) -> list[Deployment]:
    """Raises InputError for one that is missing."""
    starting = [Deployment(target, settings.custom_ops, settings.timeout, external_data) for target in settings.targets]
    return [stack.enter_context(deployment) for deployment in starting]


def sampler(settings: Settings, stack: ExitStack, deployments: Sequence[Deployment]) -> Samples | None:
    """It has an ONNX Runtime of its own, since passes ask it while the verifier's is running the original."""
    if not deployments:
        return None
    return Samples(stack.enter_context(Runtime(timeout=settings.timeout)), deployments)


def fit_to_targets(
    manager: Manager, deployments: Sequence[Deployment], settings: Settings, tell: Callable[[str], None]
) -> None:
    """What is mended for them is verified in ONNX Runtime like any pass."""
    from ..mending.fitting import Fitting  # with all the passes that it tries, which few other runs need

    checks = manager.checks
    assert checks is not None
    start = time.perf_counter()
    step = Step(f"for {', '.join(deployment.target.name for deployment in deployments)}")
    applied = Applied(None, step)
    fitting = Fitting(checks.standard(settings), deployments, manager.to_editable, tell, manager.report.model)
    try:
        mended, runs = fitting.fit(manager.current)
    except ToolError as error:
        applied.error = error
    else:
        if mended.model is not manager.current:
            applied.edits.append(Edit(mended.model, mended.model, checks.closeness or SameOutputs()))
            step.changes = dict(mended.changes)
            step.after = summarise(mended.model)
    step.seconds = time.perf_counter() - start
    try:
        manager.check(applied)
    except MismatchError as mismatch:  # no pass of the user's is at fault
        manager.report.verdict = step.verdict = "refused"
        raise RefusedError(f"The only way that was found to mend it is not exact. {mismatch}") from None
    manager.report.targets = runs
