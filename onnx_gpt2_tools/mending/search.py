"""Mends a model for one target: find the first wrong node, try remedies until its part is right, and look again."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import NamedTuple

import onnx_ir as ir

from ..adapters import bridge
from ..errors import RefusedError
from ..report.record import TargetRun
from ..rewriting.base import Log
from ..runtime.deployment import Deployment
from ..storage.snapshot import Snapshot
from ..verification.circuit import Circuit
from ..verification.targets.bisection import Bisection, Culprit
from ..verification.targets.crosscheck import Fault
from ..verification.targets.parts import Untestable
from ..verification.targets.standards import Standard
from ..verification.validity import without_stale_shapes
from .remedies import Remedy, precautions, remedies

_MAX_DEPTH = 3  # of remedies on top of each other for one node, as when its definition holds an op that is lacking too
_MAX_TRIES = 300  # of remedies in all, so that a hopeless search ends


class Unmendable(Exception):
    def __init__(self, culprit: Culprit) -> None:
        self.culprit = culprit


class _Declined(Exception):
    """A remedy is meant for this model, but would not be exact for it as it stands."""


@dataclass(frozen=True, eq=False)
class MendingCandidate:
    """A model, and how it was mended."""

    model: Snapshot
    changes: Counter[str] = field(default_factory=Counter)

    @cached_property
    def circuit(self) -> Circuit:
        return Circuit(self.model)


class _Attempt(NamedTuple):
    candidate: MendingCandidate
    changes_every_node: bool = False  # so that no value is known to be right in it


@dataclass
class _Setbacks:
    """Of the remedies that were tried for one culprit."""

    declined: list[Remedy] = field(default_factory=list)
    no_better: list[_Attempt] = field(default_factory=list)  # they left its fault as it was


class Mender:
    def __init__(
        self,
        standard: Standard,
        deployment: Deployment,
        to_editable: Callable[[Snapshot], ir.Model],
        tell: Callable[[str], None],
        admits: Callable[[Snapshot], bool] = lambda model: True,
    ) -> None:
        """A remedy that helps is passed over unless `admits` takes its result."""
        self._admits = admits
        self._standard = standard
        self._deployment = deployment
        self._to_editable = to_editable
        self._tell = tell
        self._bisection = Bisection(standard, deployment)
        self._tries = 0
        self._run: TargetRun | None = None

    def mend(self, candidate: MendingCandidate) -> tuple[MendingCandidate, TargetRun]:
        """The same candidate, if it is right as it is. Raises Unmendable."""
        for precaution in precautions(candidate.model):
            with suppress(_Declined):
                candidate = self._remedied(candidate, precaution) or candidate
        mended = self._until_right(candidate, None, self._fault(candidate, None), _MAX_DEPTH)
        assert self._run is not None
        return mended, self._run

    def _fault(self, candidate: MendingCandidate, goal: Culprit | None) -> Fault | None:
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

    def _until_right(
        self, candidate: MendingCandidate, goal: Culprit | None, fault: Fault | None, depth: int
    ) -> MendingCandidate:
        """Mend one node after another, in the goal's part or else in the whole model. Raises Unmendable."""
        while fault is not None:
            values = goal.values if goal and _has_part(candidate, goal) else candidate.circuit.outputs
            culprits = self._bisection.culprits(candidate.circuit, values, fault)
            candidate = self._past_any(candidate, culprits, depth)
            fault = self._fault(candidate, goal)
        return candidate

    def _past_any(self, candidate: MendingCandidate, culprits: Iterator[Culprit], depth: int) -> MendingCandidate:
        unmended = []
        for culprit in culprits:
            if depth == _MAX_DEPTH:
                self._tell(f"{self._deployment.title}: mending {culprit.node or 'the model'}")
            if mended := self._past(candidate, culprit, depth):
                return mended
            unmended.append(culprit)
        raise Unmendable(unmended[0])

    def _past(self, candidate: MendingCandidate, culprit: Culprit, depth: int) -> MendingCandidate | None:
        """The candidate with the culprit's part made right.

        A remedy that does not help may still clear the way for one that declined, as when a node must be respelt
        before the opset can be lowered. Such pairs are tried last.
        """
        setbacks = _Setbacks()
        singles = ((_Attempt(candidate), remedy) for remedy in remedies(candidate.model, culprit))
        if mended := self._first_to_help(singles, culprit, depth, setbacks):
            return mended
        pairs = product(setbacks.no_better, setbacks.declined)
        return self._first_to_help(pairs, culprit, depth, _Setbacks())

    def _first_to_help(
        self, choices: Iterable[tuple[_Attempt, Remedy]], culprit: Culprit, depth: int, setbacks: _Setbacks
    ) -> MendingCandidate | None:
        """One that makes the part right at once, or else one from which further remedies do."""
        promising = []
        for start, remedy in choices:
            try:
                remedied = self._remedied(start.candidate, remedy)
            except _Declined:
                setbacks.declined.append(remedy)
                continue
            if remedied is None:
                continue
            attempt = _Attempt(remedied, start.changes_every_node or remedy.changes_every_node)
            fault = self._fault(remedied, culprit)
            if fault is None:
                if not self._admits(remedied.model):
                    continue
                if attempt.changes_every_node:
                    self._bisection.right.clear()
                return remedied
            if _gist(fault) == _gist(culprit.fault):
                setbacks.no_better.append(attempt)
            else:  # it got further
                promising.append((remedied, fault))
        for remedied, fault in promising if depth else ():
            self._bisection.right.clear()
            with suppress(Unmendable):
                return self._until_right(remedied, culprit, fault, depth - 1)
        if promising:
            self._bisection.right.clear()
        return None

    def _remedied(self, candidate: MendingCandidate, remedy: Remedy) -> MendingCandidate | None:
        """None if the remedy finds nothing to change. Raises _Declined."""
        if self._tries >= _MAX_TRIES:
            return None
        model = self._to_editable(candidate.model)
        log = Log()
        try:
            remedy.apply(model, log)
        except RefusedError:
            raise _Declined from None
        if not log.changes:
            if log.refusals:
                raise _Declined
            return None
        self._tries += 1
        remedied, _ = without_stale_shapes(candidate.model, bridge.from_ir(model))
        return MendingCandidate(remedied, candidate.changes + log.changes)


def _has_part(candidate: MendingCandidate, culprit: Culprit) -> bool:
    """A remedy for the whole model may have renamed the culprit's values."""
    return culprit.node is not None and all(name in candidate.circuit.maker for name in culprit.values)


def _gist(fault: Fault) -> str:
    """A fault's message without its numbers, which differ with any change to a model."""
    return re.sub(r"-?\d[\d.e+-]*", "", str(fault))
