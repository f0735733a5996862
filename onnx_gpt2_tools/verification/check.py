"""One candidate on its way through the stages, and what they find.

The candidate is the model that a pass has made. Its contract says what the pass's promise obliges it to, as cases:
feeds with the answers that are expected. A Check holds what the stages share, and compares the outputs on a case.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import islice, tee
from typing import Any

import numpy as np

from ..promise import Values
from ..report.record import Comparison, Coverage, Step
from ..runtime.process import RunFailure
from ..runtime.session import LoadFailure
from ..storage.snapshot import Snapshot
from ..text import listing
from .background import Background
from .cases import Case, Run
from .changes.conditions import Conditions
from .changes.matching import Matcher, Sides
from .changes.slots import input_slots
from .circuit import Circuit
from .contracts.base import Contract
from .feeds.maker import describe_feed
from .judges import Judge, Observation, judge, within_rounding
from .judges.compare import Deviation, Yardstick, coarsest, is_float
from .judges.padding import AtRealTokens
from .judges.rounding import Nudged, precision
from .judges.steps import AmplifiedBySteps
from .quality.gauge import Gauge


class Difference(Exception):
    """The candidate breaks its promise."""

    def __init__(self, problem: str, case: Case, output: str | None = None) -> None:
        super().__init__(problem)
        self.case = case
        self.output = output
        self.nodes: list[str] = []  # those that differ, if a region led to it
        self.check: Check | None = None  # the one that found it, if that compared with an earlier model


class Unchecked(Exception):
    """Something differs, and is neither shown to matter nor shown not to."""


@dataclass
class Check:
    contract: Contract
    model: Snapshot
    declared: Snapshot  # as the pass left it, if wrong declarations have been mended since
    strict: bool
    step: Step
    accepted: list[Case] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    gauge: Gauge | None = None  # for a promise of closeness
    drift: float = 0.0  # the largest share of its tolerance that a region used; 1 if an output was excused
    largest_error_in_regions: float = 0.0  # on their real values
    agrees_when_optimised: bool = False  # known already, so that the last check has nothing left to do
    put_off: Callable[[], Sequence[Case]] = tuple  # gives, once, the cases that the baseline lacks so far
    _matching: Background[Matcher] | None = None

    @cached_property
    def cases(self) -> list[Case]:
        return self.contract.cases()

    @cached_property
    def sides(self) -> Sides:
        return Sides(self.contract.old.circuit, self.contract.candidate.circuit, *self.contract.shared_ends())

    def start_matching(self) -> Background[Matcher]:
        """The two graphs can be lined up while the models run."""

        def line_up(sides: Sides) -> Matcher:
            matcher = Matcher(sides)
            _, match = matcher.first_try
            if match.pairs:
                sides.old.types  # noqa: B018 (the regions will need them)
            return matcher

        self._matching = self._matching or Background(partial(line_up, self.sides))
        return self._matching

    def matcher(self) -> Matcher:
        return self.start_matching().result()

    @cached_property
    def conditions(self) -> Conditions:
        contract = self.contract
        slots = input_slots(contract.maker.inputs)
        return Conditions(
            contract.candidate.runtime,
            contract.settings.tolerance,
            slots,
            not contract.ignores_padding,
            contract.maker.is_light,
        )

    def judges(self, case: Case) -> list[Judge]:
        steps = AmplifiedBySteps(self.sides, self.matcher, case, self.conditions)
        return [steps, within_rounding, AtRealTokens(self.contract.maker.inputs, self.contract.ignores_padding)]

    def compare(
        self, case: Case, optimise: bool = False, view: Callable[[Observation], Observation] | None = None
    ) -> Case:
        """Run a case, and raise Difference if it fails. With a `view` of the outputs, it is reported only then.

        In the case that is returned, what was allowed to differ is what is expected from now on, which spares
        the next pass the same excuse. `stages/drift.py` keeps such differences from adding up.
        """
        judges = cache(partial(self.judges, case))
        nudged = tee(self._nudged_answers(case), 1)[0]
        runs: list[Run] = []
        outputs: Values = {}
        is_excused = False
        for run in case.runs:
            feed = run.feed_after(outputs)
            outputs = self._run(case, feed, optimise)
            if lost := run.expected.keys() - outputs.keys():
                raise Difference(f"the outputs changed: lost {listing(sorted(map(repr, lost)))}", case)
            found = dict.fromkeys(run.expected, Deviation())
            for name, expected in run.expected.items():
                if _same(expected, outputs[name]):
                    continue
                seen = Observation(feed, name, expected, outputs[name], self.yardstick(name))
                if not runs:  # the nudged answers are those of the first run
                    seen = replace(seen, nudged=partial(_column, nudged, name))
                found[name] = judge(view(seen) if view else seen, judges())
                if not found[name].passes:
                    self._record(case, found)
                    raise Difference(describe_deviation(name, found[name], case), case, name)
            if not (view or optimise):
                self._record(case, found)
            excused = {name: outputs[name] for name, deviation in found.items() if deviation.note}
            runs.append(replace(run, expected=run.expected | excused))
            is_excused |= bool(excused)
        if not is_excused:
            return replace(case, runs=tuple(runs))
        self.drift = 1.0
        return replace(case, runs=tuple(runs), source=self.contract.candidate.source, is_excused=True)

    def _record(self, case: Case, found: dict[str, Deviation]) -> None:
        for name, deviation in found.items():
            self.step.comparisons.append(
                Comparison(case.name, str(name), deviation.error, deviation.tolerance, deviation.largest)
            )
            self.step.largest_error = max(deviation.largest, self.step.largest_error or 0.0)
            if deviation.note and deviation.note not in self.step.notes:
                self.step.notes.append(deviation.note)

    def _run(self, case: Case, feed: Values, optimise: bool) -> Values:
        try:
            return self.contract.candidate.run(feed, optimise)
        except LoadFailure as failure:
            raise Difference(f"{self.contract.candidate.runtime.title} does not load it: {failure}", case) from None
        except RunFailure as failure:
            raise Difference(f"it fails on {where(case)}, where the original ran: {failure}", case) from None

    def yardstick(self, output: str) -> Yardstick:
        # A renamed output could be any of them.
        coarse = self._precisions.get(output, coarsest("", *self._precisions.values()))
        coarse = coarsest(coarse, self.contract.rounding)
        return Yardstick(self.contract.settings.tolerance, coarse, [case.expected.get(output) for case in self.cases])

    @cached_property
    def _precisions(self) -> dict[str, str]:
        return output_precisions(self.contract.old.circuit)

    @cached_property
    def _nudged(self) -> Nudged:
        return Nudged(self.contract.old)

    @cached_property
    def _nudged_where_changed(self) -> Nudged:
        """At the ends of the regions, but for attention scores, which may outweigh all other values together."""
        _, match = self.matcher().first_try
        scores = {node.inputs[0] for node in self.sides.old.nodes if node.op == "Softmax"}
        return Nudged(self.contract.old, only=set(match.pairs.values()) - scores)

    def _nudged_answers(self, case: Case) -> Iterator[Values]:
        """The expected outputs, moved as far as other rounding moves the reference's."""

        def ask(run: Callable[[Values], Values]) -> Values:
            return self.contract.answer(case.asked, run)[0].expected

        def other_answers() -> Iterator[Values]:
            # To nudge every result takes several times as long as a run, and to nudge a few is mostly enough.
            if not self.contract.maker.is_light and not self.contract.settings.only_inputs:
                yield from islice(self._nudged_where_changed.answers(ask), 1)
            yield from self._nudged.answers(ask)

        is_from_old_model = case.source is self.contract.old.source and not case.is_excused
        with suppress(RunFailure):
            exact = case.expected if is_from_old_model else ask(self.contract.old.run)
            for other in other_answers():
                yield {name: moved(value, exact.get(name), other.get(name)) for name, value in case.expected.items()}


