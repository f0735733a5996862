"""The pass says how old feeds and outputs map to new ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx

from ...errors import RefusedError
from ...promise import NewInterface, Values
from ...protos.random_ops import RandomOp
from ..cases import Case, Run
from .base import Contract, Runner


class NewInterfaceContract(Contract, promise=NewInterface):
    def interface_problem(self, declared: onnx.ModelProto, strict: bool) -> None:
        return None

    def answer(self, feed: Values, run: Runner) -> tuple[Run, ...]:
        return (self._mapped(Run(feed, run(feed))),)

    def cases(self) -> list[Case]:
        return [replace(case, runs=(self._mapped(case.runs[0]),), source=None) for case in self.baseline.cases]

    def shared_ends(self) -> tuple[dict[str, str], dict[str, str]]:
        """Those that the mappings hand on untouched, under whatever name."""
        first = self.baseline.cases[0]
        old = Run(self.reference.circuit.defaults | first.feed, first.expected)
        new = self._mapped(old)
        return _handed_on(old.feed, new.feed), _handed_on(old.expected, new.expected)

    def random_ops(self, before: Counter[RandomOp], after: Counter[RandomOp]) -> Counter[RandomOp]:
        return before & after  # dropping an output drops the ops behind it

    def candidate_feed(self, feed: Values) -> Values:
        return _applied(self.promise.feed, feed)

    def _mapped(self, run: Run) -> Run:
        return Run(self.candidate_feed(run.feed), _applied(self.promise.outputs, run.expected))


def _applied(mapping: Callable[[Values], Values], values: Values) -> Values:
    try:
        mapped = mapping(dict(values))
        return {name: np.asarray(value) if isinstance(value, np.generic) else value for name, value in mapped.items()}
    except Exception as error:  # the mappings are the user's code
        raise RefusedError(
            f"its NewInterface must map a dict to a dict, but {type(error).__name__}: {error}"
        ) from error


def _handed_on(old: Values, new: Values) -> dict[str, str]:
    names = {id(value): name for name, value in old.items()}
    return {name: names[id(value)] for name, value in new.items() if id(value) in names}
