"""What a graph computes from the Shape of a freed dim. Exporters fold most of that into numbers, but seldom all.

Such a Shape goes on measuring, and so gives the new size. The shape analysis works out what is made of it, with a
symbol for each makeup.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from enum import Enum, auto

import onnx_ir as ir

from ....graph.dims import Dim
from ....graph.inferred import Inferred, as_content
from ....graph.polynomial import terms
from ....graph.shapes import Shapes
from ....graph.values import attribute, producer
from .makeups import Makeup, as_one_factor


class Unknown(Enum):
    MEASURED = auto()  # it is made from a freed dim, in a way that is not followed
    OTHER = auto()  # it is made from other dims, such as a batch that was free already, or from data


Entry = int | Makeup | Unknown  # of a vector of sizes


class Measured:
    def __init__(self, model: ir.Model) -> None:
        self.values: set[ir.Value] = set()  # those whose contents depend on the size of a freed dim
        self._shapes = Shapes(model)
        self._makeups: dict[tuple[int, ...], Makeup] = {}  # by the key of its symbol in a polynomial

    def measure(self, node: ir.Node, dims: Sequence[int | Makeup | None]) -> None:
        """Take in a Shape or a Size of a tensor with these dims. None stands for one that was free already."""
        [result] = node.outputs
        if node.op_type == "Size":
            self._shapes.assume(result, Inferred(ir.DataType.INT64, ()))
        else:
            entries = [self._as_dim(dim, result, axis) for axis, dim in enumerate(dims)]
            entries = entries[attribute(node, "start", 0) : attribute(node, "end")]
            content = as_content(entries, ir.DataType.INT64)
            self._shapes.assume(result, Inferred(ir.DataType.INT64, (len(entries),), content))
        self.reach([result])

    def _as_dim(self, dim: int | Makeup | None, shape: ir.Value, axis: int) -> Dim:
        if isinstance(dim, int):
            return dim
        if dim is None:
            return self._shapes.symbols.of("other", shape, axis, may_vanish=False)
        symbol = self._shapes.symbols.of("freed", dim, may_vanish=False)
        [key] = terms(symbol)
        self._makeups[key] = dim
        return symbol

    def reach(self, results: Collection[ir.Value]) -> None:
        """These are computed from measured values. Those that only pick a fixed dim out of a Shape do not count."""
        for value in results:
            content = self._shapes[value].content
            if content is None or not all(isinstance(dim, int) for dim in content.flat):
                self.values.add(value)

    def entries(self, sizes: ir.Value, count: int) -> list[Entry]:
        """Those of a vector or a scalar, of which there are `count`."""
        unknown = Unknown.MEASURED if sizes in self.values else Unknown.OTHER
        while self._shapes[sizes].content is None and (cast := producer(sizes, "Cast")):  # as for a Range of floats
            sizes = cast.inputs[0] or sizes
        content = self._shapes[sizes].content
        if content is None:
            return [unknown] * count
        return [dim if isinstance(dim, int) else (self._as_makeup(dim) or unknown) for dim in content.flat]

    def _as_makeup(self, dim: Dim) -> Makeup | None:
        """None unless it is a freed size, perhaps times a number and plus another."""
        factors = dict(terms(dim))
        plus = factors.pop((), 0)
        if len(factors) != 1:
            return None
        [(key, times)] = factors.items()
        if key not in self._makeups or times < 0:
            return None
        makeup = self._makeups[key]
        if times == 1 and plus == 0:
            return makeup
        row = as_one_factor(makeup)
        return None if row is None else (row.scaled(times, plus, steady=row.steady * times + plus),)
