"""The candidate gives what the old model gave, but 0 at the padded tokens of the outputs that the promise names.

No entry goes uncompared: the zeros are put into the answers. Beside the usual feeds there are some with the masks on
which a padded token is likeliest to reach an output, such as a row with no real token.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...promise import Values, ZeroAtPadding
from ..cases import Case, Run
from ..check import Check, Difference, where
from ..feeds.masks import with_hard_masks
from ..references import Reference
from ..stages import Stage
from .other_sizes import OtherSizesContract


class ZeroAtPaddingContract(OtherSizesContract, promise=ZeroAtPadding):
    promise: ZeroAtPadding

    def stages(self, usual: list[Stage]) -> list[Stage]:
        return [*super().stages(usual), self._check_zeros]

    def answer(self, feed: Values, reference: Reference) -> tuple[Run, ...]:
        return (self._zeroed(feed, reference(feed)),)

    def _zeroed(self, feed: Values, outputs: Values) -> Run:
        is_real = feed[self.promise.mask] != 0
        zeroed = {}
        for name, axes in self.promise.outputs.items():
            old = outputs[name]
            zeroed[name] = np.where(axes.lay_out(is_real, old.shape), old, np.zeros((), old.dtype))
        return Run(feed, outputs | zeroed)

    def cases(self) -> list[Case]:
        """The baseline's own, and then those with other masks."""
        own = [
            replace(case, runs=(self._zeroed(case.feed, case.expected),), source=None) for case in self.baseline.cases
        ]
        if self.settings.only_inputs:
            return own
        feeds = [case.feed for case in self.baseline.cases]
        return own + list(self.finder.first_of_each(with_hard_masks(feeds, self.promise.mask, self.maker.is_light)))

    def _check_zeros(self, check: Check) -> None:
        """The runs allow for rounding, and these entries must be 0 to the bit. One feed shows it."""
        padded = [case for case in check.accepted if not np.all(case.feed[self.promise.mask])]
        if not self.promise.outputs or not padded:
            return
        case = padded[0]
        outputs = self.candidate.run(case.feed)
        zeroed = self._zeroed(case.feed, outputs).expected
        for name in self.promise.outputs:
            if not np.array_equal(outputs[name], zeroed[name], equal_nan=True):
                raise Difference(f"output {name!r} is not 0 at a padded token of {where(case)}", case, name)
