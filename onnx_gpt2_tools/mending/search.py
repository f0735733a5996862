"""Mends a model for one target: find the first wrong node, try remedies until its part is right, and look again."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import onnx_ir as ir

from ..adapters import bridge
from ..errors import RefusedError
from ..report.record import TargetRun
from ..rewriting.base import Log
from ..runtime.deployment import Deployment
from ..storage.snapshot import Snapshot
from ..verification.circuit import Circuit
from ..verification.targets.bisection import Bisection, Culprit, Untestable
from ..verification.targets.crosscheck import Fault
from ..verification.targets.standards import Standard
from ..verification.validity import without_stale_shapes
from .remedies import Remedy, remedies

_MAX_DEPTH = 3  # of remedies on top of each other for one node, as when its definition holds an op that is lacking too
_MAX_TRIES = 300  # of remedies in all, so that a hopeless search ends


class Unmendable(Exception):
    def __init__(self, culprit: Culprit) -> None:
        self.culprit = culprit


@dataclass(frozen=True, eq=False)
class Candidate:
    """A model, and how it was mended."""

    model: Snapshot
    changes: Counter[str] = field(default_factory=Counter)

    @cached_property
    def circuit(self) -> Circuit:
        return Circuit(self.model)


class Mender:
    def __init__(
        self,
        standard: Standard,
        deployment: Deployment,
        to_editable: Callable[[Snapshot], ir.Model],
        tell: Callable[[str], None],
    ) -> None:
        self._standard = standard
        self._deployment = deployment
        self._to_editable = to_editable
        self._tell = tell
        self._bisection = Bisection(standard, deployment)
        self._tries = 0
        self._run: TargetRun | None = None

    def mend(self, candidate: Candidate) -> tuple[Candidate, TargetRun]:
        """The same candidate, if it is right as it is. Raises Unmendable."""
        mended = self._until_right(candidate, None, self._fault(candidate, None), _MAX_DEPTH)
        assert self._run is not None
        return mended, self._run

    def _fault(self, candidate: Candidate, goal: Culprit | None) -> Fault | None:
        """That of the goal's part, or else of the whole model."""
        try:
            if goal and _has_part(candidate, goal):
                with suppress(Untestable):
                    self._bisection.require_right(candidate.circuit, goal.values, goal.fault.cases, goal.share)
                    return None
            self._run = self._standard.judge(candidate.model, self._deployment)
        except Fault as fault:
            return fault
        return None

    def _until_right(self, candidate: Candidate, goal: Culprit | None, fault: Fault | None, depth: int) -> Candidate:
        """Mend one node after another, in the goal's part or else in the whole model. Raises Unmendable."""
        while fault is not None:
            values = goal.values if goal and _has_part(candidate, goal) else candidate.circuit.outputs
            culprits = self._bisection.culprits(candidate.circuit, values, fault)
            try:
                candidate = self._past_any(candidate, culprits, depth)
            except Unmendable:
                if goal or fault.has_run or not self._standard.excuse_short_feeds(candidate.model, self._deployment):
                    raise
            fault = self._fault(candidate, goal)
        return candidate

    def _past_any(self, candidate: Candidate, culprits: Iterator[Culprit], depth: int) -> Candidate:
        unmended = []
        for culprit in culprits:
            if depth == _MAX_DEPTH:
                self._tell(f"{self._deployment.title}: mending {culprit.node or 'the model'}")
            if mended := self._past(candidate, culprit, depth):
                return mended
            unmended.append(culprit)
        raise Unmendable(unmended[0])

    def _past(self, candidate: Candidate, culprit: Culprit, depth: int) -> Candidate | None:
        """The candidate with the culprit's part made right."""
        promising = []
        for remedy in remedies(candidate.model, culprit):
            remedied = self._remedied(candidate, remedy)
            if remedied is None:
                continue
            fault = self._fault(remedied, culprit)
            if fault is None:
                if remedy.changes_every_node:
                    self._bisection.right.clear()
                return remedied
            if _gist(fault) != _gist(culprit.fault):  # it got further
                promising.append((remedied, fault))
        for remedied, fault in promising if depth else ():
            self._bisection.right.clear()
            with suppress(Unmendable):
                return self._until_right(remedied, culprit, fault, depth - 1)
        if promising:
            self._bisection.right.clear()
        return None

    def _remedied(self, candidate: Candidate, remedy: Remedy) -> Candidate | None:
        """None if the remedy does not apply."""
        if self._tries >= _MAX_TRIES:
            return None
        model = self._to_editable(candidate.model)
        log = Log()
        try:
            remedy.apply(model, log)
        except RefusedError:
            return None
        if not log.changes:
            return None
        self._tries += 1
        remedied, _ = without_stale_shapes(candidate.model, bridge.from_ir(model))
        return Candidate(remedied, candidate.changes + log.changes)


def _has_part(candidate: Candidate, culprit: Culprit) -> bool:
    """A remedy for the whole model may have renamed the culprit's values."""
    return culprit.node is not None and all(name in candidate.circuit.maker for name in culprit.values)


def _gist(fault: Fault) -> str:
    """A fault's message without its numbers, which differ with any change to a model."""
    return re.sub(r"-?\d[\d.e+-]*", "", str(fault))
