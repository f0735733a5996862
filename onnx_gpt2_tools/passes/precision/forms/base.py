"""A form: one way to store one weight in fewer bits, with the nodes that then read it.

A search needs to know what a form costs and how far off it is. A form that is chosen is then encoded into its parts,
the tensors to store, and installed in a copy of the model.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
import onnx_ir as ir

from ....rewriting.workspace import Workspace
from ..storing import Parts, Stored, store
from ..weights import Weight

FLOAT_SLOWNESS = 0.5  # what it is worth, in bytes for each value, that a product is still taken in float
KERNEL_BITS = 7  # of a weight that meets whole bytes: x86 without VNNI adds two such products in 16 bits


class Encoding(NamedTuple):
    parts: dict[str, ir.Tensor]
    error: float  # the share by which the layer's result is off


@dataclass(frozen=True)
class Form(ABC):
    """`samples` are rows of what the weight is multiplied with, as real feeds gave them, or None."""

    weight: Weight
    bits: int
    slowness: ClassVar[float] = 0

    @property
    @abstractmethod
    def name(self) -> str:
        """As the report gives it."""

    @property
    @abstractmethod
    def size(self) -> float:
        """In bytes for each value, with its scales and any padding."""

    @property
    def cost(self) -> float:
        return self.size + self.slowness

    @property
    def is_fitted(self) -> bool:
        """Whether it has so few bits that its rounding is worth fitting to samples."""
        return self.bits == 4

    @property
    def sample_width(self) -> int | None:
        """How long the rows of its samples must be. None if it has no use for any."""
        return None

    @abstractmethod
    def encode(self, samples: np.ndarray | None, fitted: bool) -> Encoding:
        """If `fitted`, the rounding errors are made to cancel on the samples."""

    @abstractmethod
    def estimate(self, samples: np.ndarray | None) -> float:
        """About the error that `encode` would give without fitting, for far less work."""

    def install(self, space: Workspace, weight: Weight, parts: Parts) -> None:
        """Put it into a copy of the model, in which `weight` is its weight."""
        stored = store(space.editor, weight.value, weight.tensor, parts)
        replace(self, weight=weight).connect(space, stored)

    @abstractmethod
    def connect(self, space: Workspace, stored: Stored) -> None:
        """Have the graph read the stored parts in place of the weight."""
