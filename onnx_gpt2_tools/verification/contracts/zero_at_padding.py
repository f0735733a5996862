"""The candidate gives what the old model gave, but 0 at the padded tokens of the outputs that the promise names.

No entry goes uncompared: the zeros are put into the answers. Beside the usual feeds there are some with the masks on
which a padded token is likeliest to reach an output, such as a row with no real token.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...promise import Values, ZeroAtPadding
from ..cases import Case, Run
from ..check import Check, Difference, where
from ..feeds.maker import Feed, Group
from ..references import Reference
from ..stages import Stage
from .other_sizes import OtherSizesContract

_LEAST_LENGTH = 4  # for padding on both sides of a hole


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
        return own + list(self.finder.first_of_each(self._groups_with_other_masks()))

    def _groups_with_other_masks(self) -> Iterator[Group]:
        for feed in self._examples():
            old = feed[self.promise.mask]
            for mask, about in _hard_masks(*old.shape):
                yield iter([Feed(feed | {self.promise.mask: mask.astype(old.dtype)}, about)])

    def _examples(self) -> list[Values]:
        """The feeds whose masks are replaced: of those that are long enough, the ones with most rows."""

        def merit(feed: Values) -> tuple[int, ...]:
            rows, length = feed[self.promise.mask].shape
            return min(length, _LEAST_LENGTH), rows, length if self.maker.is_light else -length

        feeds = [case.feed for case in self.baseline.cases if np.ndim(case.feed[self.promise.mask]) == 2]
        feeds = sorted((feed for feed in feeds if feed[self.promise.mask].size), key=merit, reverse=True)
        if not self.maker.is_light:
            return feeds[:1]
        longest = max(feeds, key=lambda feed: feed[self.promise.mask].shape[1], default=None)
        return [*feeds[:1], *(feed for feed in feeds[1:] if feed is longest)]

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


def _hard_masks(rows: int, length: int) -> Iterator[tuple[np.ndarray, str]]:
    """True at the real tokens. Each kind of row is in some mask, beside rows of other kinds."""
    position = np.arange(length)
    kinds = np.array(
        [
            position < 0,
            position % 3 == 1,
            position == 0,
            position == length - 1,
            position % 3 != 1,
            position >= length // 2,
        ]
    )
    for start in range(0, len(kinds), rows):
        yield kinds.take(range(start, start + rows), axis=0, mode="wrap"), "rows that are padded in unusual ways"
    yield np.zeros((rows, length), bool), "no real token"
