"""What a pass may ask of the gauge: the pipeline's instrument, which runs models on real feeds.

Passes do not import the verifier, to which the gauge belongs, so they know it by this protocol. The gauge shares its
feeds out. Layers are chosen on the trial feeds, and a rounding may be fitted to a second set. A pass never sees the
third, on which its result is judged. A loss is how far a model's outputs are from those of the last exact model.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

from ...promise import Values
from ...storage.snapshot import Snapshot

T = TypeVar("T")


class Gauge(Protocol):
    budget: float  # the loss that the lossy passes so far were allowed; 0 if there were none
    effort: int  # how many times the usual number of feeds to use
    tell: Callable[[str], None]  # shows a line of progress

    @property
    def given(self) -> Sequence[object]:
        """The user's feeds."""

    @property
    def can_measure(self) -> bool:
        """Whether there is real data: the user's feeds, or text that the model samples."""

    @property
    def is_one_feed(self) -> bool:
        """Whether all the data there is must serve for judging too."""

    @property
    def margin(self) -> float:
        """The share of the budget to aim at: the rest allows for other feeds than those that were tried."""

    @property
    def trial_work(self) -> float:
        """Roughly the seconds that the trial feeds take. It is worked out, not timed, so that results repeat."""

    def require_data(self) -> None:
        """Refuse, and say why, unless there are feeds that can show a loss."""

    def start_or_resume(self, start: Callable[[], T]) -> T:
        """What `start` gives. If the pass is applied again after a result over the budget, what it gave before."""

    def observe(
        self, model: Snapshot, fitting: bool = False, extreme: bool = False, widely: bool = False
    ) -> Iterator[Values]:
        """A model's outputs on each trial feed, or else on those for `fitting`. `extreme` adds made-up, hard feeds.

        `widely` takes more of the feeds that layers may be chosen on than a trial can afford.
        """

    def loss(self, model: Snapshot) -> float:
        """On the trial feeds. Raises RunFailure."""

    def seconds(self, models: Sequence[Snapshot]) -> list[float]:
        """How long each takes for one trial feed, on one thread. Raises RunFailure."""

    def chose(self, loss: float) -> None:
        """Take note of the trial loss of the model that the pass settles on."""
