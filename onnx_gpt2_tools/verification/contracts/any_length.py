"""The candidate takes other lengths of text.

A shorter text is compared with the old model's answer for the same text padded, and a longer one only as far as the old
model reaches. Without a mask, that holds just for outputs that later tokens do not change, as those of a causal model.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from ...errors import RefusedError
from ...promise import AnyLength, Values
from ...runtime.process import RunFailure
from ...signature.roles import Role, with_role
from ..cases import SKIP, Case, Run
from ..check import Check, Difference
from ..feeds.maker import CannotGenerate, Feed, Group
from ..feeds.ordinary import UNPADDED_STYLE
from ..judges.compare import Yardstick, compare
from ..judges.padding import at_tokens, padding_mask
from ..references import Reference
from .freed_dims import FreedDimsContract

_STYLES = (replace(UNPADDED_STYLE, padding="right"), UNPADDED_STYLE)
_LONGEST_TRIED = 1024  # past the end of a table. A longer text may take much memory before it fails
_GIVEN_FEEDS_TRIED = 3  # at a shorter length


class AnyLengthContract(FreedDimsContract, promise=AnyLength):
    promise: AnyLength

    @property
    def _dim(self) -> str:
        [name] = self.freed.dims
        return name

    @property
    def _traced(self) -> int:
        return self.freed.dims[self._dim].traced

    def _length(self, feed: Values) -> int:
        return self.sizes_of(feed)[self._dim]

    def _nearest(self, length: int) -> int:
        """The least length from this on at which strides, if the model has any, meet the end as they did."""
        dim = self.freed.dims[self._dim]
        length = max(length, dim.least)
        return length + (dim.traced - length) % dim.period

    # Padding

    def at_traced_size(self, feed: Values) -> Values:
        if self.promise.mask:
            is_real = self._real_tokens(feed)
            if not is_real[..., 0].all():  # a token that sees no real one is given the mean of all places
                raise RunFailure("the old model's answer for left padding depends on the length")
            if is_real[..., self._traced :].any():
                raise RunFailure("the old model has no answer for so many real tokens")
        return self._padded(feed, self._padding)

    def answer(self, feed: Values, reference: Reference) -> tuple[Run, ...]:
        """At another length, the old model has no answer for a padded token, and the candidate's own will do.

        DeBERTa lets such a token see none, and so gives it the mean of all places, however many there are.
        """
        [run] = super().answer(feed, reference)
        mask = padding_mask(self.maker.inputs, feed)
        per_token = [name for name in run.expected if self.freed.outputs[name]]
        if mask is None or mask.all() or not per_token or self._length(feed) == self._traced:
            return (run,)
        expected = dict(run.expected)
        with suppress(RunFailure):  # which the comparison then reports
            own = self.candidate.run(feed)
            for name in per_token:
                if own[name].shape == expected[name].shape:
                    is_padded = at_tokens(mask == 0, own[name], self.maker.inputs, feed)
                    expected[name] = np.where(is_padded, own[name], expected[name])
        return (Run(feed, expected),)

    def _real_tokens(self, feed: Values) -> np.ndarray:
        """With the tokens on the last axis."""
        mask = str(self.promise.mask)
        return np.moveaxis(feed[mask], max(self.freed.inputs[mask]), -1) != 0

    def _padded(self, feed: Values, ids: Mapping[str, int], length: int | None = None) -> Values:
        """Or cropped. The mask is padded with 0 and `ids` as they say. Other inputs repeat their last entry."""
        sizes = {self._dim: length or self._traced}
        padded = self.resized(feed, {self._dim: min(self._length(feed), sizes[self._dim])})
        fillings = {**ids, self.promise.mask: 0} if self.promise.mask else ids
        for name in self.freed.inputs:
            shape = padded[name].shape
            widths = [(0, new - old) for old, new in zip(shape, self.shape_at(name, shape, sizes))]
            if name in fillings:
                padded[name] = np.pad(padded[name], widths, constant_values=fillings[name])
            else:
                padded[name] = np.pad(padded[name], widths, "edge")
        return padded

    @cached_property
    def _zeros(self) -> dict[str, int]:
        """For each input of ids."""
        return {port.name: 0 for port in with_role(self.maker.inputs, Role.TOKENS) if port.name in self.freed.inputs}

    @cached_property
    def _short_feed(self) -> Values:
        return next(self._feeds(self._nearest(self._traced // 2), turn=1)).values

    @cached_property
    def _has_padding_id(self) -> bool:
        """Whether the id that the graph looks for pads a text. It may as well be the one that ends a text."""
        if not self.promise.padding:
            return False
        with suppress(RunFailure):
            own = self.candidate.run(self._short_feed)
            old = self.reference(self._padded(self._short_feed, self._zeros | dict(self.promise.padding)))
            expected = self.carried_over(old, self._short_feed)
            return all(compare(expected[name], own[name], Yardstick()).passes for name in old)
        return False

    @property
    def _padding(self) -> dict[str, int]:
        return self._zeros | dict(self.promise.padding if self._has_padding_id else {})

    def _changed_by_padding(self, feed: Values) -> list[str]:
        """The outputs of the old model that depend on what follows this shorter text."""
        one = self._padded(feed, self._zeros)
        other = dict(one)
        for name, dims in self.freed.inputs.items():
            if name != self.promise.mask:
                other[name] = one[name].copy()
                later = np.moveaxis(other[name], max(dims), 0)[self._length(feed) :]
                later[...] = later == 0  # any type has 0 and 1, and any table those rows
        first, second = (self.carried_over(self.reference(padded), feed) for padded in (one, other))
        return [name for name in first if not compare(first[name], second[name], Yardstick()).passes]

    @cached_property
    def compared_outputs(self) -> list[str]:
        names = list(self.freed.outputs)
        if self.promise.mask or self._has_padding_id:
            return names
        if self._length(self._short_feed) == self._traced:  # it takes no shorter text by which to tell
            return []
        try:
            changed = self._changed_by_padding(self._short_feed)
        except RunFailure:
            return []
        return [name for name in names if name not in changed]

    # Other lengths

    def _feeds(self, length: int, turn: int) -> Group:
        """Past the traced length, a text with a mask is padding."""
        if length <= self._traced or not (self.promise.mask or self._has_padding_id):
            yield from self.feeds_at({self._dim: length}, _STYLES[turn % len(_STYLES)])
            return
        for feed in self._feeds(self._traced, turn):
            yield Feed(self._padded(feed.values, self._padding, length))

    def _shorter_lengths(self) -> list[int]:
        wanted = [self._traced // 3, self._traced // 2 + 1, 1, self._traced - 1, 2]
        lengths = [length for length in dict.fromkeys(map(self._nearest, wanted)) if length < self._traced]
        return lengths if self.maker.is_light else lengths[:3]

    def _longer_lengths(self, check: Check) -> list[int]:
        """A table may end anywhere past the traced length, and then the run must fail."""
        longest = self.promise.longest
        if longest is not None and longest < _LONGEST_TRIED:
            feed = self.resized(self.example.feed, {self._dim: self._nearest(longest + 1)})
            if self._runs_on(feed):
                case = Case("a text that is too long", (Run(feed, {}),), feed)
                raise Difference(f"it runs on more than {longest:,} tokens, though a table holds no more", case)
        length = self._nearest(self._traced + 3)
        if longest is not None and length > longest:
            return []
        if not self._runs_on(self.resized(self.example.feed, {self._dim: length})):
            check.step.notes.append(f"it fails on {length:,} tokens, as it does past the end of a table")
            return []
        return [length]

    def _runs_on(self, feed: Values) -> bool:
        try:
            self.candidate.run(feed)
        except RunFailure:
            return False
        return True

    def _given_groups(self) -> Iterator[Group]:
        """The user's texts without their padding, or else their first halves."""
        for case in self.given_cases[:_GIVEN_FEEDS_TRIED]:
            real = int(self._real_tokens(case.feed).sum(-1).max()) if self.promise.mask else self._traced
            length = self._nearest(real if real < self._traced else real // 2)
            yield iter([Feed(self.resized(case.feed, {self._dim: length}))])

    def try_other_sizes(self, check: Check) -> list[Case]:
        lengths = [*self._shorter_lengths(), *self._longer_lengths(check)]
        if not self.compared_outputs or not lengths:
            self.compared_outputs = []
            return [self.only_run(self.resized(self.example.feed, {self._dim: length})) for length in lengths]
        groups = [self._feeds(length, turn) for turn, length in enumerate(lengths)]
        cases = self.compared(check, iter([*groups, *self._given_groups()]))
        if not cases:
            raise CannotGenerate(
                "it cannot be verified at other lengths, because the input model has an answer for none of the texts. "
                f"Give one that is padded on the right with --inputs FEED.npz, or {SKIP}."
            )
        return cases

    def on_difference(self, problem: str, case: Case) -> None:
        """It is no fault of the pass if the old model's answer is not that of the text alone."""
        if not case.expected or self._length(case.feed) == self._traced:
            return
        culprit = self.promise.sees_padding
        with suppress(RunFailure):
            if culprit or (self._length(case.feed) < self._traced and self._changed_by_padding(case.feed)):
                where = f", which {culprit} takes in" if culprit else ""
                raise RefusedError(
                    f"its answers depend on the padding{where}, so a text of another length would get others: {problem}"
                )
