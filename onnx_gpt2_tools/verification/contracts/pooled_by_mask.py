"""A new interface whose outputs depend on a mask. It is also tried on masks that ordinary feeds lack."""

from __future__ import annotations

from ...errors import RefusedError
from ...promise import PooledByMask
from ..cases import Case
from ..check import Check
from ..feeds.masks import with_hard_masks
from ..stages import Stage
from .new_interface import NewInterfaceContract


class PooledByMaskContract(NewInterfaceContract, promise=PooledByMask):
    def stages(self, usual: list[Stage]) -> list[Stage]:
        return usual if self.settings.only_inputs else [*usual, self._compare_on_hard_masks]

    def cases(self) -> list[Case]:
        """A model may run on a generated mask that does not cover its tokens. The map has no answer for that."""
        cases = []
        for case in self.baseline.cases:
            try:
                cases.append(self.mapped_case(case))
            except RefusedError:
                is_last_chance = not cases and case is self.baseline.cases[-1]
                if case in self.given_cases or is_last_chance:
                    raise
        return cases

    def _compare_on_hard_masks(self, check: Check) -> None:
        """These cases are not kept for later passes, which promise nothing about a text without tokens."""
        feeds = [case.feed for case in check.cases]
        for case in self.finder.first_of_each(with_hard_masks(feeds, self.promise.mask, self.maker.is_light)):
            check.compare(case)
