"""What every comparison of two graphs' parts is given: feeds for both, and the conditions under which they are run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...promise import Values
from ...runtime.session import Runtime
from ..feeds.hard import Slot
from ..judges.compare import Tolerance


class Sample(NamedTuple):
    """One feed, as each model takes it. The two differ only where a pass has changed the interface."""

    old: Values
    new: Values


@dataclass(frozen=True)
class Conditions:
    runtime: Runtime
    tolerance: Tolerance
    fed: Mapping[str, Slot]  # for each of the old model's inputs, its role and the values that it may hold
    left_padding: bool  # what the models give at left-padded tokens counts
    is_light: bool  # a run of the whole model costs next to nothing
    stress: bool = True  # parts are run on made-up values too, and not only on those that the samples give them

    def without_stress(self) -> Conditions:
        return replace(self, stress=False)
