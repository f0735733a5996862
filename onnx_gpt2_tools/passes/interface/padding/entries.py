"""What is known of each entry of a tensor on one probe, without computing it, and how nodes change that.

An entry is wrong if skipping tokens may change it. It stops mattering in two ways: it is multiplied by a zero, or it
is lowered by a mask's huge number before a softmax or a maximum. So zeros and such offsets are tracked too.

Each array has its tensor's rank, with a dim of 1 wherever it does not vary, so that it stays small.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ....ops.masking import MASKING

Arrangement = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Entries:
    wrong: np.ndarray
    zero: np.ndarray  # it is 0 whatever the tokens are
    offset: np.ndarray  # what masks have added to it
    content: np.ndarray | None = None  # of a tensor that follows from the mask and from sizes

    @classmethod
    def of(cls, wrong: np.ndarray) -> Entries:
        """With nothing else known."""
        ones = [1] * wrong.ndim
        return cls(wrong, np.zeros(ones, bool), np.zeros(ones, np.float32))

    @classmethod
    def right(cls, rank: int) -> Entries:
        return cls.of(np.zeros([1] * rank, bool))

    @classmethod
    def holding(cls, content: np.ndarray) -> Entries:
        content = compact(content)
        numbers = content.astype(np.float32)
        is_ordinary = np.abs(numbers) < MASKING
        offset = np.where(is_ordinary, np.float32(0), numbers)
        return cls(cls.right(content.ndim).wrong, compact(content == 0), compact(offset), content)

    def arranged(self, arrange: Arrangement) -> Entries:
        """The same entries, in other places."""
        content = None if self.content is None else arrange(self.content)
        return Entries(arrange(self.wrong), arrange(self.zero), arrange(self.offset), content)

    def with_rank(self, rank: int) -> Entries:
        """As broadcasting lines it up."""
        return self.arranged(lambda array: array.reshape((1,) * (rank - array.ndim) + array.shape))


def compact(array: np.ndarray) -> np.ndarray:
    """With a dim of 1 on each axis along which it does not vary."""
    array = np.asarray(array)
    for axis in reversed(range(array.ndim)):
        if array.shape[axis] > 1:
            first = array[(slice(None),) * axis + (slice(1),)]
            if array.strides[axis] == 0 or (array == first).all():
                array = first
    return array


def hidden(offset: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """The entries that a mask puts far below the best along these axes. Where all are masked alike, none is."""
    return offset.max(axis=tuple(axes), keepdims=True) - offset >= MASKING


# Ops that work entry by entry. Their operands have been given one rank.


def _add(left: Entries, right: Entries) -> Entries:
    return Entries(left.wrong | right.wrong, left.zero & right.zero, left.offset + right.offset)


def _subtract(left: Entries, right: Entries) -> Entries:
    return Entries(left.wrong | right.wrong, left.zero & right.zero, left.offset - right.offset)


def multiply(left: Entries, right: Entries) -> Entries:
    zero = left.zero | right.zero
    offset = np.zeros([1] * zero.ndim, np.float32)
    for scaled, factor in ((left, right), (right, left)):
        if factor.content is not None and scaled.offset.any():
            offset = scaled.offset * factor.content.astype(np.float32)
    return Entries((left.wrong | right.wrong) & ~zero, zero, offset)


def _divide(left: Entries, right: Entries) -> Entries:
    offset = Entries.right(left.offset.ndim).offset
    if right.content is not None and left.offset.any():
        offset = left.offset / right.content.astype(np.float32)
    return Entries(left.wrong | right.wrong, left.zero & ~right.zero, offset)


def _where(condition: Entries, chosen: Entries, other: Entries) -> Entries:
    if condition.content is None:
        wrong = condition.wrong | chosen.wrong | other.wrong
        return Entries(wrong, chosen.zero & other.zero, np.maximum(chosen.offset, other.offset))
    return Entries(
        np.where(condition.content, chosen.wrong, other.wrong),
        np.where(condition.content, chosen.zero, other.zero),
        np.where(condition.content, chosen.offset, other.offset),
    )


def _maximum(first: Entries, *others: Entries) -> Entries:
    """Some models keep masked scores from falling below the lowest float."""
    for other in others:
        first = Entries(first.wrong | other.wrong, first.zero & other.zero, np.maximum(first.offset, other.offset))
    return first


def _exponential(power: Entries) -> Entries:
    vanishes = power.offset <= -MASKING
    return Entries(power.wrong & ~vanishes, vanishes, Entries.right(vanishes.ndim).offset)


def _copy(source: Entries, *settings: Entries) -> Entries:
    return source


ENTRY_RULES: dict[str, Callable[..., Entries]] = {
    "Add": _add,
    "Sub": _subtract,
    "Mul": multiply,
    "And": multiply,
    "Div": _divide,
    "Where": _where,
    "Max": _maximum,
    "Exp": _exponential,
    **dict.fromkeys(("Cast", "CastLike", "Dropout", "Expand", "Identity"), _copy),
}
