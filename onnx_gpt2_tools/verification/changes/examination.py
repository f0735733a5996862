"""Accounts for every node that differs between an old graph and a new one.

The graphs are lined up by *guesses* at which new value equals which old one. What lies between such values and differs
is a *region*. Each is tested alone, and one that is not shown to agree raises a *doubt*.

A doubt may only mean that the guess at the region's end was wrong, so there are several rounds. The guesses are
repaired once, by what the values really hold. After that a doubted guess is dropped, and its region *grows* into the
nodes that follow, which may undo the difference. Subgraphs are examined last, each in the same way.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

from ...runtime.process import RunFailure
from ..circuit import Node
from ..stand_ins import STAND_IN
from .bodies import OpenedBody, open_bodies
from .branches import Branches
from .conditions import Conditions, Sample
from .fingerprints import fingerprints, paired
from .inquiry import Doubt, Inquiry
from .matching import Matcher
from .real_inputs import InputReader, RealInputs
from .regions import Region, isolate
from .straddling import Sizes

_MAX_ROUNDS = 5  # the first, one with repaired guesses, and three of growth; each runs the grown regions anew
SizesLike = Callable[[list[Sample]], Sizes]  # gives feeds like these, in other sizes


class Examination:
    def __init__(
        self,
        matcher: Matcher,
        samples: list[Sample],
        conditions: Conditions,
        sizes_like: SizesLike | None = None,
        is_taken: Callable[[Sample], bool] = lambda sample: True,
    ) -> None:
        """The `samples` are feeds for both graphs. `is_taken` tells whether one gets to them, if they are branches."""
        self._matcher = matcher
        self._sides = matcher.sides
        self._samples = samples
        self._conditions = conditions
        self._sizes_like = sizes_like
        self._is_taken = is_taken
        self._branches = Branches(matcher.sides, samples, conditions.runtime)
        self._inquiry = Inquiry(matcher.sides, conditions, self._branches, self._make_sizes, is_taken)
        self._guesses, self._match = matcher.first_try
        self._is_repaired = False
        self._dropped: set[str] = set()  # new values that differ from the old ones which they were guessed to equal
        self._agreed: set[Hashable] = set()  # the keys of the groups of regions that need no further test
        self._opened: set[tuple[Node, Node]] = set()  # the old and new nodes whose subgraphs have been examined
        self._of_bodies: list[Examination] = []
        self.leads: list[Doubt] = []  # the doubts of all rounds, even those that later nodes undid

    def _make_sizes(self) -> Sizes | None:
        return self._sizes_like(self._samples) if self._sizes_like else None

    @property
    def drift(self) -> float:
        """The largest share of the tolerance that any region has used."""
        return max([self._inquiry.drift, *(inner.drift for inner in self._of_bodies)])

    @property
    def largest_error(self) -> float:
        """Of any region on real values, where its sides agreed."""
        return max([self._inquiry.largest_error, *(inner.largest_error for inner in self._of_bodies)])

    def counts(self) -> tuple[int, int]:
        """How many of the new graph's nodes are identical to old ones, and how many are not.

        The nodes that the verifier puts in a dropout's place are left out.
        """
        new = self._match.new
        with_constants = new.circuit.snapshot.proto.graph.node
        own = [node for node in with_constants if not str(node.name).startswith(STAND_IN)]
        changed = [node for node in new.unlike(self._match.old) if not str(node.proto.name).startswith(STAND_IN)]
        return len(own) - len(changed), len(changed)

    def doubts(self) -> list[Doubt]:
        """Empty if every region agrees."""
        for round_number in range(1, _MAX_ROUNDS + 1):
            regions = list(isolate(self._match))
            doubts = self._examine(regions)
            self.leads += doubts
            if round_number == _MAX_ROUNDS or not self._revise_guesses(doubts):
                break
            self._match = self._matcher.match(self._guesses)
        doubts_inside = [doubt for region in regions for doubt in self._doubts_in_bodies(region)]
        return doubts + doubts_inside

    # --- Between the rounds. ---

    def _revise_guesses(self, doubts: list[Doubt]) -> bool:
        """False if there is nothing left to revise. That the model's outputs go together is no guess."""
        doubted = {doubt.region.new.output for doubt in doubts} - self._sides.outputs.keys()
        telling = [parting.sample for doubt in doubts for parting in doubt.partings if parting.is_real]
        if telling and not self._is_repaired:
            repaired = self._guesses_by_value(telling[0])
            if repaired != self._guesses:
                self._dropped |= doubted - repaired.keys()
                self._guesses = repaired
                self._is_repaired = True
                return True
        if not doubted:
            return False
        self._dropped |= doubted
        self._guesses = {name: old_name for name, old_name in self._guesses.items() if name not in doubted}
        return True

    def _guesses_by_value(self, sample: Sample) -> dict[str, str]:
        old = self._sides.old
        new = self._sides.new
        old_names = [name for name in old.maker if name in old.varying]
        new_names = [name for name in new.maker if name in self._matcher.pairable]
        try:
            old_prints = fingerprints(old, old_names, sample.old, self._conditions.runtime)
            new_prints = fingerprints(new, new_names, sample.new, self._conditions.runtime)
        except RunFailure:
            return self._guesses
        unmeasured = {name: old_name for name, old_name in self._guesses.items() if name not in new_prints}
        return unmeasured | paired(old_prints, new_prints, self._guesses) | dict(self._sides.outputs)

    # --- One round. ---

    def _examine(self, regions: list[Region]) -> list[Doubt]:
        """One region stands for its whole group, unless its agreement rests on what comes before it."""
        groups = self._groups_to_test(regions)
        reals = self._real_inputs([group[0] for group in groups.values()])
        doubts = []
        for key, group in groups.items():
            doubt = self._doubt(group[0], reals, within_bounds=False)
            if doubt is None:
                self._agreed.add(key)
            elif doubt.is_real:
                doubts.append(doubt)
                doubts += [Doubt(other, reason="it is like another that differs", is_real=True) for other in group[1:]]
            else:
                doubts += self._doubts_within_bounds(group, reals)
        return doubts

    def _groups_to_test(self, regions: list[Region]) -> dict[Hashable, list[Region]]:
        """A group is the same change in several layers."""
        groups: dict[Hashable, list[Region]] = defaultdict(list)
        for region in regions:
            if not self._conditions.stress:  # real values alone say nothing of another layer
                groups[region].append(region)
            elif not self._branches.account_for(region):
                groups[region.template].append(region)
        return {key: group for key, group in groups.items() if key not in self._agreed}

    def _doubts_within_bounds(self, group: list[Region], reals_of_first: list[RealInputs]) -> list[Doubt]:
        """The made-up values that raised a doubt may be unable to reach a region. Each has bounds of its own."""
        reals = reals_of_first if len(group) == 1 else self._real_inputs(group)
        doubts = (self._doubt(region, reals, within_bounds=True) for region in group)
        return [doubt for doubt in doubts if doubt is not None]

    def _real_inputs(self, regions: list[Region]) -> list[RealInputs]:
        if not regions:
            return []
        return InputReader(self._match, regions, self._conditions.runtime).read_all(self._samples)

    def _doubt(self, region: Region, reals: list[RealInputs], within_bounds: bool) -> Doubt | None:
        is_grown = any(name in self._dropped for node in region.new.nodes for name in node.outputs)
        return self._inquiry.doubt(self._match, region, reals, is_grown, within_bounds)

    # --- Subgraphs. ---

    def _doubts_in_bodies(self, region: Region) -> Iterator[Doubt]:
        if not self._conditions.stress:
            return
        for old, new in self._branches.counterparts(region):
            if (old, new) not in self._opened:
                self._opened.add((old, new))
                for body in open_bodies(old, new, self._sides):
                    yield from self._doubts_in_body(body, region)

    def _doubts_in_body(self, body: OpenedBody, region: Region) -> list[Doubt]:
        matcher = Matcher(body.sides)
        is_identical = not matcher.match({}).pairs
        if is_identical:
            return []
        samples = self._branches.samples_for(body)
        if not samples:
            # A branch that only other dims could pick is one for which the region's limits have been passed.
            is_picked_by_contents = body.taken_if is not None and body.holder.inputs[0] in self._sides.new.varying
            if is_picked_by_contents:
                return [Doubt(region, reason=f"a branch of {body.holder} differs, and runs on no feed")]
            return []

        def is_taken(sample: Sample) -> bool:
            return self._is_taken(sample) and self._branches.leads_into(body, sample)

        inner = Examination(matcher, samples, self._conditions, self._sizes_like, is_taken)
        doubts = inner.doubts()
        self.leads += inner.leads
        self._of_bodies.append(inner)
        return doubts
