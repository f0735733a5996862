"""Hard values, for a region's inputs or a whole model's: far up and down, ties, and the graph's own constants."""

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
_MAX_SIZE = 4096  # for an integer that decides a size or a number of steps
_MAX_VALUES = 1 << 18  # for the product of such sizes
_MAX_SWITCHES = 6
_ENOUGH_VALUES, _MAX_ROUNDS = 24, 4  # a slot with fewer values gets each kind several times


class Aim(NamedTuple):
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
    only_aimed: bool = False


@dataclass(frozen=True)
class _Draw:
    slot: Slot
    shape: tuple[int, ...]
    random: np.random.Generator
    loudest: float

    def normal(self, scale: float = 1.0) -> np.ndarray:
        return np.asarray(self.random.standard_normal(self.shape, np.float32)) * min(scale, self.loudest)

    def whole(self, low: float, high: float) -> np.ndarray:
        return np.asarray(self.random.integers(int(low), int(high), self.shape))

    def among(self, values: Sequence[Any], share: float = 1.0) -> np.ndarray:
        """One of `values` in about this share of the places, and ordinary numbers elsewhere."""
        picks = self.random.choice(values or [0], self.shape)
        return picks if share == 1 else np.where(self.random.random(self.shape) < share, picks, self.normal())

    def second_half(self) -> np.ndarray:
        """Along the last axis."""
        return np.linspace(0, 1, math.prod(self.shape[-1:])).reshape(self.shape[-1:]) > 0.5

    def rows(self, *scales: float) -> np.ndarray:
        return self.normal() * self.random.choice(
            np.minimum(scales, self.loudest), (*self.shape[:-1], 1)[: len(self.shape)]
        )


