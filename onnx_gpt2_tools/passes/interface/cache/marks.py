"""The terms in which `add-cache` describes a decoder: where each tensor has the tokens, and what is to be cached.

With a cache, a run is fed only a piece of the text. Most tensors then hold just those new tokens. Attention scores
have a second axis, for all tokens so far. A tensor's marks give the `Place` of each: an axis, and what is merged there.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import onnx_ir as ir

from ..flow.places import Place, Sizes


class TokenSpan(Enum):
    """Which tokens an axis is to hold."""

    NEW = auto()  # those of the piece that is fed
    WHOLE = auto()  # the past ones too


@dataclass(frozen=True)
class Marks:
    new: Place | None = None
    whole: Place | None = None

    def place(self, span: TokenSpan) -> Place | None:
        return self.new if span is TokenSpan.NEW else self.whole

    def with_place(self, span: TokenSpan, place: Place) -> Marks:
        return replace(self, new=place) if span is TokenSpan.NEW else replace(self, whole=place)

    def places(self) -> dict[TokenSpan, Place]:
        """Those that it has, the new tokens' first."""
        both = {TokenSpan.NEW: self.new, TokenSpan.WHOLE: self.whole}
        return {span: place for span, place in both.items() if place is not None}

    def axes(self) -> list[int]:
        return [place.axis for place in self.places().values()]

    def unless_broadcast(self, dims: Sizes) -> Marks:
        """Without the axes that a tensor of these dims lacks, or on which it has a single entry for all tokens."""
        kept = Marks()
        for span, place in self.places().items():
            if place.axis >= 0 and dims[place.axis] > 1:
                kept = kept.with_place(span, place)
        return kept


UNMARKED = Marks()


@dataclass(frozen=True)
class TokenPlan:
    """How the tokens get through one node."""

    inputs: dict[int, Marks]  # by index, for those that have an axis for the tokens, or are broadcast along one
    output: Marks
    is_indexed: bool = False  # its indices point to their own tokens


@dataclass(frozen=True)
class CachedOperand:
    """Keys or values, as the input of a product that reads them."""

    product: ir.Node
    index: int
    features: int  # the axis of one head's entries

    @property
    def value(self) -> ir.Value:
        value = self.product.inputs[self.index]
        assert value is not None
        return value


class SpeltAttention(NamedTuple):
    """Attention that is written as two products: of the queries with the keys, and of the weights with the values."""

    keys: CachedOperand
    values: CachedOperand


FoundAttention = SpeltAttention | ir.Node  # a node is a fused attention op
