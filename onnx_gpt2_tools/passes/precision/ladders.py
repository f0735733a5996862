"""Which forms `int8` and `int4` may give each weight. This is decided here, and nowhere else.

A form is one way to store a weight. A weight's ladder lists its forms from the cheapest to the most precise, and the
search climbs it as far as the budget demands. A `careful` form also takes its product's loudest inputs in float, which
removes most of its error for few bytes.

| form | what it is good for |
| --- | --- |
| `Blocks` | products on few rows at a time, as in a decoder with a cache; tables |
| `Dynamic` | products on many rows at a time |
| `Static` | convolutions, if they have enough work for each value that they read |
| `Recurrent` | LSTMs |
| `Nibbles` | 4 bits with standard ops |
| `PerColumn`, `Restored` | a smaller file only |
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from .forms import Blocks, Dynamic, Form, Nibbles, PerColumn, Recurrent, Restored, Static
from .samples import Samples
from .weights import Weight

Ladder = list[Form]
Mode = Literal["auto", "weights", "dynamic", "static"]

_MIN_DYNAMIC_VALUES = 1 << 14  # in a smaller product, rounding the input takes longer than integers save


@dataclass(frozen=True)
class Menu:
    """All that the forms on offer depend on, besides the weight itself."""

    mode: Mode
    portable: bool  # standard ops only
    has_cache: bool  # the model is a decoder that runs a token at a time
    opset: int
    samples: Samples | None = None  # by which the runtimes that `--for` names are asked

    def int8_ladder(self, weight: Weight) -> Ladder:
        """Empty if no form would make it smaller."""
        return _rising([*self._in_8_bits(weight), *Restored.in_16_bits(weight)])

    def int4_ladder(self, weight: Weight) -> Ladder:
        """Its steps up are `int8`'s forms."""
        wider = self.int8_ladder(weight)
        if not wider:
            return []
        smaller = [
            form for form in self._in_4_bits(weight) if form.size < wider[0].size
        ]  # padding can make a narrow weight larger
        return [*smaller, *wider]

    def kernel_ladder(self, form: Static | Recurrent) -> Ladder:
        """Its steps up only store the weight. They need not be larger, since they are slower."""
        return [form, *_rising([*Restored.in_8_bits(form.weight), *Restored.in_16_bits(form.weight)])]

    def offers_static(self) -> bool:
        return self.mode in ("auto", "static") and (self.samples is None or self.samples.suit_static())

    def offers_recurrent(self) -> bool:
        if self.portable:  # DynamicQuantizeLSTM is ONNX Runtime's own
            return False
        return self.samples is None or self.samples.suit_recurrent()

    def wants_nibbles(self, weight: Weight) -> bool:
        return any(isinstance(form, Nibbles) for form in self._in_4_bits(weight))

    def _runs_well(self, form: Form) -> bool:
        """To be asked of each form that needs a kernel of its own."""
        return self.samples is None or self.samples.suit(form)

    def _in_8_bits(self, weight: Weight) -> list[Form]:
        if weight.is_table:
            return [Blocks(weight, 8)]
        if weight.is_product:
            return self._product_in_8_bits(weight)
        if weight.kinds == {"convolution"} and self.mode == "dynamic" and self._runs_well(Dynamic(weight, 8)):
            return [Dynamic(weight, 8), *Restored.in_8_bits(weight)]
        return Restored.in_8_bits(weight)

    def _product_in_8_bits(self, weight: Weight) -> list[Form]:
        if self._packs_products and self._runs_well(Blocks(weight, 8)):
            return [Blocks(weight, 8), Blocks(weight, 8, careful=True)]
        if self._rounds_the_input_of(weight):
            for portable in (self.portable, True):
                dynamic = Dynamic(weight, 7, portable=portable)
                if self._runs_well(dynamic):
                    return [dynamic, replace(dynamic, careful=True), PerColumn(weight, 8, careful=True)]
        return [PerColumn(weight, 8), PerColumn(weight, 8, careful=True)]

    @property
    def _packs_products(self) -> bool:
        if self.portable:  # MatMulNBits is ONNX Runtime's own
            return False
        return self.has_cache if self.mode in ("auto", "static") else self.mode == "weights"

    def _rounds_the_input_of(self, weight: Weight) -> bool:
        if self.mode in ("auto", "static"):
            return weight.size >= _MIN_DYNAMIC_VALUES
        return self.mode == "dynamic"

    def _in_4_bits(self, weight: Weight) -> list[Form]:
        if weight.is_table:
            return [Blocks(weight, 4)]
        if weight.is_product and not self.portable and self._runs_well(Blocks(weight, 4)):
            return [Blocks(weight, 4), Blocks(weight, 4, careful=True)]
        nibbles = Nibbles(weight, 4)
        is_long = nibbles.height >= Nibbles.SHORTEST_AXIS
        if self.opset >= Nibbles.OPSET and is_long and "lookup" not in weight.kinds and self._runs_well(nibbles):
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
