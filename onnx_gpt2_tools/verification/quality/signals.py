"""The measure of embeddings, images, sound and other floats: their error beside their spread."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...protos.noise import MASKING
from ...report.record import OutputQuality

_ENOUGH = 8  # fewer values have neither a direction nor a spread
_FEW_CHANNELS = 32  # so few are quantities of their own; more are features, of which one alone matters little
_MAX_LENIENCE = 10  # the worst of many channels is so many times the usual one by chance
_LEAST_SPREAD = 1e-6  # as a share of a value's power: a smaller variance is rounding
_GROSS = 0.9  # a noise ratio that no rounding gives: a channel that is lost has 1, and one that is negated 4
_LEAST_FEATURE = 1e-14  # as a share of the usual feature's variance: a smaller one has been switched off


class _Channels:
    """Sums over every axis but one."""

    def __init__(self, width: int) -> None:
        self.counts = np.zeros(width)
        self.nonzeros = np.zeros(width)
        self.totals = np.zeros(width)
        self.powers = np.zeros(width)
        self.noises = np.zeros(width)
        self.is_fraction = np.ones(width, bool)  # so far, from 0 to 1

    def add(self, old: np.ndarray, noise: np.ndarray, real: np.ndarray, axis: int) -> None:
        others = tuple(other for other in range(old.ndim) if other != axis % old.ndim)
        self.counts += real.sum(others)
        self.nonzeros += np.count_nonzero(old, others)
        self.totals += old.sum(others)
        self.powers += np.square(old).sum(others)
        self.noises += noise.sum(others)
        self.is_fraction &= (old.min(others) >= 0) & (old.max(others) <= 1)

    @property
    def means(self) -> np.ndarray:
        return self.totals / np.maximum(self.counts, 1)

    @property
    def spreads(self) -> np.ndarray:
        """The sums of squares about each channel's mean, with Bessel's correction."""
        about_mean = np.maximum(self.powers - self.totals * self.means, 0)
        return about_mean * self.counts / np.maximum(self.counts - 1, 1)

    def noise_ratios(self, holds_probabilities: bool) -> np.ndarray:
        """Each channel's noise over its own spread."""
        has_spread = (self.counts >= _ENOUGH) & (self.spreads > _LEAST_SPREAD**2 * self.powers)
        scales = np.where(has_spread, np.maximum(self.spreads, _LEAST_SPREAD * self.powers), self.powers)
        usual = float(np.median(scales[scales > 0])) if scales.any() else math.inf
        if len(self.counts) > _ENOUGH:
            # A unit behind a Relu that barely fires has next to no spread, and as much noise as any other.
            is_sparse = 2 * self.nonzeros <= self.counts
            scales = np.maximum(scales, np.where(is_sparse, usual, _LEAST_FEATURE * usual))
        if holds_probabilities:  # a class that is never found holds only rounding: count it as found once
            scales = np.where(self.is_fraction, np.maximum(scales, 1), scales)
        ratios = self.noises / np.where(scales > 0, scales, usual)
        # A few values may all be near 0 by chance, so only gross damage counts, and only where chance has few tries.
        has_few_tries = len(self.counts) <= np.where(self.counts > 1, _FEW_CHANNELS, _ENOUGH // 2)
        return np.where((self.counts >= _ENOUGH) | (has_few_tries & (ratios > _GROSS)), ratios, 0)


class _Rows(NamedTuple):
    """Of each row of a batch, all that its cosine needs once the common mean is known."""

    old_old: np.ndarray
    old_new: np.ndarray
    new_new: np.ndarray
    old_totals: np.ndarray  # [rows, last axis], as are the next two
    new_totals: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, old: np.ndarray, new: np.ndarray, real: np.ndarray) -> _Rows:
        rows = len(old) if old.ndim > 1 else 1
        a, b = old.reshape(rows, -1), new.reshape(rows, -1)
        totals = (values.reshape(rows, -1, old.shape[-1]).sum(axis=1) for values in (old, new, real))
        return cls(np.vecdot(a, a), np.vecdot(a, b), np.vecdot(b, b), *totals)

    def about(self, mean: np.ndarray | None) -> np.ndarray:
        """[4, rows]: the three products, and how many values went into them."""
        products = [self.old_old, self.old_new, self.new_new]
        if mean is not None:
            old, new = self.old_totals @ mean, self.new_totals @ mean
            own = self.counts @ np.square(mean)
            products = [self.old_old - 2 * old + own, self.old_new - old - new + own, self.new_new - 2 * new + own]
        return np.array([*products, self.counts.sum(axis=1)])


