"""Compares an export with the function that it came from, by whole runs: a function has no graph to line up."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from .. import ops
from ..promise import Values
from ..report.record import Comparison, Step
from ..runtime.process import RunFailure
from ..runtime.session import LoadFailure
from ..text import listing
from .cases import Case, CaseFinder
from .check import Difference, describe_deviation, moved, output_precisions, where
from .export_feeds import feeds_at_suspect_sizes
from .feeds.maker import FeedMaker, describe_feed
from .judges import Judge, Observation, judge, within_rounding, without_overflow
from .judges.compare import SHARES, Deviation, Tolerance, Yardstick, coarsest, compare, is_float
from .judges.padding import AtRealTokens
from .judges.rounding import Nudged
from .program import Program
from .references import Reference
from .targets.crosscheck import FOR_ONE_NODE, REORDERED_SUMS

_SUSPECT_FEEDS = 80  # at most so many are run to explain a difference
_SUSPECT_FEEDS_IF_HEAVY = 8


class ExportCheck:
    def __init__(
        self,
        program: Program,
        maker: FeedMaker,
        cases: Sequence[Case],
        tolerance: Tolerance,
        float_types: Iterable[str],
    ) -> None:
        """`float_types` are those that the reference is known to compute in."""
        self._program = program
        self._maker = maker
        self._cases = cases
        self._tolerance = tolerance
        self._precision = coarsest("float64", *float_types)
        self._nudged = Nudged(program)

    def run(self, step: Step) -> None:
        """Raises Difference."""
        for case in self._cases:
            for name, found in self._deviations(case):
                step.comparisons.append(Comparison(case.name, name, found.error, found.tolerance, found.largest))
                step.largest_error = max(step.largest_error or 0.0, found.largest)
                if not found.passes:
                    raise Difference(describe_deviation(name, found, case), case, name)
                if found.note and found.note not in step.notes:
                    step.notes.append(found.note)

    def _deviations(self, case: Case) -> Iterator[tuple[str, Deviation]]:
        try:
            outputs = self._program.run(case.feed)
        except LoadFailure:
            raise
        except RunFailure as failure:
            raise Difference(f"it fails on {where(case)}, where the reference ran: {failure}", case) from None
        # What a causal model gives at a left-padded token has no meaning, and each kernel gives something else.
        judges: list[Judge] = [within_rounding, AtRealTokens(self._maker.inputs, allowed=True)]
        nudged: list[Values] = []
        answers = self._nudged.answers(lambda run: run(case.feed))
        for name, expected in case.expected.items():
            peers = [other.expected.get(name) for other in self._cases]
            precision = self._precision_of(expected)
            least_share = FOR_ONE_NODE if precision == "float32" else 0.0
            yardstick = Yardstick(self._tolerance, precision, peers, least_share=least_share)
            rounded = partial(self._rounded_otherwise, name, expected, outputs[name], nudged, answers)
            seen = Observation(case.feed, name, expected, outputs[name], yardstick, rounded)
            yield name, judge(without_overflow(seen), judges)

    def _precision_of(self, expected: Any) -> str:
        """That of the reference. Two runtimes differ by float32's rounding unless all is in float64."""
        own = expected.dtype.name if isinstance(expected, np.ndarray) else ""
        return coarsest(self._precision, own if own in SHARES else "float32")

    def _rounded_otherwise(
        self, name: str, expected: Any, actual: Any, made: list[Values], more: Iterator[Values]
    ) -> Iterator[Any]:
        """`expected`, moved as far as rounding moves the export. Its outputs share the runs that were `made`."""
        if self._is_coarser(name, self._precision_of(expected)):  # its own loss of digits must not excuse it
            return
        if not (isinstance(expected, np.ndarray) and expected.shape == np.shape(actual)):
            return
        made += more
        factor = REORDERED_SUMS if self._precisions.get(name) == "float32" else 1
        for answer in made:
            if answer[name].shape != expected.shape:
                continue
            if is_float(expected.dtype):
                yield moved(expected, actual, answer[name], factor)
            else:  # a label that a nudge changes may be either
                yield np.where(answer[name] != actual, actual, expected)

    def _is_coarser(self, output: str, precision: str) -> bool:
        is_quantised = self._program.source.census.has(ops.QUANTIZERS | ops.SCALED_AS_A_WHOLE)
        return is_quantised or SHARES.get(self._precisions.get(output, ""), 0.0) > SHARES[precision]

    @property
    def has_lower_precision(self) -> bool:
        expected = self._cases[0].expected
        return any(self._is_coarser(name, self._precision_of(value)) for name, value in expected.items())

    @cached_property
    def _precisions(self) -> dict[str, str]:
        return output_precisions(self._program.circuit)

    def _agrees(self, case: Case) -> bool:
        with suppress(Difference):
            return all(found.passes for _, found in self._deviations(case))
        return False

    def sizes_hint(self, failed: Case, reference: Reference, may_generate: bool) -> str:
        """A line on the sizes at which the export is right, if it is at any and these are not the failing ones."""
        passed = [case for case in self._cases if case is not failed and self._agrees(case)]
        if not passed and may_generate:
            passed = list(islice(filter(self._agrees, self._at_suspect_sizes(reference)), 1))
        right = list(dict.fromkeys(self._sizes(case) for case in passed))
        if not right or self._sizes(failed) in right:
            return ""
        return f"It agrees at other sizes ({listing(right, 4)}), so it may have baked in a length or a batch size."

    def _at_suspect_sizes(self, reference: Reference) -> Iterator[Case]:
        finder = CaseFinder.asking(reference, [])
        most = _SUSPECT_FEEDS if self._maker.is_light else _SUSPECT_FEEDS_IF_HEAVY
        for feed in islice(feeds_at_suspect_sizes(self._maker), most):
            with suppress(RunFailure):
                yield finder.case("a feed at its own sizes", feed)

    def _sizes(self, case: Case) -> str:
        """Of the main input."""
        ports = [self._maker.tokens] if self._maker.tokens else self._maker.inputs[:1]
        described = describe_feed(case.feed)
        return "".join(f"{port.name}: {described.get(port.name)}" for port in ports)


def is_repeatable(reference: Reference, case: Case) -> bool:
    """Whether it gives the same answers when it is asked again."""
    try:
        again = reference(case.feed)
    except RunFailure:
        return False
    return all(compare(value, again[name], Yardstick()).passes for name, value in case.expected.items())


def sizes_tried(maker: FeedMaker, cases: Sequence[Case]) -> str:
    """The range that each dim took, as in `ids [1 to 4, 1 to 300]`."""
    described = []
    for port in maker.inputs:
        shapes = [case.feed[port.name].shape for case in cases if isinstance(case.feed.get(port.name), np.ndarray)]
        ranges = [" to ".join(map(str, sorted({min(sizes), max(sizes)}))) for sizes in zip(*shapes)]
        described.append(f"{port.name} [{', '.join(ranges)}]")
    return listing(described, 4)
