"""Every change is shown to be harmless, or shown to matter, or named as unchecked.

The examination tries each changed region of the graph by itself. A *lead* is a region whose two sides parted on some
values; a *doubt* is one that could not be cleared. A lead counts as a difference only once a feed of the whole model
shows it, so such feeds are searched for. A doubt that no feed confirms leaves the change unchecked.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NoReturn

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
from ..judges.rounding import LAST_BITS_OF_ONE
from .sizes import AimedSizes

_HEAVY_SAMPLES = 2  # of unlike sizes
_GIVEN_SAMPLES = 4  # every region is run on each, and the whole model has been run on all
# Whole-model runs for one search: some seconds' worth, of a light model and of a heavy one.
_SEARCH_RUNS = 600
_HEAVY_SEARCH_RUNS = 32
_CONFIRMING_SHARE = 0.25  # of those, where nothing is in doubt


def examine_changes(check: Check) -> None:
    if check.contract.settings.only_inputs:
        check.coverage.only_inputs = True
        return
    for samples in _sample_sets(check):
        examination = Examination(check.matcher(), samples, check.conditions, partial(AimedSizes, check))
        doubts = examination.doubts()
        if not doubts:
            break
    if check.contract.settings.tolerance != Tolerance():  # what differs on real values has been judged at the outputs
        doubts = [doubt for doubt in doubts if not doubt.is_real]
    check.coverage.identical, check.coverage.exercised = examination.counts()
    check.drift = max(check.drift, examination.drift)
    check.largest_error_in_regions = examination.largest_error
    if examination.leads:
        check.accepted += map(check.compare, check.put_off())  # ordinary feeds before any that are searched for
        _search(check, examination.leads, doubts, samples)
    if doubts:
        _leave_unchecked(check, examination.leads, doubts)


def _leave_unchecked(check: Check, leads: list[Doubt], doubts: list[Doubt]) -> NoReturn:
    """A lead inside a doubt says more than the doubt does, so it is the one to name."""
    inside = (lead for lead in leads if any(lead.lies_in(doubt) for doubt in doubts))
    named = next(inside, doubts[0])
    nodes = dict.fromkeys(name for doubt in (named, *doubts) for name in doubt.region.names())
    check.coverage.unchecked = list(nodes)
    check.coverage.exercised = max(0, check.coverage.exercised - len(nodes))
    raise Unchecked(_describe(named))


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
    budget = _SEARCH_RUNS if contract.maker.is_light else _HEAVY_SEARCH_RUNS
    floor = 0.0
    if not doubts:  # then these feeds only confirm that a difference is undone
        budget = int(budget * _CONFIRMING_SHARE)
        floor = LAST_BITS_OF_ONE

    def view(seen: Observation) -> Observation:
        return without_overflow(replace(seen, yardstick=replace(seen.yardstick, floor=floor)))

    old_feeds = [sample.old for sample in samples]
    feeds = candidate_feeds(leads, check.sides.old, contract.maker, old_feeds, budget, gently=not doubts)
    for feed in islice(feeds, budget):
        try:
            case = contract.finder.case(contract.finder.next_name("aimed feed"), feed)
        except RunFailure:
            continue
        try:
            check.compare(case, view=view)
        except Difference as difference:
            contract.finder.record(difference.case)
            difference.nodes = leads[0].region.names()
            raise


def _describe(doubt: Doubt) -> str:
    nodes = listing(doubt.region.names(), 4)
    if not doubt.partings:
        return f"the change at {nodes} is unchecked, because {doubt.reason}."
    parting = doubt.partings[0]
    side = doubt.region.old
    inputs = [name for name, number in side.inputs.items() if number in side.read]
    return (
        f"the change at {nodes} alters {doubt.region.new.output!r}, given {parting.about} in "
        f"{listing(map(repr, inputs), 3) or 'its inputs'}: {parting.deviation.detail}. "
        "No feed was found that carries this to an output, nor a bound that rules it out."
    )
