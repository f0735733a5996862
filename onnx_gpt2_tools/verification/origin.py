"""The model that a run of exact passes began with. Each is checked against the one before, so errors could add up."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..promise import NewInterface, Promise, SameOutputs, Values

if TYPE_CHECKING:
    from .cases import Baseline


@dataclass(frozen=True)
class Origin:
    baseline: Baseline
    promise: SameOutputs | NewInterface  # of all the passes since, as one
    ignores_padding: bool = False
    may_have_drifted: bool = False  # one of them rounds otherwise

    def then(self, promise: Promise, ignores_padding: bool, rounds_otherwise: bool) -> Origin | None:
        """After one more pass. None if this model cannot answer for its result, as after a change of sizes."""
        if type(promise) is SameOutputs:
            joined = self.promise
        elif type(promise) is NewInterface:
            first = self.promise if isinstance(self.promise, NewInterface) else NewInterface()
            joined = NewInterface(_chained(first.feed, promise.feed), _chained(first.outputs, promise.outputs))
        else:
            return None
        return Origin(
            self.baseline, joined, self.ignores_padding or ignores_padding, self.may_have_drifted or rounds_otherwise
        )


def _chained(first: Callable[[Values], Values], second: Callable[[Values], Values]) -> Callable[[Values], Values]:
    return lambda values: second(first(values))
