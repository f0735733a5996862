"""Runs one model in a target, and compares its outputs with those of ONNX Runtime."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

from ... import ops
from ...promise import Values
from ...runtime.deployment import Deployment
from ...runtime.process import RunFailure
from ...runtime.session import LoadFailure, Runtime
from ...signature.roles import Input, describe_inputs
from ...storage.snapshot import Snapshot
from ..cases import Case, Run
from ..check import describe_deviation, moved, output_precisions, where
from ..circuit import Circuit
from ..judges import Judge, Observation, judge, within_rounding, without_overflow
from ..judges.compare import Deviation, Tolerance, Yardstick
from ..judges.padding import AtRealTokens
from ..judges.rounding import LAST_BITS_OF_ONE, Nudged
from ..program import Program
from ..randomness import has_generators, repeatable
from .draws import without_spread
from .overlaps import ON_A_THRESHOLD

# Errors are given as a share of an output's scale. Each runtime approximates Exp and Erf, and orders sums, in its own
# way. That is worth less for one op than the 1.5e-4 between Gelu's two forms, which must be told apart.
FOR_ONE_NODE = 3e-5
_FOR_ANY_MODEL = 5e-4
# Nudges move each result by its last bits. A sum of thousands of terms, taken in another order, moves by more.
REORDERED_SUMS = 8
# Lowered tensors may differ by a few steps of 8 bits. No rounding, and nearly every fault, is larger.
GROSS = 3e-2
_PASSING_ON = ops.MOVES | ops.CASTS


def exact_share(model: Snapshot) -> float:
    """The error that an exact model may have in a target. Independent errors add up as the root of their number."""
    nodes = sum(model.census.ops.values())
    return min(FOR_ONE_NODE * math.sqrt(nodes), _FOR_ANY_MODEL)


class Fault(Exception):
    """A target refuses a model, crashes on it or gets it wrong. Run in this order, `cases` show it."""

    def __init__(self, problem: str, cases: Sequence[Case], has_run: bool = True) -> None:
        super().__init__(problem)
        self.has_run = has_run
        self.cases = tuple(cases)


@contextmanager
def failures_as_faults(cases: Sequence[Case]) -> Iterator[None]:
    """For a run of the last of these cases."""
    try:
        yield
    except LoadFailure as failure:
        raise Fault(f"it does not load: {failure}", cases, has_run=False) from None
    except RunFailure as failure:
        raise Fault(f"it fails on {where(cases[-1])}: {failure}", cases, has_run=False) from None


def showing(cases: Sequence[Case], failed: Case) -> list[Case]:
    """The first run may leave a runtime set up for its own sizes, so it is needed to show a later failure."""
    return [failed] if failed is cases[0] else [cases[0], failed]


def run_case(model: Snapshot, case: Case, deployment: Deployment) -> Iterator[tuple[Values, Values]]:
    """The feed and the outputs of each of its runs. Raises RunFailure."""
    outputs: Values = {}
    for run in case.runs:
        feed = run.feed_after(outputs)
        outputs = deployment.run(model, feed)
        yield feed, outputs


def require_runs(model: Snapshot, cases: Sequence[Case], deployment: Deployment) -> None:
    """Raises Fault."""
    for case in cases:
        with failures_as_faults(showing(cases, case)):
            list(run_case(model, case, deployment))


@dataclass
class Crosscheck:
    model: Snapshot
    home: Runtime
    share: float  # the error that is allowed, if the model's own precision allows no more
    tolerance: Tolerance = field(default_factory=Tolerance)  # the user's, which replaces it

    def __post_init__(self) -> None:
        self.largest_error = 0.0  # of those that needed no excuse
        self._excused: dict[str, float] = {}  # the largest error for each excuse
        # No two runtimes draw alike, so what is compared is the model with its randomness taken out.
        self._steady = repeatable(without_spread(self.model))
        self._at_home = Program(self._steady, self.home, made_repeatable=True)

    def answered(self, case: Case) -> Case:
        """The case with ONNX Runtime's answers for this very model. Raises RunFailure."""
        inputs = {info.name for info in self.model.proto.graph.input}
        feed = {name: value for name, value in case.feed.items() if name in inputs}
        return replace(case, runs=(Run(feed, self._at_home.run(feed)),))

    def require_agreement(self, cases: Sequence[Case], deployment: Deployment) -> None:
        """Raises Fault."""
        if self._steady is not self.model:
            require_runs(self.model, cases, deployment)
        if has_generators(self.model):
            cases = [self.answered(case) for case in cases]
        for case in cases:
            with failures_as_faults(showing(cases, case)):
                results = list(run_case(self._steady, case, deployment))
            for run, (feed, outputs) in zip(case.runs, results):
                for name, found in self._deviations(feed, run.expected, outputs, cases, self._judges(case)):
                    if not found.passes:
                        raise Fault(describe_deviation(name, found, case), showing(cases, case))
                    self._record(found)

    def _record(self, found: Deviation) -> None:
        if found.note:
            self._excused[found.note] = max(self._excused.get(found.note, 0.0), found.largest)
        else:
            self.largest_error = max(self.largest_error, found.largest)

    @property
    def notes(self) -> list[str]:
        notes = [f"on some feeds, {note} (errors of up to {error:.2g})" for note, error in self._excused.items()]
        if has_generators(self.model):
            notes.append("its random ops ran, but outputs were compared with each draw fixed near its mean")
        return notes

    def _judges(self, case: Case) -> list[Judge]:
        if case.name == ON_A_THRESHOLD:  # any nudge would move it off, and so excuse what it is there to show
            return []
        # What a model gives at a left-padded token has no meaning, and fused attention gives something else.
        return [within_rounding, AtRealTokens(self._inputs, allowed=True)]

    def _deviations(
        self, feed: Values, expected: Values, outputs: Values, cases: Sequence[Case], judges: list[Judge]
    ) -> Iterator[tuple[str, Deviation]]:
        nudged = cache(partial(self._nudged_answers, feed, expected))
        for name, value in expected.items():
            peers = [case.expected.get(name) for case in cases]
            floor = LAST_BITS_OF_ONE if name in self._recurrent_states else 0.0
            precision = self._precisions.get(name, "")
            yardstick = Yardstick(self.tolerance, precision, peers, floor=floor, least_share=self.share)
            seen = Observation(feed, name, value, outputs.get(name), yardstick, partial(_column, nudged, name))
            yield name, judge(without_overflow(seen), judges)

    def _nudged_answers(self, feed: Values, expected: Values) -> list[Values]:
        """The expected outputs, moved as far as a target's rounding may move them. Some feeds amplify it greatly."""
        try:
            exact = self._at_home.run(feed)
        except RunFailure:
            return []
        # Narrower floats are summed in float32, so their last bits are the larger error already.
        factors = {name: REORDERED_SUMS if self._precisions.get(name) == "float32" else 1 for name in expected}
        return [
            {name: moved(value, exact.get(name), answer.get(name), factors[name]) for name, value in expected.items()}
            for answer in self._nudged.answers(lambda run: run(feed))
        ]

    @cached_property
    def _inputs(self) -> list[Input]:
        return describe_inputs(self.model.proto)

    @cached_property
    def _precisions(self) -> dict[str, str]:
        return output_precisions(self._at_home.circuit)

    @cached_property
    def _recurrent_states(self) -> set[str]:
        return _recurrent_states(self._at_home.circuit)

    @cached_property
    def _nudged(self) -> Nudged:
        return Nudged(self._at_home)


def _recurrent_states(circuit: Circuit) -> set[str]:
    """The results of RNN, GRU and LSTM, also once they are moved or cast.

    They come out of a Tanh, whose kernels err by a fixed amount however small the result. No nudge reaches that one.
    """
    states: set[str] = set()
    for node in circuit.nodes:
        passes_one_on = node.op in _PASSING_ON and not states.isdisjoint(node.inputs)
        if node.op in ops.RECURRENT or passes_one_on:
            states.update(filter(None, node.outputs))
    return states


def _column(answers: Callable[[], list[Values]], name: str) -> list[Any]:
    return [answer[name] for answer in answers()]
