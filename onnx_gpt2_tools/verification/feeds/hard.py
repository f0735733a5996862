"""Hard values, meant to tell two graphs apart: far up and down, ties, and the graph's own constants.

They stand in for the real values of a whole model's inputs, or of those of a region, a part that a pass changed. Each
such input is a slot. A kind is one way to draw values, such as "ties", and a turn is the number of a kind.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import ml_dtypes
import numpy as np

from ...signature.roles import Role
from ..judges.compare import is_float
from .ordinary import mask

Key = TypeVar("Key")

# A value that decides a size or a number of steps is bounded, so that the run still fits in memory and ends.
_MAX_SIZE = 4096
_MAX_PRODUCT = 1 << 18  # of the sizes in one slot
_MIN_SIZE_BOUND = 8  # however many they are
_MAX_SCALE = _MAX_SIZE**0.25  # a float is a factor, as in Resize, and may apply to each of four axes
_MAX_INTEGER = 2**61  # so that the width of a range is an int64 too

_MAX_SWITCHES = 6  # all their settings are tried
_ENOUGH_VALUES = 24  # a slot with fewer gets each kind several times, since one draw shows little
_MAX_ROUNDS = 4
_SHARE_MISSING = 0.3
_SHARE_UNMASKED = 0.7  # in a mask with holes
_SHARES_TRUE = (0.5, 1, 0, 0.1, 0.9)  # of bools, from turn to turn


class Aim(NamedTuple):
    """Values that were worked out to reach something in the graph."""

    about: str
    values: np.ndarray  # which may have other dims than the real ones


@dataclass
class Slot:
    """One input that may be given other values, in the type and dims of a real one."""

    role: Role = Role.OTHER
    low: float = -math.inf
    high: float = math.inf
    landmarks: list[Any] = field(default_factory=list)  # numbers or words at which the graph changes its answer
    missing: list[float] = field(default_factory=list)  # NaN and infinities, if the graph looks for them
    sets_a_size: bool = False
    aimed: list[Aim] = field(default_factory=list)  # each is tried beside the other inputs' real values
    only_aimed: bool = False  # no kind is drawn for it


@dataclass(frozen=True)
class _Draw:
    """The means to draw values for one slot."""

    slot: Slot
    shape: tuple[int, ...]
    random: np.random.Generator
    loudest: float  # the largest scale allowed

    def uniform(self) -> np.ndarray:
        return np.asarray(self.random.random(self.shape))

    def normal(self, scale: float = 1.0) -> np.ndarray:
        return np.asarray(self.random.standard_normal(self.shape, np.float32)) * min(scale, self.loudest)

    def whole(self, low: float, high: float) -> np.ndarray:
        return np.asarray(self.random.integers(int(low), int(high), self.shape))

    def among(self, values: Sequence[Any], share: float = 1.0) -> np.ndarray:
        """One of `values` in about this share of the places, and ordinary numbers elsewhere."""
        picks = self.random.choice(values or [0], self.shape)
        if share == 1:
            return picks
        return np.where(self.uniform() < share, picks, self.normal())

    def landmarks(self, share: float = 1.0) -> np.ndarray:
        return self.among(self.slot.landmarks, share)

    def missing(self) -> np.ndarray:
        return self.among(self.slot.missing, _SHARE_MISSING)

    def second_half(self) -> np.ndarray:
        """True there, along the last axis."""
        last_dim = self.shape[-1:]  # which a scalar lacks
        return np.linspace(0, 1, math.prod(last_dim)).reshape(last_dim) > 0.5

    def rows(self, *scales: float) -> np.ndarray:
        """Each row along the last axis has one of these scales."""
        one_per_row = (*self.shape[:-1], 1) if self.shape else ()
        return self.normal() * self.random.choice(np.minimum(scales, self.loudest), one_per_row)


# The kinds, by the words that describe them in a report. The most telling come first, since not all may be affordable.
_Kinds = dict[str, Callable[[_Draw], np.ndarray]]
_OWN_CONSTANTS = "the graph's own constants"
_NEAR_CONSTANTS = "integers beside the graph's constants"
FLOATS: _Kinds = {
    "ordinary values": lambda draw: draw.normal(),
    "values near 1e-4": lambda draw: draw.normal(1e-4),
    "values near 1000": lambda draw: draw.normal(1e3),
    _OWN_CONSTANTS: lambda draw: draw.landmarks(share=0.8),
    "zeros": lambda draw: np.zeros(draw.shape),
    "values near 10": lambda draw: draw.normal(10),
    "values near 1e-7": lambda draw: draw.normal(1e-7),
    "values near 0.01": lambda draw: draw.normal(1e-2),
    "values beside the graph's constants": lambda draw: draw.landmarks() * draw.among([0.5, 0.999, 1.001, 2]),
    "values from 0 to 1": lambda draw: draw.uniform(),
    "values from 0 to 255": lambda draw: np.minimum(draw.whole(0, 256), 4 * draw.loudest),
    "negative values": lambda draw: -np.abs(draw.normal(4)),
    "large positive values": lambda draw: np.abs(draw.normal(100)),
    "ties": lambda draw: draw.whole(-6, 7) / 2,
    "rows of zeros beside large ones": lambda draw: draw.rows(0, 1, 100),
    "a small spread around 1000": lambda draw: draw.normal() + min(1e3, draw.loudest),
    "silence, then sound": lambda draw: draw.normal() * draw.second_half(),
    "one value everywhere": lambda draw: np.full(draw.shape, draw.random.choice([1, -1, 3, 20, *draw.slot.landmarks])),
    "missing values": lambda draw: draw.missing(),
}
_INTEGERS: _Kinds = {
    "small integers": lambda draw: draw.whole(0, 10),
    "integers up to a million": lambda draw: draw.whole(0, 10**6),
    "integers past 2^32": lambda draw: draw.whole(2**32, 2**42),
    _OWN_CONSTANTS: lambda draw: np.where(draw.whole(0, 3) > 0, draw.landmarks(), draw.whole(0, 10)),
    "zeros": lambda draw: np.zeros(draw.shape, np.int64),
    _NEAR_CONSTANTS: lambda draw: draw.landmarks() + draw.whole(-1, 2),
    "negative integers": lambda draw: draw.whole(-10, 10),
    "integers up to 1000": lambda draw: draw.whole(0, 1000),
}


def hard_feeds(
    slots: Mapping[Key, Slot],
    sample: dict[Key, Any],
    random: np.random.Generator,
    kinds: int = len(FLOATS),
    loudest: float = math.inf,
    left_padding: bool = True,
) -> Iterator[tuple[str, dict[Key, Any]]]:
    """`sample` with other values in its slots, each with words for what they are. Only the first `kinds` are drawn."""
    filled = {name: slot for name, slot in slots.items() if _has_values(sample.get(name))}
    draws = {
        name: _Draw(slot, sample[name].shape, random, loudest) for name, slot in filled.items() if not slot.only_aimed
    }
    for turns in _schedule([sample[name] for name in draws], kinds, random):
        feed = dict(sample)
        descriptions = []
        for (name, draw), turn in zip(draws.items(), turns):
            words, values = _drawn(draw, sample[name].dtype, turn, left_padding)
            feed[name] = fitted(values, sample[name].dtype, draw.slot)
            descriptions.append(words)
        yield " and ".join(dict.fromkeys(descriptions)), feed
    yield from _aimed_feeds(filled, sample, random)
    yield from _switched_feeds(filled, sample)


def _has_values(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.size > 0


def _schedule(arrays: list[np.ndarray], kinds: int, random: np.random.Generator) -> Iterator[list[int]]:
    """For each feed, the turn of each slot. In each round, all slots first get the same kind, and then each its own."""
    if not arrays:
        return
    smallest = min((array.size for array in arrays if array.dtype != bool), default=_ENOUGH_VALUES)
    can_afford_all = kinds == len(FLOATS)
    rounds = min(_MAX_ROUNDS, math.ceil(_ENOUGH_VALUES / smallest)) if can_afford_all else 1
    mixed_count = kinds // 2 if len(arrays) > 1 else 0
    for _ in range(rounds):
        alike = [[turn] * len(arrays) for turn in range(kinds)]
        mixed = [random.integers(0, kinds, len(arrays)).tolist() for _ in range(mixed_count)]
        yield from alike + mixed


def _aimed_feeds(
    slots: Mapping[Key, Slot], sample: dict[Key, Any], random: np.random.Generator
) -> Iterator[tuple[str, dict[Key, Any]]]:
    for name, slot in slots.items():
        real = sample[name]
        aims = list(slot.aimed)
        if slot.missing and is_float(real.dtype):  # a large input gets too few of the kinds to come to these
            aims.insert(0, Aim("missing values", _Draw(slot, real.shape, random, math.inf).missing()))
        for about, values in aims:
            yield about, sample | {name: fitted(values, real.dtype, slot)}


def _switched_feeds(slots: Mapping[Key, Slot], sample: dict[Key, Any]) -> Iterator[tuple[str, dict[Key, Any]]]:
    """Every setting of the single bools. The kinds give a lone one both of its values."""
    switches = [name for name in slots if sample[name].dtype == bool and sample[name].size == 1][:_MAX_SWITCHES]
    if len(switches) < 2:
        return
    for setting in itertools.product([False, True], repeat=len(switches)):
        switched = {name: np.full_like(sample[name], is_on) for name, is_on in zip(switches, setting)}
        yield "this setting of the switches", sample | switched


def _drawn(draw: _Draw, dtype: np.dtype, turn: int, left_padding: bool) -> tuple[str, np.ndarray]:
    """Words for this turn's values, and the values."""
    if draw.slot.role is Role.MASK:
        return _drawn_mask(draw, turn, left_padding)
    if dtype.kind == "b":
        return "other switches", np.asarray(draw.uniform() < _SHARES_TRUE[turn % len(_SHARES_TRUE)])
    if dtype.kind == "O":
        return "the graph's own words", _drawn_words(draw, with_unknown=turn % 3 == 2)
    if is_float(dtype):
        words, kind = list(FLOATS.items())[turn]
        return words, kind(draw)
    words, kind = list(_INTEGERS.items())[turn % len(_INTEGERS)]
    if draw.slot.role is Role.POSITIONS and words not in (_OWN_CONSTANTS, _NEAR_CONSTANTS):
        reach = 2 * draw.shape[-1] + 30 * turn  # past the text's end, and further from turn to turn
        return "positions out of order", draw.whole(0, min(draw.slot.high + 1, reach))
    return words, kind(draw)


