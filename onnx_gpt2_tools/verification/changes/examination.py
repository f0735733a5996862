"""Accounts for every node that differs between two graphs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property

from ...runtime.process import RunFailure
from ..program import tap
from ..randomness import STAND_IN
from .bodies import Opened, open_bodies
from .bounds import ANY, Bounds, Range
from .branches import Branches
from .fingerprints import fingerprints, paired
from .limits import limits
from .matching import Matcher
from .parts import Inputs
from .regions import Region, Side, isolate
from .straddling import Sizes, Straddling
from .trial import Conditions, Parting, Sample, Trial

_MAX_GROWTH = 3  # times that a region which differs takes in the nodes after it, which may undo the difference
SizesLike = Callable[[list[Sample]], Sizes]  # gives feeds like these, in other sizes


@dataclass
class Doubt:
    """A region that is not shown to agree: its sides part, or else there is a `reason`."""

    region: Region
    partings: list[Parting] = field(default_factory=list)
    reason: str = ""
    loudest: float = math.inf
    is_real: bool = False  # they part on values that a feed gave them

    def lies_in(self, other: Doubt) -> bool:
        return not set(self.region.new.nodes).isdisjoint(other.region.new.nodes)


class Examination:
    def __init__(
        self,
        matcher: Matcher,
        samples: list[Sample],
        conditions: Conditions,
        sizes_like: SizesLike | None = None,
        is_taken: Callable[[Sample], bool] = lambda sample: True,
    ) -> None:
        """`is_taken` tells whether a feed gets to these graphs, if they are branches."""
        self._matcher = matcher
        self._samples = samples
        self._conditions = conditions
        self._sizes_like = sizes_like
        self._is_taken = is_taken
        self._sides = matcher.sides
        self._guesses, self._match = matcher.first_try
        self._branches = Branches(matcher.sides, samples, conditions.runtime)
        self._dropped: set[str] = set()
        self._agreed: set[Hashable] = set()
        self.drift = 0.0  # the largest of any trial
        self.leads: list[Doubt] = []  # all places where the sides parted, if only until later nodes undid it

    def doubts(self) -> list[Doubt]:
        """Empty if every region agrees."""
        is_repaired = False
        for turn in range(_MAX_GROWTH + 2):
            self._match = self._matcher.match(self._guesses) if turn else self._match
            regions = list(isolate(self._match))
            doubts = self._examine(regions)
            self.leads += doubts
            wrong = {doubt.region.new.output for doubt in doubts} - self._sides.outputs.keys()
            real = [parting.sample for doubt in doubts for parting in doubt.partings if parting.is_real]
            if real and not is_repaired and (better := self._guesses_by_value(real[0])) != self._guesses:
                self._dropped |= {name for name in wrong if name not in better}
                self._guesses, is_repaired = better, True
                continue
            if not wrong or turn > _MAX_GROWTH:
                break
            self._dropped |= wrong
            self._guesses = {name: old for name, old in self._guesses.items() if name not in wrong}
        return doubts + [doubt for region in regions for doubt in self._doubts_inside(region)]

    def counts(self) -> tuple[int, int]:
        """How many of the new graph's nodes are identical to old ones, and how many are not."""
        new = self._match.new
        with_constants = new.circuit.snapshot.proto.graph.node
        total = sum(not str(node.name).startswith(STAND_IN) for node in with_constants)
        changed = sum(not str(node.proto.name).startswith(STAND_IN) for node in new.unlike(self._match.old))
        return total - changed, changed

    def _examine(self, regions: list[Region]) -> list[Doubt]:
        """One region stands for all of its template, unless its agreement rests on what comes before or after it."""
        alike: dict[Hashable, list[Region]] = defaultdict(list)
        for region in regions:
            if not self._conditions.stress:
                alike[region].append(region)
            elif not self._branches.cover(region):
                alike[region.template].append(region)
        groups = {key: group for key, group in alike.items() if key not in self._agreed}
        inputs = self._real_inputs([group[0] for group in groups.values()])
        doubts = []
        for key, group in groups.items():
            doubt = self._doubt(group[0], inputs, bounded=False)
            if doubt is None:
                self._agreed.add(key)
            elif doubt.is_real:
                doubts += [
                    doubt,
                    *(Doubt(region, reason="it is like another that differs", is_real=True) for region in group[1:]),
                ]
            else:
                own = inputs if len(group) == 1 else self._real_inputs(group)
                doubts += filter(None, (self._doubt(region, own, bounded=True) for region in group))
        return doubts

    def _real_inputs(self, regions: list[Region]) -> list[tuple[Sample, Inputs]]:
        if not regions:
            return []
        found = zip(self._samples, map(self._reader(regions), self._samples))
        return [(sample, inputs) for sample, inputs in found if inputs is not None]

    def _reader(self, regions: list[Region]) -> Callable[[Sample], Inputs | None]:
        """A function from a feed to these regions' inputs, or to None if the nodes before them fail."""
        match = self._match
        names = {
            number: match.cuts[number]
            for region in regions
            for number in region.inputs
            if match.cuts.get(number) in match.new.circuit.maker
        }
        run = tap(match.new.circuit, names.values(), self._conditions.runtime)

        def read(sample: Sample) -> Inputs | None:
            try:
                inner = run(sample.new)
            except RunFailure:  # a branch need not run on a feed that does not take it
                return None
            fed = {
                side.values[name]: value
                for side, feed in ((match.old, sample.old), (match.new, sample.new))
                for name, value in (side.circuit.defaults | feed).items()
                if name in side.circuit.inputs
            }
            return fed | {number: inner[name] for number, name in names.items()}

        return read

    def _doubt(self, region: Region, samples: list[tuple[Sample, Inputs]], bounded: bool) -> Doubt | None:
        if not samples:
            return Doubt(region, reason="its inputs could not be read")
        conditions = self._conditions if self._is_fed_alike(region) else self._conditions.without_stress()
        is_grown = any(not self._dropped.isdisjoint(node.outputs) for node in region.new.nodes)
        trial = Trial(
            region,
            conditions,
            self._branches.counterparts(region),
            is_grown,
            self._input_bounds(region) if bounded else {},
        )
        trial.run([(sample, _only(inputs, region)) for sample, inputs in samples])
        # What parts on made-up values alone is tried again within its bounds, so its limits can wait until then.
        is_open = not trial.partings or (bounded and not trial.parts_on_real_values)
        reason = self._straddle(trial, [inputs for _, inputs in samples]) if is_open else None
        reason = reason or trial.shortfall()
        self.drift = max(self.drift, trial.drift)
        is_empty = any(0 in region.old.circuit.outline(name)[1] for name in (region.old.output, *region.old.inputs))
        if reason and bounded and (is_empty or all(map(_is_fixed, region.sides, self._bounds))):
            reason = None
        if not trial.partings and not reason:
            return None
        return Doubt(region, trial.partings, reason or "", trial.loudest, trial.parts_on_real_values)

    def _input_bounds(self, region: Region) -> dict[int, Range]:
        sides = zip(region.sides, self._bounds)
        found = {number: bounds.of(name) for side, bounds in sides for name, number in side.inputs.items()}
        return {number: range_ for number, range_ in found.items() if range_ != ANY}

    @cached_property
    def _bounds(self) -> tuple[Bounds, Bounds]:
        return Bounds(self._sides.old), Bounds(self._sides.new)

    def _is_fed_alike(self, region: Region) -> bool:
        """Not so at a new interface, whose inputs only the pass's own mapping relates."""
        for side, shared in zip(region.sides, (set(self._sides.inputs.values()), set(self._sides.inputs))):
            if any(
                name in side.circuit.inputs and name not in shared and name not in side.circuit.defaults
                for name in side.inputs
            ):
                return False
        return True

    def _straddle(self, trial: Trial, samples: list[Inputs]) -> str | None:
        """Try the region at and past its limits. Returns what fell short."""
        if not trial.conditions.stress or self._sizes is None or not self._sizes.stretches:
            return None
        region = trial.region
        # Where a difference has been undone, or lies in a branch, it may come back past a limit that both sides have.
        has_branches = any(node.op == "If" for side in region.sides for node in side.changed)
        with_cheap = self._conditions.is_light or trial.is_grown or has_branches
        found = limits(region, samples, self._conditions.runtime, with_cheap)
        read = cache(lambda: self._reader([region]))

        def inputs_on(sample: Sample) -> Inputs | None:
            inputs = read()(sample) if self._is_taken(sample) else None
            return inputs and _only(inputs, region)

        return Straddling(trial, self._sizes, inputs_on).shortfall(found)

    @cached_property
    def _sizes(self) -> Sizes | None:
        return self._sizes_like(self._samples) if self._sizes_like else None

    def _guesses_by_value(self, sample: Sample) -> dict[str, str]:
        (old, new), runtime = (self._sides.old, self._sides.new), self._conditions.runtime
        try:
            theirs = fingerprints(old, [name for name in old.maker if name in old.varying], sample.old, runtime)
            ours = fingerprints(
                new, [name for name in new.maker if name in self._matcher.pairable], sample.new, runtime
            )
        except RunFailure:
            return self._guesses
        unseen = {name: guess for name, guess in self._guesses.items() if name not in ours}
        return unseen | paired(theirs, ours, self._guesses) | dict(self._sides.outputs)

    def _doubts_inside(self, region: Region) -> Iterator[Doubt]:
        for old, new in self._branches.counterparts(region) if self._conditions.stress else ():
            if (old, new) not in self._agreed:
                self._agreed.add((old, new))
                for opened in open_bodies(old, new, self._sides):
                    yield from self._doubts_in_body(opened, region)

    def _doubts_in_body(self, opened: Opened, region: Region) -> list[Doubt]:
        matcher = Matcher(opened.sides)
        if not matcher.match({}).pairs:
            return []
        if not (samples := self._branches.samples_for(opened)):
            # A branch that only other dims could pick is one for which the limits have been passed.
            is_open = opened.taken_if is not None and opened.holder.inputs[0] in self._sides.new.varying
            return (
                [Doubt(region, reason=f"a branch of {opened.holder} differs, and runs on no feed")] if is_open else []
            )

        def is_taken(sample: Sample) -> bool:
            return self._is_taken(sample) and self._branches.leads_into(opened, sample)

        inner = Examination(matcher, samples, self._conditions, self._sizes_like, is_taken)
        doubts = inner.doubts()
        self.leads += inner.leads
        self.drift = max(self.drift, inner.drift)
        return doubts


def _only(inputs: Inputs, region: Region) -> Inputs:
    return {number: inputs[number] for number in region.inputs if number in inputs}


def _is_fixed(side: Side, bounds: Bounds) -> bool:
    """Whether no contents of any input can change what the output holds."""
    return side.output not in side.circuit.varying or len(set(bounds.of(side.output))) == 1
