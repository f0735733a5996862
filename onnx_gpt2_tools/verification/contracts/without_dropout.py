"""The candidate gives what the model gave with its dropout switched off."""

from __future__ import annotations

from collections import Counter
from functools import cached_property

from ...promise import WithoutDropout
from ...protos.random_ops import DropoutSettings, RandomOp
from ..cases import Case
from ..feeds.maker import Feed
from ..program import Program
from ..references import Reference
from .base import Contract


class WithoutDropoutContract(Contract, promise=WithoutDropout):
    @cached_property
    def old(self) -> Program:
        previous = self.baseline.program
        return Program(previous.source, previous.runtime, previous, dropout_off=True)

    @property
    def reference(self) -> Reference:
        """No other can be told to switch its dropout off."""
        return self.old.run

    def cases(self) -> list[Case]:
        return [self.finder.case(case.name, Feed(case.feed, case.about)) for case in self.baseline.cases]

    def random_ops(self, before: Counter[RandomOp], after: Counter[RandomOp]) -> Counter[RandomOp]:
        return Counter(op for op in before.elements() if not isinstance(op, DropoutSettings))