Kind = Callable[[_Draw], np.ndarray]
FLOATS: dict[str, Kind] = {
    "ordinary values": lambda draw: draw.normal(),
    "values near 1e-4": lambda draw: draw.normal(1e-4),
    "values near 1000": lambda draw: draw.normal(1e3),
    "the graph's own constants": lambda draw: draw.among(draw.slot.landmarks, 0.8),
    "zeros": lambda draw: np.zeros(draw.shape),
    "values near 10": lambda draw: draw.normal(10),
    "values near 1e-7": lambda draw: draw.normal(1e-7),
    "values near 0.01": lambda draw: draw.normal(1e-2),
    "values beside the graph's constants": lambda draw: (
        draw.among(draw.slot.landmarks) * draw.among([0.5, 0.999, 1.001, 2])
    ),
    "values from 0 to 1": lambda draw: np.asarray(draw.random.random(draw.shape)),
    "values from 0 to 255": lambda draw: np.minimum(draw.whole(0, 256), 4 * draw.loudest),
    "negative values": lambda draw: -np.abs(draw.normal(4)),
    "large positive values": lambda draw: np.abs(draw.normal(100)),
    "ties": lambda draw: draw.whole(-6, 7) / 2,
    "rows of zeros beside large ones": lambda draw: draw.rows(0, 1, 100),
    "a small spread around 1000": lambda draw: draw.normal() + min(1e3, draw.loudest),
    "silence, then sound": lambda draw: draw.normal() * draw.second_half(),
    "one value everywhere": lambda draw: np.full(draw.shape, draw.random.choice([1, -1, 3, 20, *draw.slot.landmarks])),
    "missing values": lambda draw: draw.among(draw.slot.missing, 0.3),
}
INTEGERS: dict[str, Kind] = {
    "small integers": lambda draw: draw.whole(0, 10),
    "integers up to a million": lambda draw: draw.whole(0, 10**6),
    "integers past 2^32": lambda draw: draw.whole(2**32, 2**42),
    "the graph's own constants": lambda draw: np.where(
        draw.whole(0, 3), draw.among(draw.slot.landmarks), draw.whole(0, 10)
    ),
    "zeros": lambda draw: np.zeros(draw.shape, np.int64),
    "integers beside the graph's constants": lambda draw: draw.among(draw.slot.landmarks) + draw.whole(-1, 2),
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
    """`sample` with other values in its slots, each with words for what they are. The most telling kinds come first."""
    live = {
        name: slot for name, slot in slots.items() if isinstance(sample.get(name), np.ndarray) and sample[name].size
    }
    yield from _drawn_feeds(
        {name: slot for name, slot in live.items() if not slot.only_aimed}, sample, random, kinds, loudest, left_padding
    )
    yield from _aimed_feeds(live, sample, random)


def _drawn_feeds(
    live: Mapping[Key, Slot],
    sample: dict[Key, Any],
    random: np.random.Generator,
    kinds: int,
    loudest: float,
    left_padding: bool,
) -> Iterator[tuple[str, dict[Key, Any]]]:
    smallest = min((sample[name].size for name in live if sample[name].dtype != bool), default=_ENOUGH_VALUES)
    rounds = min(_MAX_ROUNDS, -(-_ENOUGH_VALUES // smallest)) if kinds == len(FLOATS) else 1
    # In each round, all slots first get the same kind, and then each its own.
    turns = [[turn] * len(live) for turn in range(kinds)]
    for _ in range(rounds if live else 0):
        mixed = [random.integers(0, kinds, len(live)).tolist() for _ in range(kinds // 2 * (len(live) > 1))]
        for chosen in turns + mixed:
            drawn = {
                name: _draw(_Draw(slot, sample[name].shape, random, loudest), sample[name].dtype, turn, left_padding)
                for (name, slot), turn in zip(live.items(), chosen)
            }
            about = " and ".join(dict.fromkeys(words for words, _ in drawn.values()))
            yield (
                about,
                sample | {name: fitted(values, sample[name].dtype, live[name]) for name, (_, values) in drawn.items()},
            )


def _aimed_feeds(
    live: Mapping[Key, Slot], sample: dict[Key, Any], random: np.random.Generator
) -> Iterator[tuple[str, dict[Key, Any]]]:
    for name, slot in live.items():
        real = sample[name]
        gaps = []
        if slot.missing and is_float(real.dtype):  # a large input gets too few of the kinds to come to these
            gaps.append(Aim("missing values", _Draw(slot, real.shape, random, math.inf).among(slot.missing, 0.3)))
        for about, values in [*gaps, *slot.aimed]:
            yield about, sample | {name: fitted(values, real.dtype, slot)}
    switches = [name for name in live if sample[name].dtype == bool and sample[name].size == 1][:_MAX_SWITCHES]
    for setting in itertools.product([False, True], repeat=len(switches)) if len(switches) > 1 else ():
        yield (
            "this setting of the switches",
            sample | {name: np.full_like(sample[name], on) for name, on in zip(switches, setting)},
        )


def _draw(draw: _Draw, dtype: np.dtype, turn: int, left_padding: bool) -> tuple[str, np.ndarray]:
    slot = draw.slot
    if slot.role is Role.MASK:
        holes = np.asarray(draw.random.random(draw.shape) < 0.7)
        holes[..., 0] = True
        if turn % 3 == 2 and left_padding:
            return "left padding", mask(draw.shape, "left")
        return ("masks with holes", holes) if turn % 3 == 0 else ("right padding", mask(draw.shape, "right"))
    if dtype.kind == "b":
        return "other switches", np.asarray(draw.random.random(draw.shape) < (0.5, 1, 0, 0.1, 0.9)[turn % 5])
    if dtype.kind == "O":
        others = ["", "unknown", *(word.swapcase() for word in slot.landmarks)] * (turn % 3 == 2)
        return "the graph's own words", draw.among([*slot.landmarks, *others] or ["a", "B c"])
    if is_float(dtype):
        words, kind = list(FLOATS.items())[turn]
        return words, kind(draw)
    words, kind = list(INTEGERS.items())[turn % len(INTEGERS)]
    if slot.role is Role.POSITIONS and "constants" not in words:
        return "positions out of order", draw.whole(0, min(slot.high + 1, 2 * draw.shape[-1] + 30 * turn))
    return words, kind(draw)


def in_shape(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.broadcast_to(values, shape)
    except ValueError:
        return np.resize(values, shape)


def fitted(values: np.ndarray, dtype: np.dtype, slot: Slot) -> np.ndarray:
    """In the slot's type, and within its bounds."""
    values = np.asarray(values)
    if dtype.kind in "Obc":
        return (values.astype(str) if dtype.kind == "O" else values).astype(dtype)
    with np.errstate(all="ignore"):
        if is_float(dtype):
            most = _MAX_SIZE**0.25 if slot.sets_a_size else float(ml_dtypes.finfo(dtype).max)
            within = np.clip(values, max(slot.low, -most), min(slot.high, most))
            return np.asarray(np.where(np.isfinite(values), within, values)).astype(dtype)
        dim = min(_MAX_SIZE, max(8, int(_MAX_VALUES ** (1 / max(1, values.size)))))
        limits, most = ml_dtypes.iinfo(dtype), dim if slot.sets_a_size else 2**61
        low, high = int(max(slot.low, limits.min, -most)), int(min(slot.high, limits.max, most))
        whole = np.nan_to_num(values).round().astype(np.int64)
        if slot.sets_a_size and not whole.all():  # ONNX forbids a -1 beside a true 0 in a shape
            whole = np.where(whole == -1, -2, whole)
        return np.asarray(
            np.where((low <= whole) & (whole <= high), whole, low + whole % max(1, high - low + 1))
        ).astype(dtype)