class Signal:
    def __init__(self, axes: Sequence[int], holds_probabilities: bool = False) -> None:
        """`axes` are those along which its channels may lie."""
        self._axes = list(axes)
        self._holds_probabilities = holds_probabilities
        self._channels: dict[int, _Channels] = {}
        self._rows: list[_Rows] = []
        self._count = 0
        self._total = 0.0
        self._noise = 0.0

    def add(self, expected: np.ndarray, actual: np.ndarray, real: np.ndarray) -> None:
        real = real & (np.abs(expected) < np.float32(MASKING))
        old, new = (np.where(real, values, 0).astype(np.float64) for values in (expected, actual))
        noise = np.square(old - new)
        self._count += int(real.sum())
        self._total += float(old.sum())
        self._noise += float(noise.sum())
        self._rows.append(_Rows.of(old, new, real))
        self._axes = [axis for axis in self._axes if self._holds_channels(axis, old.shape)]
        for axis in self._axes:
            self._channels.setdefault(axis, _Channels(old.shape[axis])).add(old, noise, real, axis)

    def _holds_channels(self, axis: int, shape: tuple[int, ...]) -> bool:
        """Not an axis whose length differs from feed to feed."""
        known = self._channels.get(axis)
        return known is None or len(known.counts) == shape[axis]

    def result(self, name: str) -> OutputQuality:
        ratio = self._noise / self._spread()
        cosine = self._least_cosine()
        loss = max(ratio / 2, 0.0 if cosine is None else 1 - cosine)
        found = OutputQuality(name, loss, self._count, cosine=cosine, snr=_decibels(ratio))
        for axis in self._axes:
            ratios = self._channels[axis].noise_ratios(self._holds_probabilities)
            worst = int(ratios.argmax())
            lenience = min(max(1, len(ratios) / _ENOUGH), _MAX_LENIENCE)
            words = f"SNR {_decibels(ratios[worst]):.1f} dB in channel {worst} of axis {axis}"
            found = found.or_part(float(ratios[worst]) / 2 / lenience, words)
        return found

    @property
    def _features(self) -> _Channels | None:
        """The last axis, if enough was seen along it to tell its mean."""
        last = self._channels[-1] if -1 in self._axes else None
        if last is None:
            return None
        least_rows = 2 if len(last.counts) > _FEW_CHANNELS else _ENOUGH  # over many features, chance evens out
        return last if last.counts.min() >= least_rows else None

    def _spread(self) -> float:
        """An offset, or a mean that all embeddings share, carries no information, and would flatter the ratio."""
        power = sum(float(rows.old_old.sum()) for rows in self._rows)
        spread = power - self._total**2 / self._count if self._count >= _ENOUGH else power
        about_mean = float(self._features.spreads.sum()) if self._features else 0.0
        if about_mean > _LEAST_SPREAD**2 * power:  # or else it is the same on every feed
            spread = min(spread, about_mean)
        return max(spread, _LEAST_SPREAD * power, 1e-30)

    def _least_cosine(self) -> float | None:
        mean = self._features.means if self._features else None
        old_old, old_new, new_new, counts = np.hstack([rows.about(mean) for rows in self._rows])
        powers = old_old / np.maximum(counts, 1)
        # A row that is silent, or lies at the mean, has no direction to keep.
        least = 1e-4 * powers.mean() if mean is None else max(powers.mean() / 4, _LEAST_SPREAD * np.square(mean).mean())
        has_direction = (powers > least) & (counts >= _ENOUGH)
        with np.errstate(all="ignore"):
            cosines = np.nan_to_num(old_new / np.sqrt(old_old * new_new))[has_direction]
        return min(1.0, float(cosines.min())) if cosines.size else None


def _decibels(noise_ratio: float) -> float:
    return -10 * math.log10(noise_ratio) if noise_ratio else math.inf
