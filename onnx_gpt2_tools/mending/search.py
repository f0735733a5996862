"""Mends a model for one target: find the first wrong node, try remedies until its part is right, and look again."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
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

_MAX_CULPRITS = 40  # kinds of node, since a remedy goes to all nodes of a kind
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
        whole = Culprit(Fault("", ()), None, (), ())
        mended = self._until_right(candidate, whole, self._fault(candidate, whole), _MAX_DEPTH)
        assert self._run is not None
        return mended, self._run

    def _fault(self, candidate: Candidate, goal: Culprit) -> Fault | None:
        """That of the part that ends in the goal's node, or of the whole model if it has none."""
        try:
            if goal.node is not None and set(goal.values) <= candidate.circuit.maker.keys():
                with suppress(Untestable):
                    return self._bisection.require_right(candidate.circuit, goal.values, goal.fault.cases)
            self._run = self._standard.judge(candidate.model, self._deployment)
        except Fault as fault:
            return fault
        return None

    def _until_right(self, candidate: Candidate, goal: Culprit, fault: Fault | None, depth: int) -> Candidate:
        for _ in range(_MAX_CULPRITS):
            if fault is None:
                return candidate
            culprit = self._culprit(candidate, goal, fault)
            if depth == _MAX_DEPTH:
                self._tell(f"{self._deployment.title}: mending {culprit.node or 'the model'}")
            candidate = self._past(candidate, culprit, depth)
            is_goal = culprit.values == goal.values or culprit.node is None
            fault = None if is_goal else self._fault(candidate, goal)
        raise Unmendable(culprit)

    def _culprit(self, candidate: Candidate, goal: Culprit, fault: Fault) -> Culprit:
        circuit = candidate.circuit
        if goal.node is None or not set(goal.values) <= circuit.maker.keys():
            return self._bisection.culprit(circuit, circuit.outputs, fault)
        return self._bisection.culprit(circuit, goal.values, fault)

    def _past(self, candidate: Candidate, culprit: Culprit, depth: int) -> Candidate:
        """The candidate with the culprit's part made right. Raises Unmendable."""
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
            known = set(self._bisection.right)
            self._bisection.right.clear()
            with suppress(Unmendable):
                return self._until_right(remedied, culprit, fault, depth - 1)
            self._bisection.right = known
        raise Unmendable(culprit)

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


def _gist(fault: Fault) -> str:
    """A fault's message without its numbers, which differ with any change to a model."""
    return re.sub(r"-?\d[\d.e+-]*", "", str(fault))
