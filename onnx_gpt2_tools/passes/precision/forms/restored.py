"""The form that the graph turns back into the float weight as the model loads, just as it does without data.

The layers stay as they are, so it suits any reader, and any runtime. It is smaller on disk, and no faster. In 8 bits it
has a scale for each block of a row and one for each column; in 16 it is plain float16.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from ....protos.noise import relative_error
from ....rewriting.workspace import Workspace
from ..arrays import fits_float16, stride
from ..scaling import Scaler, restore
from ..storing import Stored, replace_weight
from ..weights import Weight
from .base import FLOAT_SLOWNESS, Encoding, Form

_SAMPLE_VALUES = 1 << 14  # on which the error is measured
_USUAL_ERRORS = {8: 0.006, 16: 0.0002}  # of normally distributed weights, by their bits


@dataclass(frozen=True)
class Restored(Form):
    bytes_per_value: float
    slowness = FLOAT_SLOWNESS

    @classmethod
    def in_8_bits(cls, weight: Weight) -> list[Form]:
        """One form, or none for a weight so narrow that its scales would outweigh the saving."""
        scaler = Scaler(weight)
        if not scaler.blocks:
            return []
        return [cls(weight, 8, scaler.bytes_per_value(scaler.blocks[0]))]

    @classmethod
    def in_16_bits(cls, weight: Weight) -> list[Form]:
        """One form, or none for a weight that is in float16 already, or beyond that type's range."""
        if weight.tensor.dtype.bitwidth <= 16 or not fits_float16(weight.peak):
            return []
        return [cls(weight, 16, bytes_per_value=2)]

    @property
    def name(self) -> str:
        return "int8" if self.bits == 8 else "float16"

    @property
    def size(self) -> float:
        return self.bytes_per_value

    def encode(self, samples: np.ndarray | None, fitted: bool) -> Encoding:
        scaler = Scaler(self.weight)
        if self.bits == 8:
            rounded = min(scaler.in_8_bits(scaler.blocks[0]), key=scaler.worst_error)
        else:
            rounded = next(scaler.in_16_bits())
        rows = slice(None, None, stride(self.weight.size, _SAMPLE_VALUES))
        error = relative_error(scaler.matrix[rows], rounded.restored(rows, scaler.width))
        return Encoding(rounded.parts(), error)

    def estimate(self, samples: np.ndarray | None) -> float:
        return _USUAL_ERRORS[self.bits]

    def connect(self, space: Workspace, stored: Stored) -> None:
        compute = partial(restore, stored=stored, shape=self.weight.shape)
        replace_weight(space.editor, self.weight.value, self.weight.tensor.dtype, compute)
