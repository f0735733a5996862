"""Forms that the graph turns back into the float weight. They suit any reader, and are smaller but no faster."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import onnx_ir as ir

from ...protos.noise import relative_error
from .forms import SLOWNESS
from .halving import fits
from .scaling import Scaler
from .weights import Weight

_SAMPLE_VALUES = 1 << 14  # on which an error is estimated
_USUAL_ERRORS = {8: 0.006, 16: 0.0002}  # of normally distributed weights, by their bits


@dataclass(frozen=True)
class Restored:
    """With the members of a `Form` that a search needs."""

    weight: Weight
    bits: int
    size: float  # in bytes for each value
    careful: ClassVar[bool] = False

    def __str__(self) -> str:
        return "int8" if self.bits == 8 else "float16"

    @property
    def cost(self) -> float:
        return self.size + SLOWNESS

    def encode(self) -> tuple[dict[str, ir.Tensor], float]:
        """The tensors to store, and the share by which the weight is off."""
        scaler = Scaler(self.weight)
        if self.bits == 8:
            rounded = min(scaler.in_8_bits(scaler.blocks[0]), key=scaler.worst_error)
        else:
            rounded = next(scaler.in_16_bits())
        width = scaler.matrix.shape[1]
        rows = slice(None, None, -(-self.weight.size // _SAMPLE_VALUES))
        return rounded.tensors(), relative_error(scaler.matrix[rows], rounded.restored(rows, width))

    def estimate(self) -> float:
        return _USUAL_ERRORS[self.bits]


def in_8_bits(weight: Weight) -> list[Restored]:
    """None for a weight so narrow that its scales would outweigh the saving."""
    scaler = Scaler(weight)
    return [Restored(weight, 8, scaler.bytes_per_value(block)) for block in scaler.blocks[:1]]


def in_16_bits(weight: Weight) -> list[Restored]:
    """None if it is in float16 already, or beyond that type's range."""
    return [Restored(weight, 16, 2)] if weight.tensor.dtype.bitwidth > 16 and fits(weight.peak) else []
