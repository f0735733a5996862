"""The contract of a pass that keeps the interface and the outputs. The others say how they depart from it.

A contract says what a promise obliges a pass to: the interface of its result, the candidate, and the cases that this
must pass. A case is a feed with its right answers, which come from a reference: any function from a feed to outputs.
The old model is the one that the pass was given. It is the reference too, unless the baseline names another.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import onnx

from ...promise import Promise, SameOutputs, Values
from ...protos.random_ops import RandomOp
from ...report.record import TriedFeed
from ...storage.snapshot import Snapshot
from .. import interface
from ..cases import Baseline, Case, CaseFinder, Lineage, Run
from ..feeds.maker import FeedMaker
from ..program import Program
from ..references import Reference
from ..settings import Settings


@dataclass
class Contract:
    promise: Any
    baseline: Baseline
    candidate: Program
    settings: Settings
    tried: list[TriedFeed]
    lineage: Lineage | None = None  # for the next pass, once this one has been held to it

    def __init_subclass__(cls, promise: type[Promise] | None = None) -> None:
        """Without a promise, it is only a base for other contracts."""
        if promise is not None:
            CONTRACTS[promise] = cls

    def stages(self, usual: list[Any]) -> list[Any]:
        """The stages that the candidate must pass."""
        return usual

    def interface_problem(self, declared: onnx.ModelProto, strict: bool) -> str | None:
        return interface.difference(self.baseline.model.proto, declared, with_dims=strict)

    @cached_property
    def old(self) -> Program:
        """The model with which the candidate's graph is lined up."""
        return self.baseline.program

    @property
    def reference(self) -> Reference:
        """What answers further feeds."""
        return self.old.run if self.baseline.reference is None else self.baseline.reference

    @cached_property
    def maker(self) -> FeedMaker:
        """Makes feeds that `answer` takes."""
        return self.baseline.maker

    def answer(self, feed: Values, reference: Reference) -> tuple[Run, ...]:
        """What the candidate should do, going by this reference, on a feed such as `maker` makes."""
        return (Run(feed, reference(feed)),)

    def candidate_feed(self, feed: Values) -> Values:
        """A feed of the reference, as the candidate takes it."""
        return feed

    @cached_property
    def finder(self) -> CaseFinder:
        takes_answers_as_given = type(self).answer is Contract.answer
        asks_the_accepted_model = self.old is self.baseline.program and self.baseline.reference is None
        source = self.old.source if takes_answers_as_given and asks_the_accepted_model else None
        return CaseFinder(lambda feed: self.answer(feed, self.reference), self.tried, source)

    def cases(self) -> list[Case]:
        return list(self.baseline.cases)

    @property
    def given_cases(self) -> tuple[Case, ...]:
        """The baseline's cases for the user's own feeds, which come before the generated ones."""
        return self.baseline.cases[: len(self.settings.inputs)]

    def shared_ends(self) -> tuple[dict[str, str], dict[str, str]]:
        """The candidate's inputs and outputs that are simply the old model's, each with its name there."""
        old = self.old.circuit
        new = self.candidate.circuit
        inputs = [
            name for name in new.inputs if name in old.inputs and (name in old.defaults) == (name in new.defaults)
        ]
        outputs = [name for name in new.outputs if name in old.outputs]
        return {name: name for name in inputs}, {name: name for name in outputs}

    @property
    def ignores_padding(self) -> bool:
        return self.settings.ignore_padding or self.promise == SameOutputs(except_at_padding=True)

    @property
    def rounding(self) -> str:
        """A float type by whose rounding the outputs may differ, even if the old model does not compute in it."""
        return ""

    def random_ops(self, before: Counter[RandomOp], after: Counter[RandomOp]) -> Counter[RandomOp]:
        """Those that the candidate should have."""
        return before

    def on_difference(self, problem: str, case: Case) -> None:
        """A chance to refuse the model, where a difference is no fault of the pass."""

    def next_baseline(self, model: Snapshot, cases: list[Case]) -> Baseline:
        """The candidate has passed these cases, and answers further feeds from now on."""
        keeps_the_inputs = type(self) is Contract
        maker = self.maker if keeps_the_inputs else FeedMaker(self.candidate.source)
        own_cases = tuple(replace(case, asked=case.feed) for case in cases)
        return Baseline(model, self.candidate, own_cases, maker, self.lineage)


CONTRACTS: dict[type, type[Contract]] = {Promise: Contract, SameOutputs: Contract}
