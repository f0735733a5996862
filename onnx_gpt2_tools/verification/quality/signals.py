"""The measure of embeddings, images, sound and other floats: their error beside their spread.

Noise, power and spread are sums of squares: of the errors, of the original's values, and of those values less their
mean. An offset, or a mean that all embeddings share, carries no information and would flatter a model, so it is taken
out. The loss is the worst of three:

- half of noise over spread, in the whole output. For a small error, that equals 1 - the cosine.
- the same in the worst channel, which is one place along an axis.
- 1 - the least cosine of any row of a batch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...ops.masking import ABSORBING
from ...protos.noise import TINY
from ...report.record import OutputQuality
from .channels import ENOUGH_VALUES, FEW_CHANNELS, LEAST_SPREAD, NO_SPREAD, ChannelSums

# A row with less than this share of the rows' mean power has no direction to keep.
_SILENT_ROW = 1e-4
_ROW_AT_THE_MEAN = 0.25  # where the mean has been taken out


class _Products(NamedTuple):
    """For each row of a batch, what its cosine needs. `old` is the original's row, and `new` the other model's."""

    old_old: np.ndarray
    old_new: np.ndarray
    new_new: np.ndarray
    counts: np.ndarray  # of the values that went into them


class _RowSums:
    """What is kept of one feed's rows. The mean is known only after the last feed, and is taken out then."""

    def __init__(self, old: np.ndarray, new: np.ndarray, real: np.ndarray) -> None:
        rows = len(old) if old.ndim > 1 else 1

        def by_last_axis(values: np.ndarray) -> np.ndarray:
            return values.reshape(rows, -1, values.shape[-1]).sum(axis=1)

        self._old_totals = by_last_axis(old)
        self._new_totals = by_last_axis(new)
        self._counts = by_last_axis(real)
        old = old.reshape(rows, -1)
        new = new.reshape(rows, -1)
        counts = self._counts.sum(axis=1)
        self.products = _Products(np.vecdot(old, old), np.vecdot(old, new), np.vecdot(new, new), counts)

    def products_about(self, mean: np.ndarray | None) -> _Products:
        """As if `mean`, which lies along the last axis, had been taken from both rows."""
        if mean is None:
            return self.products
        old_mean = self._old_totals @ mean
        new_mean = self._new_totals @ mean
        mean_mean = self._counts @ np.square(mean)
        return self.products._replace(
            old_old=self.products.old_old - 2 * old_mean + mean_mean,
            old_new=self.products.old_new - old_mean - new_mean + mean_mean,
            new_new=self.products.new_new - 2 * new_mean + mean_mean,
        )


class Signal:
    def __init__(self, axes: Sequence[int], holds_probabilities: bool = False) -> None:
        """`axes` are those along which its channels may lie."""
        self._axes = list(axes)
        self._holds_probabilities = holds_probabilities
        self._channels: dict[int, ChannelSums] = {}
        self._rows: list[_RowSums] = []
        self._count = 0
        self._total = 0.0
        self._noise = 0.0

    def add(self, expected: np.ndarray, actual: np.ndarray, real: np.ndarray) -> None:
        """`real` is False at padded tokens. Masking constants and NaNs of the original are left out too."""
        real = real & (np.abs(expected) < np.float32(ABSORBING))
        old = np.where(real, expected, 0).astype(np.float64)
        new = np.where(real, actual, 0).astype(np.float64)
        noise = np.square(old - new)
        self._count += int(real.sum())
        self._total += float(old.sum())
        self._noise += float(noise.sum())
        self._rows.append(_RowSums(old, new, real))
        self._axes = [axis for axis in self._axes if self._holds_channels(axis, old.shape)]
        for axis in self._axes:
            channels = self._channels.setdefault(axis, ChannelSums(old.shape[axis]))
            channels.add(old, noise, real, axis)

    def add_hard(self, expected: np.ndarray, actual: np.ndarray) -> None:
        for axis in self._axes:
            if -expected.ndim <= axis < expected.ndim and self._holds_channels(axis, expected.shape):
                self._channels[axis].add_hard(expected, actual, axis)

    def _holds_channels(self, axis: int, shape: tuple[int, ...]) -> bool:
        """Not an axis whose length differs from feed to feed."""
        known = self._channels.get(axis)
        return known is None or known.width == shape[axis]

    def result(self, name: str) -> OutputQuality:
        ratio = self._noise / self._spread()
        cosine = self._least_cosine()
        loss = max(ratio / 2, 0.0 if cosine is None else 1 - cosine)
        found = OutputQuality(name, loss, self._count, cosine=cosine, snr=_decibels(ratio))
        for axis in self._axes:
            channels = self._channels[axis]
            ratios = channels.noise_ratios(self._holds_probabilities)
            worst = int(ratios.argmax())
            words = f"SNR {_decibels(ratios[worst]):.1f} dB in channel {worst} of axis {axis}"
            found = found.or_part(float(ratios[worst]) / 2 / channels.lenience, words)
        return found

    @property
    def _features(self) -> ChannelSums | None:
        """The channels of the last axis, if enough was seen along it to tell its mean."""
        if -1 not in self._axes:
            return None
        last = self._channels[-1]
        least_rows = 2 if last.width > FEW_CHANNELS else ENOUGH_VALUES  # over many features, chance evens out
        return last if last.counts.min() >= least_rows else None

    def _spread(self) -> float:
        """About the mean of all values, or about each feature's own mean if that is less."""
        power = sum(float(rows.products.old_old.sum()) for rows in self._rows)
        spread = power
        if self._count >= ENOUGH_VALUES:
            spread -= self._total**2 / self._count
        if features := self._features:
            about_features = float(features.spreads.sum())
            if about_features > NO_SPREAD * power:  # or else it is the same on every feed
                spread = min(spread, about_features)
        return max(spread, LEAST_SPREAD * power, TINY)

    def _least_cosine(self) -> float | None:
        """None if no row has a direction."""
        mean = self._features.means if self._features else None
        rows = _Products(*np.hstack([sums.products_about(mean) for sums in self._rows]))
        powers = rows.old_old / np.maximum(rows.counts, 1)
        if mean is None:
            least_power = _SILENT_ROW * powers.mean()
        else:
            least_power = max(_ROW_AT_THE_MEAN * powers.mean(), LEAST_SPREAD * np.square(mean).mean())
        has_direction = (powers > least_power) & (rows.counts >= ENOUGH_VALUES)
        with np.errstate(all="ignore"):
            cosines = np.nan_to_num(rows.old_new / np.sqrt(rows.old_old * rows.new_new))
        return min(1.0, float(cosines[has_direction].min())) if has_direction.any() else None


def _decibels(noise_ratio: float) -> float:
    return -10 * math.log10(noise_ratio) if noise_ratio else math.inf
