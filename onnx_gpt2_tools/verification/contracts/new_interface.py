"""The pass says how old feeds and outputs map to new ones."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import onnx

from ...promise import NewInterface, Values
from ...protos.random_ops import RandomOp
from ..cases import Case, Run
from ..interface import apply_mapping
from ..references import Reference
from .base import Contract


class NewInterfaceContract(Contract, promise=NewInterface):
    def interface_problem(self, declared: onnx.ModelProto, strict: bool) -> str | None:
        return None

    def answer(self, feed: Values, reference: Reference) -> tuple[Run, ...]:
        return (self._mapped(Run(feed, reference(feed))),)

    def cases(self) -> list[Case]:
        return [self.mapped_case(case) for case in self.baseline.cases]

    def mapped_case(self, case: Case) -> Case:
        return replace(case, runs=(self._mapped(case.runs[0]),), source=None)

    def shared_ends(self) -> tuple[dict[str, str], dict[str, str]]:
        """Those that the mappings hand on untouched, under whatever name."""
        first = self.baseline.cases[0]
        old = Run(self.old.circuit.defaults | first.feed, first.expected)
        new = self._mapped(old)
        return _handed_on(old.feed, new.feed), _handed_on(old.expected, new.expected)

    def random_ops(self, before: Counter[RandomOp], after: Counter[RandomOp]) -> Counter[RandomOp]:
        return before & after  # dropping an output drops the ops behind it

    def candidate_feed(self, feed: Values) -> Values:
        return apply_mapping(self.promise.feed, feed)

    def _mapped(self, run: Run) -> Run:
        expected = apply_mapping(self.promise.new_outputs, run.expected, self.old.circuit.defaults | run.feed)
        return Run(self.candidate_feed(run.feed), expected)


def _handed_on(old: Values, new: Values) -> dict[str, str]:
    """The old name of each new value that is the very same object."""
    names = {id(value): name for name, value in old.items()}
    return {name: names[id(value)] for name, value in new.items() if id(value) in names}
