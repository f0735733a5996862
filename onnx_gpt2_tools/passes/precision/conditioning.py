"""Rearranges a product x @ W, before it is rounded, so that the rounding costs less. It goes by samples of x.

    x @ W  is taken as  (x * factor) @ rounded(gain * W)  +  x[loud] @ W[loud]

An input is one of the K entries of a row of x, and meets one row of W. A few loud inputs are left out of the rounding,
and their share is taken in float. Each other input gets a factor, and its row of W the inverse as its gain.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...protos.noise import TINY

# An input's energy is its mean square. The error in its row of W is multiplied by it.
_INPUTS_PER_OUTLIER = 64  # at most one in so many is taken in float, which keeps that product small
_OUTLIER_ENERGY = 16  # times the usual input's: its values are four times as large
_DROWNING_SHARE = 0.6  # of all energy: outliers with more make most of the error

_BALANCING_GAIN = 4  # the noise must fall so many times, which halves the error, to be worth a Mul
_LEAST_ROW_POWER = 1e-20  # of the usual row's, so that a dead row gets no factor of 0
_LEAST_USUAL_PEAK = 1e-3  # of the largest: where most inputs are silent, the median is no guide


class Conditioning(NamedTuple):
    loud: np.ndarray  # the places of the loud inputs
    factor: np.ndarray  # for each input; 0 for a loud one
    gain: np.ndarray | None  # for each row of W; None to leave W as it is

    @classmethod
    def none(cls, input_count: int) -> Conditioning:
        return cls(np.zeros(0, np.int64), np.ones(input_count, np.float32), None)


def for_tied_table(samples: np.ndarray, careful: bool) -> Conditioning:
    """W must stay as it is, since it is also looked up. So there are loud inputs, but no other factors."""
    loud = _loud_inputs(samples, careful)
    return Conditioning(loud, _zero_at(loud, samples.shape[1]), None)


def for_product(samples: np.ndarray, matrix: np.ndarray, careful: bool, rounds_whole_rows: bool) -> Conditioning:
    """`rounds_whole_rows` says that the kernel rounds x too, with one scale for all the inputs of a row."""
    factor = _balancing(samples, matrix)
    loud = _loud_inputs(samples * factor, careful)
    kept = _zero_at(loud, len(matrix))
    if rounds_whole_rows:
        factor *= _levelling(samples * factor * kept)
    return Conditioning(loud, kept * factor, kept / factor)


def _zero_at(places: np.ndarray, length: int) -> np.ndarray:
    ones = np.ones(length, np.float32)
    ones[places] = 0
    return ones


def _loud_inputs(samples: np.ndarray, careful: bool) -> np.ndarray:
    """The few loudest. Unless `careful`, only outliers whose share of the error would drown that of all others."""
    energies = np.square(samples).mean(axis=0)
    most = max(1, len(energies) // _INPUTS_PER_OUTLIER)
    loudest = np.argsort(-energies)[:most]
    if careful:
        return np.sort(loudest)
    outliers = loudest[energies[loudest] > _OUTLIER_ENERGY * np.median(energies)]
    if energies[outliers].sum() > _DROWNING_SHARE * energies.sum():
        return np.sort(outliers)
    return np.zeros(0, np.int64)


def _balancing(samples: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """A factor for each input that brings the matrix's rows to one size. Ones, unless that at least halves the error.

    It does where inputs come in different units, as a table's columns do, and the weights make up for that.
    """
    row_powers = np.square(matrix, dtype=np.float64).mean(axis=1)
    usual_power = max(np.median(row_powers), TINY**2)
    row_powers = np.maximum(row_powers / usual_power, _LEAST_ROW_POWER)
    energies = np.square(samples, dtype=np.float64).mean(axis=0)
    # A rounding error follows the size of the weights beside it, and is multiplied by its own input.
    noise_as_it_is = energies.sum() * row_powers.mean()
    noise_if_balanced = energies @ row_powers
    if _BALANCING_GAIN * noise_if_balanced < noise_as_it_is:
        return np.sqrt(row_powers).astype(np.float32)
    return np.ones(len(row_powers), np.float32)


def _levelling(samples: np.ndarray) -> np.ndarray:
    """A factor for each input that brings loud and quiet ones halfway together. The weights take the other half."""
    peaks = np.abs(samples).max(axis=0)
    usual = max(np.median(peaks), _LEAST_USUAL_PEAK * peaks.max(), TINY)
    peaks = np.maximum(peaks, usual / 2)  # an input that is quiet in the samples may not be so in use
    return np.sqrt(usual / peaks).astype(np.float32)
