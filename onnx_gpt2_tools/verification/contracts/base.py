"""The contract of a pass that keeps the interface and the outputs. The others say how they depart from it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import onnx

from ...promise import Promise, SameOutputs, Values
from ...protos.random_ops import RandomOp
from ...report.record import TriedFeed
from ...storage.snapshot import Snapshot
from .. import interface
from ..cases import Baseline, Case, CaseFinder, Origin, Run
from ..feeds.maker import FeedMaker
from ..program import Program
from ..settings import Settings

Runner = Callable[[Values], Values]


@dataclass
class Contract:
    promise: Any
    baseline: Baseline
    candidate: Program
    settings: Settings
    tried: list[TriedFeed]
    origin: Origin | None = None  # for the next pass, once this one has been held to it

    def __init_subclass__(cls, promise: type[Promise]) -> None:
        CONTRACTS[promise] = cls

    def stages(self, usual: list[Any]) -> list[Any]:
        """The stages that the candidate must pass."""
        return usual

    def interface_problem(self, declared: onnx.ModelProto, strict: bool) -> str | None:
        return interface.difference(self.baseline.model.proto, declared, with_dims=strict)

    @cached_property
    def reference(self) -> Program:
        """The model that answers further feeds, and with which the candidate's graph is lined up."""
        return self.baseline.program

    @cached_property
    def maker(self) -> FeedMaker:
        """Makes feeds that `answer` takes."""
        return self.baseline.maker

    def answer(self, feed: Values, run: Runner) -> tuple[Run, ...]:
        """What the candidate should do, given a feed of the reference and a way to run the reference."""
        return (Run(feed, run(feed)),)

    def candidate_feed(self, feed: Values) -> Values:
        """A feed of the reference, as the candidate takes it."""
        return feed

    @cached_property
    def finder(self) -> CaseFinder:
        is_plain = type(self).answer is Contract.answer and self.reference is self.baseline.program
        return CaseFinder(
            lambda feed: self.answer(feed, self.reference.run), self.tried, self.reference.source if is_plain else None
        )

    def cases(self) -> list[Case]:
        return list(self.baseline.cases)

    def shared_ends(self) -> tuple[dict[str, str], dict[str, str]]:
        """The candidate's inputs and outputs that are simply the reference's, each with its name there."""
        old, new = self.reference.circuit, self.candidate.circuit
        inputs = {
            name: name for name in new.inputs if name in old.inputs and (name in old.defaults) == (name in new.defaults)
        }
        return inputs, {name: name for name in new.outputs if name in old.outputs}

    @property
    def ignores_padding(self) -> bool:
        return self.settings.ignore_padding or self.promise == SameOutputs(except_at_padding=True)

    def random_ops(self, before: Counter[RandomOp], after: Counter[RandomOp]) -> Counter[RandomOp]:
        """Those that the candidate should have."""
        return before

    def on_difference(self, problem: str, case: Case) -> None:
        """A chance to refuse the model, where a difference is no fault of the pass."""

    def next_baseline(self, model: Snapshot, cases: list[Case]) -> Baseline:
        maker = self.maker if type(self) is Contract else FeedMaker(self.candidate.source)
        return Baseline(
            model, self.candidate, tuple(replace(case, asked=case.feed) for case in cases), maker, self.origin
        )


CONTRACTS: dict[type, type[Contract]] = {Promise: Contract, SameOutputs: Contract}
