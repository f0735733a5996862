"""How far each value of a float output may be off.

Rounding errs in proportion to the terms that went into a value, and not to the value itself, which may be what is left
when they cancel. So an error is held to a small *share* of the output's *scale*, its largest magnitude. One channel may
be far quieter than the others, as a score is beside pixel coordinates, so each is also held to its own scale.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...ops.masking import MASKING, MASKING_FAMILIES

_CHANNEL_MARGIN = 16  # a quiet channel is made of the same terms as its neighbours, and rounds with them
_NOISE_MARGIN = 8  # a few samples of the noise may all be low
_LAST_BITS = 64  # the whole output's allowance over this is about one unit in the last place of its scale
_MASKING_RATIO = 30  # masking constants stand apart by more than this factor; large data shades into the rest
# A few values may all be small by chance, which says nothing of the rounding that went into them.
_ENOUGH_FOR_A_SCALE = 8  # with fewer values, those of other feeds are taken in
_ENOUGH_FOR_A_CHANNEL = 3  # with fewer even then, a channel's scale is not trusted far
_FEW_CHANNELS = 32  # among more, one value that is tiny by chance is to be expected


@dataclass
class Allowances:
    expected: np.ndarray
    share: float
    floor: float  # an error that is always allowed
    peers: Sequence[Any]  # the same output on other feeds
    nudged: Sequence[np.ndarray]  # the same output on this feed, with other rounding

    def by_scale(self, dtype: np.dtype) -> np.ndarray:
        """The least of the whole output's and, along each axis, each channel's. It is in dims that broadcast."""
        allowed = np.array(self._of_whole_output(), dtype)
        for axis in range(self.expected.ndim):
            of_channels = self._of_channels(axis)
            if of_channels is not None:
                allowed = np.minimum(allowed, of_channels.astype(dtype))
        return allowed

    def for_masking_constants(self) -> np.ndarray | float:
        """They count towards no scale, so each gets a share of its own magnitude. Other values get nothing."""
        if np.abs(_widened(self.expected)).max() < MASKING:  # which spares most outputs the slower steps
            return 0.0
        magnitudes = finite_magnitudes(self.expected)
        return np.where(self._magnitudes == 0, self.share * magnitudes, 0)

    def _of_whole_output(self) -> float:
        allowed = max(self.share * self._scale, self.floor)
        if self._noise is None:
            return allowed
        return max(allowed, _NOISE_MARGIN * float(self._noise.max()))

    def _of_channels(self, axis: int) -> np.ndarray | None:
        """None if the channels along this axis cannot be held to scales of their own."""
        channels = self.expected.shape[axis]
        samples = self._samples_of_channels(axis)
        is_well_sampled = sum(sample.size for sample in samples) >= _ENOUGH_FOR_A_CHANNEL * channels
        if channels < 2 or (channels > _FEW_CHANNELS and not is_well_sampled):
            return None
        scales = np.maximum.reduce([_largest_in_each_channel(sample, axis) for sample in samples])
        floor = self.floor
        if not is_well_sampled:  # a lone value may be what is left of terms that cancel, and is good to their last bits
            floor = max(floor, self.share * self._scale / _LAST_BITS)
        allowed = np.maximum(_CHANNEL_MARGIN * self.share * scales, floor)
        if self._noise is None:
            return allowed
        return np.maximum(allowed, _NOISE_MARGIN * _largest_in_each_channel(self._noise, axis))

    def _samples_of_channels(self, axis: int) -> list[np.ndarray]:
        """Other feeds help only where this one has few values in each channel."""
        own = self._magnitudes
        channels = own.shape[axis]
        if own.size >= _ENOUGH_FOR_A_SCALE * channels:
            return [own]
        alike = [peer for peer in self._peer_magnitudes if peer.ndim == own.ndim and peer.shape[axis] == channels]
        return [own, *alike]

    @cached_property
    def _scale(self) -> float:
        samples = [self._magnitudes]
        if self.expected.size < _ENOUGH_FOR_A_SCALE:
            samples += self._peer_magnitudes
        return max(float(sample.max()) for sample in samples)

    @cached_property
    def _magnitudes(self) -> np.ndarray:
        return _telling_magnitudes(self.expected)

    @cached_property
    def _peer_magnitudes(self) -> list[np.ndarray]:
        arrays = [peer for peer in self.peers if isinstance(peer, np.ndarray)]
        return [_telling_magnitudes(peer) for peer in arrays if peer.size and peer is not self.expected]

    @cached_property
    def _noise(self) -> np.ndarray | None:
        """How far other rounding has moved each value, if that was tried."""
        if not self.nudged:
            return None
        noise = np.maximum.reduce([distances(self.expected, other) for other in self.nudged])
        noise[np.isinf(noise)] = 0
        return noise


def distances(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Infinite where only one is NaN, and 0 where both are."""
    expected = _widened(expected)
    actual = _widened(actual)
    result = np.atleast_1d(np.abs(actual - expected))
    if not np.isfinite(result.max()):
        result[np.isnan(result)] = math.inf
        result[(expected == actual) | (np.isnan(expected) & np.isnan(actual))] = 0
    return result


def finite_magnitudes(values: np.ndarray) -> np.ndarray:
    """With 0 for what is not finite."""
    return np.nan_to_num(np.abs(_widened(values)), posinf=0)


def _telling_magnitudes(values: np.ndarray) -> np.ndarray:
    """With 0 for what says nothing about the scale: what is not finite, and masking constants such as -10000."""
    magnitudes = np.atleast_1d(np.abs(_widened(values)))
    if magnitudes.max() < MASKING:
        return magnitudes
    magnitudes[~np.isfinite(magnitudes)] = 0
    for least in MASKING_FAMILIES:
        is_large = magnitudes >= least
        if not is_large.any() or is_large.all():
            continue
        if magnitudes[is_large].min() > _MASKING_RATIO * magnitudes[~is_large].max():
            magnitudes[is_large] = 0
    return magnitudes


def _widened(values: np.ndarray) -> np.ndarray:
    """To float32 at least, in which differences of narrower floats do not overflow."""
    is_wide = values.dtype.kind in "fc" and values.itemsize >= 4
    return values if is_wide else values.astype(np.float32)


def _largest_in_each_channel(values: np.ndarray, axis: int) -> np.ndarray:
    """In dims that broadcast."""
    other_axes = tuple(other for other in range(values.ndim) if other != axis)
    return values.max(axis=other_axes, keepdims=True)