def _drawn_mask(draw: _Draw, turn: int, left_padding: bool) -> tuple[str, np.ndarray]:
    holes = np.asarray(draw.uniform() < _SHARE_UNMASKED)
    holes[..., 0] = True  # so that every token has one to attend to
    if turn % 3 == 0:
        return "masks with holes", holes
    if turn % 3 == 2 and left_padding:
        return "left padding", mask(draw.shape, "left")
    return "right padding", mask(draw.shape, "right")


def _drawn_words(draw: _Draw, with_unknown: bool) -> np.ndarray:
    words = list(draw.slot.landmarks)
    near_misses = ["", "unknown", *(word.swapcase() for word in words)]
    if with_unknown:
        words += near_misses
    return draw.among(words or ["a", "B c"])


def in_shape(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Broadcast if they can be, and else repeated or cut."""
    try:
        return np.broadcast_to(values, shape)
    except ValueError:
        return np.resize(values, shape)


def fitted(values: np.ndarray, dtype: np.dtype, slot: Slot) -> np.ndarray:
    """In the slot's type, and within its bounds."""
    values = np.asarray(values)
    if dtype.kind == "O":
        return values.astype(str).astype(dtype)
    if dtype.kind in "bc":
        return values.astype(dtype)
    with np.errstate(all="ignore"):
        bounded = _clipped(values, dtype, slot) if is_float(dtype) else _wrapped(values, dtype, slot)
        return np.asarray(bounded).astype(dtype)


def _clipped(values: np.ndarray, dtype: np.dtype, slot: Slot) -> np.ndarray:
    """NaN and infinities stay, since they were asked for."""
    most = _MAX_SCALE if slot.sets_a_size else float(ml_dtypes.finfo(dtype).max)
    within = np.clip(values, max(slot.low, -most), min(slot.high, most))
    return np.where(np.isfinite(values), within, values)


def _wrapped(values: np.ndarray, dtype: np.dtype, slot: Slot) -> np.ndarray:
    """Integers. Those out of bounds wrap around, since clipping would make them all the same."""
    most = _size_bound(values.size) if slot.sets_a_size else _MAX_INTEGER
    limits = ml_dtypes.iinfo(dtype)
    low = int(max(slot.low, limits.min, -most))
    high = int(min(slot.high, limits.max, most))
    whole = np.nan_to_num(values).round().astype(np.int64)
    if slot.sets_a_size and not whole.all():  # ONNX forbids a -1 beside a true 0 in a shape
        whole = np.where(whole == -1, -2, whole)
    is_within = (low <= whole) & (whole <= high)
    width = max(1, high - low + 1)
    return np.where(is_within, whole, low + whole % width)


def _size_bound(count: int) -> int:
    """For each of so many sizes that may be multiplied."""
    root = int(_MAX_PRODUCT ** (1 / max(1, count)))
    return min(_MAX_SIZE, max(_MIN_SIZE_BOUND, root))
