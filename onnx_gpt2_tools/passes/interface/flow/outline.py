"""An outline: what a trace would say on every feed, from the shape analysis alone and with no run.

The rules that give an op's lanes read a trace, whose dims are numbers. In an outline each free dim has a stand-in: a
number that only the dims which are sure to equal it share. So what a rule finds there holds at every size.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ....graph.dims import Dim, Dims
from ....graph.shapes import Shapes
from .places import Sizes
from .trace import Trace

_FIRST_STAND_IN = 2**40  # beyond any fixed dim


class DependsOnFeed(Exception):
    """What a tensor holds was asked for, and may differ from feed to feed."""


class OutlineTrace(Trace):
    """It has no feed and no tracer. It answers for the model as it was when the outline was made."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        self.symbols = shapes.symbols
        self.opset = shapes.opset
        self._stand_ins: dict[Dim, int] = {}

    def has_dims(self, value: ir.Value) -> bool:
        return self._shapes.dims(value) is not None

    def symbolic_dims(self, value: ir.Value | None) -> Dims:
        """Empty if the rank is unknown."""
        return self.symbols.unless_zero(self._shapes.dims(value) or ())

    def dims(self, value: ir.Value | None) -> Sizes:
        return tuple(map(self._as_number, self.symbolic_dims(value)))

    def _as_number(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        return self._stand_ins.setdefault(dim, _FIRST_STAND_IN + len(self._stand_ins))

    def entries(self, sizes: ir.Value) -> list[Dim] | None:
        """What a vector of sizes holds, such as a Reshape's target. None if the analysis cannot tell."""
        content = self._shapes[sizes].content
        return None if content is None else content.ravel().tolist()

    def contents(self, values: Sequence[ir.Value]) -> list[np.ndarray]:
        return [self._fixed_content(value) for value in values]

    def _fixed_content(self, value: ir.Value) -> np.ndarray:
        tensor = self._shapes.tensor(value)
        content = self._shapes[value].as_array() if tensor is None else tensor.numpy()
        if content is None:
            raise DependsOnFeed
        return content
