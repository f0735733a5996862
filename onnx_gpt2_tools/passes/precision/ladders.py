"""Which forms `int8` and `int4` may give each weight. This is decided here, and nowhere else.

A form is one way to store a weight. A weight's ladder lists its forms from the cheapest to the most precise, and the
search climbs it as far as the budget demands. A `careful` form also takes its product's loudest inputs in float, which
removes most of its error for few bytes.

| form | what it is good for |
| --- | --- |
| `Blocks` | products on few rows at a time, as in a decoder with a cache; tables |
| `Dynamic` | products on many rows at a time |
| `Nibbles` | 4 bits with standard ops |
| `PerColumn`, `Restored` | a smaller file only |
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from .forms import Blocks, Dynamic, Form, Nibbles, PerColumn, Restored
from .weights import Weight

Ladder = list[Form]
Mode = Literal["auto", "weights", "dynamic"]

_MIN_DYNAMIC_VALUES = 1 << 14  # in a smaller product, rounding the input takes longer than integers save


@dataclass(frozen=True)
class Menu:
    """All that the forms on offer depend on, besides the weight itself."""

    mode: Mode
    portable: bool  # standard ops only
    has_cache: bool  # the model is a decoder that runs a token at a time
    opset: int

    def int8_ladder(self, weight: Weight) -> Ladder:
        """Empty if no form would make it smaller."""
        forms = [*self._in_8_bits(weight), *Restored.in_16_bits(weight)]
        return _rising([form for form in forms if self._allows(form)])

    def int4_ladder(self, weight: Weight) -> Ladder:
        """Its steps up are `int8`'s forms."""
        wider = self.int8_ladder(weight)
        if not wider:
            return []
        allowed = [form for form in self._in_4_bits(weight) if self._allows(form)]
        smaller = [form for form in allowed if form.size < wider[0].size]  # padding can make a narrow weight larger
        return [*smaller, *wider]

    def wants_nibbles(self, weight: Weight) -> bool:
        """Whether it would get that form, if only the opset were new enough."""
        return any(isinstance(form, Nibbles) for form in self._in_4_bits(weight))

    def _allows(self, form: Form) -> bool:
        """Whether the model can hold this form. Every rung of every ladder has passed here."""
        return self.opset >= Nibbles.OPSET or not isinstance(form, Nibbles)

    def _in_8_bits(self, weight: Weight) -> list[Form]:
        if weight.is_table:
            return [Blocks(weight, 8)]
        if weight.is_product:
            return self._product_in_8_bits(weight)
        if weight.kinds == {"convolution"} and self.mode == "dynamic":
            return [Dynamic(weight, 8), *Restored.in_8_bits(weight)]
        return Restored.in_8_bits(weight)

    def _product_in_8_bits(self, weight: Weight) -> list[Form]:
        if self._packs_products:
            return [Blocks(weight, 8), Blocks(weight, 8, careful=True)]
        if self._rounds_the_input_of(weight):
            return [
                Dynamic(weight, 7, portable=self.portable),
                Dynamic(weight, 7, careful=True, portable=self.portable),
                PerColumn(weight, 8, careful=True),
            ]
        return [PerColumn(weight, 8), PerColumn(weight, 8, careful=True)]

    @property
    def _packs_products(self) -> bool:
        if self.portable:  # MatMulNBits is ONNX Runtime's own
            return False
        return self.has_cache if self.mode == "auto" else self.mode == "weights"

    def _rounds_the_input_of(self, weight: Weight) -> bool:
        if self.mode == "auto":
            return weight.size >= _MIN_DYNAMIC_VALUES
        return self.mode == "dynamic"

    def _in_4_bits(self, weight: Weight) -> list[Form]:
        if weight.is_table:
            return [Blocks(weight, 4)]
        if weight.is_product and not self.portable:
            return [Blocks(weight, 4), Blocks(weight, 4, careful=True)]
        nibbles = Nibbles(weight, 4)
        if nibbles.height >= Nibbles.SHORTEST_AXIS and "lookup" not in weight.kinds:
            return [nibbles]
        return []


def _rising(forms: list[Form]) -> Ladder:
    """Without those that cost no less than a more precise one, as the padding of a narrow weight can make them."""
    smaller = [form for form in forms if form.size < form.weight.tensor.dtype.itemsize]
    ladder = []
    for index, form in enumerate(smaller):
        more_precise = smaller[index + 1 :]
        if all(form.cost < other.cost for other in more_precise):
            ladder.append(form)
    return ladder
