"""Every change is shown to be harmless, or shown to matter, or named as unchecked."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

from ...inputs.sampling import spread
from ...runtime.process import RunFailure
from ...text import listing
from ..cases import Case
from ..changes.conditions import Sample
from ..changes.examination import Examination
from ..changes.inquiry import Doubt
from ..changes.witnesses import candidate_feeds
from ..check import Check, Difference, Unchecked
from ..judges import Observation, without_overflow
from ..judges.compare import Tolerance
from .sizes import AimedSizes

_HEAVY_SAMPLES = 2
_GIVEN_SAMPLES = 4  # every region is run on each, and the whole model has been run on all
_SEARCH_RUNS, _HEAVY_SEARCH_RUNS = 600, 32


def examine_changes(check: Check) -> None:
    if check.contract.settings.only_inputs:
        check.coverage.only_inputs = True
        return
    for samples in _sample_sets(check):
        examination = Examination(check.matcher(), samples, check.conditions, partial(AimedSizes, check))
        if not (doubts := examination.doubts()):
            break
    if check.contract.settings.tolerance != Tolerance():  # what differs on real values has been judged at the outputs
        doubts = [doubt for doubt in doubts if not doubt.is_real]
    check.coverage.identical, check.coverage.exercised = examination.counts()
    check.drift = max(check.drift, examination.drift)
    if examination.leads:
        _search(check, examination.leads, doubts, samples)
    if doubts:
        first = [lead for lead in examination.leads if any(lead.lies_in(doubt) for doubt in doubts)] or doubts
        check.coverage.unchecked = list(
            dict.fromkeys(name for doubt in first[:1] + doubts for name in doubt.region.names())
        )
        check.coverage.exercised = max(0, check.coverage.exercised - len(check.coverage.unchecked))
        raise Unchecked(_describe(first[0]))


def _sample_sets(check: Check) -> Iterator[list[Sample]]:
    """Of many feeds of the user's, a few at first. Only a doubt is worth all, since any one may reach its change."""
    given = len(check.contract.settings.inputs)
    if given > _GIVEN_SAMPLES and check.contract.maker.is_light:
        yield _samples(check, spread(check.accepted[:given], _GIVEN_SAMPLES) + check.accepted[given:])
    yield _samples(check, check.accepted)


def _samples(check: Check, cases: list[Case]) -> list[Sample]:
    """Of a heavy model, two of unlike sizes, and each that was made for a purpose."""
    if not check.contract.maker.is_light:
        cases = cases[:_HEAVY_SAMPLES] + [case for case in cases[_HEAVY_SAMPLES:] if case.about]
    if check.contract.ignores_padding:
        cases = [case for case in cases if not check.contract.maker.is_left_padded(case.asked)] or cases
    return [Sample(case.asked, case.feed) for case in cases]


def _search(check: Check, leads: list[Doubt], doubts: list[Doubt], samples: list[Sample]) -> None:
    """Look for a whole-model feed that shows what a region showed. Raises Difference."""
    contract = check.contract
    floor = 0.0 if doubts else 2.0**-22  # with nothing in doubt, these feeds only confirm that a difference is undone

    def view(seen: Observation) -> Observation:
        return without_overflow(replace(seen, yardstick=replace(seen.yardstick, floor=floor)))

    budget = (_SEARCH_RUNS if contract.maker.is_light else _HEAVY_SEARCH_RUNS) // (1 if doubts else 4)
    feeds = candidate_feeds(
        leads, check.sides.old, contract.maker, [sample.old for sample in samples], budget, gently=not doubts
    )
    for feed in islice(feeds, budget):
        case: Case | None = None
        with suppress(RunFailure):
            case = contract.finder.case(contract.finder.next_name("aimed feed"), feed)
        try:
            if case:
                check.compare(case, view=view)
        except Difference as difference:
            contract.finder.record(difference.case)
            difference.nodes = leads[0].region.names()
            raise


def _describe(doubt: Doubt) -> str:
    nodes = listing(doubt.region.names(), 4)
    if not doubt.partings:
        return f"the change at {nodes} is unchecked, because {doubt.reason}."
    parting, side = doubt.partings[0], doubt.region.old
    inputs = [name for name, number in side.inputs.items() if number in side.read]
    return (
        f"the change at {nodes} alters {doubt.region.new.output!r}, given {parting.about} in "
        f"{listing(map(repr, inputs), 3) or 'its inputs'}: {parting.deviation.detail}. "
        "No feed was found that carries this to an output, nor a bound that rules it out."
    )