def output_precisions(circuit: Circuit) -> dict[str, str]:
    """The coarsest float type that goes into each output."""
    if not circuit.has_other_floats:
        return dict.fromkeys(circuit.outputs, "float32")
    return {name: precision(circuit, circuit.cone([name])) for name in circuit.outputs}


def _same(expected: object, actual: object) -> bool:
    if not (isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)):
        return False
    return expected.dtype == actual.dtype and np.array_equal(expected, actual)


def _column(answers: Iterator[Values], name: str) -> Iterator[Any]:
    """`answers` is a tee, so each output starts at the first and no run is made twice."""
    return (answer[name] for answer in copy(answers))


def moved(expected: Any, exact: Any, nudged: Any, factor: float = 1) -> Any:
    """`expected`, moved `factor` times as far as the nudge moved `exact`."""
    arrays = [value for value in (expected, exact, nudged) if isinstance(value, np.ndarray) and is_float(value.dtype)]
    if len(arrays) < 3 or len({array.shape for array in arrays}) > 1:
        return expected if nudged is None else nudged
    with np.errstate(all="ignore"):
        return np.where(np.isfinite(exact), expected + factor * (nudged - exact), nudged).astype(expected.dtype)


def where(case: Case) -> str:
    return f"{case.name} ({listing((f'{name}: {kind}' for name, kind in describe_feed(case.feed).items()), 4)})"


def describe_deviation(output: str, found: Deviation, case: Case) -> str:
    size = f" by {found.error:.3g} (tolerance {found.tolerance:.3g})" if np.isfinite(found.error) else ""
    return f"output {output!r} differs{size} on {where(case)}: {found.detail}"
