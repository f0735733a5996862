"""The candidate gives what the model gave when none of its defaults was overridden.

A default is a weight that the model also lists as an input. Freezing it takes it off that list.
"""

from __future__ import annotations

from functools import cached_property

import onnx

from ...errors import RefusedError
from ...promise import FrozenWeights
from ...storage.snapshot import Snapshot
from .. import interface
from ..cases import Case
from ..feeds.maker import Feed, FeedMaker
from ..program import Program
from .base import Contract


class FrozenWeightsContract(Contract, promise=FrozenWeights):
    promise: FrozenWeights

    def interface_problem(self, declared: onnx.ModelProto, strict: bool) -> str | None:
        return interface.difference(self._unlisted(self.baseline.model).proto, declared, with_dims=strict)

    @cached_property
    def old(self) -> Program:
        previous = self.baseline.program
        return Program(self._unlisted(previous.source), previous.runtime, previous)

    @cached_property
    def maker(self) -> FeedMaker:
        return FeedMaker(self.old.source)

    def cases(self) -> list[Case]:
        for case in self.given_cases:
            if fed := self.promise.names.intersection(case.feed):
                raise RefusedError(f"{case.name} feeds {min(fed)!r}. Keep that input with freeze-weights:keep=NAME.")
        return [self._with_defaults(case) for case in self.baseline.cases]

    def _with_defaults(self, case: Case) -> Case:
        """A case that overrides a frozen weight is asked again without it."""
        if self.promise.names.isdisjoint(case.feed):
            return case
        return self.finder.case(case.name, Feed(self.promise.feed(case.feed), case.about))

    def _unlisted(self, model: Snapshot) -> Snapshot:
        return interface.with_frozen(model, self.promise.names)
