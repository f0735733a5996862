"""The candidate takes uint8 pictures. Few floats stand for pixels, so the reference is asked anew, on some that do."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...errors import InputError
from ...promise import TakesPixels, Values
from ...runtime.process import RunFailure
from ..cases import Case, Run
from ..check import Check, Unchecked
from ..references import Reference
from ..stages import Stage
from .new_interface import NewInterfaceContract

_BRIGHTEST = 255
_PLAINLY_PIXELS = 32  # scaled pictures stay far below this, and only a nearly black one does unscaled
_MAX_STRAY = 0.02  # of the floats' span, or five levels: more than resizing or float16 puts beyond the pixels' range


class TakesPixelsContract(NewInterfaceContract, promise=TakesPixels):
    promise: TakesPixels

    def stages(self, usual: list[Stage]) -> list[Stage]:
        return [self._note_feeds_that_are_no_pixels, *usual]

    def answer(self, feed: Values, reference: Reference) -> tuple[Run, ...]:
        new_feed = self.candidate_feed(feed)
        return (Run(new_feed, reference(self.promise.old_feed(new_feed))),)

    def cases(self) -> list[Case]:
        """The user's own pictures, and noise over the whole range in the place of each generated one."""
        name = self.promise.input
        random = np.random.default_rng(0)
        cases = []
        failure = None
        for case in self.baseline.cases:
            feed = self.candidate_feed(case.feed)
            if case not in self.given_cases:
                feed[name] = random.integers(0, _BRIGHTEST, feed[name].shape, np.uint8, endpoint=True)
            asked = self.promise.old_feed(feed)
            try:
                cases.append(replace(case, runs=(Run(feed, self.reference(asked)),), asked=asked, source=None))
            except RunFailure as error:  # as a detector may, where it finds nothing
                failure = error
                if case in self.given_cases:
                    raise Unchecked(f"the model does not run on the pixels nearest to {case.name}: {error}") from None
        if not cases:
            raise Unchecked(f"the model runs on no generated picture: {failure}")
        return cases

    def _note_feeds_that_are_no_pixels(self, check: Check) -> None:
        """The user's feeds are the only sign of how the model's pictures are really scaled."""
        name = self.promise.input
        for case in self.given_cases:
            floats = case.feed[name].astype(np.float64)
            nearest = self.promise.old_feed(self.candidate_feed(case.feed))[name]
            if floats.size and np.abs(floats - nearest).max() > _MAX_STRAY * np.ptp(floats):
                _reject_pixels(case.name, floats, nearest)
                check.step.notes.append(
                    f"No picture gives the values of {case.name}, which are from {floats.min():.3g} to "
                    f"{floats.max():.3g}, so the nearest was used. If the feed is real, check mean, std and divide-by."
                )
                return


def _reject_pixels(feed_name: str, floats: np.ndarray, nearest: np.ndarray) -> None:
    """Taken for the original's floats, pixels would all turn white, and a later pass would measure its loss on that."""
    are_pixels = np.isin(floats, np.arange(_BRIGHTEST + 1)).all()
    if are_pixels and floats.max() > _PLAINLY_PIXELS > nearest.max():
        raise InputError(
            f"take-pixels: {feed_name} holds pixels, up to {floats.max():g}, but these options give the model at most "
            f"{nearest.max():.3g}. Feeds are for the original, so scale them as it takes them. "
            "If it does take 0 to 255, add divide-by=1."
        )
