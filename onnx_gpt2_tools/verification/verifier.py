"""Takes a candidate through the stages, by the contract of its promise."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from ..errors import RefusedError
from ..inputs.sources import GivenFeed, UserData
from ..promise import Promise
from ..report.record import Step, TriedFeed
from ..runtime.session import LoadFailure, Runtime
from ..storage.snapshot import Snapshot
from .background import Background
from .cases import Baseline, CaseFinder, check_informative
from .check import Check, Difference
from .contracts import contract_for
from .feeds.maker import CannotGenerate, FeedMaker
from .program import Program
from .quality.gauge import Gauge
from .settings import Settings
from .stages import STAGES
from .unknown_ops import WAY_ON, UnknownOps


class Verifier:
    """It holds what it found of the original, and nothing of any later model: each check is given its baseline."""

    def __init__(
        self,
        original: Snapshot,
        runtime: Runtime,
        settings: Settings,
        tried: list[TriedFeed],
        gauge: Gauge,
        pinned: Callable[[], Snapshot | None] = lambda: None,
    ) -> None:
        """`pinned` gives the original with the input sizes that the user asks for, in case it runs at no others."""
        self._model = original
        self._runtime = runtime
        self._settings = settings
        self._tried = tried
        self._gauge = gauge
        self._pinned = pinned
        self._unknown: UnknownOps | None = None

    def restarted(self, model: Snapshot) -> Verifier:
        """For the passes after one that gave up exactness: they must keep exactly what that one made."""
        suited = self._gauge.suited([feed.values for feed in self._gauge.given], model)
        feeds = [GivenFeed(f"given feed {number}", values) for number, values in enumerate(suited, 1)]
        only_inputs = self._settings.only_inputs and bool(feeds)
        settings = replace(self._settings, data=UserData(feeds), only_inputs=only_inputs)
        return Verifier(model, self._runtime, settings, self._tried, self._gauge)

    @cached_property
    def original(self) -> Baseline:
        """Refuses a model that cannot be verified."""
        try:
            return self._baseline()
        except LoadFailure as failure:
            refusal = f"The input model cannot be verified, because ONNX Runtime does not load it: {failure}\n{WAY_ON}"
        self._unknown = UnknownOps.of(self._model, self._runtime.known_ops())
        try:
            if self._unknown.results and not self._settings.custom_ops:
                return self._baseline()
        except (LoadFailure, RefusedError):  # what surrounds the unknown ops does not run without them
            pass
        raise RefusedError(refusal)

    def _baseline(self) -> Baseline:
        program = Program(self._runnable(self._model), self._runtime)
        finder = CaseFinder.asking(program.run, self._tried, program.source)
        maker = FeedMaker(program.source)
        cases = list(finder.given(self._settings.inputs))
        if not self._settings.only_inputs:
            try:
                cases += finder.generated(maker, required=not cases)
            except CannotGenerate:
                pinned = self._pinned()
                if pinned is None:
                    raise
                maker = FeedMaker(self._runnable(pinned))
                cases += finder.generated(maker, required=True, where=" at the sizes given")
        check_informative(cases)
        return Baseline(self._model, program, tuple(cases), maker)

    def _runnable(self, model: Snapshot) -> Snapshot:
        return self._unknown.without(model) if self._unknown else model

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Run the original while the block runs. Raises, once the block is done, if it cannot be verified."""
        finding: Background[Baseline] | None = None
        try:
            finding = Background(lambda: self.original)
            yield
            finding.result()
        finally:
            if not (finding and finding.is_done):
                self._runtime.cancel()

    def prepare(
        self,
        baseline: Baseline,
        model: Snapshot,
        promise: Promise,
        step: Step,
        strict: bool = True,
        declared: Snapshot | None = None,
    ) -> Check:
        """`strict` also holds the model to onnx's checks and to the declared dims."""
        candidate = Program(self._runnable(model), self._runtime, baseline.program)
        contract = contract_for(promise)(promise, baseline, candidate, self._settings, self._tried)
        check = Check(contract, model, declared or model, strict, step, gauge=self._gauge)
        check.coverage.whole_model = self._unknown is None
        return check

    def run(self, check: Check) -> Baseline:
        """The baseline for the next pass. Raises Difference or Unchecked."""
        check.step.coverage = check.coverage
        try:
            for stage in check.contract.stages(STAGES):
                stage(check)
        except Difference as difference:
            check.step.coverage = None
            check.contract.on_difference(str(difference), difference.case)
            raise
        return check.contract.next_baseline(check.model, check.accepted)
