"""The pipeline's part in `--for`: it starts the targets, and takes the passes' result through one more step."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack

from ..errors import MismatchError, RefusedError, ToolError
from ..mending.fitting import Fitting
from ..mending.samples import SampleRunner
from ..promise import SameOutputs
from ..report.record import Step
from ..report.summary import summarise
from ..runtime.deployment import start_targets
from ..runtime.session import Runtime
from ..verification.settings import Settings
from ..verification.targets.standards import Exact, Standard, WithinBudget
from .applying import Applied, Edit
from .manager import Manager


class Targeting:
    def __init__(self, settings: Settings, external_data: bool | None, stack: ExitStack) -> None:
        """The runtimes last as long as `stack`. Raises InputError for one that is missing."""
        self._settings = settings
        self._deployments = start_targets(settings.targets, stack, settings.custom_ops, settings.timeout, external_data)
        # An ONNX Runtime of its own, since passes ask about samples while the verifier's is running the original.
        home = stack.enter_context(Runtime(timeout=settings.timeout))
        self.sample_runner = SampleRunner(home, self._deployments)

    def fit(self, manager: Manager, tell: Callable[[str], None]) -> None:
        """Mend the manager's model for the targets. That is verified in ONNX Runtime, like the work of any pass."""
        assert manager.checks is not None
        manager.checks.catch_up()
        start = time.perf_counter()
        step = Step(f"for {', '.join(dict.fromkeys(target.name for target in self._settings.targets))}")
        applied = Applied(None, step)
        standard = self._standard(manager)
        path = manager.report.model
        fitting = Fitting(standard, self._deployments, manager.to_editable, tell, path, manager.checks.would_accept)
        try:
            mended, runs = fitting.fit(manager.current)
        except ToolError as error:
            applied.error = error
        else:
            if mended.model is not manager.current:
                applied.edits.append(Edit(mended.model, mended.model, manager.checks.closeness or SameOutputs()))
                step.changes = dict(mended.changes)
                step.after = summarise(mended.model)
        step.seconds = time.perf_counter() - start
        try:
            manager.check(applied)
            manager.checks.catch_up()
        except MismatchError as mismatch:  # no pass of the user's is at fault
            manager.report.verdict = step.verdict = "refused"
            raise RefusedError(f"The only way that was found to mend it is not exact. {mismatch}") from None
        manager.report.targets = runs

    def _standard(self, manager: Manager) -> Standard:
        checks = manager.checks
        assert checks is not None and manager.gauge is not None
        if checks.closeness:
            return WithinBudget(checks.baseline, self._settings, manager.gauge, checks.closeness.allowed_loss)
        return Exact(checks.baseline, self._settings)
