"""Recognises a rotation in the formulas of channels.

Each pair of channels (a, b) becomes (a * cos - b * sin, b * cos + a * sin). The pairs are neighbours if the rotation is
interleaved, and else one channel of the first half with the same of the second.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ....graph.polynomial import Polynomial, terms


@dataclass(frozen=True)
class PairTurn:
    start: int  # of the head, among the channels of a tensor that may be wider
    interleaved: bool
    cosines: list[Any]  # a formula for each pair
    sines: list[Any]
    is_one_angle: bool  # both channels of each pair are known to use the same cosine and sine


class _Angle(NamedTuple):
    cos: Polynomial
    sin: Polynomial


def find_turn(data: np.ndarray, result: np.ndarray) -> PairTurn | None:
    """How the first channels of a head in `data` are turned, if `result` is that and keeps the rest."""
    start = _first_read(data, by=result[0])
    head = data[start : start + len(result)]
    if len(head) < len(result):
        return None
    width = len(np.trim_zeros(head != result, "b"))  # up to the last channel that changes
    if not width or width % 2:
        return None
    for interleaved in (False, True):
        firsts, seconds = _pairs(width, interleaved)
        of_firsts = _angles(result[firsts], head[firsts], -head[seconds])
        if of_firsts is None:
            continue
        of_seconds = _angles(result[seconds], head[seconds], head[firsts])
        if of_seconds is None:
            continue
        cosines = [angle.cos for angle in of_firsts]
        sines = [angle.sin for angle in of_firsts]
        return PairTurn(start, interleaved, cosines, sines, is_one_angle=of_firsts == of_seconds)
    return None


def _first_read(channels: np.ndarray, by: Any) -> int:
    """The place of the first channel that goes into the formula `by`, or the end if none does."""
    read = {number for product in terms(by) for number in product}
    for place, channel in enumerate(channels):
        if read.issuperset(*terms(channel)):
            return place
    return len(channels)


def _pairs(width: int, interleaved: bool) -> tuple[slice, slice]:
    """The first channel of every pair, and the second."""
    if interleaved:
        return slice(0, width, 2), slice(1, width, 2)
    return slice(0, width // 2), slice(width // 2, width)


def _angles(results: np.ndarray, owns: np.ndarray, partners: np.ndarray) -> list[_Angle] | None:
    """For each result, the angle at which it is own * cos + partner * sin. None unless every one has that form."""
    angles = []
    for result, own, partner in zip(results, owns, partners):
        factors = _factors_of(own, result) + _factors_of(partner, result)
        if len(factors) != 2:
            return None
        cos, sin = factors
        if result != own * cos + partner * sin:
            return None
        angles.append(_Angle(cos, sin))
    return angles


def _factors_of(channel: Any, formula: Any) -> list[Polynomial]:
    """What `channel`, which is one symbol with a sign, is multiplied by in each product of two in `formula`."""
    [((own,), sign)] = terms(channel).items()
    factors = []
    for product, coefficient in terms(formula).items():
        if len(product) == 2 and own in product:
            other = product[1] if product[0] == own else product[0]
            factors.append(Polynomial({(other,): coefficient * sign}))
    return factors
