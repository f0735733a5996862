"""The ways in which a tensor that is split into heads can be laid out, and the nodes that turn one into another.

A layout names what each axis holds: b for the batch, h for the heads, t for the tokens and d for a head's size. An axis
may hold several letters, as "hd" does where the heads lie side by side, or none, if it is an axis of 1.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import onnx_ir as ir

from ...graph.dims import Dim, all_fixed
from ...graph.editor import Builder

Layout = tuple[str, ...]
LetterSizes = Mapping[str, Dim]
Move = Callable[[Builder, ir.Value], ir.Value]  # builds one Transpose or Reshape

HEADS_FIRST = ("b", "h", "t", "d")
TOKENS_FIRST = ("b", "t", "h", "d")
TOKENS_LAST = ("b", "h", "d", "t")
JOINED = ("b", "t", "hd")
PACKED = ("bh", "t", "d")


def without_unit_letters(layout: Layout, sizes: LetterSizes) -> Layout:
    """A letter of size 1 may stand anywhere, so layouts are compared without those."""
    return tuple("".join(letter for letter in letters if sizes[letter] != 1) for letters in layout)


def moves_between(source: Layout, target: Layout, sizes: LetterSizes) -> list[Move] | None:
    """What turns one layout into the other, if anything here does. At most, it parts one axis and then joins two."""
    transposing = _transposing(source, target, sizes)
    if transposing is not None:
        return transposing
    for start, end, reshape in _reshapes(sizes):
        before = _transposing(source, start, sizes)
        if before is None:
            continue
        if len(end) < len(start):  # joining is the last Reshape
            after = _transposing(end, target, sizes)
        elif len(source) == 3:
            after = moves_between(end, target, sizes)
        else:
            continue
        if after is not None:
            return [*before, reshape, *after]
    return None


def _transposing(source: Layout, target: Layout, sizes: LetterSizes) -> list[Move] | None:
    """One Transpose, or none, if the layouts have the same axes."""
    have = without_unit_letters(source, sizes)
    wanted = without_unit_letters(target, sizes)
    if sorted(have) != sorted(wanted):
        return None
    unit_axes = (axis for axis, letters in enumerate(have) if not letters)
    perm = [have.index(letters) if letters else next(unit_axes) for letters in wanted]
    if perm == sorted(perm):
        return []
    return [lambda op, value: op.Transpose(value, perm=perm)]


def _reshapes(sizes: LetterSizes) -> Iterator[tuple[Layout, Layout, Move]]:
    """Each Reshape whose target can be written with these sizes, after the layouts that it goes from and to."""
    heads = sizes["h"]
    head_size = sizes["d"]
    if all_fixed((heads, head_size)):
        yield JOINED, TOKENS_FIRST, lambda op, value: op.Reshape(value, [0, 0, heads, head_size])
        yield TOKENS_FIRST, JOINED, lambda op, value: op.Reshape(value, [0, 0, heads * head_size])
    if isinstance(heads, int):
        yield PACKED, HEADS_FIRST, lambda op, value: with_leading_dims(op, value, [-1, heads])
    yield HEADS_FIRST, PACKED, lambda op, value: with_leading_dims(op, value, [-1])


def with_leading_dims(op: Builder, matrices: ir.Value, leading: list[int]) -> ir.Value:
    """Reshape all but the last two axes."""
    return op.Reshape(matrices, op.Concat(leading, op.Shape(matrices, start=-2), axis=0))
