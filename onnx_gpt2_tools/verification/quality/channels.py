"""The noise in each channel of an output, beside that channel's own spread.

A channel is one place along an axis, such as one of a box's coordinates or one feature of an embedding. Channels can
differ so much in size that a small one could be wrecked with no trace in the whole. Noise, power and spread are all
sums of squares: of the errors, of the original's values, and of those values less their mean.
"""

from __future__ import annotations

import math

import numpy as np

ENOUGH_VALUES = 8  # fewer have neither a direction nor a spread
FEW_CHANNELS = 32  # so few are quantities of their own; more are features, of which one alone matters little
LEAST_SPREAD = 1e-6  # as a share of the power: no smaller spread is divided by, since rounding alone would exceed it
NO_SPREAD = LEAST_SPREAD**2  # as a share of the power: with less, the values are one and the same

_SPARSE_AMONG = 8  # channels: among more, those that are mostly 0 are taken for units behind a Relu
_LEAST_FEATURE = 1e-14  # as a share of the usual channel's spread: a smaller one has been switched off
_GROSS = 0.9  # a noise ratio that no rounding gives: a channel that is lost has 1, and one that is negated 4
_FEW_LONE_VALUES = 4  # channels of one value each: among more, one is too likely to lie near 0
_FEWEST_CONFIRMATIONS = 2  # the heaviest models get only so many generated feeds
_NEARLY_ALWAYS = 0.8  # of their values: a lost or negated channel is right only where it is 0
_CHANNELS_PER_LENIENCE = 8  # the more channels, the further the worst is from the usual one by chance
_MAX_LENIENCE = 10


class ChannelSums:
    """For each channel, sums over every other axis and over all feeds."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.counts = np.zeros(width)
        self._nonzeros = np.zeros(width)
        self._totals = np.zeros(width)
        self._powers = np.zeros(width)
        self._noises = np.zeros(width)
        self._is_fraction = np.ones(width, bool)  # so far, from 0 to 1
        self._hard_count = 0  # of the values that generated feeds gave each channel
        self._hard_damaged = np.zeros(width)

    def add(self, old: np.ndarray, noise: np.ndarray, real: np.ndarray, axis: int) -> None:
        """`old` and `noise` are 0 where `real` is False."""
        others = tuple(other for other in range(old.ndim) if other != axis % old.ndim)
        self.counts += real.sum(others)
        self._nonzeros += np.count_nonzero(old, others)
        self._totals += old.sum(others)
        self._powers += np.square(old).sum(others)
        self._noises += noise.sum(others)
        self._is_fraction &= (old.min(others) >= 0) & (old.max(others) <= 1)

    def add_hard(self, old: np.ndarray, new: np.ndarray, axis: int) -> None:
        """Values on a generated feed. They are counted, not summed, or the loudest feed would speak for all."""
        if self.counts.min() >= ENOUGH_VALUES:
            return
        old = np.moveaxis(old, axis, -1).reshape(-1, self.width).astype(np.float64)
        new = np.moveaxis(new, axis, -1).reshape(-1, self.width)
        self._hard_count += len(old)
        self._hard_damaged += (np.square(old - new) > _GROSS * np.square(old)).sum(axis=0)

    @property
    def means(self) -> np.ndarray:
        return self._totals / np.maximum(self.counts, 1)

    @property
    def spreads(self) -> np.ndarray:
        """With Bessel's correction."""
        about_mean = np.maximum(self._powers - self._totals * self.means, 0)
        return about_mean * self.counts / np.maximum(self.counts - 1, 1)

    @property
    def lenience(self) -> float:
        """How many times as noisy as the budget the worst channel may be."""
        return min(max(1, self.width / _CHANNELS_PER_LENIENCE), _MAX_LENIENCE)

    def noise_ratios(self, holds_probabilities: bool) -> np.ndarray:
        """Each channel's noise over its own spread, or 0 where too little was seen to tell."""
        ratios = self._noises / self._yardsticks(holds_probabilities)
        # A few values may all be near 0 by chance, so only gross damage counts: where chance has few tries, or where
        # generated feeds show it too.
        most_channels = np.where(self.counts > 1, FEW_CHANNELS, _FEW_LONE_VALUES)
        is_confirmed = self._hard_damaged >= max(_FEWEST_CONFIRMATIONS, _NEARLY_ALWAYS * self._hard_count)
        is_grossly_damaged = ((self.width <= most_channels) | is_confirmed) & (ratios > _GROSS)
        return np.where((self.counts >= ENOUGH_VALUES) | is_grossly_damaged, ratios, 0)

    def _yardsticks(self, holds_probabilities: bool) -> np.ndarray:
        """What each channel's noise is divided by: its spread, or else its power, or else the usual channel's."""
        spreads = self.spreads
        has_spread = (self.counts >= ENOUGH_VALUES) & (spreads > NO_SPREAD * self._powers)
        sizes = np.where(has_spread, np.maximum(spreads, LEAST_SPREAD * self._powers), self._powers)
        usual = float(np.median(sizes[sizes > 0])) if sizes.any() else math.inf
        if self.width > _SPARSE_AMONG:
            # A unit behind a Relu that barely fires has next to no spread, and as much noise as any other.
            is_sparse = self._nonzeros <= self.counts / 2
            sizes = np.maximum(sizes, np.where(is_sparse, usual, _LEAST_FEATURE * usual))
        if holds_probabilities:  # a class that is never found holds only rounding: count it as found once
            sizes = np.where(self._is_fraction, np.maximum(sizes, 1), sizes)
        return np.where(sizes > 0, sizes, usual)
